//! Reads torchrun, accelerate and deepspeed, which start one rank for each GPU.

use hpurun_shell::{Arg, Call, Tool};

use super::ranks::{Ranks, amount, included, list_length, product};
use super::{Launch, Parsed, Place, USE_ONE_LAUNCHER};

impl Launch {
    /// torchrun or a similar launcher, which srun may have started once on each node.
    pub(super) fn read_distributed(mut self, call: &Call, place: &Place) -> Parsed {
        let Some(script) = call.rest.first() else { return Parsed::Other };
        let allocation = place.allocation;
        let amount = |arg| amount(arg, allocation);
        let copies = match (&self.ranks, &place.copies) {
            (Ranks::Single, Ranks::Single) => Ranks::Count(1),
            (Ranks::Single, copies) | (copies, _) => copies.clone(),
        };
        let listed = call.value(&["gpu-ids"]).and_then(Arg::known).and_then(list_length);
        let chosen = listed.or(place.visible).or(self.gpus);
        let here = allocation.cards_per_node().min(chosen.unwrap_or(u32::MAX)).max(1);
        let all_here = Ranks::Count(here);
        let per_node = |names: &[&str]| {
            call.value(names).map(|value| {
                if ["gpu", "auto"].contains(&value.text.as_str()) { all_here.clone() } else { amount(value) }
            })
        };
        let nodes = |names: &[&str]| {
            let value = call.value(names)?;
            let most = value.known().and_then(|range| range.rsplit(':').next()?.parse::<u32>().ok());
            Some(most.map_or_else(|| amount(value), |most| Ranks::Count(most.min(allocation.nodes))))
        };
        let of_several =
            nodes(&["nnodes", "num-machines", "num-nodes"]).is_some_and(|nodes| nodes != Ranks::Count(1));
        if of_several && allocation.nodes > 1 && copies == Ranks::Count(1) && is_one_per_node(call, place) {
            return Parsed::Unsupported(
                "this starts the ranks of only one node, but hpurun starts all nodes together",
                "write it once, as `srun --ntasks-per-node=1 LAUNCHER ...`, without a loop over the nodes",
            );
        }
        let (name, ranks, local_rank) = match call.tool {
            Tool::Accelerate => (
                "accelerate",
                call.value(&["num-processes"]).map_or(product(all_here.clone(), copies), amount),
                None,
            ),
            Tool::Deepspeed => {
                let all_nodes =
                    if call.has(&["H", "hostfile"]) { Ranks::Count(allocation.nodes) } else { copies };
                let ranks = match call.value(&["i", "include"]) {
                    Some(hosts) => included(hosts, here),
                    None => product(
                        per_node(&["num-gpus"]).unwrap_or(all_here.clone()),
                        nodes(&["num-nodes"]).unwrap_or(all_nodes),
                    ),
                };
                ("deepspeed", ranks, (!call.has(&["no-local-rank"])).then_some("--local_rank"))
            }
            _ => {
                let ranks = product(
                    per_node(&["nproc-per-node", "nproc"]).unwrap_or(Ranks::Count(1)),
                    nodes(&["nnodes"]).unwrap_or(copies),
                );
                let passes_rank = call.tool == Tool::TorchLaunch && !call.has(&["use-env"]);
                ("torchrun", ranks, passes_rank.then_some("--local-rank"))
            }
        };
        self.report_options(call, name);
        if call.has(&["config-file"]) && !call.has(&["num-processes"]) {
            let message = "the config file is not read, so each card gets one rank".into();
            self.warnings.push((message, "pass --num_processes if the file has another number"));
        }
        self.ranks = if allocation.resized && matches!(ranks, Ranks::Count(_)) {
            Ranks::Count(allocation.cards.max(1))
        } else {
            ranks
        };
        match call.value(&["mixed-precision"]).map(Arg::known) {
            Some(Some(precision)) => {
                self.variables.push(Arg::literal(&format!("ACCELERATE_MIXED_PRECISION={precision}")))
            }
            Some(None) => self.warnings.push((
                "accelerate's --mixed_precision is dropped".into(),
                "export ACCELERATE_MIXED_PRECISION",
            )),
            None => {}
        }
        if script.text.starts_with('$') && call.rest.get(1).is_some_and(|next| next.text.ends_with(".py")) {
            let reason = "the launcher's options are in a variable whose value is known only at run time";
            return Parsed::Unsupported(reason, USE_ONE_LAUNCHER);
        }
        let module = if call.has(&["m", "module"]) { "-m " } else { "" };
        let python = if call.has(&["no-python"]) { "" } else { "python3 " };
        match local_rank {
            // These launchers pass the local rank as an argument, and each rank has its own.
            Some(option) => self.of(
                &["bash", "-c", &format!(r#"exec {python}{module}"$0" {option}="$LOCAL_RANK" "$@""#)],
                call.rest,
            ),
            None if !module.is_empty() => self.of(&["-m"], call.rest),
            None if python.is_empty() || script.text.ends_with(".py") => self.of(&[], call.rest),
            None => self.of(&["python3"], call.rest),
        }
    }
}

/// Whether the script itself starts this launcher for each node.
fn is_one_per_node(call: &Call, place: &Place) -> bool {
    match call.value(&["node-rank", "machine-rank"]).map(Arg::count) {
        Some(Some(rank)) => rank > 0,
        Some(None) => place.repeated,
        None => place.repeated && place.background,
    }
}
