//! `check` and `worker`, and the flags of every command that starts ranks.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ValueEnum, value_parser};
use hpurun_core::{Device, Mode, parse_duration, variables};
use hpurun_node::gaudi::{Generation, Release};
use macro_rules_attribute::apply;

use crate::flags::flags;

/// How many ranks to start, and where.
#[apply(flags)]
#[command(next_help_heading = "Ranks")]
pub struct RankFlags {
    /// The number of ranks, one per card [default: 1, or every slot of an MPIJob]
    #[arg(short = 'n', long, value_name = "N")]
    pub ranks: Option<u32>,

    /// The number of ranks on each node, as in torchrun
    #[arg(long, alias = "nproc_per_node", value_name = "N", conflicts_with = "ranks")]
    pub nproc_per_node: Option<u32>,

    #[command(flatten)]
    pub hosts: HostFlags,
}

/// How many ranks were asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RankCount {
    /// No number was given.
    #[default]
    Unstated,
    /// `-n`.
    Total(u32),
    /// `--nproc-per-node`.
    PerNode(u32),
}

impl RankCount {
    /// In a job of this many nodes.
    pub fn total(self, nodes: u32) -> Option<u32> {
        match self {
            Self::Unstated => None,
            Self::Total(ranks) => Some(ranks),
            Self::PerNode(ranks) => Some(ranks.saturating_mul(nodes)),
        }
    }
}

impl RankFlags {
    /// `-n`, on these hosts.
    pub fn total(ranks: u32, hosts: HostFlags) -> Self {
        Self { ranks: Some(ranks), nproc_per_node: None, hosts }
    }

    /// From `-n` or `--nproc-per-node`.
    pub fn count(&self) -> RankCount {
        (self.ranks.map(RankCount::Total).or(self.nproc_per_node.map(RankCount::PerNode))).unwrap_or_default()
    }
}

/// Where ranks run, and in which Python.
#[apply(flags)]
#[command(next_help_heading = "Ranks")]
pub struct HostFlags {
    /// Start the ranks on these hosts [default: an MPIJob's own hostfile]
    #[arg(long, value_name = "FILE", env = variables::HOSTFILE)]
    pub hostfile: Option<PathBuf>,

    /// How long to wait for those hosts to answer [default: 10m]
    #[arg(long, value_name = "TIME", env = variables::WAIT_FOR_WORKERS, value_parser = parse_duration)]
    pub wait_for_workers: Option<Duration>,

    #[command(flatten)]
    pub python: PythonFlag,
}

impl HostFlags {
    /// `--wait-for-workers`, or its default.
    pub fn worker_timeout(&self) -> Duration {
        self.wait_for_workers.unwrap_or(Duration::from_secs(600))
    }
}

/// The interpreter.
#[apply(flags)]
#[command(next_help_heading = "Ranks")]
pub struct PythonFlag {
    /// The Python to use [default: the active environment's, the one next to hpurun, or the one on PATH]
    #[arg(long = "python", value_name = "PATH", env = variables::PYTHON)]
    pub path: Option<PathBuf>,

    /// Install this file's packages over that Python's own, once, in a virtual environment that keeps its torch
    #[arg(long, value_name = "FILE")]
    pub requirements: Option<PathBuf>,
}

/// The values of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DeviceChoice {
    Auto,
    Hpu,
    Cuda,
    Cpu,
}

/// The values of `--mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ModeChoice {
    Auto,
    Lazy,
    Eager,
    Compile,
}

const DEVICES: [(DeviceChoice, Device); 3] =
    [(DeviceChoice::Hpu, Device::Hpu), (DeviceChoice::Cuda, Device::Cuda), (DeviceChoice::Cpu, Device::Cpu)];
const MODES: [(ModeChoice, Mode); 3] =
    [(ModeChoice::Lazy, Mode::Lazy), (ModeChoice::Eager, Mode::Eager), (ModeChoice::Compile, Mode::Compile)];

/// The device and its mode.
#[apply(flags)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// The device to train on; auto tries Gaudi cards, then GPUs, then the CPU, and prints its choice [default: auto]
    #[arg(long, env = variables::DEVICE, ignore_case = true)]
    pub device: Option<DeviceChoice>,

    #[command(flatten)]
    pub card: CardFlags,
}

impl DeviceFlags {
    /// With `--device`.
    pub fn new(device: Device, card: CardFlags) -> Self {
        Self { device: DEVICES.iter().find(|(_, it)| *it == device).map(|(choice, _)| *choice), card }
    }

    /// `None` leaves the choice to hpurun.
    pub fn device(&self) -> Option<Device> {
        DEVICES.iter().find(|(choice, _)| Some(*choice) == self.device).map(|(_, device)| *device)
    }

    pub(crate) fn avoids_cards(&self) -> bool {
        self.card.emulation.emulate_hpu || self.device() == Some(Device::Cpu)
    }
}

/// How a card, real or emulated, is used.
#[apply(flags)]
#[command(next_help_heading = "Device")]
pub struct CardFlags {
    /// The execution mode; auto is lazy before release 1.21 and for a job that may get first-generation cards, otherwise eager [default: auto]
    #[arg(long, ignore_case = true)]
    pub mode: Option<ModeChoice>,

    #[command(flatten)]
    pub emulation: EmulationFlags,
}

impl CardFlags {
    /// With `--mode`, if one is given.
    pub fn new(mode: Option<Mode>, emulation: EmulationFlags) -> Self {
        Self { mode: MODES.iter().find(|(_, it)| Some(*it) == mode).map(|(choice, _)| *choice), emulation }
    }

