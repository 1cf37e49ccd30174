//! The status of jobs, with the cause and the fix of each problem.

mod explain;
mod snapshot;
mod verdict;

use std::time::Duration;

use hpurun_core::job_record::{JobRecord, Submission};
use hpurun_core::record;
use hpurun_core::{Error, Result};
use serde::Serialize;

pub use self::snapshot::Snapshot;
use crate::{Kind, Kubectl};
use hpurun_job::is_object_name;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Not all of its Pods have started.
    Pending,
    Running,
    Succeeded,
    /// It failed, with no retry left.
    Failed,
}

impl State {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Why {
    /// A stable name in kebab case.
    pub reason: &'static str,
    pub message: String,
    pub fix: String,
    /// The original message from Kubernetes.
    pub detail: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Status {
    pub name: String,
    pub kind: Kind,
    /// Distinguishes it from an earlier job with the same name.
    pub uid: String,
    /// When it was submitted, in seconds since 1970.
    pub created: i64,
    /// The cards that it requests; in an array, for each task.
    pub cards: u32,
    /// The cards that its Pods have now.
    pub cards_held: u32,
    pub state: State,
    pub why: Option<Why>,
    /// Once it has ended: 0, its program's own code, or 1 where there is none.
    pub exit_code: Option<u8>,
    /// Where its logs and results are, if hpurun made it.
    pub run_folder: Option<String>,
    /// Its Pods, oldest first.
    pub pods: Vec<PodStatus>,
    /// Where its record is. It is the run folder, unless the command has `--out`.
    #[serde(skip)]
    pub job_folder: Option<String>,
    #[serde(skip)]
    pub submission: Option<Submission>,
    /// Whether it is an MPIJob of hpurun's whose `--keep` is over.
    #[serde(skip)]
    pub is_expired: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PodStatus {
    pub name: String,
    /// Its first container, which runs the program.
    pub container: String,
    /// Whether it is an MPIJob's worker, whose ranks log through the launcher.
    pub worker: bool,
    pub index: Option<u32>,
    pub node: Option<String>,
    /// Whether it has started, and so has a log.
    pub started: bool,
    pub running: bool,
    #[serde(skip)]
    pub has_ended_the_job: bool,
}

impl Status {
    /// What to say of cards that it holds although it does not run.
    pub fn idle_cards(&self) -> Option<String> {
        let held = hpurun_core::counted(self.cards_held, "card");
        (self.cards_held > 0 && self.state != State::Running)
            .then(|| format!("it holds {held} now, which `hpurun cancel {}` frees", self.name))
    }
}

/// A job as the user names it: `NAME`, or `KIND/NAME` where two kinds share a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub kind: Option<Kind>,
    pub name: String,
}

impl std::str::FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (kind, name) = match text.split_once('/') {
            None => (None, text),
            Some((kind, name)) => {
                let kind = kind.split('.').next().unwrap_or(kind);
                let kinds = [Kind::Pod, Kind::Job, Kind::MpiJob];
                let known = kinds.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(kind));
                (Some(known.ok_or("the kind must be pod, job or mpijob")?), name)
            }
        };
        let valid = is_object_name(name);
        valid.then(|| Self { kind, name: name.into() }).ok_or_else(|| "this is not a valid job name".into())
    }
}

impl Target {
    pub fn among(&self, jobs: Vec<Status>) -> Result<Status> {
        let Self { kind, name } = self;
        let owner = jobs.iter().find(|job| job.name != *name && job.pods.iter().any(|pod| pod.name == *name));
        let fix = match owner {
            Some(owner) => format!("that Pod is part of {0}; use the job name {0}", owner.name),
            None => {
                "`hpurun status` lists your jobs; a finished job is deleted after its --keep time, but its run folder stays"
                    .to_owned()
            }
        };
        let meant = |job: &Status| job.name == *name && kind.is_none_or(|kind| kind == job.kind);
        match <[Status; 1]>::try_from(jobs.into_iter().filter(meant).collect::<Vec<_>>()) {
            Ok([job]) => Ok(job),
            Err(none) if none.is_empty() => {
                Err(Error::usage(format!("there is no job called {name}")).fix(fix))
            }
            Err(several) => {
                let choices: Vec<_> =
                    several.iter().map(|job| format!("{}/{name}", job.kind).to_lowercase()).collect();
                Err(Error::usage(format!("more than one job is called {name}"))
                    .fix(format!("write {}", choices.join(" or "))))
            }
        }
    }
}

