//! The environment variables of a job's Pods.

use std::time::Duration;

use hpurun_core::job_record::Submission;
use hpurun_core::{Device, variables};
use hpurun_job::{Secret, Task};
use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource, ObjectFieldSelector, SecretKeySelector};

use crate::Kind;
use crate::pod::{Pods, Role};

/// Where the operator puts its keys for an account that cannot read `/root/.ssh`.
pub(crate) const UNPRIVILEGED_SSH_DIR: &str = "/etc/hpurun/ssh";
const UNPRIVILEGED_SSH_PORT: &str = "2222";
/// The launcher and the workers must agree on these.
const SHARED_WITH_WORKERS: [&str; 4] =
    [variables::SSH_DIR, variables::SSH_PORT, variables::WAIT_FOR_WORKERS, variables::WORKER_NOTES];

impl Pods<'_> {
    /// A worker needs almost none, because the launcher passes its environment to every rank.
    pub fn env(&self, role: Role) -> Vec<EnvVar> {
        let mut env = self.own_variables(role);
        // A variable can refer only to earlier ones, so one that the user replaces keeps its place.
        for variable in self.users_variables() {
            match env.iter_mut().find(|earlier| earlier.name == variable.name) {
                Some(earlier) => *earlier = variable,
                None => env.push(variable),
            }
        }
        env.retain(|variable| role != Role::Worker || SHARED_WITH_WORKERS.contains(&variable.name.as_str()));
        env
    }

    fn own_variables(&self, role: Role) -> Vec<EnvVar> {
        let Self { job, site, .. } = self;
        let mut env = Vec::new();
        if matches!(job.task, Task::Hpurun(_) | Task::Script(_)) {
            env.extend(self.run_settings());
        }
        if role != Role::Single {
            env.push(text(variables::WAIT_FOR_WORKERS, &seconds(job.wait_for_workers)));
            env.push(text(variables::WORKER_NOTES, &format!("{}/.workers", self.runs())));
        }
        if role != Role::Single && self.unprivileged() {
            env.push(text(variables::SSH_DIR, UNPRIVILEGED_SSH_DIR));
            env.push(text(variables::SSH_PORT, UNPRIVILEGED_SSH_PORT));
        }
        if matches!(job.task, Task::Script(_) | Task::Shell) {
            env.push(text("HPURUN", &self.hpurun()));
        }
        if !matches!(job.task, Task::Install { .. }) {
            env.extend(self.lasting_folders());
        }
        if job.cards > 0 {
            env.push(text(variables::DEVICE, &Device::from(site.cards.device).to_string()));
            env.extend(site.shared_mode().map(|mode| text(variables::DEFAULT_MODE, &mode.to_string())));
        }
        env
    }

    fn runs(&self) -> &str {
        self.site.storage.runs.trim_end_matches('/')
    }

    fn run_settings(&self) -> Vec<EnvVar> {
        let job = self.job;
        // An MPIJob's launcher belongs to a Job too. This label's newer name is missing before Kubernetes 1.27.
        let uid =
            if self.layout.kind == Kind::Pod { "metadata.uid" } else { "metadata.labels['controller-uid']" };
        let mut env = vec![job.continues.as_ref().map_or(field("JOB_UID", uid), |uid| text("JOB_UID", uid))];
        let mut folder = format!("{}/{}-$(JOB_UID)", escape_dollars(self.runs()), job.name);
        if job.array.is_some() {
            // Kubernetes would add this one itself, but too late in the list for the folder.
            let index = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
            env.push(field("JOB_COMPLETION_INDEX", index));
            folder += "/$(JOB_COMPLETION_INDEX)";
        }
        env.extend([
            expanded(variables::JOB_DIR, folder),
            expanded(variables::OUT, format!("$({})", variables::JOB_DIR)),
            text(variables::RESUME, "true"),
            text(variables::GRACE, &seconds(job.grace)),
            text(variables::TIME_LIMIT, &seconds(job.time)),
            text(variables::JOB_CARDS, &job.cards.to_string()),
        ]);
        env.extend((job.retries > 0).then(|| text(variables::RETRIES, &job.retries.to_string())));
        if let Some(submission) = &job.submission {
            let args = submission.args.iter().map(|arg| self.without_secrets(arg, str::to_owned)).collect();
            let public =
                Submission { args, private: self.private.keys().cloned().collect(), ..submission.clone() };
            env.push(text(variables::SUBMISSION, &serde_json::to_string(&public).unwrap_or_default()));
        }
        env
    }

    /// So that a model is downloaded once, and not by each job while it holds cards.
    fn lasting_folders(&self) -> Vec<EnvVar> {
        let storage = &self.site.storage;
        let mut env = Vec::new();
        if self.site.volume_of(&storage.home).is_some_and(|volume| !volume.read_only) {
            env.extend([text("HOME", &storage.home), text("PYTHONNOUSERSITE", "1")]);
        }
        if let Some(cache) = &storage.cache {
            env.push(text(variables::CACHE, cache));
            env.extend(
                variables::CACHES
                    .map(|(name, folder)| expanded(name, format!("$({})/{folder}", variables::CACHE))),
            );
        }
        env
    }

    fn users_variables(&self) -> Vec<EnvVar> {
        let public = self.job.env.iter().filter(|(name, _)| !self.private.contains_key(*name));
        let mut env: Vec<_> = public.map(|(name, value)| text(name, value)).collect();
        env.extend(self.private.keys().map(|name| from_secret(name, &self.secret_name(), name)));
        for secret in &self.job.secrets {
            if let Secret::Key { variable, secret, key } = secret {
                env.push(from_secret(variable, secret, key));
            }
        }
        env
    }

    /// That of a submission is its own, since the Secret of a job that it replaces may not have gone yet.
    pub fn secret_name(&self) -> String {
        self.job
            .submission
            .as_ref()
            .map_or(format!("{}-env", self.job.name), |it| it.secret_name(&self.job.name))
    }

    /// Text with `$(VARIABLE)` in the place of each secret, and the rest as `plain` writes it.
    pub fn without_secrets(&self, text: &str, plain: fn(&str) -> String) -> String {
        let found = self.private.iter().filter(|(_, value)| !value.is_empty() && text.contains(*value));
        // A short secret is hidden only where it is a whole value, since it could also be any other word.
        let is_meant =
            |name: &str, value: &str| value.len() >= 6 || text.ends_with(&format!("{name}={value}"));
        match found.filter(|(name, value)| is_meant(name, value)).max_by_key(|(_, value)| value.len()) {
            Some((name, value)) => {
                let (before, after) = text.rsplit_once(value.as_str()).unwrap_or_default();
                format!(
                    "{}$({name}){}",
                    self.without_secrets(before, plain),
                    self.without_secrets(after, plain)
                )
            }
            None => plain(text),
        }
    }
}

/// Keeps Kubernetes from expanding `$(NAME)`, and from turning `$$` into `$`, in an argument or a variable.
pub fn escape_dollars(text: &str) -> String {
    text.replace('$', "$$")
}

fn seconds(time: Duration) -> String {
    format!("{}s", time.as_secs_f64())
}

fn text(name: &str, value: &str) -> EnvVar {
    expanded(name, escape_dollars(value))
}

fn expanded(name: &str, value: String) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value), value_from: None }
}

fn from(name: &str, source: EnvVarSource) -> EnvVar {
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}

fn from_secret(name: &str, secret: &str, key: &str) -> EnvVar {
    let selector = SecretKeySelector { name: secret.into(), key: key.into(), optional: None };
    from(name, EnvVarSource { secret_key_ref: Some(selector), ..Default::default() })
}

fn field(name: &str, path: &str) -> EnvVar {
    let selector = ObjectFieldSelector { field_path: path.into(), api_version: None };
    from(name, EnvVarSource { field_ref: Some(selector), ..Default::default() })
}
