//! What passes between a rank's supervisor and its training engine.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Device, Error, Finding, Mode, Topology, TrainOptions};

/// The one libtorch that `hpurun-tch` builds against and runs with.
pub const LIBTORCH_VERSION: &str = "2.6.0";

/// An engine's answer to `--describe`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// The hpurun version that it belongs to.
    pub version: String,
    /// The Python that it embeds, such as "3.10".
    pub python: Option<String>,
}

/// What the excerpts of an engine's code are about, in order.
pub const TOPICS: [&str; 4] = ["Set-up", "Process group", "Step", "Autocast"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    /// One of [`TOPICS`].
    pub topic: String,
    /// In hpurun's source.
    pub file: String,
    /// Its definitions, moved to the left margin.
    pub text: String,
}

/// An environment variable that the code depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub purpose: String,
}

/// The code that an engine runs on one device. With `--code`, an engine prints a list of `(Device, Code)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code {
    pub excerpts: Vec<Excerpt>,
    /// What must be in the environment before it starts.
    pub variables: Vec<Variable>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub options: TrainOptions,
    pub device: Device,
    pub mode: Mode,
    /// The rank's place as the launcher's variables give it, for MPI to confirm.
    pub topology: Topology,
    /// The launcher's name, for messages.
    pub launcher: String,
    /// The name by which other nodes reach rank 0, where the launcher knows it.
    pub first_host: Option<String>,
    pub out: PathBuf,
    /// The interpreter whose packages to use.
    pub python: Option<PathBuf>,
}

/// What an engine reports, and what the head makes of a probe's messages. Of an engine's ranks, all send the last
/// two, and only rank 0 sends the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// Training is about to begin.
    Started(Started),
    /// A logging step has ended.
    Step(Step),
    /// The test set has been scored.
    Test(Test),
    /// Something the user should know.
    Note { message: String },
    /// Something went wrong that training survives.
    Warning(Error),
    /// Something is wrong with a script's training.
    Finding(Finding),
    /// The rank is ending in good order.
    Finished(Finished),
    /// The rank is ending with an error.
    Failed(Error),
}

/// What is known once the model is on its device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Started {
    /// The device, as it names itself.
    pub device_name: String,
    /// The version of PyTorch or libtorch.
    pub torch_version: String,
    /// Steps done by earlier attempts.
    pub step: u64,
    /// The first epoch that is not complete, from 1.
    pub epoch: u32,
    pub steps_per_epoch: u64,
    /// Examples in the training set.
    pub train_examples: usize,
}

/// A line of `metrics.jsonl` for a logging step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Steps done since the run began; for a script, since the attempt began.
    pub step: u64,
    /// The mean over the ranks. `None` if it is unknown or not finite.
    pub loss: Option<f64>,
    pub learning_rate: Option<f64>,
    /// Time spent training, warm-up included.
    pub train_seconds: f64,
    #[serde(flatten)]
    pub of: StepOf,
}

/// Speeds are over all ranks, since the warm-up ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StepOf {
    BuiltIn {
        /// From 1.
        epoch: u32,
        /// Steps done in this epoch.
        epoch_step: u64,
        images_per_second: Option<f64>,
    },
    Script {
        /// How many ranks the loss is the mean of.
        ranks: u32,
        steps_per_second: Option<f64>,
        examples_per_second: Option<f64>,
        data_share: Option<f64>,
        device_peak_bytes: Option<u64>,
    },
}

impl Step {
    pub fn examples_per_second(&self) -> Option<f64> {
        let (StepOf::BuiltIn { images_per_second: speed, .. }
        | StepOf::Script { examples_per_second: speed, .. }) = self.of;
        speed
    }
}

/// A line of `metrics.jsonl` for a pass over the test set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Test {
    pub epoch: u32,
    /// Steps done since the run began.
    pub step: u64,
    /// Examples scored, each once.
    pub examples: u64,
    /// How many of them were classified correctly.
    pub correct: u64,
    pub loss: f64,
    /// Time spent training since the run began, warm-up included.
    pub train_seconds: f64,
}

impl Test {
    /// From 0 to 1.
    pub fn accuracy(&self) -> f64 {
        self.correct as f64 / self.examples as f64
    }
}

/// How a rank's training ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finished {
    /// The signal that stopped it early.
    pub signal: Option<i32>,
    /// Steps done since the run began.
    pub steps: u64,
    pub epochs: u32,
    /// The score of the final weights. An interrupted run has none.
    pub test: Option<Test>,
    /// Whether the target accuracy was met. `None` without one, or if the run was interrupted.
    pub target_met: Option<bool>,
    /// The digest of the final weights.
    pub weights_sha256: String,
    pub timing: Timing,
    /// The most memory that tensors took on a card.
    pub device_peak_bytes: Option<u64>,
}

/// Where one attempt's training time went. Checkpoints and tests are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    /// The first steps, which compile and allocate.
    pub warmup_steps: u64,
    pub warmup_seconds: f64,
    pub timed_steps: u64,
    pub timed_seconds: f64,
    /// Their examples, on all ranks and without padding.
    pub timed_images: u64,
    /// The part of `timed_seconds` spent assembling batches.
    pub data_seconds: f64,
    /// Only with `--measure-communication`, on several ranks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub communication: Option<Communication>,
}

/// The same steps, timed with and without the other ranks after training. Times are means over the ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Communication {
    /// Steps of each kind.
    pub steps: u64,
    /// Their time with each rank on its own.
    pub alone_seconds: f64,
    /// Their time with gradients exchanged.
    pub together_seconds: f64,
    /// What measuring this added to the run.
    pub measuring_seconds: f64,
}

impl Timing {
    /// `None` until a step after warm-up has ended.
    pub fn images_per_second(&self) -> Option<f64> {
        (self.timed_images > 0).then(|| self.timed_images as f64 / self.timed_seconds)
    }

    /// The share of a step spent assembling its batch.
    pub fn data_share(&self) -> Option<f64> {
        (self.timed_seconds > 0.0).then(|| self.data_seconds / self.timed_seconds)
    }

    /// The share of a step that the other ranks cost: the exchange that computing does not hide, and waiting.
    pub fn communication_share(&self, world_size: u32) -> Option<f64> {
        let beside_data = 1.0 - self.data_share()?;
        if world_size == 1 {
            return Some(0.0);
        }
        let Communication { alone_seconds, together_seconds, .. } = self.communication.as_ref()?;
        Some((1.0 - alone_seconds / together_seconds).max(0.0) * beside_data)
    }
}
