//! The Kubernetes object for a job.

use std::collections::BTreeMap;

use hpurun_core::{Error, Result, counted};
use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::pod::{Pods, Role, worker_deadline};
use crate::pod_variables::UNPRIVILEGED_SSH_DIR;
use crate::{Kind, Layout, yaml};
use hpurun_job::{Job, Site, Task};

/// The label, and its value, that mark the objects made here.
pub(crate) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "hpurun");
/// With retries, how often an MPIJob's launcher is replaced. The launcher counts the command's failures itself.
const LAUNCHER_REPLACEMENTS: u32 = 3;
const USAGE_ERROR: i32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    pub layout: Layout,
    pub object: Value,
    /// The variables that the object takes from the Secret `secret_name`, with their values.
    pub private: BTreeMap<String, String>,
    pub secret_name: String,
    summary: String,
}

impl Manifest {
    /// Makes the object, or says why the job cannot run at that site.
    pub fn new(job: &Job, site: &Site) -> Result<Self> {
        let layout = Layout::of(job, site)?;
        let private = job.private_values();
        let pods = Pods { job, site, layout: &layout, private: &private };
        let mut labels = site.labels.clone();
        labels.insert("app.kubernetes.io/name".into(), job.name.clone());
        labels.insert(MANAGED_BY.0.into(), MANAGED_BY.1.into());
        let metadata = ObjectMeta {
            name: Some(job.name.clone()),
            namespace: site.namespace.clone(),
            labels: Some(labels),
            ..Default::default()
        };
        let object = match layout.kind {
            Kind::Pod => json!(Pod { metadata, spec: Some(pods.spec(Role::Single)), status: None }),
            Kind::Job => json!(batch::Job { metadata, spec: Some(job_spec(&pods)), status: None }),
            Kind::MpiJob => mpi_job(&metadata, &pods),
        };
        let (summary, secret_name) = (summary(&pods), pods.secret_name());
        Ok(Self { summary, secret_name, object: yaml::in_reading_order(object), layout, private })
    }

    /// Without the fields that the cluster's dry run has taken out of `tried`.
    #[must_use]
    pub fn as_accepted(mut self, tried: &Self) -> Self {
        if let Some(spec) = self.object["spec"].as_object_mut() {
            spec.retain(|field, _| tried.object["spec"].get(field).is_some());
        }
        self
    }

    /// The spec of each kind of Pod, and how many of that kind must run at the same time.
    pub fn pods(&self) -> Vec<(&Value, u32)> {
        let spec = &self.object["spec"];
        let role = |name: &str| &spec["mpiReplicaSpecs"][name]["template"]["spec"];
        match self.layout.kind {
            Kind::Pod => vec![(spec, 1)],
            Kind::Job => vec![(&spec["template"]["spec"], 1)],
            Kind::MpiJob => vec![(role("Launcher"), 1), (role("Worker"), self.layout.pods)],
        }
    }

    /// The Secret, if the job needs one.
    pub(crate) fn secret(&self) -> Option<Value> {
        let (metadata, values) = (json!({"name": self.secret_name}), &self.private);
        (!values.is_empty()).then(
            || json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}),
        )
    }

    /// The object as YAML, with comments for a first-time reader.
    pub fn to_yaml(&self) -> Result<String> {
        let body = yaml::commented(&self.object)
            .map_err(|error| Error::failed(format!("cannot write the manifest: {error}")))?;
        Ok(self.summary.lines().map(|line| format!("# {line}\n")).chain([body]).collect())
    }
}

fn template(pods: &Pods, role: Role) -> PodTemplateSpec {
    PodTemplateSpec { metadata: None, spec: Some(pods.spec(role)) }
}

fn job_spec(pods: &Pods) -> batch::JobSpec {
    let Job { array, retries, keep, .. } = pods.job;
    let common = batch::JobSpec {
        ttl_seconds_after_finished: Some(keep.as_secs() as i32),
        template: template(pods, Role::Single),
        // Without retries, nothing may start the script again, not even a drain.
        pod_failure_policy: (*retries > 0).then(|| failure_policy(array.is_some())),
        ..Default::default()
    };
    match array {
        None => batch::JobSpec { backoff_limit: Some(*retries as i32), ..common },
        // Counted by index, so that one failing copy does not stop the others.
        Some(array) => batch::JobSpec {
            completion_mode: Some("Indexed".into()),
            completions: Some(array.size as i32),
            parallelism: Some(array.parallelism.min(array.size) as i32),
            backoff_limit_per_index: Some(*retries as i32),
            // A server that drops the field above would otherwise retry without end.
            backoff_limit: Some((array.size * (retries + 1)) as i32),
            ..common
        },
    }
}

