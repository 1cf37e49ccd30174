//! The status of jobs, with the cause and the fix of each problem.

mod explain;
mod snapshot;

use std::time::Duration;

use hpurun_core::{Error, Result};
use serde::Serialize;

pub use self::snapshot::Snapshot;
use crate::{Kind, Kubectl};
use hpurun_job::is_object_name;

/// A login node's link to the cluster may drop for a moment during a wait of hours.
const MAX_POLL_FAILURES: u32 = 5;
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Status {
    pub name: String,
    pub kind: Kind,
    /// Distinguishes it from an earlier job with the same name.
    pub uid: String,
    /// When it was submitted, in seconds since 1970.
    pub created: i64,
    /// The cards that it requests; in an array, for each task.
    pub cards: u32,
    pub state: State,
    pub why: Option<Why>,
    /// Once it has ended: 0, its program's own code, or 1 where there is none.
    pub exit_code: Option<u8>,
    /// Where its logs and results are, if hpurun made it.
    pub run_folder: Option<String>,
    /// Its Pods, oldest first.
    pub pods: Vec<PodStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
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

/// Polls a job until `ready` accepts it or it ends, and tells the user each change of state on the way.
pub fn wait(kubectl: &Kubectl, mut job: Status, mut ready: impl FnMut(&Status) -> bool) -> Result<Status> {
    // "Running" is not reported at first: after the end of its log, the job may have finished.
    let mut reported = Some((State::Running, None));
    let (mut pause, mut failures) = (MIN_POLL_INTERVAL, 0);
    while !(job.state.is_final() || ready(&job)) {
        let current = (job.state, job.why.as_ref().map(|why| why.reason));
        if reported.replace(current) != Some(current) {
            let why = job.why.as_ref().map(|why| format!(": {}", why.message)).unwrap_or_default();
            tracing::info!(fix = job.why.as_ref().map(|why| &why.fix), "{} is {}{why}", job.name, job.state);
            pause = MIN_POLL_INTERVAL;
        }
        std::thread::sleep(pause);
        pause = pause.mul_f32(1.2).min(MAX_POLL_INTERVAL);
        match all(kubectl) {
            Ok(jobs) => {
                let gone = Error::failed(format!("{} was deleted while hpurun was waiting for it", job.name));
                job = jobs.into_iter().find(|now| now.uid == job.uid).ok_or(gone)?;
                failures = 0;
            }
            Err(error) if failures == MAX_POLL_FAILURES => {
                return Err(error.fix(format!("the job is not affected; see `hpurun status {}`", job.name)));
            }
            Err(_) => (failures, pause) = (failures + 1, MAX_POLL_INTERVAL),
        }
    }
    Ok(job)
}
