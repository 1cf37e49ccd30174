//! The first process of a cluster job. It runs the job's command as its child, keeps the job's record and log, and does
//! for an MPIJob what the operator does not: it keeps the time, retries, and frees the workers.

mod code;
mod journal;
mod log;
mod workers;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use hpurun_core::job_record::{Ending, JOB_LOG};
use hpurun_core::record::{RESULT_FILE, RunRecord, Status};
use hpurun_core::signals::STOPPING;
use hpurun_core::{Cause, Error, Result, now, parse_duration, variables};
use hpurun_node::Environment;
use hpurun_request::Request;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use signal_hook::consts::{SIGKILL, SIGTERM};

use self::journal::Journal;
use self::workers::{Claims, Loss};
use crate::process::{self, Detached};
use crate::{operators_hostfile, signals};

const TICK: Duration = Duration::from_millis(100);
/// After its grace period, the command has this long to write its result.
const KILL_MARGIN: Duration = Duration::from_secs(10);
/// The most of a failure's message that is repeated in a Pod's status, which holds 4 KiB.
const LONGEST_MESSAGE: usize = 600;
const NOT_FOR_THE_COMMAND: [&str; 3] = [variables::JOB_DIR, variables::SUBMISSION, variables::WORKER_NOTES];

/// An hpurun that `kubectl exec` starts has the same variables, but no parent in the container.
pub fn is_first_process(request: &Request) -> bool {
    let is_visitor = nix::unistd::getppid().as_raw() == 0 && std::process::id() != 1;
    Environment::current().get(variables::JOB_DIR).is_some()
        && !is_visitor
        && !matches!(request, Request::Worker(_))
}

/// Returns the exit code of the Pod.
pub fn run_as_first_process(request: &Request) -> Result<u8> {
    process::adopt_orphans();
    let (notify, signals) = mpsc::channel();
    signals::on_signal(move |signal| _ = notify.send(signal))?;
    let environment = Environment::current();
    let settings = Settings::read(&environment)?;
    let journal = Journal::open(&settings)?;
    if let Some(ending) = journal.earlier_end(&settings) {
        tracing::info!("an earlier Pod has already ended this job, with exit code {}", ending.exit_code);
        ending.tell_kubernetes();
        return Ok(ending.exit_code);
    }
    let log = log::Capture::start(settings.folder.join(JOB_LOG))?;
    let mut job = FirstProcess { request, environment, settings, journal, signals, workers: None };
    let ending = job.run().unwrap_or_else(|error| explained(Ending::failed(Cause::Launch, error)));
    ending.tell_kubernetes();
    job.journal.end(ending.clone());
    if let Some(workers) = job.workers.filter(|_| ending.is_final) {
        workers.release();
    }
    process::kill_descendants(&[]);
    log.finish();
    job.journal.finish();
    Ok(ending.exit_code)
}

/// From the manifest's variables.
struct Settings {
    folder: PathBuf,
    out: PathBuf,
    cards: u32,
    retries: u32,
    time: Duration,
    grace: Duration,
    wait_for_workers: Duration,
    hostfile: Option<PathBuf>,
    is_array_task: bool,
    submission: Option<hpurun_core::job_record::Submission>,
}

impl Settings {
    fn read(environment: &Environment) -> Result<Self> {
        fn parsed<T, E: std::fmt::Display>(
            environment: &Environment,
            name: &str,
            parse: impl Fn(&str) -> std::result::Result<T, E>,
        ) -> Result<Option<T>> {
            let value = environment.get(name).map(parse).transpose();
            value.map_err(|why| Error::usage(format!("{name}: {why}")).fix("correct it in the manifest"))
        }
        let count = |name| Ok::<_, Error>(parsed(environment, name, str::parse)?.unwrap_or(0));
        let time = |name| Ok::<_, Error>(parsed(environment, name, parse_duration)?.unwrap_or(Duration::MAX));
        let folder = std::path::absolute(environment.get(variables::JOB_DIR).unwrap_or_default())?;
        Ok(Self {
            out: environment.get(variables::OUT).map_or_else(|| folder.clone(), PathBuf::from),
            folder,
            cards: count(variables::JOB_CARDS)?,
            retries: count(variables::RETRIES)?,
            time: time(variables::TIME_LIMIT)?,
            grace: time(variables::GRACE)?,
            wait_for_workers: time(variables::WAIT_FOR_WORKERS)?,
            hostfile: operators_hostfile(environment),
            is_array_task: environment.get("JOB_COMPLETION_INDEX").is_some(),
            submission: parsed(environment, variables::SUBMISSION, |text| serde_json::from_str(text))?,
        })
    }
}

