//! The launcher's hold on an MPIJob's workers: an ssh session to each, for as long as the job lasts.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ChildStdin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::job_record::Ending;
use hpurun_core::{Cause, Error, Result, counted, variables};
use hpurun_node::Environment;
use hpurun_request::RankCount;

use super::Settings;
use crate::mpijob::{self, ATTEMPT_LIMIT, NO_SSH, Workers};
use crate::session::{News, Session};

const LOGIN_INTERVAL: Duration = Duration::from_secs(1);
/// How long a worker that crashed has to be restarted in its Pod. A lost node never brings it back.
const RESTART_TIMEOUT: Duration = Duration::from_secs(120);
/// The news of a worker may be this much behind its ranks' end.
const NEWS_DELAY: Duration = Duration::from_secs(1);
/// Above the time in which a stopping worker shows how it is being stopped.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
/// For each worker in one wait.
const MOST_ANNOUNCED: usize = 5;
/// The most of ssh's complaint that is repeated.
const LONGEST_COMPLAINT: usize = 200;

/// What became of the worker of this name. The worst sorts last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    Crashed(String),
    /// The operator replaces it.
    Deleted(String),
    /// The operator does not.
    Evicted(String),
}

impl Loss {
    pub fn ending(&self) -> Ending {
        let (cause, message) = match self {
            Self::Crashed(host) => {
                (Cause::WorkerLost, format!("its worker {host} crashed, or lost its node"))
            }
            Self::Deleted(host) => (Cause::Evicted, format!("its worker {host} was deleted, as in a drain")),
            Self::Evicted(host) => {
                (Cause::Evicted, format!("its worker {host} was evicted, and cannot be replaced"))
            }
        };
        Ending::failed(cause, Error::failed(message))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It has not got a node yet, or its replacement has not.
    Awaited,
    /// It has had its cards since then.
    Here(Instant),
    Stopping,
    Crashed(Instant),
    Evicted,
}

struct Worker {
    name: String,
    state: State,
    orders: Option<ChildStdin>,
    complaint: String,
    /// Before the present session.
    held: Duration,
    loss: Option<Loss>,
}

pub struct Claims {
    workers: Vec<Arc<Mutex<Worker>>>,
    wait_for_workers: Duration,
    note: Option<PathBuf>,
    /// Since when some workers have held cards without the others.
    idle_since: Option<Instant>,
    /// Whether an attempt has run, during which no worker was idle.
    has_run: bool,
    /// Each worker that is being waited for, with what ssh has said.
    announced: Vec<(String, String)>,
}

fn lock(worker: &Mutex<Worker>) -> MutexGuard<'_, Worker> {
    worker.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Claims {
    pub fn start(hostfile: &Path, settings: &Settings, environment: &Environment) -> Result<Self> {
        let hosts =
            Workers::read(hostfile, RankCount::Unstated, settings.wait_for_workers, environment)?.hosts;
        let claim = |host: mpijob::Host| {
            let name = host.name.split('.').next().unwrap_or_default().to_owned();
            let (orders, complaint, held) = (None, String::new(), Duration::ZERO);
            let worker = Arc::new(Mutex::new(Worker {
                name,
                state: State::Awaited,
                orders,
                complaint,
                held,
                loss: None,
            }));
            let (shared, environment) = (Arc::clone(&worker), environment.clone());
            thread::spawn(move || keep_claimed(&host.name, &shared, &environment));
            worker
        };
        Ok(Self {
            workers: hosts.into_iter().map(claim).collect(),
            wait_for_workers: settings.wait_for_workers,
            note: crate::worker::note_file(environment.get(variables::SSH_DIR).map(Into::into), environment),
            idle_since: None,
            has_run: false,
            announced: Vec::new(),
        })
    }

    /// The error ends the job. While no worker holds cards, the wait costs nothing and has no limit.
    pub fn are_all_here(&mut self) -> std::result::Result<bool, Box<Ending>> {
        let (mut missing, mut first_came) = (Vec::new(), None::<Instant>);
        for worker in self.workers.iter().map(|worker| lock(worker)) {
            match worker.state {
                State::Here(since) => first_came = Some(first_came.map_or(since, |first| first.min(since))),
                State::Evicted => return Err(Loss::Evicted(worker.name.clone()).ending().into()),
                State::Crashed(since) if since.elapsed() > RESTART_TIMEOUT.min(self.wait_for_workers) => {
                    return Err(Loss::Crashed(worker.name.clone()).ending().into());
                }
                _ if worker.complaint == NO_SSH => {
                    let error =
                        Error::usage(NO_SSH).fix("use an image with openssh-server and openssh-client");
                    return Err(Ending::failed(Cause::Launch, error).into());
                }
                _ => missing.push((worker.name.clone(), worker.complaint.clone())),
            }
        }
        let Some((name, complaint)) = missing.first() else {
            (self.idle_since, self.has_run, self.announced) = (None, true, Vec::new());
            self.workers.iter().for_each(|worker| lock(worker).loss = None);
            return Ok(true);
        };
        let note =
            self.note.as_ref().and_then(|note| serde_json::from_slice(&std::fs::read(note).ok()?).ok());
        if let Some(ending) = note {
            return Err(ending);
        }

        let after_attempt = |came: Instant| if self.has_run { Instant::now() } else { came };
        self.idle_since = first_came.map(|came| self.idle_since.unwrap_or_else(|| after_attempt(came)));
        if self.idle_since.is_some_and(|since| since.elapsed() > self.wait_for_workers) {
            let (count, all) = (counted(missing.len(), "worker"), self.workers.len());
            let limit = humantime::format_duration(self.wait_for_workers);
            let error = Error::failed(format!(
                "{count} of {all} did not come within {limit}, while the others held their cards ({name}: {complaint})"
            ));
            let fix = "`hpurun cards` shows the free cards; defaults.wait_for_workers in the site profile sets this time";
            return Err(Ending::failed(Cause::WorkersMissing, error.fix(fix)).into());
        }
        // The first login takes a moment even if the worker is there.
        for waiting in missing.into_iter().filter(|(_, complaint)| !complaint.is_empty()) {
            if !self.announced.contains(&waiting)
                && self.announced.len() < MOST_ANNOUNCED * self.workers.len()
            {
                tracing::info!("waiting for {} ({})", waiting.0, waiting.1);
                self.announced.push(waiting);
            }
        }
        Ok(false)
    }

    /// Whether a worker is missing, so that the command cannot go on.
    pub fn has_gap(&self) -> bool {
        self.workers.iter().any(|worker| match lock(worker).state {
            State::Here(_) => false,
            // It may only have lost this session. If it has lost its ranks too, the command ends by itself.
            State::Crashed(since) => since.elapsed() > RESTART_TIMEOUT,
            _ => true,
        })
    }

    /// The worst that has happened to a worker in the attempt that has just failed.
    pub fn take_loss(&self) -> Option<Loss> {
        let asked = Instant::now();
        let is_unsettled = || self.workers.iter().any(|worker| lock(worker).state == State::Stopping);
        while asked.elapsed() < NEWS_DELAY || (is_unsettled() && asked.elapsed() < SETTLE_TIMEOUT) {
            thread::sleep(Duration::from_millis(100));
        }
        let recent = |mut worker: MutexGuard<Worker>| {
            let has_long_recovered =
                matches!(worker.state, State::Here(since) if since.elapsed() > RESTART_TIMEOUT);
            worker.loss.take().filter(|loss| !(has_long_recovered && matches!(loss, Loss::Crashed(_))))
        };
        self.workers.iter().map(|worker| lock(worker)).filter_map(recent).max()
    }

    /// How long a worker has held its cards, as the mean over the workers.
    pub fn worker_seconds(&self) -> f64 {
        let held = self.workers.iter().map(|worker| lock(worker)).map(|worker| match worker.state {
            State::Here(since) => worker.held + since.elapsed(),
            _ => worker.held,
        });
        held.sum::<Duration>().as_secs_f64() / self.workers.len() as f64
    }

    /// Ends the workers, which frees their cards even if the operator is down.
    pub fn release(self) {
        let asked = Instant::now();
        for worker in &self.workers {
            let _ = lock(worker).orders.as_mut().map(|orders| writeln!(orders));
        }
        let is_held = || self.workers.iter().any(|worker| matches!(lock(worker).state, State::Here(_)));
        while is_held() && asked.elapsed() < 2 * NEWS_DELAY {
            thread::sleep(Duration::from_millis(20));
        }
        let _ = self.note.map(std::fs::remove_file);
    }
}

fn keep_claimed(host: &str, worker: &Mutex<Worker>, environment: &Environment) {
    while lock(worker).state != State::Evicted {
        let opened = mpijob::try_login(host, environment, ATTEMPT_LIMIT)
            .and_then(|()| Session::open(host, environment, "").map_err(|error| error.message));
        match opened {
            Ok(session) => follow(session, worker),
            Err(complaint) => lock(worker).complaint = complaint.chars().take(LONGEST_COMPLAINT).collect(),
        }
        thread::sleep(LOGIN_INTERVAL);
    }
}

fn follow(mut session: Session, shared: &Mutex<Worker>) {
    let mut since = Instant::now().checked_sub(session.idle_for).unwrap_or_else(Instant::now);
    {
        let mut worker = lock(shared);
        // If only the connection broke, the time before that is already counted.
        if let State::Crashed(broke) = worker.state {
            since = since.max(broke);
        }
        (worker.state, worker.orders, worker.complaint) =
            (State::Here(since), session.take_orders(), String::new());
    }
    let is_stopping = session.next_news() == Some(News::Stopping);
    {
        let mut worker = lock(shared);
        (worker.state, worker.held) = (State::Stopping, worker.held + since.elapsed());
    }
    let is_deleted = is_stopping && session.next_news() == Some(News::Deleted);
    let mut worker = lock(shared);
    let name = worker.name.clone();
    let (state, loss) = match (is_stopping, is_deleted) {
        (true, true) => (State::Awaited, Loss::Deleted(name)),
        (true, false) => (State::Evicted, Loss::Evicted(name)),
        (false, _) => (State::Crashed(Instant::now()), Loss::Crashed(name)),
    };
    (worker.state, worker.orders) = (state, None);
    worker.loss = worker.loss.take().max(Some(loss));
}
