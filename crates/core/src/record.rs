//! `result.json`: what a run did, however it ended.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};

use crate::engine::Timing;
use crate::files::{self, Unreadable};
use crate::progress::Progress;
use crate::{Cause, Dataset, Device, EngineKind, Error, ErrorKind, Finding, Mode, Model, Precision, secrets};

/// The version of the run folder and of `result.json`.
pub const FORMAT: u32 = 1;
/// The record's name in a run folder.
pub const RESULT_FILE: &str = "result.json";
/// The name of the file of logging steps and tests.
pub const METRICS_FILE: &str = "metrics.jsonl";
/// The name of the folder of checkpoints.
pub const CHECKPOINTS_FOLDER: &str = "checkpoints";
/// The name of the folder with a log for each rank.
pub const LOGS_FOLDER: &str = "logs";
/// The name of the folder with the records of earlier attempts.
pub const ATTEMPTS_FOLDER: &str = "attempts";

/// Where an attempt's record is kept once a later attempt has begun.
pub fn attempt_file(run: &Path, attempt: u32) -> PathBuf {
    run.join(ATTEMPTS_FOLDER).join(format!("{attempt}.json"))
}

/// The records of a run's earlier attempts, from the first.
pub fn attempt_files(run: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(run.join(ATTEMPTS_FOLDER)).into_iter().flatten().flatten();
    let mut numbers: Vec<u32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers.into_iter().map(|attempt| attempt_file(run, attempt)).collect()
}

/// Where `train` saves the state after so many steps and whole epochs.
pub fn checkpoint_folder(run: &Path, steps: u64, epochs: u32) -> PathBuf {
    run.join(CHECKPOINTS_FOLDER).join(format!("step-{steps:08}-epoch-{epochs:04}"))
}

/// The checkpoints of `train` in a run folder, the newest first.
pub fn checkpoints(run: &Path) -> crate::Result<Vec<PathBuf>> {
    let parent = run.join(CHECKPOINTS_FOLDER);
    if !parent.exists() {
        return Ok(Vec::new());
    }
    let position = |path: &Path| {
        let (steps, epochs) = path.file_name()?.to_str()?.strip_prefix("step-")?.split_once("-epoch-")?;
        Some((steps.parse::<u64>().ok()?, epochs.parse::<u32>().ok()?))
    };
    let entries = fs_err::read_dir(parent)?.flatten();
    let mut folders: Vec<_> = entries.filter_map(|it| Some((position(&it.path())?, it.path()))).collect();
    folders.sort();
    Ok(folders.into_iter().rev().map(|(_, path)| path).collect())
}

/// How a run ended. Where its parts differ, the one that sorts last decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It has not ended: it is still going, or its hpurun was killed.
    Unfinished,
    /// Every rank ended with 0.
    Succeeded,
    Interrupted,
    /// A rank or the launch failed.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    pub format: u32,
    /// The version of hpurun that wrote it.
    pub hpurun: String,
    /// The hpurun command, such as "train".
    pub command: String,
    pub status: Status,
    /// hpurun's own exit code, once the run has ended.
    pub exit_code: Option<u8>,
    /// The device. `None` if no rank got as far as choosing.
    pub device: Option<Device>,
    /// Whether that device was the emulator, in which case no speed is a Gaudi's.
    pub emulated: bool,
    pub mode: Option<Mode>,
    pub world_size: u32,
    /// 1, and one more for each `--resume`.
    pub attempt: u32,
    /// When this attempt began, in RFC 3339 and UTC.
    pub started_at: String,
    /// How long this attempt took, or had taken when this was written.
    pub wall_seconds: f64,
    /// The time limit of the cluster's job that it ran in, if that job told it.
    pub time_limit_seconds: Option<u64>,
    /// The digest of the scripts that the command of `run` names.
    pub script_sha256: Option<String>,
    /// The fields of `train`.
    #[serde(flatten, deserialize_with = "training_if_present")]
    pub training: Option<Training>,
    /// The fields of `run`.
    #[serde(flatten)]
    pub progress: Option<Progress>,
    /// The first failure.
    pub failure: Option<Failure>,
    pub ranks: Vec<RankRecord>,
    /// Each card that hl-smi reported on.
    pub cards: Vec<CardUse>,
    /// What the probe and the emulator found.
    pub findings: Vec<Finding>,
}

/// Leaves the fields in place, since [`Progress`] has some of the same names.
fn training_if_present<'de, D: Deserializer<'de>>(fields: D) -> Result<Option<Training>, D::Error> {
    Ok(serde_json::from_value(serde_json::Map::deserialize(fields)?.into()).ok())
}

