//! The head's loop: gather the ranks, start them together, and stop them all when one fails or a signal comes.

mod ending;
mod gathering;
mod script;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use hpurun_core::engine::{Event, Finished};
use hpurun_core::record::Failure;
use hpurun_core::signals::STOPPING;
use hpurun_core::{Cause, Error};
use hpurun_node::Environment;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::ending::Ending;
use self::script::ScriptWatch;
use super::console::Console;
use super::recorder::Recorder;
use super::script_log::ScriptLog;
use super::training_log::TrainingLog;
use super::{Notice, Observer};
use crate::diagnosis::LogEnd;
use crate::folder::RunFolder;
use crate::launcher::slurm::Replaced;
use crate::session::Session;
use crate::wire::{Exit, Hello, Order, Report, Sender};
use crate::{Plan, RankPlan, diagnosis, process, signals};

/// The most that scripts get after another rank has failed: they are usually stuck in a collective.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// How long to wait for the real cause, when the first rank to end says that it lost another.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(3);
/// How long killed ranks, and then mpirun, have to be gone.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The record is written again after a tenth of the run's time so far, within these limits.
const RECORD_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Gathering,
    Running,
    /// A rank has failed, and the others have not been told yet.
    Failing,
    /// The ranks have been signalled.
    Stopping,
    Killing,
    Over,
}

struct Member {
    hello: Hello,
    supervisor: Sender,
    plan: Option<RankPlan>,
    /// What its engine said last.
    last_event: Option<Result<Finished, Error>>,
    exit: Option<Exit>,
    is_gone: bool,
}

pub struct Watch<'a> {
    plan: &'a Plan,
    environment: &'a Environment,
    folder: Arc<RunFolder>,
    observer: Arc<dyn Observer>,
    console: Arc<Console>,
    notify: mpsc::Sender<Notice>,
    training: Option<TrainingLog>,
    script: Option<ScriptWatch>,
    script_sha256: Option<String>,
    started_at: SystemTime,
    started: Instant,
    /// One for each worker, until the ranks start.
    sessions: Vec<Session>,
    members: BTreeMap<u32, Member>,
    phase: Phase,
    /// When the phase has lasted too long.
    deadline: Option<Instant>,
    has_started: bool,
    was_signalled: bool,
    /// Whether the head itself got the signal. After a failure, mpirun may signal the supervisors.
    was_told_to_stop: bool,
    launcher_is_running: bool,
    launcher_code: Option<i32>,
    /// The signal that the run is stopping for, and when it came.
    signal: Option<(i32, Instant)>,
    /// The failure to report, with the exit code that it leads to.
    failure: Option<(Failure, u8)>,
}

impl<'a> Watch<'a> {
    pub fn new(
        plan: &'a Plan,
        environment: &'a Environment,
        folder: Arc<RunFolder>,
        observer: Arc<dyn Observer>,
        notify: mpsc::Sender<Notice>,
    ) -> Self {
        let placement = &plan.placement;
        let log = || {
            ScriptLog::new(&folder, placement.is_first(), placement.world_size(), placement.started_ranks())
        };
        Self {
            script: plan.job.script.clone().map(|options| ScriptWatch::new(options, log())),
            plan,
            environment,
            console: Arc::new(Console::new(
                Arc::clone(&observer),
                placement.world_size(),
                Replaced::of(environment),
            )),
            training: plan.job.training().map(|options| TrainingLog::new(options, &folder)),
            folder,
            observer,
            notify,
            script_sha256: plan.job.script_digest(),
            started_at: SystemTime::now(),
            started: Instant::now(),
            sessions: Vec::new(),
            members: BTreeMap::new(),
            phase: Phase::Gathering,
            deadline: None,
            has_started: false,
            was_signalled: false,
            was_told_to_stop: false,
            launcher_is_running: false,
            launcher_code: None,
            signal: None,
            failure: None,
        }
    }

