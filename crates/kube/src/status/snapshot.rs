//! Groups a namespace's objects into jobs.

use std::collections::BTreeMap;

use hpurun_core::{Result, variables};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::Deserialize;

use super::{PodStatus, State, Status, explain};
use crate::manifest::MANAGED_BY;
use crate::{Kind, Kubectl, cards_of};

/// A namespace's objects at one moment.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    mpijobs: Vec<MpiJob>,
    jobs: Vec<Job>,
    pods: Vec<Pod>,
    pub(super) events: Vec<Event>,
    /// Whether the user may not list MPIJobs, so that only those with a Pod or a launcher are known.
    pub hides_mpijobs: bool,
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
    mpi_replica_specs: BTreeMap<String, Replicas>,
    run_policy: RunPolicy,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RunPolicy {
    ttl_seconds_after_finished: Option<i64>,
}

#[derive(Deserialize)]
struct Replicas {
    replicas: Option<i32>,
    #[serde(default)]
    template: PodTemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct MpiJobStatus {
    conditions: Option<Vec<Condition>>,
    completion_time: Option<Time>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: Option<String>,
    pub message: Option<String>,
}

pub(super) struct Parts<'a> {
    pub kind: Kind,
    pub metadata: &'a ObjectMeta,
    pub conditions: Vec<Condition>,
    /// The Job or Pod that runs the program. Its UID keys the run folder.
    pub runner: Option<&'a ObjectMeta>,
    pub runner_spec: Option<&'a PodSpec>,
    pub restarts_in_place: bool,
    pub attempts: Vec<&'a Pod>,
    pub workers: Vec<&'a Pod>,
    pub workers_wanted: usize,
    pub cards: u32,
    /// If the job has ended, it is kept until then. Only MPIJobs need hpurun for that.
    pub kept_until: Option<i64>,
}

impl Snapshot {
    /// Asks the cluster. Owners come first, so that a finished job's Pods are seen finished too.
    pub fn take(kubectl: &Kubectl) -> Result<Self> {
        let mpijobs = kubectl.list_if_allowed(Kind::MpiJob.resource(), &[])?;
        let mut snapshot = Self {
            hides_mpijobs: mpijobs.is_none(),
            mpijobs: mpijobs.unwrap_or_default(),
            jobs: kubectl.list(Kind::Job.resource())?,
            pods: kubectl.list(Kind::Pod.resource())?,
            events: Vec::new(),
        };
        if snapshot.hides_mpijobs {
            kubectl
                .warn_once("you may not list MPIJobs, so one that has no Pod and no launcher is not shown");
            snapshot.mpijobs = snapshot.owning_mpijobs();
        }
        if snapshot.jobs().iter().any(|job| job.state == State::Pending) {
            snapshot.events = kubectl.list_if_allowed("events", &[])?.unwrap_or_default();
        }
        Ok(snapshot)
    }

