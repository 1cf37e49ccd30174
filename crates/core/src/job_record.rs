//! `job.json`: what became of a cluster job. Its first process writes it, and it outlives the job in Kubernetes.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::{self, Unreadable};
use crate::record::Status;
use crate::{Cause, Error};

pub const FORMAT: u32 = 1;
pub const JOB_FILE: &str = "job.json";
/// All that the job has printed.
pub const JOB_LOG: &str = "logs/job.log";
/// Kubernetes copies this file into the Pod's status when the container ends.
const TERMINATION_LOG: &str = "/dev/termination-log";
/// The length of a UID, which ends the name of a job's folder.
const UID_LENGTH: usize = 36;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub format: u32,
    pub cards: u32,
    /// The run folder. It is the folder of this file, unless the command has `--out`.
    pub out: PathBuf,
    /// `None` for a job that was created with kubectl.
    pub submission: Option<Submission>,
    /// One for each Pod that has run the job, the first one first.
    pub starts: Vec<Start>,
}

/// How a job was submitted. Each secret's value is replaced by `$(VARIABLE)`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    /// In seconds since 1970.
    pub at: f64,
    /// The folder that it was submitted from.
    pub folder: PathBuf,
    /// The arguments of `submit`.
    pub args: Vec<String>,
    /// The variables that hold its secrets.
    pub private: Vec<String>,
    /// The project as it was then.
    pub code_sha256: Option<String>,
    pub commit: Option<String>,
    /// The copy that `--snapshot` took.
    pub snapshot: Option<PathBuf>,
}

impl Submission {
    /// The Secret that holds its private variables.
    pub fn secret_name(&self, job: &str) -> String {
        format!("{job}-env-{:x}", (self.at * 1e3) as u64)
    }
}

/// Its times are in seconds, or in seconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// The time of its submission, which tells a retry from a `resubmit`.
    pub submitted: Option<f64>,
    pub started: f64,
    /// When this was written.
    pub updated: f64,
    /// How much of the time limit it has used.
    pub seconds: f64,
    /// When the time limit will stop it, while the command runs.
    pub deadline: Option<f64>,
    /// For the cards that it held, whether they worked or waited.
    pub card_seconds: f64,
    /// How often the command has failed, drains and preemptions aside.
    pub failures: u32,
    /// The folder beside this file that has the code which ran.
    pub code: Option<String>,
    pub code_sha256: Option<String>,
    pub commit: Option<String>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub status: Status,
    pub exit_code: u8,
    pub cause: Option<Cause>,
    pub message: Option<String>,
    pub fix: Option<String>,
    /// Whether the job is over, even if Kubernetes starts another Pod for it.
    pub is_final: bool,
}

impl Ending {
    /// The end of a job that cannot go on.
    pub fn failed(cause: Cause, error: Error) -> Self {
        Self {
            status: Status::Failed,
            exit_code: error.exit_code(),
            cause: Some(cause),
            message: Some(error.message),
            fix: error.fix,
            is_final: true,
        }
    }

    /// Leaves it for `status`, which may not have the job's storage. Outside a Pod, this does nothing.
    pub fn tell_kubernetes(&self) {
        let file = std::fs::OpenOptions::new().write(true).truncate(true).open(TERMINATION_LOG);
        let _ = file.map(|file| serde_json::to_writer(file, self));
    }
}

impl JobRecord {
    pub fn read(folder: &Path) -> Result<Self, Unreadable> {
        files::read_json(&folder.join(JOB_FILE), FORMAT)
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.starts.last()?.ending.as_ref()
    }
}

/// The job's name and its UID, from a folder called `NAME-UID`.
pub fn name_and_uid(folder: &str) -> Option<(&str, &str)> {
    let (name, uid) = folder.split_at_checked(folder.len().checked_sub(UID_LENGTH)?)?;
    let is_uid = uid.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    name.strip_suffix('-').filter(|_| is_uid).map(|name| (name, uid))
}