/// Why the command was told to stop.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Signal(i32),
    TimeLimit,
    Workers,
}

struct FirstProcess<'a> {
    request: &'a Request,
    environment: Environment,
    settings: Settings,
    journal: Journal,
    signals: mpsc::Receiver<i32>,
    /// Only in an MPIJob.
    workers: Option<Claims>,
}

impl FirstProcess<'_> {
    fn run(&mut self) -> Result<Ending> {
        self.journal.begin()?;
        if let Some(hostfile) = &self.settings.hostfile {
            self.workers = Some(Claims::start(hostfile, &self.settings, &self.environment)?);
            if self.journal.failures() > self.settings.retries {
                let error = Error::failed("its launcher was killed, and no retry is left");
                return Ok(explained(Ending::failed(Cause::Signal, error)));
            }
        }
        let mut snapshot_folder = None;
        loop {
            if self.journal.time_left().is_zero() {
                // Kubernetes does not retry a Job after this code.
                return Ok(self.out_of_time(2));
            }
            if let Some(ending) = self.wait_for_workers() {
                return Ok(ending);
            }
            let folder = match &snapshot_folder {
                Some(folder) => folder,
                None => snapshot_folder.insert(self.record_code()?),
            };
            let began = now();
            let (code, stop) = self.attempt(&mut self.command(folder.as_deref())?)?;
            if let Some(ending) = self.judge(code, stop, began) {
                return Ok(ending);
            }
        }
    }

    fn record_code(&mut self) -> Result<Option<PathBuf>> {
        code::record(self.request, &self.settings, &mut self.journal, &self.environment)
    }

    fn command(&self, snapshot_folder: Option<&Path>) -> Result<Command> {
        let (program, args) = match self.request {
            Request::Batch(batch) => ("bash".into(), vec![batch.script.clone().into()]),
            _ => (std::env::current_exe()?, std::env::args_os().skip(1).collect()),
        };
        let mut command = Command::new(program);
        command.args(args);
        for name in NOT_FOR_THE_COMMAND {
            command.env_remove(name);
        }
        // A batch script's own `python` must find the requirements too.
        if let Some(python) = self.environment.get(variables::PYTHON) {
            let python = hpurun_node::python::Candidate { path: python.into(), origin: String::new() };
            command.envs(
                crate::script::search_path(Some(&python), &self.environment).map(|path| ("PATH", path)),
            );
        }
        if let Some(folder) = snapshot_folder {
            command.env("PWD", folder).current_dir(folder);
        }
        Ok(command)
    }

    /// Sleeps for a moment, keeps the record current, and returns a signal if one came.
    fn tick(&mut self) -> Option<i32> {
        let signal = self.signals.recv_timeout(TICK).ok();
        self.journal.update(self.workers.as_ref().map(Claims::worker_seconds));
        signal
    }

    fn wait_for_workers(&mut self) -> Option<Ending> {
        loop {
            match self.workers.as_mut()?.are_all_here() {
                Ok(true) => return None,
                Ok(false) => {}
                Err(ending) => return Some(explained(*ending)),
            }
            process::reap();
            if let Some(signal) = self.tick().filter(|signal| STOPPING.contains(signal)) {
                return Some(self.interrupted(128 + signal as u8));
            }
        }
    }

    /// Runs the command once, and returns its exit code.
    fn attempt(&mut self, command: &mut Command) -> Result<(u8, Option<Stop>)> {
        let child = Detached::default().spawn(command).map_err(|error| {
            Error::usage(format!("cannot start {}: {error}", command.get_program().display()))
        })?;
        let child = process::pid_of(&child);
        self.journal.start_clock();
        let mut stop: Option<(Stop, Instant)> = None;
        let code = loop {
            if let Some(code) = exit_code_of(child) {
                break code;
            }
            let reason = match self.tick() {
                Some(signal) if !STOPPING.contains(&signal) => {
                    process::send_signal(child.as_raw(), signal);
                    None
                }
                Some(signal) => Some(Stop::Signal(signal)),
                None if self.journal.must_stop() => Some(Stop::TimeLimit),
                None => self.workers.as_ref().is_some_and(Claims::has_gap).then_some(Stop::Workers),
            };
            match (reason, &mut stop) {
                (Some(reason), None) => {
                    let signal = if let Stop::Signal(signal) = reason { signal } else { SIGTERM };
                    process::send_signal(child.as_raw(), signal);
                    stop = Some((reason, Instant::now()));
                }
                // When a job is cancelled, its workers may hear of it first.
                (Some(Stop::Signal(signal)), Some((first @ Stop::Workers, _))) => {
                    *first = Stop::Signal(signal)
                }
                (_, Some((_, since)))
                    if since.elapsed().saturating_sub(KILL_MARGIN) > self.settings.grace =>
                {
                    process::send_signal(-child.as_raw(), SIGKILL);
                }
                _ => {}
            }
        };
        process::send_signal(-child.as_raw(), SIGKILL);
        self.journal.stop_clock();
        Ok((code, stop.map(|(reason, _)| reason)))
    }

    /// `None` asks for another attempt.
    fn judge(&mut self, code: u8, stop: Option<Stop>, began: f64) -> Option<Ending> {
        // A command that exits with 0 because it was told to stop has not finished its work.
        let stopped_code = if code == 0 { 128 + SIGTERM as u8 } else { code };
        match stop {
            None if code == 0 => return Some(ending(Status::Succeeded, 0, true)),
            Some(Stop::TimeLimit) => return Some(self.out_of_time(stopped_code)),
            Some(Stop::Signal(_)) if self.journal.is_near_pod_deadline() => {
                return Some(self.out_of_time(stopped_code));
            }
            Some(Stop::Signal(_)) => return Some(self.interrupted(stopped_code)),
            _ => {}
        }
        let Some(workers) = &self.workers else { return Some(failure(code, &self.settings.out, began)) };
        let (loss, retries) = (workers.take_loss(), self.settings.retries);
        if self.signals.try_iter().any(|signal| STOPPING.contains(&signal)) {
            return Some(self.interrupted(stopped_code));
        }
        match loss {
            Some(Loss::Deleted(host)) if retries > 0 => {
                tracing::warn!(
                    "{host} was deleted, as in a drain or a preemption; this does not count as a retry"
                );
                return None;
            }
            Some(loss @ (Loss::Deleted(_) | Loss::Evicted(_))) => return Some(explained(loss.ending())),
            _ => {}
        }
        let failures = self.journal.count_failure();
        if failures <= retries && code != 2 {
            tracing::warn!("the command failed with exit code {stopped_code}; retry {failures} of {retries}");
            return None;
        }
        let own = || Ending { is_final: true, ..failure(stopped_code, &self.settings.out, began) };
        Some(loss.map_or_else(own, |loss| explained(loss.ending())))
    }

    fn out_of_time(&self, exit_code: u8) -> Ending {
        let ending = Ending::failed(Cause::Deadline, Error::failed("it reached its time limit"));
        explained(Ending { exit_code, is_final: self.workers.is_some(), ..ending })
    }

    /// The next launcher takes the workers over, if the user asked for retries.
    fn interrupted(&self, exit_code: u8) -> Ending {
        ending(Status::Interrupted, exit_code, self.workers.is_some() && self.settings.retries == 0)
    }
}

