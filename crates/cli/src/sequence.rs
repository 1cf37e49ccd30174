//! What `bench`, `compare` and `validate` share: a folder of their own, and runs that are each a child hpurun.

use std::ffi::OsStr;
use std::marker::PhantomData;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use clap::builder::BoolishValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, FromArgMatches};
use hpurun_core::record::{self, CHECKPOINTS_FOLDER, RESULT_FILE, RunRecord};
use hpurun_core::signals::STOPPING;
use hpurun_core::{Error, Result, files, variables};
use hpurun_launch::{DEFAULT_PARENT, catch_signals, send_signal};
use nix::sys::signal::Signal;
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

use crate::logging::{self, LogFormat};

/// Some of the flags of `train` or `run`.
pub trait Selection {
    fn flags() -> Vec<Arg>;
}

/// The flags that `T` defines, if `wanted` accepts their long names.
pub fn flags_of<T: Args>(wanted: impl Fn(&str) -> bool) -> Vec<Arg> {
    let command = T::augment_args(clap::Command::new(""));
    command.get_arguments().filter(|flag| flag.get_long().is_some_and(&wanted)).cloned().collect()
}

/// Flags that are checked here as the child would check them, and then passed on as they were typed.
pub struct Passed<S> {
    /// Such as `--epochs=3`, in the order of their definitions.
    pub words: Vec<String>,
    selection: PhantomData<S>,
}

