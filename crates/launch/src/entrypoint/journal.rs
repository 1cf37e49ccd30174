//! Keeps `job.json` current, and from it the time and the retries that the job has left.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, UNIX_EPOCH};

use hpurun_core::files::{self, Unreadable};
use hpurun_core::job_record::{Ending, FORMAT, JOB_FILE, JobRecord, Start};
use hpurun_core::record::{LOGS_FOLDER, Status};
use hpurun_core::{Error, Result, now};

use super::Settings;

const SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// It does not end in `.lock`, which marks a folder that a run has taken.
const LOCK_FILE: &str = ".job-running";
/// The longest that the next Pod waits for one that is still saving.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// A Pod's deadline counts from a moment before its sandbox is made.
const SANDBOX_DELAY: f64 = 30.0;

pub struct Journal {
    record: JobRecord,
    pub current: Start,
    /// The time limit that earlier Pods of this submission have left.
    allowance: f64,
    /// That of a Job's Pod, which Kubernetes enforces.
    pod_limit: Option<f64>,
    /// When the time was last counted, while it runs.
    clock: Option<f64>,
    last_saved: Instant,
    saves: mpsc::Sender<JobRecord>,
    writer: JoinHandle<()>,
    path: std::path::PathBuf,
    _lock: fs_err::File,
}

impl Journal {
    pub fn open(settings: &Settings) -> Result<Self> {
        let folder = &settings.folder;
        let unusable = |error: Error| {
            Error::usage(format!("cannot use the job's folder: {error}"))
                .fix("check that Pods may write to storage.runs of the site profile")
        };
        fs_err::create_dir_all(folder.join(LOGS_FOLDER)).map_err(|error| unusable(error.into()))?;
        let (lock, asked) = (files::open_lock(&folder.join(LOCK_FILE)).map_err(unusable)?, Instant::now());
        let patience = settings.grace.saturating_mul(2).min(LONGEST_WAIT);
        while matches!(lock.file().try_lock(), Err(std::fs::TryLockError::WouldBlock))
            && asked.elapsed() < patience
        {
            thread::sleep(Duration::from_millis(100));
        }
        let path = folder.join(JOB_FILE);
        let starts = match JobRecord::read(folder) {
            Ok(record) => record.starts,
            Err(Unreadable::Newer(error)) => return Err(error),
            Err(Unreadable::Damaged(_)) => files::set_aside(&path).map(|_| Vec::new())?,
        };
        let (cards, out, submission) = (settings.cards, settings.out.clone(), settings.submission.clone());
        let is_mpijob = settings.hostfile.is_some();
        let submitted = submission.as_ref().map(|submission| submission.at);
        let started = if is_mpijob { now() } else { pod_start() };
        let mut current = Start { submitted, started, ..Start::default() };
        let (time, attempts) =
            (settings.time.as_secs_f64(), if is_mpijob { 1 } else { settings.retries + 1 });
        let mut allowance = time * f64::from(attempts);
        for start in starts.iter().filter(|start| start.submitted == submitted) {
            allowance -= start.seconds.min(time);
            current.failures = start.failures + u32::from(start.ending.is_none());
        }
        // On a thread of its own, so that a slow disk holds no signal up. The next save is the next try.
        let (saves, waiting) = mpsc::channel::<JobRecord>();
        let target = path.clone();
        let writer = thread::spawn(move || {
            while let Ok(record) = waiting.recv() {
                let _ = files::write_json(&target, &waiting.try_iter().last().unwrap_or(record));
            }
        });
        Ok(Self {
            record: JobRecord { format: FORMAT, cards, out, submission, starts },
            current,
            allowance,
            pod_limit: (!is_mpijob).then_some(time),
            clock: (!is_mpijob).then_some(started),
            last_saved: Instant::now(),
            saves,
            writer,
            path,
            _lock: lock,
        })
    }

    /// The ending that makes this Pod needless. A resubmitted array runs only the tasks that have not succeeded.
    pub fn earlier_end(&self, settings: &Settings) -> Option<Ending> {
        let last = self.record.starts.last()?;
        let is_binding = |ending: &Ending| match last.submitted == self.current.submitted {
            true => ending.is_final,
            false => settings.is_array_task && ending.status == Status::Succeeded,
        };
        last.ending.clone().filter(is_binding)
    }

    pub fn earlier_starts(&self) -> &[Start] {
        &self.record.starts
    }

    /// The first save. A job that cannot keep its record could be retried without end.
    pub fn begin(&mut self) -> Result<()> {
        self.update(None);
        files::write_json(&self.path, &self.whole())
    }

    /// `worker_seconds` is how long an MPIJob has held a worker, as the mean over its workers.
    pub fn update(&mut self, worker_seconds: Option<f64>) {
        let (time, current) = (now(), &mut self.current);
        if let Some(counted) = &mut self.clock {
            current.seconds += time - std::mem::replace(counted, time);
        }
        current.card_seconds = f64::from(self.record.cards) * worker_seconds.unwrap_or(current.seconds);
        current.updated = time;
        if self.last_saved.elapsed() > SAVE_INTERVAL {
            self.save();
        }
    }

    pub fn start_clock(&mut self) {
        self.clock.get_or_insert_with(now);
        let left = self.allowance.min(self.pod_limit.unwrap_or(f64::MAX)) - self.current.seconds;
        self.current.deadline = Some(now() + left);
        self.save();
    }

    pub fn stop_clock(&mut self) {
        (self.clock, self.current.deadline) = (None, None);
    }

    pub fn time_left(&self) -> Duration {
        Duration::try_from_secs_f64((self.allowance - self.current.seconds).max(0.0)).unwrap_or(Duration::MAX)
    }

    /// Whether the time is up, and it is not Kubernetes' turn to say so.
    pub fn must_stop(&self) -> bool {
        self.time_left().is_zero() && self.pod_limit.is_none_or(|limit| self.allowance < limit)
    }

    /// Whether a signal that has come is Kubernetes' own, for the time limit.
    pub fn is_near_pod_deadline(&self) -> bool {
        self.pod_limit.is_some_and(|limit| self.current.seconds >= limit - SANDBOX_DELAY.min(limit / 2.0))
    }

    pub fn failures(&self) -> u32 {
        self.current.failures
    }

    pub fn count_failure(&mut self) -> u32 {
        self.current.failures += 1;
        self.save();
        self.current.failures
    }

    pub fn end(&mut self, ending: Ending) {
        (self.current.ending, self.current.updated) = (Some(ending), now());
        self.save();
    }

    /// Waits for the last save.
    pub fn finish(self) {
        drop(self.saves);
        let _ = self.writer.join();
    }

    fn whole(&self) -> JobRecord {
        let mut record = self.record.clone();
        record.starts.push(self.current.clone());
        record
    }

    fn save(&mut self) {
        self.last_saved = Instant::now();
        let _ = self.saves.send(self.whole());
    }
}

/// When this Pod got its cards. The container runtime writes this file before it pulls the image.
fn pod_start() -> f64 {
    let written = std::fs::metadata("/etc/hostname").and_then(|file| file.modified()).ok();
    let written =
        written.filter(|_| std::process::id() == 1).and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    written.map_or(f64::MAX, |since| since.as_secs_f64()).min(now())
}