    /// What their parts tell of them.
    fn owning_mpijobs(&self) -> Vec<MpiJob> {
        let mut found = BTreeMap::new();
        for part in self.jobs.iter().map(|job| &job.metadata).chain(self.pods.iter().map(|pod| &pod.metadata))
        {
            for owner in part.owner_references.iter().flatten().filter(|owner| owner.kind == "MPIJob") {
                found.entry(&owner.uid).or_insert_with(|| ObjectMeta {
                    name: Some(owner.name.clone()),
                    uid: Some(owner.uid.clone()),
                    creation_timestamp: part.creation_timestamp.clone(),
                    ..ObjectMeta::default()
                });
            }
        }
        found.into_values().map(|metadata| MpiJob { metadata, ..MpiJob::default() }).collect()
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
            cards: cards_of(spec),
            kept_until: None,
        }
    }

    fn mpi_job<'a>(&'a self, job: &'a MpiJob) -> Parts<'a> {
        let launcher = self.jobs.iter().find(|launcher| owns(&job.metadata, &launcher.metadata));
        let role = |name| job.spec.mpi_replica_specs.get(name);
        let workers_wanted = role("Worker").map_or(0, |workers| workers.replicas.unwrap_or(0).max(0) as u32);
        let pod_spec = |name| role(name).and_then(|replicas| replicas.template.spec.as_ref());
        let own = launcher.map(|launcher| self.job(launcher));
        let runner_spec = pod_spec("Launcher").or(own.as_ref().and_then(|parts| parts.runner_spec));
        let (mut conditions, attempts, restarts_in_place) =
            own.map(|parts| (parts.conditions, parts.attempts, parts.restarts_in_place)).unwrap_or_default();
        conditions.extend(job.status.conditions.iter().flatten().cloned());
        let workers = self.pods_of(&job.metadata);
        let cards = match pod_spec("Worker") {
            Some(spec) => cards_of(Some(spec)).saturating_mul(workers_wanted),
            None => workers.iter().map(|pod| cards_of(pod.spec.as_ref())).fold(0, u32::saturating_add),
        };
        let is_ours = job
            .metadata
            .labels
            .as_ref()
            .and_then(|it| it.get(MANAGED_BY.0))
            .is_some_and(|it| it == MANAGED_BY.1);
        // The operator never finishes a job whose launcher did not start.
        let last_exit = workers.iter().chain(&attempts).filter_map(|pod| explain::finished_at(pod)).max();
        let ended = job.status.completion_time.as_ref().map(|time| time.0.as_second()).or(last_exit);
        let keep = job.spec.run_policy.ttl_seconds_after_finished.filter(|_| is_ours);
        Parts {
            kind: Kind::MpiJob,
            metadata: &job.metadata,
            conditions,
            runner: launcher.map(|launcher| &launcher.metadata),
            runner_spec,
            restarts_in_place,
            attempts,
            workers,
            workers_wanted: workers_wanted as usize,
            cards: cards.saturating_add(cards_of(runner_spec)),
            kept_until: ended.zip(keep).map(|(ended, keep)| ended.saturating_add(keep)),
        }
    }

    fn status(&self, parts: &Parts) -> Status {
        let all_pods =
            parts.attempts.iter().map(|pod| (pod, false)).chain(parts.workers.iter().map(|pod| (pod, true)));
        let holding = all_pods.clone().filter(|(pod, _)| explain::is_on_a_node(pod));
        let mut status = Status {
            name: parts.metadata.name.clone().unwrap_or_default(),
            kind: parts.kind,
            uid: parts.metadata.uid.clone().unwrap_or_default(),
            created: created(parts.metadata),
            cards: parts.cards,
            cards_held: holding.map(|(pod, _)| cards_of(pod.spec.as_ref())).fold(0, u32::saturating_add),
            state: State::Pending,
            why: None,
            exit_code: None,
            run_folder: variable(parts, variables::OUT),
            pods: all_pods.map(|(pod, is_worker)| pod_status(pod, is_worker)).collect(),
            job_folder: variable(parts, variables::JOB_DIR),
            submission: variable(parts, variables::SUBMISSION)
                .and_then(|text| serde_json::from_str(&text).ok()),
            is_expired: false,
        };
        (status.state, status.why, status.exit_code) = self.verdict(parts, &explain::Job::of(&status));
        status.is_expired = status.state.is_final()
            && parts.kept_until.is_some_and(|until| (until as f64) < hpurun_core::now());
        status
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
        cards: cards_of(pod.spec.as_ref()),
        kept_until: None,
    }
}

fn owns(owner: &ObjectMeta, object: &ObjectMeta) -> bool {
    object.owner_references.iter().flatten().any(|reference| Some(&reference.uid) == owner.uid.as_ref())
}

pub(super) fn created(metadata: &ObjectMeta) -> i64 {
    metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second())
}

/// A variable of the program, as the kubelet expands it. For an array, a folder is the one above its tasks'.
fn variable(parts: &Parts, name: &str) -> Option<String> {
    let mut known = BTreeMap::new();
    known.extend(parts.runner.and_then(|runner| runner.uid.clone()).map(|uid| ("JOB_UID", uid)));
    for variable in parts.runner_spec?.containers.first()?.env.as_ref()? {
        let Some(pattern) = &variable.value else { continue };
        let expand = |text: &str| {
            let text = text.replace("/$(JOB_COMPLETION_INDEX)", "");
            let text =
                known.iter().fold(text, |text, (name, value)| text.replace(&format!("$({name})"), value));
            // The UID is not known before the launcher exists.
            let is_open =
                ["JOB_UID", variables::JOB_DIR].iter().any(|name| text.contains(&format!("$({name})")));
            (!is_open).then_some(text)
        };
        if let Some(pieces) = pattern.split("$$").map(expand).collect::<Option<Vec<_>>>() {
            known.insert(&variable.name, pieces.join("$"));
        }
    }
    known.remove(name)
}

fn pod_status(pod: &Pod, worker: bool) -> PodStatus {
    let spec = pod.spec.as_ref();
    let container = spec.and_then(|spec| Some(spec.containers.first()?.name.clone())).unwrap_or_default();
    let mut statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let own = statuses.find(|status| status.name == container);
    let mut states = own.into_iter().flat_map(|own| own.state.iter().chain(&own.last_state));
    PodStatus {
        name: pod.metadata.name.clone().unwrap_or_default(),
        has_ended_the_job: explain::ending(pod).is_some_and(|ending| ending.is_final),
        container,
        worker,
        index: explain::index(pod),
        node: spec.and_then(|spec| spec.node_name.clone()),
        started: states.any(|state| state.running.is_some() || state.terminated.is_some()),
        running: own.and_then(|own| own.state.as_ref()?.running.as_ref()).is_some(),
    }
}
