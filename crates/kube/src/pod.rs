//! The Pods of a job.

use std::collections::BTreeMap;
use std::time::Duration;

use hpurun_job::site::Size;
use hpurun_job::{Job, Secret, Site, Task};
use k8s_openapi::api::core::v1::{
    Affinity, Container, EmptyDirVolumeSource, EnvFromSource, HostPathVolumeSource, LocalObjectReference,
    NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolumeClaimVolumeSource,
    PodSecurityContext, PodSpec, ResourceRequirements, SecretEnvSource, Toleration, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::Layout;
use crate::pod_variables::escape_dollars;

/// Time for hpurun to write its result after the program's grace period is over.
const GRACE_MARGIN: Duration = Duration::from_secs(5);
/// A worker's deadline counts from before its image is pulled.
const PULL_ALLOWANCE: Duration = Duration::from_secs(15 * 60);

/// The longest that an MPIJob's worker may hold its cards, even if hpurun itself hangs: the time limit, and a wait
/// for the other workers before each attempt.
pub(crate) fn worker_deadline(job: &Job) -> Duration {
    PULL_ALLOWANCE + job.wait_for_workers.saturating_mul(job.retries.saturating_add(1)) + job.time + job.grace
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Single,
    Launcher,
    Worker,
}

pub(crate) struct Pods<'a> {
    pub job: &'a Job,
    pub site: &'a Site,
    pub layout: &'a Layout,
    /// From [`Job::private_values`].
    pub private: &'a BTreeMap<String, String>,
}

