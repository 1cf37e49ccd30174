//! Turns what Kubernetes reports about a Pod into a cause and a next step.

use hpurun_core::job_record::Ending;
use hpurun_core::text::one_line;
use hpurun_core::{Cause, counted};
use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, ContainerStatus, Event, Pod};

use super::{Status, Why};
use crate::is_card;

pub(super) const STARTING: &str = "starting";

fn why(
    reason: &'static str,
    message: impl Into<String>,
    fix: impl Into<String>,
    detail: Option<&str>,
) -> Why {
    let detail = detail.filter(|text| !text.is_empty()).map(str::to_owned);
    Why { reason, message: message.into(), fix: fix.into(), detail }
}

/// What advice needs to know of a job.
pub(super) struct Job {
    name: String,
    can_resubmit: bool,
    cards_held: u32,
}

impl Job {
    pub fn of(status: &Status) -> Self {
        Self {
            name: status.name.clone(),
            can_resubmit: status.submission.is_some(),
            cards_held: status.cards_held,
        }
    }

    fn again(&self) -> String {
        match self.can_resubmit {
            true => format!("`hpurun resubmit {}` continues it in the same run folder", self.name),
            false => "to continue it, submit it again with `--out RUN_FOLDER --resume` right after `train` or `run`".into(),
        }
    }
}

pub(super) fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

/// Init containers first, since the others wait for them.
fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod.status.iter().flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
    lists.flatten().flatten()
}

fn states(pod: &Pod) -> impl Iterator<Item = &ContainerState> {
    containers(pod).filter_map(|container| container.state.as_ref())
}

fn termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    states(pod).filter_map(|state| state.terminated.as_ref()).max_by_key(|end| end.exit_code != 0)
}

/// Kubernetes calls a Pod running while its container is down between two restarts.
pub(super) fn restarting(pod: &Pod) -> Option<Why> {
    containers(pod).filter(|_| phase(pod) != "Failed").find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref();
        let waiting = waiting.filter(|waiting| waiting.reason.as_deref() == Some("CrashLoopBackOff"))?;
        let end = container.last_state.as_ref()?.terminated.as_ref()?;
        let message = match end.reason.as_deref() {
            Some("OOMKilled") => "its container ran out of host memory".to_owned(),
            _ => format!("its container ended with exit code {}", end.exit_code),
        };
        Some(why(
            "restarting",
            message + " and keeps restarting (CrashLoopBackOff) while it holds its cards",
            "read its log, cancel it, and set `restartPolicy: Never`",
            waiting.message.as_deref(),
        ))
    })
}

pub(super) fn queued(detail: Option<&str>) -> Why {
    let fix = "it starts when it is admitted or resumed";
    why("queued", "it is waiting in a queue, or is suspended", fix, detail)
}

/// Where containers restart inside their Pod, a Job that gives up removes the Pod and its exit code with it.
pub(super) fn out_of_restarts(detail: Option<&str>) -> Why {
    let fix = "with `restartPolicy: Never`, a failed Pod and its log are kept";
    why("exit-code", "its program failed on every retry, and its Pod was then deleted", fix, detail)
}

pub(super) fn exit_code(pod: &Pod) -> Option<u8> {
    termination(pod)?.exit_code.try_into().ok()
}

pub(super) fn finished_at(pod: &Pod) -> Option<i64> {
    Some(termination(pod)?.finished_at.as_ref()?.0.as_second())
}

/// What hpurun in the Pod has said of its end.
pub(super) fn ending(pod: &Pod) -> Option<Ending> {
    serde_json::from_str(termination(pod)?.message.as_deref()?).ok()
}

/// Whether it holds its cards.
pub(super) fn is_on_a_node(pod: &Pod) -> bool {
    let is_scheduled = pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some());
    phase(pod) == "Running" || (phase(pod) == "Pending" && is_scheduled)
}

/// Whether a worker failed or gave up by itself, and not because the end of its job removed it.
pub(super) fn was_lost(pod: &Pod) -> bool {
    (phase(pod) == "Failed" || ending(pod).is_some()) && pod.metadata.deletion_timestamp.is_none()
}

pub(super) fn lost_worker(job: &Job, pod: &Pod) -> Why {
    let (name, held) = (pod.metadata.name.as_deref().unwrap_or_default(), counted(job.cards_held, "card"));
    let cause = failure(job, None, None, Some(pod));
    why(
        "worker-lost",
        format!("its worker {name} has ended and will not be replaced, and the others still hold {held}"),
        format!("a job of hpurun's ends by itself; `hpurun cancel {}` frees the cards now", job.name),
        Some(cause.detail.as_ref().unwrap_or(&cause.message)),
    )
}

