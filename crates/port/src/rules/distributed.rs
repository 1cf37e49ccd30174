//! Process groups and DistributedDataParallel.

use super::Rule;
use super::cuda_api::is_idle_elsewhere;
use super::device_names::cpu_fallback;
use crate::changes::Changes;
use crate::edit::{Binding, add_first_argument, keep, replace};
use crate::index::{last_word, within};
use crate::report::Report;
use crate::script::Script;
use crate::syntax::Node;

pub const BACKEND: Rule = Rule {
    name: "backend",
    summary: "`nccl`, a missing backend, and `device_id`, which `init_process_group` does not accept on a Gaudi",
    example: ["dist.init_process_group(\"nccl\")", "dist.init_process_group(BACKEND)"],
    rewrite: rewrite_backends,
    report: report_backends,
};

pub const DEVICE_IDS: Rule = Rule {
    name: "device-ids",
    summary: "`device_ids` and `output_device` of DDP and `barrier`",
    example: [
        "dist.barrier(device_ids=[rank])",
        "dist.barrier(device_ids=[rank] if DEVICE == \"cuda\" else None)",
    ],
    rewrite: rewrite_device_ids,
    report: report_ddp,
};

/// Also finds those that came with a star import.
fn calls_of<'a>(script: &Script<'a>, name: &str) -> Vec<Node<'a>> {
    let aliased =
        script.imported_calls().filter(|(call, path)| last_word(path) == name && call.callee() != name);
    let of_torch = |call: &Node<'a>| {
        within(script.path(*call), "torch") || script.path(*call).is_empty() && call.receiver().is_some()
    };
    script.calls(name).chain(aliased.map(|(call, _)| call)).filter(of_torch).collect()
}

fn rewrite_backends<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    let spelled = script
        .all("string")
        .filter(|string| string.literal().is_some_and(|text| text.eq_ignore_ascii_case("nccl")));
    let named = script
        .references()
        .filter(|(_, path)| *path == "torch.distributed.Backend.NCCL")
        .map(|(node, _)| node);
    for nccl in spelled.chain(named) {
        let value = nccl.lineage().find(|node| !node.parent().is("conditional_expression")).unwrap_or(nccl);
        let starts_group = value
            .passed_to()
            .is_some_and(|call| call.callee().starts_with("init") && call.positional(0) == Some(value));
        if let Some(choice) = cpu_fallback(script, nccl, "gloo") {
            changes.make(choice, vec![replace(choice.range(), "$BACKEND")]);
        } else if starts_group || script.values.target(nccl).to_lowercase().contains("backend") {
            changes.make(nccl, vec![replace(nccl.range(), "$BACKEND")]);
        }
    }
    for call in
        calls_of(script, "init_process_group").into_iter().filter(|call| !script.path(*call).is_empty())
    {
        if call.argument(0, "backend").is_none() && !call.has_hidden_arguments() {
            // With no backend, CUDA also gets gloo for tensors on the host.
            changes.make(call, vec![add_first_argument(call, "$BACKEND if $DEVICE == \"hpu\" else None")]);
        }
        if let Some(device) = call.keyword("device_id") {
            let (before, after) = ("**({\"device_id\": ", "} if $DEVICE == \"cuda\" else {})");
            let edits = keep(device.parent(), before, device.range(), after);
            changes.make(device.parent(), edits);
        }
    }
}

fn report_backends<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    let backends =
        calls_of(script, "init_process_group").into_iter().filter_map(|call| call.argument(0, "backend"));
    let defaults = script.all("string").filter(|string| {
        string.literal() == Some("gloo")
            && string.parent().name() == "default"
            && script.values.target(*string).contains("backend")
    });
    for backend in backends.chain(defaults) {
        if let Some(name @ ("gloo" | "mpi")) = backend.literal() {
            let fix = "use \"hccl\" on a Gaudi; write \"nccl\" here and run `hpurun port` again to get the right backend on each device";
            report.warning(backend, format!("`{name}` does not support tensors that are on a Gaudi"), fix);
        }
    }
}

fn rewrite_device_ids<'a>(script: &Script<'a>, changes: &mut Changes<'_, 'a>) {
    let wrappers = calls_of(script, "DistributedDataParallel").into_iter();
    let of_ddp =
        wrappers.flat_map(|call| [call.argument(1, "device_ids"), call.argument(2, "output_device")]);
    let of_barriers = calls_of(script, "barrier").into_iter().map(|call| call.keyword("device_ids"));
    for ids in
        of_ddp.chain(of_barriers).flatten().filter(|ids| !ids.is("none") && !is_idle_elsewhere(script, *ids))
    {
        changes.make(ids, Binding::Conditional.extend(ids, "if $DEVICE == \"cuda\" else None"));
    }
}

fn report_ddp<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    for call in calls_of(script, "DistributedDataParallel") {
        if call.argument(1, "device_ids").is_some_and(|ids| is_idle_elsewhere(script, ids)) {
            let message = "on a Gaudi, DDP has no `device_ids` and so does not move its inputs to the card";
            report.note(call, message, "none needed, if the script moves each batch to the device itself");
        }
    }
    for (call, _) in
        script.imported_calls().filter(|(_, path)| within(path, "torch") && path.contains(".SyncBatchNorm"))
    {
        let message =
            "`SyncBatchNorm` does not work on a CPU, and standard PyTorch also rejects it on an HPU";
        report.warning(call, message, "test it on a Gaudi first, or use the ordinary BatchNorm there");
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{keeps, reports, rewrites};

    #[test]
    fn backends() {
        rewrites("args.dist_backend = 'nccl'", "args.dist_backend = BACKEND");
        rewrites(
            "p.add_argument('--dist-backend', default='nccl')",
            "p.add_argument('--dist-backend', default=BACKEND)",
        );
        rewrites("b = 'nccl' if torch.cuda.is_available() else 'gloo'", "b = BACKEND");
        rewrites("b = 'nccl' if dist.is_nccl_available() else 'gloo'", "b = BACKEND");
        rewrites("dist.new_group(backend=dist.Backend.NCCL)", "dist.new_group(backend=BACKEND)");
        rewrites(
            "dist.init_process_group(\n    rank=0,\n)",
            "dist.init_process_group(\n    BACKEND if DEVICE == \"hpu\" else None,\n    rank=0,\n)",
        );
        rewrites(
            "dist.init_process_group(\"nccl\", device_id=d)",
            "dist.init_process_group(BACKEND, **({\"device_id\": d} if DEVICE == \"cuda\" else {}))",
        );
        keeps("dist.init_process_group(**options)\ndist.new_group(backend='gloo')");
        reports("dist.init_process_group('gloo')", &["1 warning backend"]);
        reports("dist.init_process_group('cpu:gloo,cuda:nccl')", &["1 warning cuda-left"]);
    }

    #[test]
    fn ddp() {
        let import = "from torch.nn.parallel import DistributedDataParallel as DDP\n";
        rewrites(
            &format!("{import}DDP(m, [r], output_device=r)"),
            &format!(
                "{import}DDP(m, [r] if DEVICE == \"cuda\" else None, output_device=r if DEVICE == \"cuda\" else None)"
            ),
        );
        rewrites(
            &format!("{import}DDP(m, device_ids=[r] if gpu else None)"),
            &format!("{import}DDP(m, device_ids=([r] if gpu else None) if DEVICE == \"cuda\" else None)"),
        );
        keeps(&format!("{import}DDP(m, device_ids=None)"));
    }
}
