//! Groups a namespace's objects into jobs.

use hpurun_core::{Result, variables};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use super::{PodStatus, State, Status, Why, explain};
use crate::{Kind, Kubectl};

/// A namespace's objects at one moment.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    mpijobs: Vec<MpiJob>,
    jobs: Vec<Job>,
    pods: Vec<Pod>,
    events: Vec<Event>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MpiJob {
    metadata: ObjectMeta,
    spec: MpiJobSpec,
    status: MpiJobStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MpiJobSpec {
    mpi_replica_specs: std::collections::BTreeMap<String, Replicas>,
}

#[derive(Deserialize)]
struct Replicas {
    replicas: Option<i32>,
    #[serde(default)]
    template: PodTemplateSpec,
}

#[derive(Default, Deserialize)]
struct MpiJobStatus {
    conditions: Option<Vec<Condition>>,
}

#[derive(Clone, Deserialize)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: Option<String>,
    message: Option<String>,
}

struct Parts<'a> {
    kind: Kind,
    metadata: &'a ObjectMeta,
    conditions: Vec<Condition>,
    /// The Job or Pod that runs the program. Its UID keys the run folder.
    runner: Option<&'a ObjectMeta>,
    runner_spec: Option<&'a PodSpec>,
    restarts_in_place: bool,
    attempts: Vec<&'a Pod>,
    workers: Vec<&'a Pod>,
    workers_wanted: usize,
    cards: u32,
}

impl Snapshot {
    /// Asks the cluster. Owners come first, so that a finished job's Pods are seen finished too.
    pub fn take(kubectl: &Kubectl) -> Result<Self> {
        let mut snapshot = Self {
            mpijobs: kubectl.list_if_available(Kind::MpiJob.resource())?,
            jobs: kubectl.list(Kind::Job.resource())?,
            pods: kubectl.list(Kind::Pod.resource())?,
            events: Vec::new(),
        };
        if snapshot.jobs().iter().any(|job| job.state == State::Pending) {
            snapshot.events = kubectl.list_if_available("events")?;
        }
        Ok(snapshot)
    }

    /// Every Pod, Job and MPIJob that is not part of another, oldest first.
    pub fn jobs(&self) -> Vec<Status> {
        let free = |metadata: &ObjectMeta, owners: &[&str]| {
            let mut references = metadata.owner_references.iter().flatten();
            !references.any(|owner| owners.is_empty() || owners.contains(&&*owner.kind))
        };
        let mpijobs = self.mpijobs.iter().map(|job| self.mpi_job(job));
        let jobs = self.jobs.iter().filter(|job| free(&job.metadata, &["MPIJob"])).map(|job| self.job(job));
        let pods = self.pods.iter().filter(|pod| free(&pod.metadata, &[])).map(bare_pod);
        let mut all: Vec<_> = mpijobs.chain(jobs).chain(pods).map(|parts| self.status(&parts)).collect();
        all.sort_by(|a, b| (a.created, &a.name).cmp(&(b.created, &b.name)));
        all
    }

    fn pods_of(&self, owner: &ObjectMeta) -> Vec<&Pod> {
        let mut pods: Vec<_> = self.pods.iter().filter(|pod| owns(owner, &pod.metadata)).collect();
        pods.sort_by_key(|pod| created(&pod.metadata));
        pods
    }

    fn job<'a>(&'a self, job: &'a Job) -> Parts<'a> {
        let spec = job.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
        let conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let conditions = conditions.cloned().map(|condition| Condition {
            kind: condition.type_,
            status: condition.status,
            reason: condition.reason,
            message: condition.message,
        });
        Parts {
            kind: Kind::Job,
            metadata: &job.metadata,
            conditions: conditions.collect(),
            runner: Some(&job.metadata),
            runner_spec: spec,
            restarts_in_place: spec.is_some_and(|spec| spec.restart_policy.as_deref() == Some("OnFailure")),
            attempts: self.pods_of(&job.metadata),
            workers: Vec::new(),
            workers_wanted: 0,
            cards: cards(spec),
        }
    }