fn ending(status: Status, exit_code: u8, is_final: bool) -> Ending {
    Ending { status, exit_code, cause: None, message: None, fix: None, is_final }
}

/// With the cause that the command has recorded since it `began`. It has shown that cause itself.
fn failure(exit_code: u8, out: &Path, began: f64) -> Ending {
    let failure = RunRecord::read(&out.join(RESULT_FILE)).ok().and_then(|record| record.failure);
    let failure = failure.filter(|failure| failure.at >= began);
    let unrecorded = if exit_code == 2 { Cause::Usage } else { Cause::ExitCode };
    Ending {
        cause: Some(failure.as_ref().map_or(unrecorded, |failure| failure.cause)),
        message: failure.map(|failure| failure.error.message.chars().take(LONGEST_MESSAGE).collect()),
        ..ending(Status::Failed, exit_code, false)
    }
}

fn explained(ending: Ending) -> Ending {
    tracing::error!(fix = ending.fix, "the job ends: {}", ending.message.as_deref().unwrap_or_default());
    ending
}

/// Reaps every child that has ended, as a container's first process must.
fn exit_code_of(wanted: Pid) -> Option<u8> {
    let mut code = None;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, own)) if pid == wanted => code = Some(own as u8),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == wanted => code = Some(128 + signal as u8),
            Ok(WaitStatus::StillAlive) | Err(_) => return code,
            Ok(_) => {}
        }
    }
}
