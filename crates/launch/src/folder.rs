//! The run folder. It belongs to one run, and to one attempt at a time.
//!
//! Under another launcher each rank has a head of its own. Those share the folder, and know each other by the
//! launch that `run.json` names.

mod log_file;
mod records;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hpurun_core::record::{CHECKPOINTS_FOLDER, FORMAT, LOGS_FOLDER, METRICS_FILE, RESULT_FILE};
use hpurun_core::{Error, Result, files};
use hpurun_node::Environment;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) use self::log_file::LogFile;
use crate::Placement;

/// Where run folders go when `--out` is not given.
pub const DEFAULT_PARENT: &str = "hpurun-runs";
const MARKER_FILE: &str = "run.json";
/// Held for a moment, by whoever changes the marker or the result.
const EDIT_LOCK: &str = ".edit.lock";
/// Shared by the heads of the attempt that is running.
const RUNNING_LOCK: &str = ".running.lock";
/// How long the end of a run waits for a disk that refuses its last writes.
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

/// Which folder to use.
#[derive(Clone, Debug, Default)]
pub struct FolderRequest {
    /// `None` makes a new one.
    pub out: Option<PathBuf>,
    /// Whether it may hold an earlier attempt.
    pub resume: bool,
}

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
    _running: fs_err::File,
}

enum Claim {
    Ours(RunFolder),
    Taken,
    Running,
}

pub(crate) fn random_word() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| Error::failed(format!("no random numbers: {error}")))?;
    Ok(hex::encode(bytes))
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
        request: &FolderRequest,
        command: &str,
        placement: &Placement,
        grace: Duration,
        environment: &Environment,
    ) -> Result<Self> {
        let launch = match placement {
            Placement::Rank(launcher) => Some((launcher.launch.as_str(), launcher.topology.rank)),
            _ => None,
        };
        let Some(out) = &request.out else { return Self::claim_new(command, launch, environment) };
        let unusable = |error: Error| {
            Error::usage(error.message)
                .fix(error.fix.unwrap_or("pass --out with a folder that you may write".into()))
        };
        // Kubernetes starts a Job's next Pod while the last is still saving.
        let in_pod = environment.get("KUBERNETES_SERVICE_HOST").is_some();
        let deadline =
            Instant::now() + Duration::from_secs(2) + if in_pod { 2 * grace } else { Duration::ZERO };
        loop {
            match Self::try_claim(out, command, launch, request.resume).map_err(unusable)? {
                Claim::Ours(folder) => return Ok(folder),
                Claim::Running if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
                Claim::Running => {
                    return Err(Error::usage(format!(
                        "another hpurun is still running in {}",
                        out.display()
                    ))
                    .fix("wait for it to end, or choose another --out"));
                }
                Claim::Taken => {
                    return Err(Error::usage(format!("{} already holds a run", out.display()))
                        .fix("add --resume to carry on with it, or choose another --out"));
                }
            }
        }
    }

    fn claim_new(command: &str, launch: Option<(&str, u32)>, environment: &Environment) -> Result<Self> {
        let mut parent = PathBuf::from(DEFAULT_PARENT);
        if !hpurun_node::is_writable(&parent) {
            parent = environment.scratch_folder().join(DEFAULT_PARENT);
            tracing::warn!(
                fix = "pass --out",
                "the working folder is not writable, so the run folder is in {}",
                parent.display()
            );
        }
        let name = match launch {
            Some((launch, _)) => hex::encode(&Sha256::digest(launch)[..4]),
            None => humantime::format_rfc3339_seconds(SystemTime::now())
                .to_string()
                .replace(['-', ':', 'Z'], "")
                .replace('T', "-"),
        };
        let mut path = parent.join(format!("{command}-{name}"));
        for number in 2.. {
            if let Claim::Ours(folder) = Self::try_claim(&path, command, launch, false)? {
                return Ok(folder);
            }
            path.set_file_name(format!("{command}-{name}-{number}"));
        }
        unreachable!("some number is free")
    }

    fn try_claim(path: &Path, command: &str, launch: Option<(&str, u32)>, resume: bool) -> Result<Claim> {
        let path = std::path::absolute(path)?;
        let holds = |name: &str| path.join(name).exists();
        // Looked at before anything is made, so that a folder which is refused stays as it was.
        let theirs = [RESULT_FILE, METRICS_FILE, CHECKPOINTS_FOLDER].into_iter().find(|name| holds(name));
        // Checkpoints that were copied into a new folder may be resumed.
        if let Some(name) =
            theirs.filter(|&name| !(holds(MARKER_FILE) || resume && name == CHECKPOINTS_FOLDER))
        {
            return Err(Error::usage(format!(
                "{} already holds {name}, and is no run folder",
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
                return Ok(Claim::Taken);
            }
            if marker.attempt > 0 && marker.command != command {
                return Err(Error::usage(format!(
                    "{} is a folder of `hpurun {}`",
                    path.display(),
                    marker.command
                ))
                .fix("choose another --out"));
            }
            if running.file().try_lock().is_err() {
                return Ok(Claim::Running);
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
        Ok(Claim::Ours(Self { path, attempt: marker.attempt, id: marker.id, rank, _running: running }))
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
