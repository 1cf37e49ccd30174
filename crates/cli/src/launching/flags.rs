//! The flags that mean the same in every command that starts ranks.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum, value_parser};
use hpurun_core::{Device, Error, Mode, Result, parse_duration, parse_time_limit, variables};
use hpurun_launch::{Emulation, FolderRequest, Job, Placement, RankCount, Work};
use hpurun_node::Environment;
use hpurun_node::gaudi::{Generation, Release};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DeviceChoice {
    Auto,
    Hpu,
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ModeChoice {
    Auto,
    Lazy,
    Eager,
    Compile,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Ranks")]
pub struct RankFlags {
    /// Ranks to start, one a card [default: 1, or every slot of an MPIJob]
    #[arg(short = 'n', long, value_name = "N")]
    pub ranks: Option<u32>,

    /// Ranks to start on each node, as with torchrun
    #[arg(long, alias = "nproc_per_node", value_name = "N", conflicts_with = "ranks")]
    pub nproc_per_node: Option<u32>,

    /// Start the ranks on these hosts [default: an MPIJob's own hostfile]
    #[arg(long, value_name = "FILE", env = variables::HOSTFILE)]
    pub hostfile: Option<PathBuf>,

    /// How long those hosts may take to answer
    #[arg(long, value_name = "TIME", env = variables::WAIT_FOR_WORKERS, default_value = "10m", value_parser = parse_duration)]
    pub wait_for_workers: Duration,

    /// The Python to use [default: the active environment's, the one beside hpurun, or PATH's]
    #[arg(long, value_name = "PATH", env = variables::PYTHON)]
    pub python: Option<PathBuf>,
}

impl RankFlags {
    pub fn count(&self) -> RankCount {
        (self.ranks.map(RankCount::Total).or(self.nproc_per_node.map(RankCount::PerNode))).unwrap_or_default()
    }

    pub fn placement(&self, count: RankCount, environment: &Environment) -> Result<Placement> {
        Placement::resolve(count, self.hostfile.as_deref(), self.wait_for_workers, environment)
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// What computes; auto takes Gaudi cards, then GPUs, then the CPU, and says which
    #[arg(long, env = variables::DEVICE, default_value = "auto", ignore_case = true)]
    pub device: DeviceChoice,

    /// How operations run; auto is lazy on first-generation cards and before release 1.21, otherwise eager
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub mode: ModeChoice,

    /// Rehearse on an HPU that is emulated on the CPU
    #[arg(long)]
    pub emulate_hpu: bool,

    /// The card to emulate
    #[arg(long, value_name = "CARD", default_value = "gaudi", requires = "emulate_hpu", ignore_case = true)]
    pub emulate_generation: Generation,

    /// The release of the Gaudi software to emulate
    #[arg(long, value_name = "RELEASE", default_value = "1.21", requires = "emulate_hpu")]
    pub emulate_release: Release,

    /// Emulated cards on a node [default: 8, or one a rank if that is more]
    #[arg(long, value_name = "N", requires = "emulate_hpu", value_parser = value_parser!(u32).range(1..=64))]
    pub emulate_cards: Option<u32>,
}

impl DeviceFlags {
    /// A job with these flags, which has no Python and no grace period yet.
    pub fn job(&self, command: &str, work: Work) -> Result<Job> {
        let device = match self.device {
            DeviceChoice::Auto => None,
            DeviceChoice::Hpu => Some(Device::Hpu),
            DeviceChoice::Cuda => Some(Device::Cuda),
            DeviceChoice::Cpu => Some(Device::Cpu),
        };
        if let (true, Some(other @ (Device::Cpu | Device::Cuda))) = (self.emulate_hpu, device) {
            return Err(Error::usage(format!("--emulate-hpu contradicts --device {other}"))
                .fix("leave one of them out"));
        }
        let emulation = Emulation {
            generation: self.emulate_generation,
            release: self.emulate_release,
            cards: self.emulate_cards,
        };
        Ok(Job {
            device,
            mode: match self.mode {
                ModeChoice::Auto => None,
                ModeChoice::Lazy => Some(Mode::Lazy),
                ModeChoice::Eager => Some(Mode::Eager),
                ModeChoice::Compile => Some(Mode::Compile),
            },
            emulation: self.emulate_hpu.then_some(emulation),
            ..Job::new(command, work)
        })
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "The run")]
pub struct RunFlags {
    /// The run folder, for logs, results and checkpoints [default: a new one in hpurun-runs/]
    #[arg(long, value_name = "DIR", env = variables::OUT)]
    pub out: Option<PathBuf>,

    /// Carry on in the run folder; an empty one starts afresh
    #[arg(long, env = variables::RESUME, value_parser = BoolishValueParser::new())]
    pub resume: bool,

    /// How long ranks have to save and end after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", env = variables::GRACE, default_value = "25s", value_parser = parse_duration)]
    pub grace: Duration,

    /// Do not bind ranks to CPUs
    #[arg(long)]
    pub no_bind: bool,

    /// Start even if the node fails the quick checks
    #[arg(long)]
    pub no_check: bool,

    /// Print what would run, with each variable and its reason, and stop
    #[arg(long)]
    pub plan: bool,

    /// Print the plan or the result as JSON; a script's stdout then goes to stderr
    #[arg(long)]
    pub json: bool,
}

impl RunFlags {
    pub fn apply(&self, job: Job) -> Result<Job> {
        if self.resume && self.out.is_none() {
            return Err(
                Error::usage("--resume needs to know which run").fix("add --out with that run's folder")
            );
        }
        let requested_time = requested_time()?;
        Ok(Job { grace: self.grace, requested_time, bind: !self.no_bind, check: !self.no_check, ..job })
    }

    pub fn folder(&self) -> FolderRequest {
        FolderRequest { out: self.out.clone(), resume: self.resume }
    }
}

/// A Pod cannot read its own deadline, so its manifest repeats it.
fn requested_time() -> Result<Option<Duration>> {
    let Some(text) = std::env::var(variables::TIME_LIMIT).ok().filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    parse_time_limit(&text).map(Some).map_err(|why| {
        Error::usage(format!("HPURUN_TIME_LIMIT: {why}")).fix("set it to the job's time limit, or unset it")
    })
}