fn failure_policy(is_array: bool) -> batch::PodFailurePolicy {
    let disrupted = batch::PodFailurePolicyOnPodConditionsPattern {
        type_: "DisruptionTarget".into(),
        status: "True".into(),
    };
    let refused = batch::PodFailurePolicyOnExitCodesRequirement {
        container_name: None,
        operator: "In".into(),
        values: vec![USAGE_ERROR],
    };
    let rule = |action: &str| batch::PodFailurePolicyRule { action: action.into(), ..Default::default() };
    batch::PodFailurePolicy {
        rules: vec![
            batch::PodFailurePolicyRule { on_pod_conditions: Some(vec![disrupted]), ..rule("Ignore") },
            batch::PodFailurePolicyRule {
                on_exit_codes: Some(refused),
                ..rule(if is_array { "FailIndex" } else { "FailJob" })
            },
        ],
    }
}

/// Has only fields that the operator's v0.3.0 knows, since older ones refuse or drop the rest.
fn mpi_job(metadata: &ObjectMeta, pods: &Pods) -> Value {
    let Pods { job, layout, .. } = pods;
    let replicas = |count, restart, role| json!({"replicas": count, "restartPolicy": restart, "template": template(pods, role)});
    // There is no activeDeadlineSeconds here, since it would count the time in the queue.
    let mut spec = json!({
        "slotsPerWorker": layout.cards,
        "runPolicy": {
            "backoffLimit": if job.retries > 0 { LAUNCHER_REPLACEMENTS } else { 0 },
            "cleanPodPolicy": "Running",
            "ttlSecondsAfterFinished": job.keep.as_secs(),
        },
        "mpiReplicaSpecs": {
            "Launcher": replicas(1, "Never", Role::Launcher),
            "Worker": replicas(layout.pods, "OnFailure", Role::Worker),
        },
    });
    if pods.unprivileged() {
        spec["sshAuthMountPath"] = UNPRIVILEGED_SSH_DIR.into();
    }
    json!({"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "metadata": metadata, "spec": spec})
}

/// Contains no free text from the user, since a newline would end the comment.
fn summary(Pods { job, site, layout, .. }: &Pods) -> String {
    let cards = match (job.cards, layout.pods) {
        (0, _) => "no cards".to_owned(),
        (1, _) => "1 card".to_owned(),
        (cards, 1) => format!("{cards} cards on one node"),
        (cards, nodes) => format!("{cards} cards on {nodes} nodes"),
    };
    let time = humantime::format_duration(job.time);
    let mut lines = vec![format!(
        "{} {}: {cards}, time limit {time}. Generated by `hpurun manifest`.",
        layout.kind, job.name
    )];
    lines.extend(longest_time(job, layout.kind));
    lines.extend(software(&site.image.name));
    let (name, namespace) =
        (&job.name, site.namespace.as_ref().map(|name| format!(" -n {name}")).unwrap_or_default());
    lines.push(match job.task {
        Task::Shell => format!(
            "Start it with `kubectl create -f FILE`, then `kubectl exec{namespace} -it {name} -- bash`."
        ),
        _ => format!("Start it with `kubectl create -f FILE`, then `hpurun logs -f {name}`."),
    });
    lines.join("\n")
}

/// Where that is more than the time limit.
fn longest_time(job: &Job, kind: Kind) -> Option<String> {
    let (attempts, shown) = (job.retries + 1, humantime::format_duration);
    let each = if job.array.is_some() { "Each task" } else { "It" };
    let total = shown(job.time * attempts);
    match kind {
        Kind::MpiJob => Some(format!(
            "The limit covers all attempts. With the waits for other workers, a worker holds its cards for at most {}.",
            shown(worker_deadline(job))
        )),
        _ if attempts > 1 => {
            Some(format!("{each} may make {}, and so run for {total} in all.", counted(attempts, "attempt")))
        }
        _ => None,
    }
}

/// The software versions in the name of Intel's image, or in this project's tag.
fn software(image: &str) -> Option<String> {
    let version_after = |markers: &[&str]| {
        markers.iter().flat_map(|marker| image.split(marker).skip(1)).find_map(|rest| {
            let version = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
            version.contains('.').then_some(version)
        })
    };
    let parts = [
        ("Gaudi software", version_after(&["gaudi-docker/", "-gaudi"])),
        ("CUDA", version_after(&["-cuda"])),
        ("PyTorch", version_after(&["pytorch-installer-", "-torch"])),
    ];
    let known: Vec<_> =
        parts.iter().filter_map(|(name, version)| Some(format!("{name} {}", (*version)?))).collect();
    (!known.is_empty()).then(|| format!("The image has {}.", known.join(" and ")))
}
