//! Mixed precision: float16 with a gradient scaler on CUDA, bfloat16 without one on a Gaudi.

use std::collections::HashSet;

use super::{DOES_NOTHING, Rule};
use crate::changes::Changes;
use crate::edit::{Binding, Edit, add_argument, add_first_argument, insert, replace};
use crate::reach::Devices;
use crate::report::Report;
use crate::script::Script;
use crate::syntax::Node;

pub const AUTOCAST: Rule = Rule {
    name: "autocast",
    summary: "CUDA autocast. It becomes bfloat16 on a Gaudi, and stays off on a CPU",
    example: [
        "context = torch.cuda.amp.autocast()",
        "context = torch.autocast(DEVICE, enabled=DEVICE != \"cpu\")",
    ],
    rewrite: rewrite_autocast,
    ..DOES_NOTHING
};

pub const GRAD_SCALER: Rule = Rule {
    name: "grad-scaler",
    summary: "`GradScaler`, which bfloat16 does not need",
    example: [
        "scaler = torch.cuda.amp.GradScaler()",
        "scaler = torch.amp.GradScaler(enabled=DEVICE == \"cuda\")",
    ],
    rewrite: rewrite_scalers,
    ..DOES_NOTHING
};

pub const FLOAT16: Rule = Rule {
    name: "float16",
    summary: "float16 outside autocast, which first-generation cards lack",
    example: ["model.half()", "model.half()"],
    report: report_float16,
    ..DOES_NOTHING
};

fn is_float16(path: &str) -> bool {
    matches!(path, "torch.float16" | "torch.half")
}

/// Limits a flag, which is on by default, to the devices of a condition.
fn limit<'a>(
    script: &Script<'a>,
    call: Node<'a>,
    flag: Option<Node<'a>>,
    devices: Devices,
    condition: &str,
) -> Vec<Edit> {
    match flag {
        _ if devices.has(script.reach(call)) => Vec::new(),
        None => vec![add_argument(call, &format!("enabled={condition}"))],
        Some(flag) if flag.is("true") => vec![replace(flag.range(), condition)],
        Some(flag) if flag.is("false") || devices.has(script.true_on(flag)) => Vec::new(),
        Some(flag) => Binding::And.extend(flag, &format!("and {condition}")),
    }
}

fn rewrite_autocast<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    let (mut types, mut contexts) = (HashSet::new(), HashSet::new());
    for (call, path) in script.imported_calls().filter(|(call, _)| !call.has_hidden_arguments()) {
        let (Some(function), true) = (call.field("function"), path.ends_with(".autocast")) else { continue };
        let on_cards = |flag| limit(script, call, flag, !Devices::CPU, "$DEVICE != \"cpu\"");
        match path.replace(".autocast_mode", "").as_str() {
            "torch.cuda.amp.autocast" => {
                let mut edits =
                    vec![replace(function.range(), "$torch.autocast"), add_first_argument(call, "$DEVICE")];
                // The two functions take the same arguments in another order.
                let names = ["enabled=", "dtype=", "cache_enabled="].into_iter().enumerate();
                edits.extend(names.filter_map(|(at, name)| Some(insert(call.positional(at)?.start(), name))));
                let mut limited = on_cards(call.argument(0, "enabled"));
                if let (Some(only), None) = (limited.first_mut(), call.arguments().next()) {
                    only.text.insert_str(0, ", ");
                }
                edits.extend(limited);
                changes.make(call, edits);
            }
            "torch.autocast" | "torch.amp.autocast" => match call.argument(0, "device_type") {
                Some(device) if device.literal() == Some("cpu") => continue,
                Some(device) if device.literal() == Some("cuda") => {
                    let mut edits = vec![replace(device.range(), "$DEVICE")];
                    edits.extend(on_cards(call.argument(2, "enabled")));
                    changes.make(call, edits);
                }
                _ => {}
            },
            _ => continue,
        }
        if let Some(dtype) = call.argument(1, "dtype") {
            contexts.insert(dtype.id);
            types.extend(dtype.descendants().filter(|node| node.role() != "object").map(Node::name));
        }
    }
    types.remove("");
    for (half, _) in script
        .references()
        .filter(|(node, path)| is_float16(path) && !node.parent().is("comparison_operator"))
    {
        let assignment = half.enclosing("assignment").filter(|_| half.enclosing("call").is_none());
        let assigned = assignment.and_then(|assignment| assignment.field("left"));
        if half.lineage().any(|node| contexts.contains(&node.id))
            || assigned.is_some_and(|left| types.contains(left.name()))
        {
            changes.make(half, vec![replace(half.range(), "$HALF")]);
        }
    }
}

