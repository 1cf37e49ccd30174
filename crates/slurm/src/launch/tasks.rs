//! Reads srun and mpirun, which start copies of any program.

use hpurun_shell::{Arg, Call, Tool};

use super::ranks::{Ranks, amount, product};
use super::{Launch, Srun};
use crate::allocation::Allocation;
use crate::values;

/// Options that say how many tasks there are, or where they run. hpurun decides all of that.
const SRUN_REPLACED: &str = "n N c ntasks nodes ntasks-per-node tasks-per-node tasks export mpi cpus-per-task cpu-bind \
    gpu-bind mem-bind accel-bind distribution m hint gres gpus G gpus-per-task gpus-per-node mem l label u \
    unbuffered K kill-on-bad-exit W wait jobid exact exclusive overlap v verbose J job-name";
const MPIRUN_REPLACED: &str = "n np N c npernode ppn perhost pernode hostfile machinefile H host launcher allow-run-as-root \
    oversubscribe bind-to map-by rank-by report-bindings display-map tag-output merge-stderr-to-stdout prefix mca x v verbose";

impl Launch {
    pub(super) fn read_tasks(&mut self, call: &Call, allocation: &Allocation) {
        let srun = call.tool == Tool::Srun;
        self.report_options(call, if srun { SRUN_REPLACED } else { MPIRUN_REPLACED });
        let amount = |arg: &Arg| amount(arg, allocation);
        let nodes = call.nodes().map(amount);
        let mut tasks = match (call.total(), call.per_node().as_ref().map(amount), nodes.clone()) {
            (Some(total), ..) => amount(total),
            (_, None, None) => Ranks::Count(allocation.tasks),
            (_, per_node, nodes) => product(
                per_node.unwrap_or(Ranks::Count(allocation.tasks.div_ceil(allocation.nodes))),
                nodes.unwrap_or(Ranks::Count(allocation.nodes)),
            ),
        };
        if let Ranks::Count(count) = tasks
            && count != allocation.tasks
        {
            if srun && call.total().is_none() && allocation.states_tasks && !allocation.resized {
                let message = format!(
                    "this is read as {}, but Slurm 22.05 would start the header's {}",
                    hpurun_core::counted(count, "task"),
                    allocation.tasks
                );
                self.warnings.push((message, "give srun its number of tasks with --ntasks"));
            } else if allocation.resized && count > 1 {
                tasks = Ranks::Count(allocation.cards.max(1));
            }
        }
        let single = |ranks| if ranks == Ranks::Count(1) { Ranks::Single } else { ranks };
        self.ranks = single(product(std::mem::take(&mut self.ranks), tasks.clone()));
        if srun {
            let gres = call.value(&["gres"]).and_then(|gres| values::resource(&gres.text));
            let gpus = (call.value(&["gpus-per-task", "gpus-per-node"]).and_then(Arg::count))
                .or(gres.filter(|gres| gres.name == "gpu").map(|gres| gres.count));
            self.srun = Some(Srun {
                tasks: single(tasks),
                nodes: nodes.filter(|_| !allocation.resized),
                gpus,
                labels_lines: call.has(&["l", "label"]),
            });
            for (names, variable) in
                [(["c", "cpus-per-task"], "SLURM_CPUS_PER_TASK="), (["J", "job-name"], "SLURM_JOB_NAME=")]
            {
                self.variables.extend(call.value(&names).map(|value| value.spliced(&[(0..0, variable)])));
            }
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
