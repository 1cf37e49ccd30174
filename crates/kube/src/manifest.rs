//! The Kubernetes object for a job.

use hpurun_core::{Error, Result};
use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::pod::{Pods, Role, UNPRIVILEGED_SSH_DIR};
use crate::{Kind, Layout, yaml};
use hpurun_job::{Job, Site, Task};

/// The label, and its value, that mark the objects made here.
pub(crate) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "hpurun");

/// A Pod, Job or MPIJob that is ready to create.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    /// Its kind, and the Pods that it leads to.
    pub layout: Layout,
    /// The object itself.
    pub object: Value,
    summary: String,
}

impl Manifest {
    /// Makes the object, or says why the job cannot work at that site.
    pub fn new(job: &Job, site: &Site) -> Result<Self> {
        let layout = Layout::of(job, site)?;
        let pods = Pods { job, site, layout: &layout };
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
            Kind::Pod => json!(Pod { metadata, spec: Some(pods.spec(Role::Alone)), status: None }),
            Kind::Job => json!(batch::Job { metadata, spec: Some(job_spec(&pods)), status: None }),
            Kind::MpiJob => mpi_job(&metadata, &pods),
        };
        Ok(Self { summary: summary(&pods), object: yaml::in_reading_order(object), layout })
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
        template: template(pods, Role::Alone),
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
            ..common
        },
    }
}

/// Has only fields that the operator's v0.3.0 knows, since older ones refuse or drop the rest.
fn mpi_job(metadata: &ObjectMeta, pods: &Pods) -> Value {
    let Pods { job, layout, .. } = pods;
    let replicas =
        |count, role| json!({"replicas": count, "restartPolicy": "Never", "template": template(pods, role)});
    let mut spec = json!({
        "slotsPerWorker": layout.cards,
        "runPolicy": {
            "activeDeadlineSeconds": job.time.as_secs(),
            "backoffLimit": job.retries,
            "cleanPodPolicy": "Running",
            "ttlSecondsAfterFinished": job.keep.as_secs(),
        },
        "mpiReplicaSpecs": {"Launcher": replicas(1, Role::Launcher), "Worker": replicas(layout.pods, Role::Worker)},
    });
    if pods.unprivileged() {
        spec["sshAuthMountPath"] = UNPRIVILEGED_SSH_DIR.into();
    }
    json!({"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "metadata": metadata, "spec": spec})
}

/// Holds no free text of the user's, which could end the comment.
fn summary(Pods { job, site, layout }: &Pods) -> String {
    let cards = match (job.cards, layout.pods) {
        (0, _) => "no cards".to_owned(),
        (1, _) => "1 card".to_owned(),
        (cards, 1) => format!("{cards} cards of one node"),
        (cards, nodes) => format!("{cards} cards on {nodes} nodes"),
    };
    let time = humantime::format_duration(job.time);
    let mut lines = vec![format!(
        "{} {}: {cards}, for at most {time}. Made by `hpurun manifest`.",
        layout.kind, job.name
    )];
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

/// The releases that Intel's image names, and this project's tags, spell out.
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
