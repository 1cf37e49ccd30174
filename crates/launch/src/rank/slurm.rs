//! Slurm's variables for a rank that Slurm did not start.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use hpurun_core::{Error, Result, Topology, slurm_counts, variables};
use hpurun_node::Environment;
use tempfile::TempDir;

use super::{PlanBuilder, RankPlan, Variable};
use crate::launcher::slurm::{Replaced, Step};

/// Start-up code often asks scontrol for the first node.
const SCONTROL: &str = r#"#!/bin/sh
case "$1 $2" in
  "show hostname" | "show hostnames") echo "${3:-$SLURM_JOB_NODELIST}" | tr , '\n' ;;
  *) echo "scontrol: this job runs without Slurm, so only \`show hostnames\` works" >&2; exit 1 ;;
esac
"#;

impl PlanBuilder<'_> {
    pub(super) fn slurm_variables(&mut self, replaced: Option<Replaced>) {
        if self.place.foreign || replaced.is_none() && self.environment.get("SLURM_PROCID").is_none() {
            return;
        }
        let uid = self.environment.get("JOB_UID").and_then(|uid| u32::from_str_radix(uid.get(..7)?, 16).ok());
        if let Some(number) = uid {
            self.default("SLURM_JOB_ID", number, "a number from the job's UID");
            self.default("SLURM_JOBID", number, "likewise");
        }
        if let Some(replaced) = replaced {
            self.node_variables();
            if let Some(step) = replaced.step {
                self.step_variables(step);
            }
            let (name, why) = (variables::REPLACES.into(), "it describes only this launch".into());
            self.plan.variables.push(Variable { name, value: None, why });
        } else if self.place.launcher.is_some() {
            // A batch script says that it is task 0. Its ranks must not all believe that.
            let Topology { rank, world_size, local_rank, .. } = self.place.topology;
            let node = self.place.node.map_or(0, |(index, _)| index);
            for (name, value) in
                [("PROCID", rank), ("LOCALID", local_rank), ("NODEID", node), ("NTASKS", world_size)]
            {
                self.set(&format!("SLURM_{name}"), value, "as under srun");
            }
        }
    }

    /// Those that no manifest can hold. A job with a script has them already.
    fn node_variables(&mut self) {
        for name in ["SLURM_JOB_NODELIST", "SLURM_NODELIST"] {
            self.default(name, self.node_list(self.job_nodes()), "the host of each node of the sbatch file");
        }
        self.set("SLURMD_NODENAME", self.own_host(), "this Pod");
    }

    /// The sbatch file's nodes are kept, however its cards are grouped now, so that all of its arithmetic holds.
    fn step_variables(&mut self, step: Step) {
        let Topology { rank, world_size, .. } = self.place.topology;
        let tasks = step.tasks.unwrap_or(world_size).clamp(1, world_size);
        let nodes = step.nodes.unwrap_or(self.job_nodes()).clamp(1, tasks);
        let task = rank * tasks / world_size;
        let counts: Vec<u32> =
            (0..nodes).map(|node| tasks / nodes + u32::from(node < tasks % nodes)).collect();
        let (mut node, mut local) = (0, task);
        while local >= counts[node] {
            local -= counts[node];
            node += 1;
        }
        let list =
            |first: u32, length| Vec::from_iter((first..first + length).map(|n| n.to_string())).join(",");
        let gpus = match (self.count("SLURM_GPUS_PER_TASK"), self.count("SLURM_NTASKS_PER_GPU")) {
            (Some(each @ 1..), _) => Some(list(local * each, each)),
            (_, Some(sharing @ 1..)) => Some(list(local / sharing, 1)),
            _ => self.environment.get("SLURM_JOB_GPUS").map(Into::into),
        };
        let first_host = self.place.first_host.clone().unwrap_or_default();
        // With SLURM_STEP_ID, Open MPI 4 aborts a process that mpirun did not start, as soon as it imports mpi4py.
        let is_alone = world_size == 1 && self.place.workers.is_empty();
        let values = [
            ("PROCID", task.to_string()),
            ("LOCALID", local.to_string()),
            ("NODEID", node.to_string()),
            ("GTIDS", list(task - local, counts[node])),
            ("NTASKS NPROCS STEP_NUM_TASKS", tasks.to_string()),
            ("NNODES STEP_NUM_NODES", nodes.to_string()),
            ("TASKS_PER_NODE STEP_TASKS_PER_NODE", slurm_counts(&counts)),
            (if is_alone { "STEPID" } else { "STEP_ID STEPID" }, step.id.to_string()),
            ("STEP_NODELIST", self.node_list(nodes)),
            ("LAUNCH_NODE_IPADDR SRUN_COMM_HOST", first_host),
        ];
        for (names, value) in values.into_iter().chain(gpus.map(|gpus| ("STEP_GPUS", gpus))) {
            names.split(' ').for_each(|name| self.set(&format!("SLURM_{name}"), &value, "as under srun"));
        }
    }

    fn count(&self, name: &str) -> Option<u32> {
        self.environment.get(name)?.rsplit(':').next()?.parse::<u16>().ok().map(u32::from)
    }

    fn job_nodes(&self) -> u32 {
        self.count("SLURM_JOB_NUM_NODES").unwrap_or(1)
    }

    fn node_list(&self, nodes: u32) -> String {
        let workers = &self.place.workers;
        let host =
            |node| workers.get(node * workers.len() / nodes as usize).map_or("127.0.0.1", String::as_str);
        Vec::from_iter((0..nodes as usize).map(host)).join(",")
    }

    fn own_host(&self) -> String {
        let worker = self.place.node.and_then(|(index, _)| self.place.workers.get(index as usize));
        worker.unwrap_or(&self.node.name).clone()
    }
}

impl RankPlan {
    /// In a job that was converted from an sbatch file, puts a stand-in for scontrol on the rank's `PATH`, for as
    /// long as the result is kept.
    pub(crate) fn provide_scontrol(&mut self, environment: &Environment) -> Result<Option<TempDir>> {
        if environment.get(variables::REPLACES).is_none() {
            return Ok(None);
        }
        let write = || {
            let parent = environment.get("TMPDIR").unwrap_or("/tmp");
            let folder = tempfile::Builder::new().prefix("hpurun-slurm-").tempdir_in(parent)?;
            let path = folder.path().join("scontrol");
            std::fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o700)
                .open(path)?
                .write_all(SCONTROL.as_bytes())?;
            Ok::<_, std::io::Error>(folder)
        };
        let folder = match write() {
            Ok(folder) => folder,
            Err(error) => {
                let error =
                    Error::failed(format!("the program cannot call `scontrol show hostnames`: {error}"));
                self.warnings.push(error.fix("set TMPDIR to a folder that you can write to"));
                return Ok(None);
            }
        };
        let planned = self.variables.extract_if(.., |variable| variable.name == "PATH").last();
        let rest = planned.and_then(|variable| variable.value).or(environment.get("PATH").map(Into::into));
        let value =
            Some(format!("{}:{}", folder.path().display(), rest.as_deref().unwrap_or("/usr/bin:/bin")));
        self.variables.push(Variable {
            name: "PATH".into(),
            value,
            why: "with a stand-in for scontrol".into(),
        });
        Ok(Some(folder))
    }
}