    fn mpi_job<'a>(&'a self, job: &'a MpiJob) -> Parts<'a> {
        let launcher = self.jobs.iter().find(|launcher| owns(&job.metadata, &launcher.metadata));
        let role = |name| job.spec.mpi_replica_specs.get(name);
        let workers_wanted = role("Worker").map_or(0, |workers| workers.replicas.unwrap_or(0).max(0) as u32);
        let pod_spec = |name| role(name).and_then(|replicas| replicas.template.spec.as_ref());
        let (mut conditions, attempts, restarts_in_place) = launcher
            .map(|launcher| self.job(launcher))
            .map(|parts| (parts.conditions, parts.attempts, parts.restarts_in_place))
            .unwrap_or_default();
        conditions.extend(job.status.conditions.iter().flatten().cloned());
        Parts {
            kind: Kind::MpiJob,
            metadata: &job.metadata,
            conditions,
            runner: launcher.map(|launcher| &launcher.metadata),
            runner_spec: pod_spec("Launcher"),
            restarts_in_place,
            attempts,
            workers: self.pods_of(&job.metadata),
            workers_wanted: workers_wanted as usize,
            cards: cards(pod_spec("Worker"))
                .saturating_mul(workers_wanted)
                .saturating_add(cards(pod_spec("Launcher"))),
        }
    }

    fn status(&self, parts: &Parts) -> Status {
        let name = parts.metadata.name.clone().unwrap_or_default();
        let true_condition = |kinds: &[&str]| {
            parts
                .conditions
                .iter()
                .find(|condition| condition.status == "True" && kinds.contains(&&*condition.kind))
        };
        let (state, why, exit_code) = if true_condition(&["Complete", "Succeeded"]).is_some() {
            (State::Succeeded, None, Some(0))
        } else if let Some(failure) = true_condition(&["Failed"]) {
            // In an array, a task that failed and then succeeded is not the cause.
            let recovered = |pod: &Pod| {
                explain::index(pod).is_some()
                    && (parts.attempts.iter()).any(|it| {
                        explain::phase(it) == "Succeeded" && explain::index(it) == explain::index(pod)
                    })
            };
            let mut latest_first = parts.attempts.iter().rev().copied();
            let last = latest_first.find(|pod| explain::phase(pod) == "Failed" && !recovered(pod));
            // A lost worker is the cause, and the launcher's exit only the effect.
            let lost = parts.workers.iter().copied().find(|pod| explain::was_lost(pod));
            let (reason, detail) = (failure.reason.as_deref(), failure.message.as_deref());
            let why = match lost.or(last) {
                None if parts.restarts_in_place && reason == Some("BackoffLimitExceeded") => {
                    explain::out_of_restarts(detail)
                }
                pod => explain::failure(&name, reason, detail, pod),
            };
            let exit_code = last.and_then(explain::exit_code).filter(|code| *code != 0).unwrap_or(1);
            (State::Failed, Some(why), Some(exit_code))
        } else {
            let suspended =
                true_condition(&["Suspended"]).map(|held| explain::queued(held.message.as_deref()));
            let restarting =
                || parts.workers.iter().chain(&parts.attempts).find_map(|pod| explain::restarting(pod));
            let why = suspended.or_else(restarting).or_else(|| self.why_pending(parts));
            (if why.is_some() { State::Pending } else { State::Running }, why, None)
        };
        let pods = parts.attempts.iter().map(|pod| pod_status(pod, false));
        Status {
            kind: parts.kind,
            uid: parts.metadata.uid.clone().unwrap_or_default(),
            created: created(parts.metadata),
            cards: parts.cards,
            run_folder: run_folder(parts),
            pods: pods.chain(parts.workers.iter().map(|pod| pod_status(pod, true))).collect(),
            name,
            state,
            why,
            exit_code,
        }
    }