/// Every job in the namespace, oldest first.
pub fn all(kubectl: &Kubectl) -> Result<Vec<Status>> {
    Ok(Snapshot::take(kubectl)?.jobs())
}

/// As [`all`], but it outlasts any outage: a job goes on whether or not hpurun can see it.
pub fn all_patiently(kubectl: &Kubectl) -> Vec<Status> {
    let (mut pause, mut has_said) = (MIN_POLL_INTERVAL, false);
    loop {
        match all(kubectl) {
            Ok(jobs) => {
                if has_said {
                    tracing::info!("the cluster answers again");
                }
                return jobs;
            }
            Err(error) if !std::mem::replace(&mut has_said, true) => {
                let fix = "hpurun keeps trying; the job is not affected, even if you press Ctrl-C";
                tracing::warn!(fix, "lost sight of the cluster: {error}");
            }
            Err(_) => pause = (pause * 2).min(MAX_POLL_INTERVAL),
        }
        std::thread::sleep(pause);
    }
}

/// A job that has just been created. A user who may not list MPIJobs sees one only when it has a part.
pub fn of_new_job(kubectl: &Kubectl, target: &Target, is_patient: bool) -> Result<Status> {
    let (asked, mut pause) = (std::time::Instant::now(), MIN_POLL_INTERVAL);
    loop {
        let found = target.among(if is_patient { all_patiently(kubectl) } else { all(kubectl)? });
        let may_wait =
            target.kind == Some(Kind::MpiJob) && (is_patient || asked.elapsed() < MAX_POLL_INTERVAL);
        if found.is_ok() || !may_wait {
            return found;
        }
        let by_name = kubectl.try_run(&["get", Kind::MpiJob.resource(), &target.name], "")?;
        if by_name.is_err_and(|failure| failure.contains("(NotFound)")) {
            return found;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(MAX_POLL_INTERVAL);
    }
}

/// Polls a job until `ready` accepts it or it ends, and tells the user each change of state on the way.
pub fn wait(kubectl: &Kubectl, mut job: Status, mut ready: impl FnMut(&Status) -> bool) -> Result<Status> {
    // "Running" is not reported at first: after the end of its log, the job may have finished.
    let mut reported = Some((State::Running, None));
    let mut pause = MIN_POLL_INTERVAL;
    while !(job.state.is_final() || ready(&job)) {
        let current = (job.state, job.why.as_ref().map(|why| why.reason));
        if reported.replace(current) != Some(current) {
            let why = job.why.as_ref().map(|why| format!(": {}", why.message)).unwrap_or_default();
            tracing::info!(fix = job.why.as_ref().map(|why| &why.fix), "{} is {}{why}", job.name, job.state);
            pause = MIN_POLL_INTERVAL;
        }
        std::thread::sleep(pause);
        pause = pause.mul_f32(1.2).min(MAX_POLL_INTERVAL);
        job = match all_patiently(kubectl).into_iter().find(|now| now.uid == job.uid) {
            Some(now) => now,
            None => as_recorded(job)?,
        };
    }
    Ok(job)
}

/// A job that has gone may have ended first, and have been removed after `--keep`.
fn as_recorded(job: Status) -> Result<Status> {
    let record = job.job_folder.as_ref().and_then(|folder| JobRecord::read(folder.as_ref()).ok());
    let record = record.filter(|record| record.submission == job.submission);
    match record.as_ref().and_then(JobRecord::ending) {
        Some(ending) if ending.status != record::Status::Interrupted => {
            let (state, why, exit_code) = verdict::of_ending(ending, &explain::Job::of(&job));
            Ok(Status { state, why, exit_code, cards_held: 0, pods: Vec::new(), ..job })
        }
        _ => Err(Error::failed(format!("{} was deleted while hpurun was waiting for it", job.name))),
    }
}
