//! One rank's plan: its device, card, CPUs and variables, each with its reason.

mod binding;
mod device;
mod gaudi;
mod open_mpi;
mod slurm;

use std::fmt;
use std::path::PathBuf;

use hpurun_core::{Device, Error, Mode, Result, Topology, variables};
use hpurun_node::gaudi::{CARDS_PER_NODE, Generation};
use hpurun_node::verdicts::Verdict;
use hpurun_node::{Environment, Node, verdicts};
use serde::{Deserialize, Serialize};

pub use self::device::choose_device;
pub(crate) use self::gaudi::emulator_state;
use crate::launcher::slurm::Replaced;
use crate::{Job, Work, engine, script};

/// Where in a launch a rank stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub topology: Topology,
    /// What started the ranks. `None` for a plain run, which gets no rank variables.
    pub launcher: Option<String>,
    /// Whether that was not hpurun.
    pub foreign: bool,
    /// Whether it is a launcher that may have bound the rank to CPUs already.
    pub may_be_bound: bool,
    /// The node's index, and the number of nodes.
    pub node: Option<(u32, u32)>,
    /// The hosts of the ranks, if those are not this one.
    pub workers: Vec<String>,
    /// Where PyTorch's ranks meet.
    pub first_host: Option<String>,
    pub port: u16,
    /// On a worker, the network interface that leads to the launcher.
    pub interface: Option<String>,
    /// Names this attempt.
    pub id: String,
    pub attempt: u32,
    /// When the first attempt began, or the study that the run is part of, in seconds since 1970.
    pub first_start: f64,
    pub out: PathBuf,
}

/// A variable that hpurun sets, keeps or removes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    /// `None` removes it.
    pub value: Option<String>,
    pub why: String,
}

impl fmt::Display for Variable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&match &self.value {
            Some(value) => format!("{}={value}", self.name),
            None => format!("unset {}", self.name),
        })
    }
}

/// What one rank gets on its node. `--plan` prints this, and a supervisor starts its child from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankPlan {
    #[serde(flatten)]
    pub topology: Topology,
    pub node: String,
    pub device: Device,
    pub device_reason: String,
    /// The generation of its cards, real or emulated.
    pub generation: Option<Generation>,
    pub driver: Option<String>,
    /// The execution mode. A script on another device than an HPU has none.
    pub mode: Option<Mode>,
    pub mode_reason: String,
    /// The card that it is pinned to.
    pub module_id: Option<u32>,
    /// The CPUs that it is bound to.
    pub cpus: Option<Vec<usize>>,
    pub cpus_reason: String,
    pub variables: Vec<Variable>,
    /// What the user should know before it starts.
    pub warnings: Vec<Error>,
}

/// A plan that is being built.
struct PlanBuilder<'a> {
    job: &'a Job,
    place: &'a Place,
    node: &'a Node,
    environment: &'a Environment,
    plan: RankPlan,
}

impl RankPlan {
    /// Its card and CPUs, with the reason for those.
    pub fn resources(&self) -> String {
        let cpus = self.cpus.as_deref().map(|cpus| format!("CPUs {}", hpurun_node::format_cpu_list(cpus)));
        let card = self.module_id.map_or(String::new(), |module| format!("module {module}, "));
        format!("{card}{} ({})", cpus.as_deref().unwrap_or("no CPU binding"), self.cpus_reason)
    }

    pub(crate) fn new(job: &Job, place: &Place, node: &Node, environment: &Environment) -> Result<Self> {
        let (device, device_reason) =
            choose_device(job.device, job.allow_cuda, job.emulation.as_ref(), node, environment)?;
        let plan = Self {
            topology: place.topology,
            node: node.name.clone(),
            device,
            device_reason,
            generation: job.emulation.as_ref().map(|emulation| emulation.generation).or(node.generation()),
            driver: node.driver().map(str::to_owned),
            mode: None,
            mode_reason: String::new(),
            module_id: None,
            cpus: None,
            cpus_reason: String::new(),
            variables: Vec::new(),
            warnings: Vec::new(),
        };
        let mut builder = PlanBuilder { job, place, node, environment, plan };
        let replaced = Replaced::of(environment);
        builder.rank_variables(replaced);
        builder.slurm_variables(replaced);
        builder.choose_mode()?;
        let numa_nodes = match device {
            Device::Hpu => builder.migration_toolkit().and_then(|()| builder.assign_card())?,
            Device::Cuda => builder.check_gpus().map(|()| Vec::new())?,
            Device::Cpu => Vec::new(),
        };
        builder.bind(&numa_nodes);
        builder.runtime_variables();
        builder.open_mpi_variables();
        if job.check {
            builder.check_node()?;
        }
        Ok(builder.plan)
    }
}