impl Pods<'_> {
    pub fn spec(&self, role: Role) -> PodSpec {
        let Self { job, site, layout, .. } = self;
        let has_cards = role != Role::Launcher && layout.cards > 0;
        let selector = match role {
            Role::Launcher => site.cpu_nodes.as_ref().map(|nodes| nodes.selector.clone()).unwrap_or_default(),
            _ => layout.selector.clone(),
        };
        let (volumes, mounts) = self.volumes(role).into_iter().unzip();
        let tolerations = site.tolerations.iter().filter(|_| has_cards).map(|key| Toleration {
            key: Some(key.clone()),
            operator: Some("Exists".into()),
            ..Default::default()
        });
        PodSpec {
            // An MPIJob states this beside its templates.
            restart_policy: (role == Role::Single).then(|| "Never".into()),
            // On the Pod and not on its Job, where waiting for cards would count and the logs would be deleted.
            active_deadline_seconds: match role {
                Role::Single => Some(job.time.as_secs() as i64),
                Role::Worker => Some(worker_deadline(job).as_secs() as i64),
                Role::Launcher => None,
            },
            termination_grace_period_seconds: Some(match job.task {
                Task::Shell | Task::Install { .. } => 1,
                _ => (job.grace + GRACE_MARGIN).as_secs_f64().ceil() as i64,
            }),
            service_account_name: site.service_account.clone(),
            priority_class_name: site.priority_class.clone(),
            host_ipc: (site.host_ipc && has_cards).then_some(true),
            security_context: site.run_as.map(|account| PodSecurityContext {
                run_as_user: Some(account.uid.into()),
                run_as_group: Some(account.gid.into()),
                ..Default::default()
            }),
            image_pull_secrets: site
                .image
                .pull_secret
                .clone()
                .map(|name| vec![LocalObjectReference { name }]),
            node_selector: (!selector.is_empty()).then_some(selector),
            affinity: (!job.avoid_nodes.is_empty()).then(|| affinity_excluding(&job.avoid_nodes)),
            tolerations: non_empty(tolerations.collect()),
            containers: vec![self.container(role, mounts)],
            volumes: Some(volumes),
            ..Default::default()
        }
    }

    pub fn unprivileged(&self) -> bool {
        self.site.run_as.is_some_and(|account| account.uid != 0)
    }

    pub fn hpurun(&self) -> String {
        match self.site.image.has_hpurun {
            true => "hpurun".into(),
            false => format!("{}/hpurun", self.site.storage.programs()),
        }
    }

    fn container(&self, role: Role, mounts: Vec<VolumeMount>) -> Container {
        let Self { job, site, .. } = self;
        let (command, args) = match &job.task {
            _ if role == Role::Worker => (vec![self.hpurun()], vec!["worker".into()]),
            Task::Hpurun(args) => (vec![self.hpurun()], args.clone()),
            Task::Script(script) => (vec![self.hpurun(), "batch".into()], vec![script.path.clone()]),
            Task::Shell => (vec!["sleep".into()], vec![job.time.as_secs().to_string()]),
            Task::Install { source, pinned } => {
                let args = [format!("{source}/containers/install.sh"), site.storage.programs()];
                (vec!["bash".into()], args.into_iter().chain(pinned.clone()).collect())
            }
        };
        let whole_secrets = job.secrets.iter().filter_map(|secret| match secret {
            Secret::Whole(name) if role != Role::Worker => Some(EnvFromSource {
                secret_ref: Some(SecretEnvSource { name: name.clone(), optional: None }),
                ..Default::default()
            }),
            _ => None,
        });
        Container {
            name: "main".into(),
            image: Some(site.image.name.clone()),
            command: Some(command.iter().map(|word| escape_dollars(word)).collect()),
            args: Some(args.iter().map(|arg| self.without_secrets(arg, escape_dollars)).collect()),
            working_dir: Some(job.folder(site).into()),
            env: non_empty(self.env(role)),
            env_from: non_empty(whole_secrets.collect()),
            resources: Some(ResourceRequirements { limits: Some(self.limits(role)), ..Default::default() }),
            volume_mounts: Some(mounts),
            ..Default::default()
        }
    }

    fn limits(&self, role: Role) -> BTreeMap<String, Quantity> {
        let Self { site, layout, .. } = self;
        let Size { cpus, memory } = if role == Role::Launcher { site.launcher } else { layout.size };
        let mut limits = vec![("cpu", cpus.to_string()), ("memory", memory.to_string())];
        if role != Role::Launcher && layout.cards > 0 {
            limits.push((&site.cards.resource, layout.cards.to_string()));
            limits.extend(layout.huge_pages.map(|amount| ("hugepages-2Mi", amount.to_string())));
        }
        limits.into_iter().map(|(name, amount)| (name.to_owned(), Quantity(amount))).collect()
    }

    fn volumes(&self, role: Role) -> Vec<(Volume, VolumeMount)> {
        let mounted = |name: &str, path: &str, read_only: bool, source: Volume| {
            let mount = VolumeMount {
                name: name.into(),
                mount_path: path.into(),
                read_only: read_only.then_some(true),
                ..Default::default()
            };
            (Volume { name: name.into(), ..source }, mount)
        };
        let empty = |medium: Option<&str>| Volume {
            empty_dir: Some(EmptyDirVolumeSource { medium: medium.map(Into::into), size_limit: None }),
            ..Default::default()
        };
        let shared = self.site.volumes.iter().map(|(name, volume)| {
            let source = Volume {
                persistent_volume_claim: (volume.claim.clone())
                    .map(|claim_name| PersistentVolumeClaimVolumeSource { claim_name, read_only: None }),
                host_path: (volume.claim.is_none()).then(|| HostPathVolumeSource {
                    path: volume.path.clone(),
                    type_: Some("Directory".into()),
                }),
                ..Default::default()
            };
            mounted(name, &volume.path, volume.read_only, source)
        });
        let mut volumes: Vec<_> = shared.collect();
        volumes.push(mounted("scratch", "/scratch", false, empty(None)));
        if role != Role::Launcher {
            volumes.push(mounted("shm", "/dev/shm", false, empty(Some("Memory"))));
        }
        volumes
    }
}

fn affinity_excluding(nodes: &[String]) -> Affinity {
    let elsewhere = NodeSelectorRequirement {
        key: "kubernetes.io/hostname".into(),
        operator: "NotIn".into(),
        values: Some(nodes.to_vec()),
    };
    let term = NodeSelectorTerm { match_expressions: Some(vec![elsewhere]), match_fields: None };
    let node_affinity = NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(NodeSelector {
            node_selector_terms: vec![term],
        }),
        ..Default::default()
    };
    Affinity { node_affinity: Some(node_affinity), ..Default::default() }
}

fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}