/// For the causes that end a whole job. Those of a run are in its log.
pub(super) fn of_ending(ending: &Ending, job: &Job) -> Option<Why> {
    let reason = match ending.cause? {
        Cause::Deadline => return Some(out_of_time(job, None)),
        Cause::Evicted => "evicted",
        Cause::WorkerLost => "worker-lost",
        Cause::WorkersMissing => "workers-missing",
        Cause::LauncherMissing => "launcher-missing",
        Cause::Launch if ending.fix.is_some() => "cannot-start",
        _ => return None,
    };
    let fix = ending.fix.iter().cloned().chain([job.again()]).collect::<Vec<_>>().join("; ");
    Some(why(reason, ending.message.clone()?, fix, None))
}

pub(super) fn exited(job: &Job, ending: &Ending) -> Why {
    let cause = ending.message.as_ref().map(|message| format!(": {}", one_line(message))).unwrap_or_default();
    let message = format!("it ended with exit code {}{cause}", ending.exit_code);
    why("exit-code", message, format!("hpurun logs {}", job.name), None)
}

fn out_of_time(job: &Job, detail: Option<&str>) -> Why {
    why("deadline", "it reached its time limit", format!("{}; --time gives it longer", job.again()), detail)
}

pub(super) fn not_created(warning: Option<&Event>, cards: u32) -> Why {
    let detail = warning.and_then(|event| event.message.as_deref());
    match detail {
        Some(text) if crate::quota::card_limit(text).is_some_and(|(_, _, limit)| limit < cards) => why(
            "over-quota",
            "it needs more cards than your quota allows, so it can never start",
            "cancel it, and submit it with fewer --cards; `hpurun cards` shows the quota",
            detail,
        ),
        Some(text) if text.contains("exceeded quota") => why(
            "quota",
            "it would exceed your namespace's resource quota",
            "it starts when your other jobs finish; if this job alone exceeds the quota, cancel it and request less",
            detail,
        ),
        Some(_) => {
            let fix = "cancel it, fix the error that Kubernetes reports, and submit it again";
            why("refused", "the cluster rejects its Pods", fix, detail)
        }
        None => why(STARTING, "its Pods are being created", "wait a moment", None),
    }
}

pub(super) fn pending(pod: &Pod, warning: Option<&Event>) -> Why {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    if let Some(condition) = conditions.find(|it| it.type_ == "PodScheduled" && it.status == "False") {
        return match condition.reason.as_deref() {
            Some("SchedulingGated") => queued(condition.message.as_deref()),
            _ => unscheduled(condition.message.as_deref().unwrap_or_default()),
        };
    }
    let waiting = states(pod).filter_map(|state| state.waiting.as_ref()).min_by_key(|waiting| {
        matches!(waiting.reason.as_deref(), Some("ContainerCreating" | "PodInitializing"))
    });
    let detail = waiting.and_then(|waiting| waiting.message.as_deref());
    let warned = warning.and_then(|event| Some((event.reason.as_deref()?, event.message.as_deref())));
    match (waiting.and_then(|waiting| waiting.reason.as_deref()).unwrap_or_default(), warned) {
        ("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName", _) => why(
            "image-pull",
            "the node cannot pull its image, and its cards stay reserved",
            "cancel it and check the image's name and tag; a private image needs image.pull_secret in the site profile",
            detail,
        ),
        ("CreateContainerConfigError" | "CreateContainerError", _) => why(
            "container-config",
            "its container cannot be created, usually because a Secret is missing",
            "create what is missing (`kubectl create secret generic`), and the job starts automatically",
            detail,
        ),
        (_, Some(("FailedMount", detail))) => {
            let fix = "create the folder if it is missing; otherwise cancel it, and check --user and --mount";
            why("mount", "one of its volumes cannot be mounted", fix, detail)
        }
        (_, warned) => why(
            STARTING,
            "its container is starting",
            "wait; the first pull of a Gaudi image on a node takes several minutes",
            warned.filter(|(reason, _)| *reason != "FailedScheduling").and_then(|(_, detail)| detail),
        ),
    }
}