impl<S: Selection> Args for Passed<S> {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(S::flags())
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl<S: Selection> FromArgMatches for Passed<S> {
    fn from_arg_matches(matches: &ArgMatches) -> clap::error::Result<Self> {
        let mut words = Vec::new();
        for flag in S::flags() {
            let (id, long) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            if !flag.get_action().takes_values() {
                words.push(format!("--{long}"));
                continue;
            }
            for value in matches.get_raw(id).into_iter().flatten() {
                let value =
                    value.to_str().ok_or_else(|| clap::Error::new(clap::error::ErrorKind::InvalidUtf8))?;
                words.push(format!("--{long}={value}"));
            }
        }
        Ok(Self { words, selection: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> clap::error::Result<()> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

/// Reads words as the flags of `T`. The error is clap's first sentence.
pub fn parse<T: Args + FromArgMatches>(words: &[String]) -> std::result::Result<T, String> {
    let command = T::augment_args(clap::Command::new("").no_binary_name(true).disable_help_flag(true));
    command.try_get_matches_from(words).and_then(|matches| T::from_arg_matches(&matches)).map_err(|error| {
        error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    })
}

#[derive(Args)]
#[command(next_help_heading = "Results")]
pub struct FolderFlags {
    /// The folder for the results and each run [default: a new one in hpurun-runs/]
    #[arg(long, value_name = "DIR", env = variables::OUT)]
    pub out: Option<PathBuf>,

    /// Carry on in that folder, keeping the runs that finished; an empty one starts afresh
    #[arg(long, env = variables::RESUME, value_parser = BoolishValueParser::new())]
    pub resume: bool,

    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
}

/// A folder that this process alone writes to.
pub struct Folder {
    pub path: PathBuf,
    _lock: fs_err::File,
}

impl FolderFlags {
    /// The folder to use, which is not made yet. A new one goes into `parent`, or else hpurun-runs/.
    pub fn choose(&self, command: &str, parent: Option<&Path>) -> Result<PathBuf> {
        if let Some(out) = &self.out {
            return Ok(out.clone());
        }
        if self.resume {
            return Err(Error::usage("--resume needs to know which folder").fix("add --out with that folder"));
        }
        let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let stamp = now.replace(['-', ':', 'Z'], "").replace(['T', '.'], "-");
        Ok(parent.unwrap_or(DEFAULT_PARENT.as_ref()).join(format!("{command}-{stamp}")))
    }

    /// Takes a folder that is empty, or with `--resume` one that `command` has used.
    pub fn claim(&self, path: PathBuf, command: &str) -> Result<Folder> {
        let lock_path = path.join(format!(".{command}.lock"));
        let shown = path.display();
        match std::fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some()) {
            true if !lock_path.exists() => {
                return Err(
                    Error::usage(format!("{shown} holds other files")).fix("choose a new folder for --out")
                );
            }
            true if !self.resume => {
                return Err(Error::usage(format!("{shown} already holds the results of `hpurun {command}`"))
                    .fix("add --resume to carry on with them, or choose another --out"));
            }
            _ => {}
        }
        let unusable =
            |error: Error| Error::usage(error.message).fix("pass --out with a folder that you may write");
        let lock =
            fs_err::create_dir_all(&path).map_err(Error::from).and_then(|()| files::open_lock(&lock_path));
        let lock = lock.map_err(unusable)?;
        if lock.file().try_lock().is_err() {
            // Kubernetes starts a Job's next Pod while the last is still ending.
            if std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() {
                return Err(Error::usage(format!("another hpurun is still running in {shown}"))
                    .fix("wait for it to end, or choose another --out"));
            }
            tracing::info!("waiting for another hpurun to leave {shown}");
            lock.lock()?;
        }
        Ok(Folder { path, _lock: lock })
    }
}

/// This program again, logging as this process does.
pub fn hpurun<S: AsRef<OsStr>>(words: impl IntoIterator<Item = S>) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(words).env_remove(variables::OUT).env_remove(variables::RESUME).stdin(Stdio::null());
    match logging::format() {
        LogFormat::Json => command.env(variables::LOG_FORMAT, "json"),
        LogFormat::Plain => command.env(variables::LOG_FORMAT, "plain"),
        LogFormat::Auto | LogFormat::Bars => command.env_remove(variables::LOG_FORMAT),
    };
    Ok(command)
}

/// Runs children one at a time, and passes signals on to them.
pub struct Runs {
    signals: Signals,
    stopped_by: Option<i32>,
}

impl Runs {
    pub fn new() -> Result<Self> {
        Ok(Self { signals: catch_signals()?, stopped_by: None })
    }

    /// The exit code to end with, once a signal has asked for that.
    pub fn interruption(&mut self) -> Option<u8> {
        let pending = self.signals.pending().find(|signal| STOPPING.contains(signal));
        self.stopped_by = self.stopped_by.or(pending);
        self.stopped_by.map(|signal| 128 + signal as u8)
    }

    /// Waits for the child, and returns its exit code. `folder` is its run folder.
    pub fn run(&mut self, command: &mut Command, folder: &Path) -> Result<u8> {
        self.run_within(None, command, folder)
    }

    /// As [`Self::run`], and the child gets SIGTERM once `limit` has passed.
    #[expect(unsafe_code)]
    pub fn run_within(
        &mut self,
        limit: Option<Duration>,
        command: &mut Command,
        folder: &Path,
    ) -> Result<u8> {
        // In a session of its own, the child gets a terminal's Ctrl-C only from here. A second would cut its grace short.
        let prepare = || {
            nix::unistd::setsid()?;
            Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)
        };
        // SAFETY: `prepare` makes only system calls.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let pid = child.id().cast_signed();
        let mut deadline = limit.map(|limit| Instant::now() + limit);
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            for signal in self.signals.pending() {
                self.stopped_by = self.stopped_by.or(STOPPING.contains(&signal).then_some(signal));
                send_signal(pid, signal);
            }
            if deadline.take_if(|deadline| Instant::now() >= *deadline).is_some() {
                send_signal(pid, SIGTERM);
            }
            std::thread::sleep(Duration::from_millis(20));
        };
        discard_checkpoints(folder);
        Ok(status.code().map_or(1, |code| code as u8))
    }
}

/// Those of a built-in model are large, and a measurement is never resumed. What a script saved is the user's.
fn discard_checkpoints(run: &Path) {
    if RunRecord::read(&run.join(RESULT_FILE)).is_ok_and(|record| record.training.is_some()) {
        for checkpoint in record::checkpoints(run).unwrap_or_default() {
            let _ = std::fs::remove_dir_all(checkpoint);
        }
        let _ = std::fs::remove_dir(run.join(CHECKPOINTS_FOLDER));
    }
}