fn rewrite_scalers<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    for (call, path) in script.imported_calls().filter(|(call, _)| !call.has_hidden_arguments()) {
        let (Some(function), true) = (call.field("function"), path.ends_with(".GradScaler")) else {
            continue;
        };
        let on_cuda =
            |at| limit(script, call, call.argument(at, "enabled"), Devices::CUDA, "$DEVICE == \"cuda\"");
        let edits: Vec<Edit> = match path.replace(".grad_scaler", "").as_str() {
            "torch.cuda.amp.GradScaler" => {
                let device = call.positional(0).map(|_| add_first_argument(call, "\"cuda\""));
                [replace(function.range(), "$torch.amp.GradScaler")]
                    .into_iter()
                    .chain(device)
                    .chain(on_cuda(4))
                    .collect()
            }
            "torch.amp.GradScaler" | "torch.GradScaler" => on_cuda(5),
            _ => continue,
        };
        if !edits.is_empty() {
            changes.make(call, edits);
        }
    }
}

fn report_float16<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    let types = script
        .references()
        .filter(|(node, path)| is_float16(path) && node.enclosing("comparison_operator").is_none());
    let casts =
        script.calls("half").filter(|call| call.receiver().is_some() && call.arguments().next().is_none());
    for node in types.map(|(node, _)| node).chain(casts).filter(|node| script.reach(*node).has(Devices::HPU))
    {
        let fix = "use bfloat16, or run on Gaudi2";
        report.warning(node, "first-generation Gaudi cards have no float16", fix);
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{keeps, reports, rewrites};

    #[test]
    fn autocast() {
        rewrites(
            "from torch.cuda import amp\nwith amp.autocast(fast or forced):\n    pass",
            "with torch.autocast(DEVICE, enabled=(fast or forced) and DEVICE != \"cpu\"):\n    pass",
        );
        rewrites(
            "@torch.cuda.amp.autocast(enabled=False)\ndef f(): pass",
            "@torch.autocast(DEVICE, enabled=False)\ndef f(): pass",
        );
        rewrites(
            "c = torch.autocast(device_type=\"cuda\", dtype=torch.float16)",
            "c = torch.autocast(device_type=DEVICE, dtype=HALF, enabled=DEVICE != \"cpu\")",
        );
        rewrites(
            "t = torch.bfloat16 if new else torch.half\nc = torch.autocast(d.type, t)",
            "t = torch.bfloat16 if new else HALF\nc = torch.autocast(d.type, t)",
        );
        keeps("c = torch.autocast('cpu', dtype=torch.float16)");
    }

    #[test]
    fn scalers() {
        rewrites(
            "from torch.cuda.amp import *\ns = GradScaler(1024, enabled=amp)",
            "from torch.cuda.amp import *\ns = torch.amp.GradScaler(\"cuda\", 1024, enabled=amp and DEVICE == \"cuda\")",
        );
        rewrites(
            "s = torch.amp.GradScaler(\"cuda\")",
            "s = torch.amp.GradScaler(\"cuda\", enabled=DEVICE == \"cuda\")",
        );
        rewrites(
            "s = torch.amp.GradScaler(enabled=device.type == \"cuda\")",
            "s = torch.amp.GradScaler(enabled=device.type == \"cuda\")",
        );
        keeps("s = torch.amp.GradScaler(enabled=False)");
    }

    #[test]
    fn float16_elsewhere_is_the_users_choice() {
        reports("x = x.to(torch.float16)\nif x.dtype == torch.half:\n    pass", &["1 warning float16"]);
    }
}