impl RunRecord {
    /// Of a built-in model or of a script.
    pub fn steps(&self) -> Option<u64> {
        self.training
            .as_ref()
            .map(|training| training.steps)
            .or(self.progress.as_ref().and_then(|it| it.steps))
    }

    /// Over all ranks, of a built-in model or of a script.
    pub fn examples_per_second(&self) -> Option<f64> {
        let of_script = self.progress.as_ref().and_then(|progress| progress.examples_per_second);
        self.training.as_ref().and_then(|training| training.images_per_second).or(of_script)
    }

    /// Reads a record of any format up to [`FORMAT`].
    pub fn read(path: &Path) -> Result<Self, Unreadable> {
        let record: Self = files::read_json(path, FORMAT)?;
        Ok(Self { failure: record.failure.map(Failure::masked), ..record })
    }
}

/// The fields that `train` adds. What a failed run never learned is `null`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub engine: EngineKind,
    pub model: Model,
    pub dataset: Dataset,
    /// The forward pass's number format.
    pub precision: Precision,
    /// Examples per step on each rank.
    pub batch_size: usize,
    /// The device, as it names itself.
    pub device_name: Option<String>,
    /// The version of PyTorch or libtorch.
    pub torch_version: Option<String>,
    /// Epochs completed, earlier attempts included.
    pub epochs: u32,
    /// Steps done, earlier attempts included.
    pub steps: u64,
    /// Over all ranks, without warm-up, checkpoints and tests.
    pub images_per_second: Option<f64>,
    pub test_examples: Option<u64>,
    /// How many of them were classified correctly.
    pub test_correct: Option<u64>,
    pub test_loss: Option<f64>,
    pub target_accuracy: Option<f64>,
    /// Whether it was met for `--patience` epochs in a row. `None` until training has ended.
    pub target_met: Option<bool>,
    /// The digest of the final weights.
    pub weights_sha256: Option<String>,
    /// Where this attempt's training time went.
    pub timing: Option<Timing>,
    /// The most memory that tensors took on rank 0's card.
    pub device_peak_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The rank, unless the launch itself failed.
    pub rank: Option<u32>,
    #[serde(default)]
    pub cause: Cause,
    /// The message and the fix.
    #[serde(flatten)]
    pub error: Error,
    /// The end of the rank's log.
    pub log_tail: String,
    /// Whether the rank only died of losing another.
    pub follows_another: bool,
    /// When, in seconds since 1970.
    pub at: f64,
}

impl Failure {
    /// One that happens now, to no rank in particular.
    pub fn new(cause: Cause, error: Error) -> Self {
        let cause = if error.kind == ErrorKind::Usage { Cause::Usage } else { cause };
        Self { rank: None, cause, error, log_tail: String::new(), follows_another: false, at: crate::now() }
    }

    /// Without the secrets that its texts may quote.
    #[must_use]
    pub fn masked(self) -> Self {
        let error = Error { message: secrets::mask(&self.error.message).into_owned(), ..self.error };
        Self { error, log_tail: secrets::mask(&self.log_tail).into_owned(), ..self }
    }

    /// Whether this, and not `other`, is the one to report.
    pub fn precedes(&self, other: &Self) -> bool {
        (self.follows_another, self.at) < (other.follows_another, other.at)
    }
}

/// What one rank had and used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankRecord {
    pub rank: u32,
    pub node: String,
    /// Its card's module ID, if it was given one.
    pub module_id: Option<u32>,
    /// Its share of the CPUs that the container may use.
    pub cpus_available: f64,
    /// The container's memory limit, which the ranks of a node share.
    pub memory_limit_bytes: Option<u64>,
    /// Its exit code, unless a signal killed it.
    pub exit_code: Option<i32>,
    /// The signal that killed it.
    pub signal: Option<i32>,
    /// From its start to its end.
    pub wall_seconds: f64,
    /// User and system time, with the children that it waited for.
    pub cpu_seconds: f64,
    /// The peak resident memory of its largest process.
    pub peak_memory_bytes: u64,
    /// The peak resident memory of its supervisor.
    pub supervisor_peak_memory_bytes: u64,
}

/// A summary of hl-smi's samples of one card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardUse {
    pub node: String,
    pub module_id: u32,
    /// How many samples were taken.
    pub samples: u32,
    pub mean_utilization_percent: f64,
    /// The most memory in use.
    pub peak_memory_mib: u64,
    pub total_memory_mib: u64,
}