/// The scheduler gives a reason for each node. Temporary reasons come first here.
fn unscheduled(detail: &str) -> Why {
    let lacking: Vec<_> =
        detail.split("Insufficient ").skip(1).filter_map(|rest| rest.split([',', ' ']).next()).collect();
    let lacks =
        |wanted: fn(&str) -> bool| lacking.iter().any(|resource| wanted(resource.trim_end_matches('.')));
    let (reason, message, fix) = if lacks(is_card) {
        (
            "no-free-cards",
            "no node has enough free cards",
            "it starts when other jobs finish; a job with fewer --cards may start sooner",
        )
    } else if lacks(|resource| resource.starts_with("hugepages-")) {
        (
            "no-huge-pages",
            "no node with free cards has enough huge pages left",
            "it starts when other jobs finish",
        )
    } else if !lacking.is_empty() {
        (
            "no-room",
            "no node has enough free CPUs or memory",
            "wait, or submit it with lower --cpus or --memory",
        )
    } else if detail.contains("Too many pods") {
        (
            "no-room",
            "all matching nodes have reached their maximum number of Pods",
            "it starts when other jobs finish",
        )
    } else if detail.to_lowercase().contains("persistentvolume") {
        ("mount", "one of its volumes is missing or not ready", "check each `claim` in the site profile")
    } else {
        (
            "no-matching-node",
            "no node matches its node selector, affinity and tolerations",
            "check --generation, --exclude and the site profile's selectors",
        )
    };
    why(reason, message, fix, Some(detail))
}

/// Why a job failed, given its own condition and the Pod that caused it.
pub(super) fn failure(job: &Job, reason: Option<&str>, detail: Option<&str>, pod: Option<&Pod>) -> Why {
    let status = pod.and_then(|pod| pod.status.as_ref());
    let pod_reason = status.and_then(|status| status.reason.as_deref());
    let pod_detail = status.and_then(|status| status.message.as_deref());
    let end = pod.and_then(termination);
    if [reason, pod_reason].contains(&Some("DeadlineExceeded")) {
        return out_of_time(job, pod_detail.or(detail));
    }
    if let Some(why) = pod.and_then(ending).and_then(|ending| of_ending(&ending, job)) {
        return why;
    }
    match (pod_reason, end.map(|end| (end.reason.as_deref().unwrap_or_default(), end))) {
        (Some(_), _) => why("evicted", "its node rejected or evicted its Pod", job.again(), pod_detail),
        (_, Some(("OOMKilled", _))) => {
            let limits = pod
                .and_then(|pod| pod.spec.as_ref()?.containers.first()?.resources.as_ref()?.limits.as_ref());
            let limit =
                limits.and_then(|limits| limits.get("memory")).map(|limit| format!(" of {}", limit.0));
            let message = format!("it ran out of host memory, at its limit{}", limit.unwrap_or_default());
            let fix = "increase --memory, or use fewer data loader workers";
            why("out-of-memory", message, fix, Some("OOMKilled"))
        }
        (_, Some(("StartError" | "ContainerCannotRun", end))) => why(
            "cannot-start",
            "its program could not be started",
            "an image without hpurun needs --stock-image; for a manifest, also run `hpurun submit --install` once",
            end.message.as_deref(),
        ),
        (_, Some((_, end))) => {
            let (who, logs) = pod.map(|pod| failed_part(&job.name, pod)).unwrap_or_default();
            why("exit-code", format!("{who} ended with exit code {}", end.exit_code), logs, None)
        }
        (_, None) => why("pod-removed", "its Pod was deleted", job.again(), detail),
    }
}

/// The part of a job that failed, and the command that shows its log.
fn failed_part(job: &str, pod: &Pod) -> (String, String) {
    let has_failed = |container: &&ContainerStatus| {
        container.state.iter().flat_map(|state| &state.terminated).any(|end| end.exit_code != 0)
    };
    let first = pod.spec.as_ref().and_then(|spec| spec.containers.first()).map(|first| &first.name);
    let failed: Vec<_> = containers(pod).filter(has_failed).map(|container| &container.name).collect();
    let other = failed.first().filter(|_| !failed.iter().any(|name| Some(*name) == first));
    let is_worker = pod.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "MPIJob");
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    match (other, index(pod)) {
        (Some(other), _) => (format!("its container {other}"), format!("kubectl logs {name} -c {other}")),
        _ if is_worker => (format!("its worker {name}"), format!("kubectl logs {name}")),
        (_, Some(index)) => (format!("its array task {index}"), format!("hpurun logs {job} --index {index}")),
        _ => ("it".into(), format!("hpurun logs {job}")),
    }
}

pub(super) fn index(pod: &Pod) -> Option<u32> {
    pod.metadata.annotations.as_ref()?.get("batch.kubernetes.io/job-completion-index")?.parse().ok()
}
