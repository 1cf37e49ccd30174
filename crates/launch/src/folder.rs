//! The run folder. It belongs to one run, and to one attempt at a time.
//!
//! Under another launcher each rank has a head of its own. Those share the folder, and know each other by the
//! launch that `run.json` names.

mod claim;
mod log_file;
mod records;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hpurun_core::record::{CHECKPOINTS_FOLDER, FORMAT, LOGS_FOLDER, METRICS_FILE, RESULT_FILE};
use hpurun_core::{Error, Result, files};
use hpurun_node::Environment;
use hpurun_request::FolderFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::claim::Claim;
pub use self::claim::{DEFAULT_PARENT, StudyFolder, check_resume, new_folders};
pub(crate) use self::log_file::LogFile;
use crate::Placement;

const MARKER_FILE: &str = "run.json";
/// Held for a moment, by whoever changes the marker or the result.
const EDIT_LOCK: &str = ".edit.lock";
/// Shared by the heads of the attempt that is running.
const RUNNING_LOCK: &str = ".running.lock";
/// How long the end of a run waits for a disk that refuses its last writes.
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Default, Serialize, Deserialize)]
struct Marker {
    format: u32,
    command: String,
    attempt: u32,
    /// Another launcher's name for this attempt, and the ranks of it that have come.
    launch: Option<String>,
    joined: Vec<u32>,
    first_host: Option<String>,
    /// Names this attempt.
    id: String,
}

pub(crate) struct RunFolder {
    pub path: PathBuf,
    pub attempt: u32,
    pub id: String,
    /// The rank whose head this is, if other heads share the folder.
    rank: Option<u32>,
    running: fs_err::File,
}

pub(crate) fn random_word() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| Error::failed(format!("no random numbers: {error}")))?;
    Ok(hex::encode(bytes))
}

/// When a run folder or a study's folder was first taken, in seconds since 1970. Its lock files are never written to.
pub(crate) fn claimed_at(folder: &Path) -> f64 {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let locks = entries.filter(|entry| entry.path().extension().is_some_and(|it| it == "lock"));
    let made = locks.filter_map(|lock| lock.metadata().ok()?.modified().ok()).min();
    made.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok()).unwrap_or_default().as_secs_f64()
}

/// Tries a write until it works, or until [`WRITE_TIMEOUT`] has passed.
pub(crate) fn with_retries<T>(mut write: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + WRITE_TIMEOUT;
    loop {
        match write() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
}

impl RunFolder {
    pub fn claim(
        request: &FolderFlags,
        command: &str,
        placement: &Placement,
        grace: Duration,
        environment: &Environment,
    ) -> Result<Self> {
        let launch = match placement {
            Placement::Rank(launcher) => Some((launcher.launch.as_str(), launcher.topology.rank)),
            _ => None,
        };
        // The heads of another launcher's ranks must all choose the same new folder.
        let name = launch.map(|(launch, _)| hex::encode(&Sha256::digest(launch)[..4]));
        claim::claim(request, (command, name), 2 * grace, environment, |path| {
            Self::try_claim(path, command, launch, request.resume)
        })
    }

    fn try_claim(
        path: &Path,
        command: &str,
        launch: Option<(&str, u32)>,
        resume: bool,
    ) -> Result<Claim<Self>> {
        let path = std::path::absolute(path)?;
        let holds = |name: &str| path.join(name).exists();
        // Looked at before anything is made, so that a folder which is refused stays as it was.
        let theirs = [RESULT_FILE, METRICS_FILE, CHECKPOINTS_FOLDER].into_iter().find(|name| holds(name));
        // Checkpoints that were copied into a new folder may be resumed.
        if let Some(name) =
            theirs.filter(|&name| !(holds(MARKER_FILE) || resume && name == CHECKPOINTS_FOLDER))
        {
            return Err(Error::usage(format!(
                "{} already holds {name}, and is not a run folder",
                path.display()
            ))
            .fix("choose another --out"));
        }
        fs_err::create_dir_all(&path)?;
        let _editing = files::lock(&path.join(EDIT_LOCK))?;
        let running = files::open_lock(&path.join(RUNNING_LOCK))?;
        let mut marker: Marker = if holds(MARKER_FILE) {
            files::read_json(&path.join(MARKER_FILE), FORMAT)?
        } else {
            Marker::default()
        };
        // Launch names can recur, but a rank comes only once to each launch.
        let joins = launch.is_some_and(|(name, rank)| {
            marker.launch.as_deref() == Some(name) && !marker.joined.contains(&rank)
        });
        if !joins {
            if marker.attempt > 0 && !resume {
                return Ok(Claim::Used);
            }
            if marker.attempt > 0 && marker.command != command {
                return Err(Error::usage(format!(
                    "{} was written by `hpurun {}`",
                    path.display(),
                    marker.command
                ))
                .fix("choose another --out"));
            }
            if running.file().try_lock().is_err() {
                return Ok(Claim::Busy);
            }
            marker = Marker {
                format: FORMAT,
                command: command.to_owned(),
                attempt: marker.attempt + 1,
                launch: launch.map(|(name, _)| name.to_owned()),
                id: random_word()?[..12].to_owned(),
                ..Marker::default()
            };
        }
        marker.joined.extend(launch.map(|(_, rank)| rank));
        running.lock_shared()?;
        files::write_json(&path.join(MARKER_FILE), &marker)?;
        fs_err::create_dir_all(path.join(LOGS_FOLDER))?;
        let rank = launch.map(|(_, rank)| rank);
        Ok(Claim::Ours(Self { path, attempt: marker.attempt, id: marker.id, rank, running }))
    }

    /// Lets the next attempt in, though a thread of this one may still hold the folder.
    pub fn release(&self) {
        let _ = self.running.unlock();
    }

    fn marker(&self) -> Result<Marker> {
        Ok(files::read_json(&self.path.join(MARKER_FILE), FORMAT)?)
    }

    /// Where the log of this name goes. Each attempt adds to it.
    pub fn log_path(&self, name: &str) -> PathBuf {
        self.path.join(LOGS_FOLDER).join(name)
    }

    /// Rank 0 passes its address. Other ranks pass none, and get it once rank 0 has come.
    pub fn first_host(&self, own: Option<String>) -> Result<Option<String>> {
        let _editing = files::lock(&self.path.join(EDIT_LOCK))?;
        let mut marker = self.marker()?;
        if own.is_some() {
            marker.first_host = own;
            files::write_json(&self.path.join(MARKER_FILE), &marker)?;
        }
        Ok(marker.first_host)
    }
}
