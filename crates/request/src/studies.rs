//! `bench`, `compare` and `validate`: the commands that start several runs.

use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use hpurun_core::{Device, EngineKind, Mode, Scaling, Target, parse_time_limit, variables};
use macro_rules_attribute::apply;

use crate::flags::flags;
use crate::training::{fraction, not_negative};
use crate::{
    CardFlags, DeviceFlags, EmulationFlags, FolderFlags, Forwarded, HostFlags, Hyperparameters, LaunchFlags,
    LocalTrainingFlags, ProbeFlags, PythonFlag, ScriptFlags, SupervisionFlags, TrainingFlags,
};

/// Where the results of all runs go.
#[apply(flags)]
#[command(next_help_heading = "Results")]
pub struct ResultFlags {
    #[command(flatten)]
    pub folder: FolderFlags,

    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
}

/// `hpurun bench`.
#[apply(flags)]
#[command(
    after_help = "hpurun's own flags go before the script. Without a script, a built-in model is trained.\n\n\
    Examples:\n  hpurun bench --cards 1,2 --dataset sample\n  hpurun bench --cards 1,2,4,8 --steps 100 train.py\n  \
    hpurun bench --cards 1,8,16 --model wide-resnet --submit='--time 2h'"
)]
pub struct Bench {
    /// The numbers of cards to measure, with one rank per card
    #[arg(long, value_name = "N,...", required = true, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=4096))]
    pub cards: Vec<u32>,

    /// What stays the same as cards are added [default: weak, or strong with --global-batch-size; for a script, what its steps show]
    #[arg(long, ignore_case = true)]
    pub scaling: Option<Scaling>,

    /// Runs for each number of cards [default: 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    pub repeats: Option<u32>,

    /// The lowest efficiency, from 0 to 1, at which a number of cards is advised [default: 0.7]
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    pub min_efficiency: Option<f64>,

    /// Submit one job for each number of cards, with these flags of `hpurun submit`, and wait for the results
    #[arg(long, value_name = "FLAGS", require_equals = true, num_args = 0..=1, default_missing_value = "")]
    pub submit: Option<String>,

    /// As one of those jobs: add runs to the folder, and change nothing else in it
    #[arg(long, hide = true, conflicts_with = "submit")]
    pub part: bool,

    #[command(flatten)]
    pub script: ScriptFlags,
    #[command(flatten)]
    pub results: ResultFlags,
    #[command(flatten)]
    pub training: Forwarded<TrainingFlags>,
    #[command(flatten)]
    pub device: Forwarded<DeviceFlags>,
    #[command(flatten)]
    pub hosts: Forwarded<HostFlags>,
    #[command(flatten)]
    pub launch: Forwarded<LaunchFlags>,
    #[command(flatten)]
    pub probe: ProbeFlags,
}

impl Bench {
    /// `--repeats` and `--min-efficiency`, or their defaults.
    pub fn repeats_and_min_efficiency(&self) -> (u32, f64) {
        (self.repeats.unwrap_or(3), self.min_efficiency.unwrap_or(0.7))
    }
}

/// `hpurun compare`.
#[apply(flags)]
#[command(
    after_help = "hpurun's own flags go before the script. Without a script, a built-in model is trained. \
    In the script's arguments, {device} becomes each side's device.\n\n\
    Examples:\n  hpurun compare --devices cpu,hpu --emulate-hpu train.py --device {device}\n  \
    hpurun compare --devices cpu,hpu --emulate-hpu --dataset sample\n  \
    hpurun compare --devices cuda,hpu --out on-gpu                  # where the GPUs are\n  \
    hpurun compare --devices cuda,hpu --recorded on-gpu/cuda.json   # where the Gaudi cards are"
)]
pub struct Compare {
    /// The two devices: cpu, cuda or hpu, with :tch for the engine without Python [default: cuda,hpu]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub devices: Vec<Target>,

    /// Read one device's results, and the training flags, from the file that an earlier comparison wrote
    #[arg(long, value_name = "FILE")]
    pub recorded: Vec<PathBuf>,

    /// Multiply every tolerance by this [default: 1]
    #[arg(long, value_name = "FACTOR", value_parser = not_negative)]
    pub tolerance: Option<f64>,

    /// How many steps of the script to compare [default: 10]
    #[arg(long, value_name = "N", requires = "command", value_parser = value_parser!(u64).range(1..=100))]
    pub steps: Option<u64>,

    /// Run this script on the second device, with the same arguments, such as the ported copy of the first
    #[arg(long, value_name = "SCRIPT", requires = "command")]
    pub second_script: Option<PathBuf>,

    #[command(flatten)]
    pub script: ScriptFlags,
    #[command(flatten)]
    pub results: ResultFlags,
    #[command(flatten)]
    pub hyperparameters: Hyperparameters,
    #[command(flatten)]
    pub local: Forwarded<LocalTrainingFlags>,
    #[command(flatten)]
    pub python: Forwarded<PythonFlag>,
    #[command(flatten)]
    pub supervision: Forwarded<SupervisionFlags>,
    #[command(flatten)]
    pub card: CardFlags,
}

impl Compare {
    /// `--devices`, or its default.
    pub fn targets(&self) -> Vec<Target> {
        let default = [Device::Cuda, Device::Hpu].map(|device| Target { device, engine: EngineKind::Torch });
        if self.devices.is_empty() { default.into() } else { self.devices.clone() }
    }

    /// `--tolerance`, or its default.
    pub fn tolerance_factor(&self) -> f64 {
        self.tolerance.unwrap_or(1.0)
    }
}

/// `hpurun validate`.
#[apply(flags)]
#[command(after_help = "Examples:\n  hpurun submit --cards 16 -- validate\n  \
    hpurun validate -n 2 --emulate-hpu --modes lazy")]
pub struct Validate {
    /// The number of cards available; it trains on 1, on 8 and on all of them [default: 1]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    pub ranks: Option<u32>,

    /// The kind of card: hpu or cuda [default: hpu]
    #[arg(long, env = variables::DEVICE, ignore_case = true, hide_possible_values = true)]
    pub device: Option<Device>,

    /// The execution modes to train in [default: all that the device has]
    #[arg(long, value_name = "MODE,...", value_delimiter = ',', ignore_case = true)]
    pub modes: Vec<Mode>,

    /// The time limit for all steps after the check; one step gets at most a quarter of it [default: 12m]
    #[arg(long, value_name = "TIME", value_parser = parse_time_limit)]
    pub time: Option<Duration>,

    #[command(flatten)]
    pub results: ResultFlags,
    #[command(flatten)]
    pub emulation: EmulationFlags,
    #[command(flatten)]
    pub python: Forwarded<PythonFlag>,
}

impl Validate {
    /// `--device` and `-n`, or their defaults.
    pub fn cards(&self) -> (Device, u32) {
        (self.device.unwrap_or(Device::Hpu), self.ranks.unwrap_or(1))
    }

    /// `--time`, or its default.
    pub fn time_limit(&self) -> Duration {
        self.time.unwrap_or(Duration::from_secs(12 * 60))
    }
}
