//! Checkpoints that move between machines.

use super::Rule;
use crate::changes::Changes;
use crate::edit::add_argument;
use crate::report::Report;
use crate::script::Script;

pub const RULE: Rule = Rule {
    name: "checkpoint",
    summary: "`torch.save` keeps PyTorch's default format: lazy mode would write one that `torch.load` rejects on other machines. \
              `torch.load` without `map_location` is reported",
    example: ["torch.save(state, path)", "torch.save(state, path, pickle_protocol=2)"],
    rewrite,
    report,
};

fn rewrite<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    for (call, _) in script.imported_calls().filter(|(_, path)| *path == "torch.save") {
        if call.argument(3, "pickle_protocol").is_none() && !call.has_hidden_arguments() {
            changes.make(call, vec![add_argument(call, "pickle_protocol=2")]);
        }
    }
}

fn report<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    for (call, _) in script.imported_calls().filter(|(_, path)| *path == "torch.save") {
        if call.argument(3, "pickle_protocol").is_none() {
            let message = "in lazy mode this writes a file that `torch.load` rejects on other machines";
            report.note(call, message, "pass `pickle_protocol=2`");
        }
    }
    for (call, _) in script.imported_calls().filter(|(_, path)| *path == "torch.load") {
        if call.argument(1, "map_location").is_none() && !call.has_hidden_arguments() {
            let fix = "pass `map_location=\"cpu\"`";
            report.note(call, "this cannot load a file whose tensors were saved on a GPU", fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{keeps, reports, rewrites};

    #[test]
    fn saving_and_loading() {
        rewrites(
            "torch.save(\n    state,\n    path,\n)",
            "torch.save(\n    state,\n    path,\n    pickle_protocol=2,\n)",
        );
        keeps("torch.save(s, p, pickle_protocol=4)\ntorch.save(s, p, **options)\nimage.save(p)");
        reports("torch.save(*arguments)", &["1 note checkpoint"]);
        reports("torch.load(p)\ntorch.load(p, map_location='cpu')", &["1 note checkpoint"]);
    }
}
