//! Taking a folder for a command's results: a new one, or with `--resume` one that no other hpurun is using.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hpurun_core::job_record::JOB_FILE;
use hpurun_core::{Error, Result, files};
use hpurun_node::Environment;
use hpurun_request::FolderFlags;

/// Where run folders go when `--out` is not given.
pub const DEFAULT_PARENT: &str = "hpurun-runs";
/// How long a folder may still be locked by an hpurun that has just ended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The answer of one try to take a folder.
pub(super) enum Claim<T> {
    Ours(T),
    /// It holds earlier results, and `--resume` was not given.
    Used,
    /// Another hpurun is running in it.
    Busy,
}

/// Refuses `--resume` without `--out`.
pub fn check_resume(flags: &FolderFlags) -> Result<()> {
    match flags {
        FolderFlags { out: None, resume: true } => Err(Error::usage("--resume needs to know which folder")
            .fix("add --out with the folder of the earlier run")),
        _ => Ok(()),
    }
}

/// The paths to try for a new folder: `COMMAND-NAME`, then `COMMAND-NAME-2` and so on. The default name is the time.
pub fn new_folders(parent: &Path, command: &str, name: Option<String>) -> impl Iterator<Item = PathBuf> {
    let now = || humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let name = name.unwrap_or_else(|| now().replace(['-', ':', 'Z'], "").replace('T', "-"));
    let first = parent.join(format!("{command}-{name}"));
    std::iter::once(first).chain((2..).map(move |number| parent.join(format!("{command}-{name}-{number}"))))
}

/// Calls `try_claim` on `--out`, or on new folders until one is free. Kubernetes starts a Job's next Pod while the
/// last one is still saving, so in a Pod a busy folder is waited for, up to `wait_in_pod`.
pub(super) fn claim<T>(
    flags: &FolderFlags,
    (command, name): (&str, Option<String>),
    wait_in_pod: Duration,
    environment: &Environment,
    try_claim: impl Fn(&Path) -> Result<Claim<T>>,
) -> Result<T> {
    check_resume(flags)?;
    let Some(out) = &flags.out else {
        for path in new_folders(&default_parent(environment), command, name) {
            if let Claim::Ours(folder) = try_claim(&path)? {
                return Ok(folder);
            }
        }
        unreachable!("some number is free")
    };
    let unusable = |error: Error| {
        Error::usage(error.message)
            .fix(error.fix.unwrap_or("pass --out with a folder that you can write to".into()))
    };
    let in_pod = environment.get("KUBERNETES_SERVICE_HOST").is_some();
    let timeout = LOCK_TIMEOUT.saturating_add(if in_pod { wait_in_pod } else { Duration::ZERO });
    let (started, shown, mut has_said) = (Instant::now(), out.display(), false);
    loop {
        match try_claim(out).map_err(unusable)? {
            Claim::Ours(folder) => return Ok(folder),
            Claim::Used => {
                return Err(Error::usage(format!("{shown} already holds a run"))
                    .fix("add --resume to continue it, or choose another --out"));
            }
            Claim::Busy if started.elapsed() >= timeout => {
                return Err(Error::usage(format!("another hpurun is still running in {shown}"))
                    .fix("wait for it to end, or choose another --out"));
            }
            Claim::Busy if in_pod && !std::mem::replace(&mut has_said, true) => {
                tracing::info!("waiting for another hpurun to finish in {shown}");
            }
            Claim::Busy => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn default_parent(environment: &Environment) -> PathBuf {
    if hpurun_node::is_writable(DEFAULT_PARENT.as_ref()) {
        return DEFAULT_PARENT.into();
    }
    let parent = environment.scratch_folder().join(DEFAULT_PARENT);
    let shown = parent.display();
    tracing::warn!(fix = "pass --out", "the working folder is not writable, so the run folder is in {shown}");
    parent
}

/// The folder of a command that starts several runs. Only this process writes to it.
pub struct StudyFolder {
    /// As the user named it.
    pub path: PathBuf,
    _lock: fs_err::File,
}

impl StudyFolder {
    /// Takes a folder that is empty, or with `--resume` one that `command` has used.
    pub fn claim(flags: &FolderFlags, command: &str) -> Result<Self> {
        claim(flags, (command, None), Duration::MAX, &Environment::current(), |path| {
            let lock_path = path.join(format!(".{command}.lock"));
            // A cluster job has already put its record, its log and its code there.
            let is_a_new_job = path.join(JOB_FILE).exists() && !holds_a_run(path);
            let has_files =
                !is_a_new_job && std::fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
            if has_files && !lock_path.exists() {
                let message = format!("{} holds other files", path.display());
                return Err(Error::usage(message).fix("choose a new folder for --out"));
            }
            if has_files && !flags.resume {
                return Ok(Claim::Used);
            }
            fs_err::create_dir_all(path)?;
            let lock = files::open_lock(&lock_path)?;
            let is_free = lock.file().try_lock().is_ok();
            Ok(if is_free { Claim::Ours(Self { path: path.to_owned(), _lock: lock }) } else { Claim::Busy })
        })
    }
}

/// Every run and every study leaves a lock file.
fn holds_a_run(folder: &Path) -> bool {
    super::claimed_at(folder) > 0.0
}