impl Place {
    /// What `fit` tells its one process.
    fn as_first_of(&self, world_size: u32) -> Self {
        let local_size = world_size.min(CARDS_PER_NODE);
        Self {
            topology: Topology { world_size, local_size, ..Topology::ALONE },
            launcher: Some("fit".to_owned()),
            node: Some((0, world_size.div_ceil(local_size))),
            ..self.clone()
        }
    }
}

impl PlanBuilder<'_> {
    fn set(&mut self, name: &str, value: impl ToString, why: impl Into<String>) {
        self.plan.variables.push(Variable {
            name: name.to_owned(),
            value: Some(value.to_string()),
            why: why.into(),
        });
    }

    /// A value that the user set wins.
    fn default(&mut self, name: &str, value: impl ToString, why: impl Into<String>) {
        match self.environment.get(name) {
            Some(own) => self.set(name, own, "already set"),
            None => self.set(name, value, why),
        }
    }

    fn warn(&mut self, message: impl Into<String>, fix: impl Into<String>) {
        self.plan.warnings.push(Error::failed(message).fix(fix));
    }

    /// Why this rank's children may be ranks themselves, which must not all inherit one card or one share of CPUs.
    fn leaves_node_whole(&self) -> Option<&'static str> {
        if script::starts_ranks(&self.job.work) {
            Some("the program starts ranks of its own")
        } else {
            (self.place.topology.local_size == 1)
                .then_some("it is the node's only rank, and may start others")
        }
    }

    fn rank_variables(&mut self, replaced: Option<Replaced>) {
        let played = self.job.script.as_ref().and_then(|script| script.fit_ranks).filter(|&ranks| ranks > 0);
        let played = played.map(|ranks| self.place.as_first_of(ranks));
        let Place { topology, launcher: Some(launcher), node, first_host, port, id, .. } =
            played.as_ref().unwrap_or(self.place)
        else {
            return;
        };
        if self.job.training().is_some() {
            // The engine asks MPI, and sets them itself.
            return;
        }
        // Slurm sets none of these. Several ranks get those that the Gaudi bridge needs.
        let are_tasks = replaced.is_some_and(|replaced| !replaced.torchrun);
        if are_tasks && topology.world_size == 1 {
            return;
        }
        let why = format!("the place that {launcher} gave this rank");
        for (name, value) in topology.variables() {
            match name {
                // A task may start more ranks itself.
                "WORLD_SIZE" if are_tasks => self.default(name, value, &why),
                _ => self.set(name, value, &why),
            }
        }
        if let Some(host) = first_host {
            self.default("MASTER_ADDR", host, "rank 0's host");
        }
        self.default("MASTER_PORT", port, "a port on rank 0's host");
        if are_tasks || self.place.foreign && self.environment.get("TORCHELASTIC_RUN_ID").is_some() {
            return;
        }
        let script = self.job.script.clone().unwrap_or_default();
        let mut rest = vec![
            ("ROLE_NAME", "default".to_owned()),
            ("ROLE_RANK", topology.rank.to_string()),
            ("ROLE_WORLD_SIZE", topology.world_size.to_string()),
            ("TORCHELASTIC_RUN_ID", id.clone()),
            ("TORCHELASTIC_RESTART_COUNT", script.restart_count.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", script.max_restarts.to_string()),
            ("TORCHELASTIC_USE_AGENT_STORE", "False".to_owned()),
        ];
        if let Some((index, nodes)) = node {
            rest.extend([("GROUP_RANK", index.to_string()), ("GROUP_WORLD_SIZE", nodes.to_string())]);
        }
        for (name, value) in rest {
            self.set(name, value, "as under torchrun");
        }
    }

    fn bind(&mut self, numa_nodes: &[Option<u32>]) {
        let cpus = &self.node.cpus;
        let topology = self.place.topology;
        let unbound = (self.leaves_node_whole().or((!self.job.bind).then_some("--no-bind"))).or((self
            .place
            .may_be_bound
            && cpus.allowed() < cpus.in_container)
            .then_some("its launcher has bound it"));
        let threads = match unbound {
            Some(why) => {
                self.plan.cpus_reason = why.to_owned();
                binding::unbound_threads(cpus, topology.local_size as usize, self.place.may_be_bound)
            }
            None => {
                let share = binding::share(
                    cpus,
                    numa_nodes,
                    topology.local_rank as usize,
                    topology.local_size as usize,
                );
                if let Some(trouble) = share.trouble {
                    self.warn(trouble, "give the container more CPUs, or start fewer ranks; until then, measured speeds are not reliable");
                }
                (self.plan.cpus, self.plan.cpus_reason) = (share.cpus, share.why);
                share.threads
            }
        };
        if script::starts_ranks(&self.job.work) {
            return;
        }
        let own = self.environment.get("OMP_NUM_THREADS");
        if own.is_some() && own != self.environment.get(variables::CHOSEN_THREADS) {
            return self.default("OMP_NUM_THREADS", threads, "");
        }
        self.set("OMP_NUM_THREADS", threads, "one per core of the rank's share, within the CPU quota");
        self.set(variables::CHOSEN_THREADS, threads, "records that hpurun chose the number of threads");
    }

    fn runtime_variables(&mut self) {
        self.set(variables::RUN_DIR, self.place.out.display(), "the run folder");
        self.set(variables::ATTEMPT, self.place.attempt, "1, and one more for each retry in this run folder");
        self.default("PYTHONUNBUFFERED", 1, "so that a crash loses no output");
        match (&self.job.work, &self.job.interpreter) {
            (Work::Train { .. }, Some(python)) => {
                if let Some(path) = engine::library_path(python, self.environment) {
                    self.set("LD_LIBRARY_PATH", path.display(), "with the folder of the libpython to embed");
                }
            }
            (Work::Program(_), _) => {
                if let Some(path) = script::search_path(self.job.python.as_ref(), self.environment) {
                    self.set("PATH", path.display(), "with the chosen Python's folder first");
                }
            }
            _ => {}
        }
        let Topology { world_size, local_size, .. } = self.place.topology;
        let trains_on_cpu = self.job.training().is_some() && self.plan.device == Device::Cpu;
        if trains_on_cpu && world_size > 1 && local_size == world_size {
            self.default("GLOO_SOCKET_IFNAME", "lo", "all ranks are on this node");
        }
        // In eager mode, `import torch` alone loads Intel's bridge, which patches torch and takes SIGINT.
        let why =
            format!("the device is {}, so `import torch` must not load the Gaudi bridge", self.plan.device);
        match (self.plan.device, self.job.training(), self.job.device) {
            (Device::Hpu, ..) | (_, None, None) => {}
            (_, Some(_), _) => self.set("PT_HPU_AUTOLOAD", 0, why),
            (_, None, Some(_)) => self.default("PT_HPU_AUTOLOAD", 0, why),
        }
    }

    fn check_node(&mut self) -> Result<()> {
        let mut lines = Vec::new();
        if self.plan.device == Device::Hpu && self.job.emulation.is_none() {
            // A program may bring a Python of its own.
            let python = self
                .job
                .interpreter
                .as_ref()
                .filter(|python| python.bridge.is_some() || !matches!(self.job.work, Work::Program(_)));
            lines = verdicts::before_training(self.node, python);
        }
        if self.job.training().is_none() {
            lines.push(verdicts::shared_memory(self.node));
        }
        lines.sort_by_key(|line| std::cmp::Reverse(line.verdict));
        for line in lines {
            let fix = line.fix.unwrap_or_default();
            match line.verdict {
                // Intel's tolerance varies with the release, so only a trial on the card can tell.
                Verdict::Fail if line.rule == "driver" => self.warn(line.message, fix),
                Verdict::Fail => {
                    return Err(Error::failed(line.message).fix(fix + "; to start anyway, pass --no-check"));
                }
                Verdict::Warn => self.warn(line.message, fix),
                Verdict::Pass | Verdict::Skip => {}
            }
        }
        Ok(())
    }
}
