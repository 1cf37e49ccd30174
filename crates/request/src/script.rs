//! `run`, and the flags for a user's own script.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use hpurun_core::parse_duration;
use macro_rules_attribute::apply;

use crate::flags::flags;
use crate::{DeviceFlags, ModeChoice, PythonFlag, RankFlags, RunFlags};

/// `hpurun run`.
#[apply(flags)]
#[command(
    mut_arg("command", |script| script.required(true)),
    after_help = "hpurun's own flags go before the script. Everything after it goes to the script unchanged.\n\n\
    Examples:\n  hpurun run -n 8 train.py --epochs 3\n  hpurun run --emulate-hpu -n 2 --steps 20 -m package.train"
)]
pub struct Run {
    #[command(flatten)]
    pub script: ScriptFlags,
    #[command(flatten)]
    pub ranks: RankFlags,
    #[command(flatten)]
    pub device: DeviceFlags,

    /// Rehearse once for each kind of card that the site has, in the mode that a job would get there
    #[arg(long, requires = "emulate_hpu", conflicts_with_all = ["emulate_generation", "plan"], help_heading = "Device")]
    pub all_cards: bool,

    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub probe: ProbeFlags,
    #[command(flatten)]
    pub retry: RetryFlags,
    #[command(flatten)]
    pub study: StudyRunFlags,
}

/// `hpurun fit`.
#[apply(flags)]
#[command(
    mut_arg("command", |script| script.required(true)),
    after_help = "It runs three steps of the script with shapes and no values, so it needs no card and little memory. \
    hpurun's own flags go before the script.\n\n\
    Examples:\n  hpurun fit train.py --batch-size 8\n  hpurun fit -n 16 --migrate train.py"
)]
pub struct Fit {
    #[command(flatten)]
    pub script: ScriptFlags,

    /// Size one rank of a job with this many, one per card [default: 1]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    pub ranks: Option<u32>,

    /// The execution mode, for a script that needs one [default: eager]
    #[arg(long, ignore_case = true)]
    pub mode: Option<ModeChoice>,

    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub python: PythonFlag,
}

/// The user's own code.
#[apply(flags)]
pub struct ScriptFlags {
    /// Run a Python module, like `python -m`
    #[arg(short, long, requires = "command")]
    pub module: bool,

    /// Run an unported CUDA script on the card, with Intel's GPU Migration Toolkit; the mode is then eager by default
    #[arg(long, requires = "command")]
    pub migrate: bool,

    /// The script, module or program, and its arguments
    #[arg(value_name = "SCRIPT", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// How `run`, and each run of `bench`, watches a script.
#[apply(flags)]
#[command(next_help_heading = "Watching the script")]
pub struct ProbeFlags {
    /// End the script after this many optimizer steps
    #[arg(long, value_name = "N", requires = "command", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,

    /// End the run if no rank makes progress for this long, or `off` [default: 30m with several ranks, otherwise off]
    #[arg(long, value_name = "TIME", requires = "command", value_parser = duration_or_off)]
    pub stall_limit: Option<Duration>,

    /// Profile three steps after the warm-up, for `hpurun report`
    #[arg(long, requires = "command")]
    pub profile: bool,

    /// Do not measure the script's steps, speed and loss
    #[arg(long, requires = "command", conflicts_with_all = ["steps", "profile"])]
    pub no_probe: bool,
}

impl ProbeFlags {
    /// The default is PyTorch's own limit for a collective.
    pub fn stall_limit(&self, ranks: u32) -> Option<Duration> {
        self.stall_limit.or((ranks > 1).then_some(Duration::from_secs(30 * 60))).filter(|it| !it.is_zero())
    }
}

fn duration_or_off(text: &str) -> Result<Duration, String> {
    if text.trim().eq_ignore_ascii_case("off") { Ok(Duration::ZERO) } else { parse_duration(text) }
}

#[apply(flags)]
#[command(next_help_heading = "Retries")]
pub struct RetryFlags {
    /// Start all ranks again after a failure, up to N times, as in torchrun [default: 0]
    #[arg(long, visible_alias = "max-restarts", alias = "max_restarts", value_name = "N")]
    pub restarts: Option<u32>,

    /// Add these arguments to the script's on every attempt after the first, such as '--resume last.pt'
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, value_parser = shell_words)]
    pub on_retry: Option<String>,

    /// Test a retry: send SIGTERM after this many steps, as a cluster does, and then start a second attempt
    #[arg(long, value_name = "STEP", conflicts_with = "no_probe", value_parser = value_parser!(u64).range(1..))]
    pub preempt_at: Option<u64>,
}

impl RetryFlags {
    /// The words of `--on-retry`.
    pub fn arguments(&self) -> Vec<String> {
        self.on_retry.as_deref().and_then(shlex::split).unwrap_or_default()
    }
}

pub(crate) fn shell_words(text: &str) -> Result<String, &'static str> {
    shlex::split(text).map(|_| text.to_owned()).ok_or("it has a quote that is never closed")
}

/// What `bench`, `compare` and `fit` ask of their runs.
#[apply(flags)]
pub struct StudyRunFlags {
    /// Keep the user's files in this study's folder while the script runs, and then put them back
    #[arg(long, hide = true)]
    pub study_folder: Option<PathBuf>,

    /// Trace the steps, with all random draws made on the host from this seed
    #[arg(long, hide = true)]
    pub trace_seed: Option<u64>,

    /// While tracing, add noise of the size of rounding errors
    #[arg(long, hide = true)]
    pub rounding_noise: bool,

    /// For `fit`: play the first of this many ranks, or with 0 a script that has no rank variables
    #[arg(long, hide = true)]
    pub fit_ranks: Option<u32>,
}
