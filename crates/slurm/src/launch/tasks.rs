//! Reads srun and mpirun, which start copies of any program.

use hpurun_shell::{Arg, Call, Tool};

use super::Launch;
use super::ranks::{Ranks, amount, product};
use crate::allocation::Allocation;
use crate::values;

impl Launch {
    pub(super) fn read_tasks(&mut self, call: &Call, allocation: &Allocation) {
        let srun = call.tool == Tool::Srun;
        self.report_options(call, if srun { "srun" } else { "mpirun" });
        let (total, per_node, nodes): (&[_], &[_], &[_]) = match srun {
            true => (&["n", "ntasks"], &["ntasks-per-node", "tasks-per-node"], &["N", "nodes"]),
            false => (&["n", "np", "c"], &["N", "npernode", "ppn", "perhost"], &[]),
        };
        let gres = call
            .value(&["gres"])
            .and_then(|gres| values::resource(&gres.text))
            .filter(|gres| gres.name == "gpu");
        self.gpus = call
            .value(&["gpus-per-task", "gpus-per-node"])
            .and_then(Arg::count)
            .or(gres.map(|gres| gres.count));
        let amount = |arg| amount(arg, allocation);
        let per_node = call
            .value(per_node)
            .map(amount)
            .or(call.mapped_per_node().or(call.has(&["pernode"]).then_some(1)).map(Ranks::Count));
        self.ranks = match (call.value(total), per_node, call.value(nodes).map(amount)) {
            (Some(total), ..) => amount(total),
            (_, None, None) => Ranks::Count(allocation.tasks),
            (_, per_node, nodes) => product(
                per_node.unwrap_or(Ranks::Count(allocation.tasks.div_ceil(allocation.nodes))),
                nodes.unwrap_or(Ranks::Count(allocation.nodes)),
            ),
        };
        if self.ranks == Ranks::Count(1) {
            self.ranks = Ranks::Single;
        } else if allocation.resized && matches!(self.ranks, Ranks::Count(count) if count != allocation.tasks)
        {
            self.ranks = Ranks::Count(allocation.cards.max(1));
        }
        let export = if srun { "export" } else { "x" };
        for value in call.flags.iter().filter(|flag| flag.name == export).flat_map(|flag| &flag.values) {
            match value.known().filter(|_| srun) {
                Some(list) => self
                    .variables
                    .extend(list.split(',').filter(|entry| entry.contains('=')).map(Arg::literal)),
                None if srun => self
                    .warnings
                    .push(("srun's --export is dropped".into(), "export the variables in the script")),
                None => self.variables.extend(value.text.contains('=').then(|| value.clone())),
            }
        }
    }
}