    fn why_pending(&self, parts: &Parts) -> Option<Why> {
        let stuck = |pods: &[&Pod]| {
            let waiting = pods.iter().filter(|pod| matches!(explain::phase(pod), "Pending" | ""));
            let reasons = waiting.map(|pod| explain::pending(pod, self.last_warning(&[&pod.metadata])));
            reasons.min_by_key(|why| why.reason == explain::STARTING)
        };
        let not_created = || {
            let owners: Vec<_> = parts.runner.into_iter().chain([parts.metadata]).collect();
            explain::not_created(self.last_warning(&owners))
        };
        if parts.workers.len() < parts.workers_wanted {
            return Some(not_created());
        }
        stuck(&parts.workers).or_else(|| {
            let any_is = |phase| parts.attempts.iter().any(|pod| explain::phase(pod) == phase);
            if any_is("Running") {
                return None;
            }
            // A Pod that has ended is ahead of its Job by a moment, unless the next one is refused.
            let between = Some(not_created())
                .filter(|why| parts.attempts.is_empty() || why.reason != explain::STARTING);
            stuck(&parts.attempts).or(between.filter(|_| !any_is("Succeeded")))
        })
    }

    fn last_warning(&self, about: &[&ObjectMeta]) -> Option<&Event> {
        let concerns = |event: &&Event| about.iter().any(|object| object.uid == event.involved_object.uid);
        let last = self.events.iter().filter(concerns).max_by_key(|event| {
            let time =
                event.last_timestamp.as_ref().map_or(created(&event.metadata), |time| time.0.as_second());
            // An event's name ends in the nanosecond of its first occurrence.
            (time, &event.metadata.name)
        });
        // A later normal event means that the problem is solved.
        last.filter(|event| event.type_.as_deref() == Some("Warning"))
    }
}

fn bare_pod(pod: &Pod) -> Parts<'_> {
    let phase =
        Condition { kind: explain::phase(pod).into(), status: "True".into(), reason: None, message: None };
    Parts {
        kind: Kind::Pod,
        metadata: &pod.metadata,
        conditions: vec![phase],
        runner: Some(&pod.metadata),
        runner_spec: pod.spec.as_ref(),
        restarts_in_place: false,
        attempts: vec![pod],
        workers: Vec::new(),
        workers_wanted: 0,
        cards: cards(pod.spec.as_ref()),
    }
}

fn owns(owner: &ObjectMeta, object: &ObjectMeta) -> bool {
    object.owner_references.iter().flatten().any(|reference| Some(&reference.uid) == owner.uid.as_ref())
}

fn created(metadata: &ObjectMeta) -> i64 {
    metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second())
}

fn cards(spec: Option<&PodSpec>) -> u32 {
    let containers = spec.into_iter().flat_map(|spec| &spec.containers);
    let limits = containers.filter_map(|container| container.resources.as_ref()?.limits.as_ref()).flatten();
    let counts =
        limits.filter(|(name, _)| explain::is_card(name)).filter_map(|(_, count)| count.0.parse().ok());
    counts.fold(0, u32::saturating_add)
}

fn run_folder(parts: &Parts) -> Option<String> {
    let env = parts.runner_spec?.containers.first()?.env.as_ref()?;
    let pattern = env.iter().find(|variable| variable.name == variables::OUT)?.value.as_ref()?;
    let uid = parts.runner?.uid.as_ref()?;
    let expand = |text: &str| text.replace("$(JOB_UID)", uid).replace("/$(JOB_COMPLETION_INDEX)", "");
    Some(pattern.split("$$").map(expand).collect::<Vec<_>>().join("$"))
}

fn pod_status(pod: &Pod, worker: bool) -> PodStatus {
    let spec = pod.spec.as_ref();
    let container = spec.and_then(|spec| Some(spec.containers.first()?.name.clone())).unwrap_or_default();
    let mut statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let own = statuses.find(|status| status.name == container);
    let mut states = own.into_iter().flat_map(|own| own.state.iter().chain(&own.last_state));
    PodStatus {
        name: pod.metadata.name.clone().unwrap_or_default(),
        container,
        worker,
        index: explain::index(pod),
        node: spec.and_then(|spec| spec.node_name.clone()),
        started: states.any(|state| state.running.is_some() || state.terminated.is_some()),
        running: own.and_then(|own| own.state.as_ref()?.running.as_ref()).is_some(),
    }
}