    /// `None` leaves the choice to hpurun.
    pub fn mode(&self) -> Option<Mode> {
        MODES.iter().find(|(choice, _)| Some(*choice) == self.mode).map(|(_, mode)| *mode)
    }
}

/// The emulated card.
#[apply(flags)]
#[command(next_help_heading = "Device")]
pub struct EmulationFlags {
    /// Rehearse: run on an HPU that is emulated on the CPU
    #[arg(long)]
    pub emulate_hpu: bool,

    /// The card to emulate [default: the oldest that the site may give a job; on Voyager, gaudi]
    #[arg(long, value_name = "CARD", requires = "emulate_hpu", ignore_case = true)]
    pub emulate_generation: Option<Generation>,

    /// The release of the Gaudi software to emulate [default: that of the site's image; on Voyager, 1.21]
    #[arg(long, value_name = "RELEASE", requires = "emulate_hpu")]
    pub emulate_release: Option<Release>,

    /// Emulated cards per node [default: 8, or one per rank if that is more or with --migrate]
    #[arg(long, value_name = "N", requires = "emulate_hpu", value_parser = value_parser!(u32).range(1..=64))]
    pub emulate_cards: Option<u32>,
}

/// What `train` and `run` share. A flag that should also reach each run of `bench` belongs in [`LaunchFlags`].
#[apply(flags)]
#[command(next_help_heading = "The run")]
pub struct RunFlags {
    #[command(flatten)]
    pub folder: FolderFlags,
    #[command(flatten)]
    pub launch: LaunchFlags,

    /// Print what would run, with each environment variable and the reason for it, and exit
    #[arg(long)]
    pub plan: bool,

    /// Print the plan or the result as JSON; a script's stdout then goes to stderr
    #[arg(long)]
    pub json: bool,
}

/// Where results go.
#[apply(flags)]
pub struct FolderFlags {
    /// The folder for logs, results and checkpoints [default: a new one in hpurun-runs/]
    #[arg(long, value_name = "DIR", env = variables::OUT)]
    pub out: Option<PathBuf>,

    /// Continue the work in that folder; if it is empty, start from the beginning
    #[arg(long, env = variables::RESUME, value_parser = BoolishValueParser::new())]
    pub resume: bool,
}

impl FolderFlags {
    /// With `--out`.
    pub fn at(out: impl Into<PathBuf>) -> Self {
        Self { out: Some(out.into()), resume: false }
    }
}

/// How `train`, `run` and each run of `bench` treat their ranks.
#[apply(flags)]
#[command(next_help_heading = "The run")]
pub struct LaunchFlags {
    #[command(flatten)]
    pub supervision: SupervisionFlags,

    /// Do not bind ranks to CPUs
    #[arg(long)]
    pub no_bind: bool,
}

/// The part of [`LaunchFlags`] that `compare` has too.
#[apply(flags)]
#[command(next_help_heading = "The run")]
pub struct SupervisionFlags {
    /// How long ranks have to save and exit after SIGTERM or Ctrl-C [default: 25s]
    #[arg(long, value_name = "TIME", env = variables::GRACE, value_parser = parse_duration)]
    pub grace: Option<Duration>,

    /// Start even if the node fails the quick checks
    #[arg(long)]
    pub no_check: bool,
}

impl SupervisionFlags {
    /// `--grace`, or its default.
    pub fn grace_period(&self) -> Duration {
        self.grace.unwrap_or(Duration::from_secs(25))
    }
}

/// `hpurun check`.
#[apply(flags)]
#[command(after_help = "With -n, the ranks also run an all-reduce and verify its result.\n\n\
    Examples:\n  hpurun check --cards 8\n  hpurun check -n 8\n  hpurun check --emulate-hpu -n 2")]
pub struct Check {
    /// The number of Gaudi cards that you expect
    #[arg(long, value_name = "N")]
    pub cards: Option<usize>,

    /// The folder that runs will be written to [default: hpurun-runs]
    #[arg(long, value_name = "DIR", env = variables::OUT)]
    pub out: Option<PathBuf>,

    /// How long the matrix product and the all-reduce may take, including start-up [default: 3m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,

    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub ranks: RankFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
}

impl Check {
    /// `--timeout`, or its default.
    pub fn time_limit(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(180))
    }
}

/// `hpurun worker`.
#[apply(flags)]
pub struct Worker {
    /// The port to listen on; the launcher reads the same variable [default: that of the image's ssh client]
    #[arg(long, env = variables::SSH_PORT)]
    pub port: Option<u16>,

    /// The MPIJob's sshAuthMountPath; the launcher reads the same variable [default: ~/.ssh]
    #[arg(long, env = variables::SSH_DIR, value_name = "DIR")]
    pub ssh_dir: Option<PathBuf>,

    /// Exit, and so free the cards, when no launcher has been connected for this long [default: never]
    #[arg(long, value_name = "TIME", env = variables::WAIT_FOR_WORKERS, value_parser = parse_duration)]
    pub wait_for_workers: Option<Duration>,
}

/// The hidden command that a launcher runs on a worker through ssh. All that it needs comes on stdin.
#[apply(flags)]
pub struct WorkerSession {}

/// The hidden command that makes hpurun a rank's supervisor. All that it needs comes from the head.
#[apply(flags)]
pub struct SuperviseRank {}

/// The hidden command that each rank of a check runs.
#[apply(flags)]
pub struct CheckRank {
    /// The job and the task, as JSON
    pub task: String,
}
