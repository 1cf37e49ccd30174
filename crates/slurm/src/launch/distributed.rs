//! Reads torchrun, accelerate and deepspeed, which start one rank for each GPU.

use hpurun_core::counted;
use hpurun_shell::{Arg, Call, Tool, listed};

use super::ranks::{Ranks, amount, included, list_length, product};
use super::{Launch, Parsed, Place};

/// Options that say how many ranks there are, or how they connect. hpurun decides all of that.
const REPLACED: &str = "nproc nproc-per-node nnodes num-processes num-machines num-gpus num-accelerators num-nodes \
    world-size node-rank machine-rank master-addr master-port main-process-ip main-process-port rdzv-id rdzv-backend \
    rdzv-endpoint rdzv-conf standalone max-restarts monitor-interval role tee t multi-gpu same-network use-env use-mpi \
    no-local-rank m module no-python mixed-precision hostfile H launcher gpu-ids i include";

/// Whether an argument is one that only a launcher would get.
pub(super) fn is_option(arg: &str) -> bool {
    let name = arg.trim_start_matches('-').split('=').next().unwrap_or_default().replace('_', "-");
    name == "m" || name.contains(['-']) && listed(REPLACED, &name) || listed("nnodes standalone", &name)
}

impl Launch {
    /// torchrun or a similar launcher, which srun may have started once on each node.
    pub(super) fn read_distributed(mut self, call: &Call, place: &Place) -> Parsed {
        let Some(script) = call.rest.first() else { return Parsed::Other };
        let allocation = place.allocation;
        let amount = |arg: &Arg| amount(arg, allocation);
        let copies = match (&self.ranks, &place.copies) {
            (Ranks::Single, Ranks::Single) => Ranks::Count(1),
            (Ranks::Single, copies) | (copies, _) => copies.clone(),
        };
        let named = call.value(&["gpu-ids"]).and_then(Arg::known).and_then(list_length);
        let chosen = named.or(place.visible).or(self.srun.as_ref().and_then(|srun| srun.gpus));
        let chosen = chosen.or(allocation.gpus_per_task.filter(|_| self.srun.is_some()));
        let here = allocation.cards_per_node().min(chosen.unwrap_or(u32::MAX)).max(1);
        let all_here = Ranks::Count(here);
        let per_node = call.per_node().map(|value| {
            if ["gpu", "auto"].contains(&value.text.as_str()) { all_here.clone() } else { amount(&value) }
        });
        let nodes = call.nodes().map(|value| match (amount(value), &copies) {
            // A range takes as many as come.
            (Ranks::Count(most), Ranks::Count(copies)) if value.count().is_none() => {
                Ranks::Count(most.min(*copies))
            }
            (nodes, _) => nodes,
        });
        let of_several = nodes.as_ref().is_some_and(|nodes| *nodes != Ranks::Count(1));
        if of_several && allocation.nodes > 1 && copies == Ranks::Count(1) && is_one_per_node(call, place) {
            return Parsed::Unsupported(
                "this starts the ranks of only one node, but hpurun starts all nodes together".into(),
                "write it once, as `srun --ntasks-per-node=1 LAUNCHER ...`, without a loop over the nodes",
            );
        }
        // These two reach the other nodes themselves.
        let has_hosts = call.has(&["H", "hostfile"]);
        let is_told = nodes.is_some() || !call.has(&["config-file"]);
        if let (Ranks::Count(copies), Ranks::Count(told)) =
            (&copies, nodes.as_ref().unwrap_or(&Ranks::Count(1)))
            && copies != told
            && is_told
            && !(allocation.resized || has_hosts || call.tool == Tool::Deepspeed && *copies == 1)
        {
            let message = format!(
                "{} is started {} and told of {}, so under Slurm its ranks would not form the one group that they form here",
                call.tool.name(),
                counted(*copies, "time"),
                counted(*told, "node")
            );
            self.warnings.push((
                message,
                "check the number of ranks; start the launcher once on each node, and tell it their number",
            ));
        }
        let nodes = nodes.unwrap_or(if has_hosts { Ranks::Count(allocation.nodes) } else { copies.clone() });
        let (ranks, local_rank) = match call.tool {
            Tool::Accelerate => (call.total().map_or(product(all_here, copies), amount), None),
            Tool::Deepspeed => {
                let ranks = match call.value(&["i", "include"]) {
                    Some(hosts) => included(hosts, here),
                    None => product(per_node.unwrap_or(all_here), nodes),
                };
                (ranks, (!call.has(&["no-local-rank"])).then_some("--local_rank"))
            }
            Tool::GaudiSpawn if has_hosts => (product(all_here, nodes), None),
            _ => {
                let passes_rank = call.tool == Tool::TorchLaunch && !call.has(&["use-env"]);
                (product(per_node.unwrap_or(Ranks::Count(1)), nodes), passes_rank.then_some("--local-rank"))
            }
        };
        // With this option, gaudi_spawn.py only chooses the launcher.
        let own = if call.tool == Tool::GaudiSpawn { " use-deepspeed" } else { "" };
        self.report_options(call, &format!("{REPLACED}{own}"));
        if let Some(restarts) = call.value(&["max-restarts"]).filter(|restarts| restarts.text != "0") {
            if restarts.known().is_some() && restarts.count().is_none() {
                return Parsed::Unsupported(
                    format!("`{}` is not a number of restarts", restarts.text),
                    "write a number",
                );
            }
            self.options.extend([Arg::literal("--restarts"), restarts.clone()]);
        }
        if call.has(&["config-file"]) && !call.has(&["num-processes"]) {
            let message = "the config file is not read, so each card gets one rank".into();
            self.warnings.push((message, "pass --num_processes if the file has another number"));
        }
        self.ranks = if allocation.resized && matches!(ranks, Ranks::Count(_)) {
            Ranks::Count(allocation.cards.max(1))
        } else {
            ranks
        };
        // These start a single process as a plain one.
        self.as_torchrun =
            self.ranks != Ranks::Count(1) || !matches!(call.tool, Tool::Accelerate | Tool::GaudiSpawn);
        let precision = call.value(&["mixed-precision"]);
        self.variables.extend(precision.map(|value| value.spliced(&[(0..0, "ACCELERATE_MIXED_PRECISION=")])));
        if script.is_anything() {
            let message = format!(
                "{} is known only at run time, and is taken to be the program, with no options of {}",
                script.text,
                call.tool.name()
            );
            self.warnings.push((message, "if it holds such options, write them on this line"));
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