    pub fn run(mut self, notices: &mpsc::Receiver<Notice>) -> Ending {
        let _ = self.folder.write_record(&self.record());
        let recorder = Recorder::start(Arc::clone(&self.folder));
        let [shortest, longest] = RECORD_INTERVALS;
        let (mut recorded_phase, mut next_record) = (self.phase, Instant::now() + shortest);
        self.wait_for_workers();
        while self.phase != Phase::Over {
            if self.phase != recorded_phase || Instant::now() >= next_record {
                self.training.iter_mut().for_each(TrainingLog::flush);
                self.script.iter_mut().for_each(|script| script.log.flush());
                // Under another launcher, one head is enough to keep the time.
                if self.plan.placement.is_first() {
                    recorder.save(self.record());
                }
                let interval = (self.started.elapsed() / 10).clamp(shortest, longest);
                (recorded_phase, next_record) = (self.phase, Instant::now() + interval);
            }
            let last_step_due = self.script.as_ref().and_then(|script| script.due);
            if last_step_due.is_some_and(|due| Instant::now() >= due) {
                self.on_last_step();
                continue;
            }
            let wake = self.deadline.into_iter().chain(last_step_due).fold(next_record, Instant::min);
            let notice = notices.recv_timeout(wake.saturating_duration_since(Instant::now())).ok();
            if notice.is_some() || self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                self.advance(notice);
            }
        }
        self.members.values().for_each(|member| member.supervisor.disconnect());
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while self.launcher_is_running && self.members.len() == self.plan.placement.started_ranks() {
            match notices.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Notice::LauncherEnded(status)) => {
                    (self.launcher_is_running, self.launcher_code) = (false, status.code())
                }
                Ok(_) => {}
                Err(_) => break,
            }
        }
        self.console.finish();
        recorder.finish();
        self.ending()
    }

    /// Acts on a notice, or on the end of the phase's time if there is none.
    fn advance(&mut self, notice: Option<Notice>) {
        match notice {
            Some(notice) => self.handle(notice),
            None => self.on_timeout(),
        }
        if self.has_started && self.members.values().all(|member| member.is_gone) {
            self.phase = Phase::Over;
        }
    }

    fn handle(&mut self, notice: Notice) {
        self.was_told_to_stop |= matches!(notice, Notice::Signal(signal) if STOPPING.contains(&signal));
        match notice {
            Notice::Signal(SIGINT)
                if self.signal.is_some_and(|(_, when)| when.elapsed() > Duration::from_secs(1)) =>
            {
                self.enter(Phase::Killing);
            }
            Notice::Signal(signal) | Notice::Report(_, Report::Signalled(signal), _) => {
                self.on_signal(signal)
            }
            Notice::WorkersAnswered(answer) => self.or_fail(|watch| watch.start_supervisors(answer?)),
            Notice::Hello(hello, supervisor) => self.or_fail(|watch| watch.on_hello(hello, supervisor)),
            Notice::Report(rank, Report::Ready(plan), _) => self.or_fail(|watch| watch.on_ready(rank, *plan)),
            Notice::Report(rank, Report::Refused(error), _) => self.lose(rank, Cause::Launch, error, ""),
            Notice::Report(rank, Report::Event(event), _) => self.on_event(rank, event),
            Notice::Report(member, Report::Probe(rank, message), _) => self.on_probe(member, rank, message),
            Notice::Report(rank, Report::Activity(activity), _) => self.on_activity(rank, Some(activity)),
            Notice::Report(rank, Report::Exited(exit), log) => {
                self.on_exit(rank, *exit, &log);
                self.on_activity(rank, None);
                self.plan_last_step();
            }
            Notice::Disconnected(rank, log) => {
                let node = self.members.get(&rank).map_or("", |member| &member.hello.node);
                let error =
                    Error::failed(format!("rank {rank} on {node} disappeared with its supervisor process"))
                        .fix(
                            "its Pod may have been evicted or killed for memory: see `kubectl describe pod`",
                        );
                self.lose(rank, Cause::LostRank, error, &log.all);
            }
            Notice::OutputFailed(stream, error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
                self.order(&Order::Close(stream));
            }
            Notice::OutputFailed(_, error) => {
                self.or_fail(|_| Err(Error::failed(format!("cannot write the ranks' output: {error}"))));
            }
            Notice::LauncherEnded(status) => {
                (self.launcher_is_running, self.launcher_code) = (false, status.code());
                // A lone supervisor's end is heard through its connection, with the rank's name.
                if !self.has_started || self.plan.placement.started_ranks() > 1 {
                    self.fail(self.launcher_failure(&format!("ended early ({status})")), 1);
                }
            }
        }
    }

    fn on_signal(&mut self, signal: i32) {
        if tracing::enabled!(tracing::Level::TRACE) {
            log_without_blocking(move || tracing::trace!("received {}", signals::name(signal)));
        }
        let stops = STOPPING.contains(&signal);
        self.was_signalled |= stops;
        if !stops && self.has_started {
            self.order(&Order::Signal(signal));
        } else if !stops {
            log_without_blocking(move || {
                tracing::info!("{} came before any rank had started", signals::name(signal))
            });
        } else if self.signal.is_none() && self.failure.is_none() {
            self.signal = Some((signal, Instant::now()));
            if self.has_started && self.plan.placement.is_first() {
                let grace = humantime::format_duration(self.plan.job.grace);
                log_without_blocking(move || {
                    tracing::info!("{}: the ranks have {grace} to stop", signals::name(signal))
                });
            }
            self.enter(Phase::Stopping);
        }
    }

    fn on_event(&mut self, rank: u32, event: Event) {
        if let Some(training) = self.training.as_mut().filter(|_| rank == 0) {
            training.record(&event);
        }
        self.observer.event(&event);
        if let Some(member) = self.members.get_mut(&rank) {
            match event {
                Event::Finished(finished) => member.last_event = Some(Ok(finished)),
                Event::Failed(error) => member.last_event = Some(Err(error)),
                _ => {}
            }
        }
    }

    fn on_exit(&mut self, rank: u32, exit: Exit, log: &LogEnd) {
        let Some(member) = self.members.get_mut(&rank) else { return };
        let code = exit.record.exit_code.or(exit.record.signal.map(|signal| 128 + signal)).unwrap_or(1);
        let stopped_for = member.last_event.as_ref().and_then(|word| word.as_ref().ok()?.signal);
        let reported = member.last_event.clone().and_then(Result::err);
        let was_reported = reported.is_some();
        let failure = diagnosis::failure(&exit, member.plan.as_ref(), reported, log);
        (member.exit, member.is_gone) = (Some(exit), true);

        if let Some(signal) = stopped_for {
            // The engines have agreed to stop, though the signal may have gone to only one of them.
            self.signal.get_or_insert((signal, Instant::now()));
        } else if code == 0 || self.script.as_ref().is_some_and(|script| script.is_finishing) {
        } else if self.training.is_none() {
            // A script that ends badly because it was told to stop has not failed.
            if self.phase < Phase::Stopping
                || self.failure.as_ref().is_some_and(|(first, _)| failure.at < first.at)
            {
                self.fail(failure, code as u8);
            }
        } else if self.signal.is_some() && (!was_reported || failure.follows_another) {
            // It was not training yet, or is beyond saving, and the others would wait for it in vain.
            self.enter(Phase::Killing);
        } else if self.phase < Phase::Killing || was_reported {
            let code = failure.error.exit_code();
            self.fail(failure, code);
        }
    }

    /// A rank that will never report an exit.
    fn lose(&mut self, rank: u32, cause: Cause, error: Error, log: &str) {
        let Some(member) = self.members.get_mut(&rank).filter(|member| !member.is_gone) else { return };
        member.is_gone = true;
        if self.signal.is_none() {
            let (code, log_tail) = (error.exit_code(), diagnosis::tail(log));
            self.fail(Failure { rank: Some(rank), log_tail, ..Failure::new(cause, error) }, code);
        }
    }

    fn or_fail(&mut self, act: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if let Err(error) = act(self) {
            let code = error.exit_code();
            self.fail(Failure::new(Cause::Launch, error), code);
        }
    }

    fn fail(&mut self, failure: Failure, code: u8) {
        let next = match (failure.follows_another, &self.training) {
            (true, _) => Phase::Failing,
            (false, None) => Phase::Stopping,
            // Engines cannot save without the rank that failed.
            (false, Some(_)) => Phase::Killing,
        };
        if self.failure.as_ref().is_none_or(|(first, _)| failure.precedes(first)) {
            self.failure = Some((failure, code));
        }
        self.enter(next);
    }

    fn on_timeout(&mut self) {
        match self.phase {
            Phase::Gathering => self.fail(self.launcher_failure("did not start all ranks in time"), 1),
            Phase::Running => {
                let limit = humantime::format_duration(self.plan.job.time_limit.unwrap_or_default());
                self.or_fail(|_| Err(Error::failed(format!("the ranks did not finish within {limit}"))));
            }
            Phase::Failing if self.training.is_none() => self.enter(Phase::Stopping),
            Phase::Failing => self.enter(Phase::Killing),
            Phase::Stopping => {
                if self.failure.is_none() {
                    log_without_blocking(|| {
                        tracing::warn!(
                            fix = "raise --grace",
                            "the grace period is over, so the ranks are killed"
                        )
                    });
                }
                self.enter(Phase::Killing);
            }
            // The ranks are dead, but a slow reader has not taken all their output yet.
            Phase::Killing if self.console.is_busy() && !self.was_signalled => {
                self.deadline = Some(Instant::now() + EXIT_TIMEOUT);
            }
            Phase::Killing | Phase::Over => self.phase = Phase::Over,
        }
    }

    /// Phases only advance.
    fn enter(&mut self, phase: Phase) {
        if phase <= self.phase {
            return;
        }
        let grace = self.plan.job.grace;
        self.phase = if self.has_started { phase } else { Phase::Over };
        let phase = self.phase;
        if tracing::enabled!(tracing::Level::TRACE) {
            log_without_blocking(move || tracing::trace!("the run is now in the phase {phase:?}"));
        }
        let limit = match self.phase {
            Phase::Running => self.plan.job.time_limit,
            Phase::Failing => Some(WAIT_FOR_CAUSE),
            Phase::Stopping => {
                let signal = self.signal.map(|(signal, _)| signal).filter(|&signal| signal != SIGHUP);
                // A supervisor that has been stopped would pass nothing on.
                process::continue_descendants();
                self.order(&Order::Signal(signal.unwrap_or(SIGTERM)));
                Some(if self.signal.is_some() { grace } else { grace.min(GRACE_AFTER_FAILURE) })
            }
            Phase::Killing => {
                self.order(&Order::Kill);
                Some(EXIT_TIMEOUT)
            }
            Phase::Gathering | Phase::Over => None,
        };
        self.deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
    }

    /// A supervisor that cannot be reached is noticed by the thread that reads from it.
    fn order(&self, order: &Order) {
        self.members
            .values()
            .filter(|member| !member.is_gone)
            .for_each(|member| drop(member.supervisor.send(order)));
    }
}

/// Logs without letting a stderr that nobody reads hold the ranks' signals up.
fn log_without_blocking(log: impl FnOnce() + Send + 'static) {
    let (done, wait) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        log();
        drop(done);
    });
    let _ = wait.recv_timeout(Duration::from_millis(500));
}
