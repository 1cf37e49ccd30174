//! What every rank is to do, whichever node it lands on.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use hpurun_core::{Device, Mode, TrainOptions};
use hpurun_node::gaudi::{Generation, Release};
use hpurun_node::python::{Candidate, Interpreter};
use hpurun_node::{Node, Root, verdicts};
use serde::{Deserialize, Serialize};

/// How long a card may take to reset itself after its last process.
const RESET_TIMEOUT: Duration = Duration::from_secs(60);

/// The child that each supervisor runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Train {
        options: Box<TrainOptions>,
        engine: PathBuf,
    },
    /// A script or module, as the arguments of the job's Python.
    Python(Vec<OsString>),
    /// Any other program, with its arguments.
    Program(Vec<OsString>),
}

/// The card that the emulator stands in for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Emulation {
    pub generation: Generation,
    /// The release of the Gaudi software.
    pub release: Release,
    /// Cards on each node. `None` gives eight, or one per rank if that is more.
    pub cards: Option<u32>,
}

/// How `run` watches and retries a script. The flags of the same names describe most of these.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ScriptOptions {
    /// Whether the probe measures its steps.
    pub measure: bool,
    pub steps: Option<u64>,
    pub stall_limit: Option<Duration>,
    pub profile: bool,
    pub on_retry: Vec<String>,
    /// How often this hpurun has restarted the ranks.
    pub restart_count: u32,
    pub max_restarts: u32,
    pub preempt_at: Option<u64>,
    pub study_folder: Option<PathBuf>,
    pub trace_seed: Option<u64>,
    pub rounding_noise: bool,
    pub fit_ranks: Option<u32>,
}

/// What the user asked for. What depends on the node is settled in each [`crate::RankPlan`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The hpurun command, for the run folder.
    pub command: String,
    pub work: Work,
    /// Set for `run`.
    pub script: Option<ScriptOptions>,
    /// `None` takes what the node has.
    pub device: Option<Device>,
    /// Whether that choice may fall on CUDA.
    pub allow_cuda: bool,
    /// `None` takes what suits the cards.
    pub mode: Option<Mode>,
    /// What suits them, if that must not depend on which cards the job gets.
    pub default_mode: Option<Mode>,
    /// Whether to turn the GPU Migration Toolkit on.
    pub migrate: bool,
    /// Set when rehearsing.
    pub emulation: Option<Emulation>,
    pub python: Option<Candidate>,
    /// What it says of itself. It is asked only when the answer matters, since that takes a moment.
    pub interpreter: Option<Interpreter>,
    /// How long ranks have to end after a signal.
    pub grace: Duration,
    /// How long ranks may run.
    pub time_limit: Option<Duration>,
    /// The time limit of the cluster job that it runs in. It is only recorded.
    pub requested_time: Option<Duration>,
    /// Whether to bind ranks to CPUs.
    pub bind: bool,
    /// Whether to check the node first.
    pub check: bool,
}

impl Job {
    /// A job that takes what the node has, with no Python and no grace period yet.
    pub fn new(command: &str, work: Work) -> Self {
        Self {
            command: command.to_owned(),
            work,
            script: None,
            device: None,
            allow_cuda: true,
            mode: None,
            default_mode: None,
            migrate: false,
            emulation: None,
            python: None,
            interpreter: None,
            grace: Duration::ZERO,
            time_limit: None,
            requested_time: None,
            bind: true,
            check: true,
        }
    }

    /// The options, if this is a built-in model.
    pub fn training(&self) -> Option<&TrainOptions> {
        match &self.work {
            Work::Train { options, .. } => Some(options),
            _ => None,
        }
    }

    /// This node, once the cards that the job may use have finished resetting or [`RESET_TIMEOUT`] has passed.
    pub fn probe_node(&self) -> Node {
        let uses_cards = self.emulation.is_none() && self.device.is_none_or(|device| device == Device::Hpu);
        let timeout = RESET_TIMEOUT.min(self.time_limit.unwrap_or(Duration::MAX));
        verdicts::wait_for_cards(&Root::from_environment(), if uses_cards { timeout } else { Duration::ZERO })
    }

    /// Tells one version of a script from another.
    pub fn script_digest(&self) -> Option<String> {
        crate::script::digest(&self.work)
    }

    /// The program and its arguments in this attempt.
    pub(crate) fn command_line_of(&self, attempt: u32) -> Vec<OsString> {
        let added = self.script.iter().filter(|_| attempt > 1).flat_map(|script| &script.on_retry);
        self.command_line().into_iter().chain(added.map(OsString::from)).collect()
    }

    /// The program and its arguments.
    pub fn command_line(&self) -> Vec<OsString> {
        match &self.work {
            Work::Train { engine, .. } => vec![engine.into()],
            Work::Python(arguments) => {
                self.python.iter().map(|python| python.path.clone().into()).chain(arguments.clone()).collect()
            }
            Work::Program(command) => command.clone(),
        }
    }
}
