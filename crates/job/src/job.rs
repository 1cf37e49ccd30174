//! The description of a job: its command, resources and limits.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use hpurun_core::job_record::Submission;
use hpurun_core::secrets;
use serde::Deserialize;

use crate::{Bytes, Cpus, Site};

/// What to run, with which resources, and for how long. All of its text reaches the container unchanged.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    /// The object's name; [`crate::name_from`] makes one from any text.
    pub name: String,
    pub task: Task,
    /// The total number of cards. A job that needs several nodes becomes an MPIJob.
    pub cards: u32,
    pub pod: bool,
    pub array: Option<Array>,
    /// The CPUs of each worker Pod. The default is the Pod's share of the node, by cards.
    pub cpus: Option<Cpus>,
    /// The memory of each worker Pod. The default is the Pod's share of the node, by cards.
    pub memory: Option<Bytes>,
    /// The working folder. The default is the site's home.
    pub working_dir: Option<String>,
    pub time: Duration,
    /// How long the program has between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// How long a finished job stays in the cluster.
    pub keep: Duration,
    /// How long an MPIJob's worker holds its cards while it waits for the other workers or for the launcher.
    pub wait_for_workers: Duration,
    pub retries: u32,
    /// Environment variables. They override those that hpurun sets.
    pub env: BTreeMap<String, String>,
    /// Variables whose values stay out of the manifest.
    pub secrets: Vec<Secret>,
    pub avoid_nodes: Vec<String>,
    /// The UID of the earlier job whose run folder it continues in.
    pub continues: Option<String>,
    pub submission: Option<Submission>,
}

impl Job {
    /// The folder that it starts in.
    pub fn folder<'a>(&'a self, site: &'a Site) -> &'a str {
        self.working_dir.as_ref().unwrap_or(&site.storage.home)
    }

    /// A job with the site's defaults.
    pub fn new(name: impl Into<String>, task: Task, cards: u32, site: &Site) -> Self {
        let defaults = site.defaults.clone();
        Self {
            name: name.into(),
            task,
            cards,
            pod: false,
            array: None,
            cpus: None,
            memory: None,
            working_dir: None,
            time: defaults.time,
            grace: defaults.grace,
            keep: defaults.keep,
            wait_for_workers: defaults.wait_for_workers,
            retries: defaults.retries,
            env: defaults.env,
            secrets: defaults.secrets,
            avoid_nodes: defaults.avoid_nodes,
            continues: None,
            submission: None,
        }
    }

    /// The values that must stay out of the manifest, by the variable that holds each. A token among the command's
    /// arguments gets a variable too.
    pub fn private_values(&self) -> BTreeMap<String, String> {
        let mut private = self.env.clone();
        private.retain(|name, value| secrets::holds_secret(name, value));
        let own = if let Task::Hpurun(args) = &self.task { &args[..] } else { &[] };
        // A batch script's arguments are only in the record of its submission.
        let submitted = self.submission.iter().flat_map(|it| it.args.iter().skip_while(|arg| *arg != "--"));
        let mut found = secrets::find(&own.iter().chain(submitted).cloned().collect::<Vec<_>>(), []);
        let mut seen: BTreeSet<_> = private.values().cloned().collect();
        found.retain(|value| seen.insert(value.clone()));
        private.extend((1..).map(|number| format!("ARGUMENT_{number}_SECRET")).zip(found));
        private
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    /// hpurun with exactly these arguments, such as `train -n 8`.
    Hpurun(Vec<String>),
    /// A bash script. In an MPIJob it runs on the launcher.
    Script(Script),
    /// Nothing: the Pod waits for `kubectl exec` until its time is up.
    Shell,
    /// Builds hpurun and its engine in the site's image, into [`crate::site::Storage::programs`].
    Install {
        /// hpurun's source tree, on a volume.
        source: String,
        /// A second folder for them, which no other version or image shares.
        pinned: Option<String>,
    },
}

/// A script saved next to the manifest, which never contains shell code. It finds hpurun in `$HPURUN`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Script {
    /// Where it is saved and Pods read it: on a volume, or relative to the working folder.
    pub path: String,
    pub text: String,
}

/// Copies of one job. Each finds its number, from 0, in `$JOB_COMPLETION_INDEX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Array {
    pub size: u32,
    pub parallelism: u32,
}

impl FromStr for Array {
    type Err = String;

    /// Parses `N` or `N%LIMIT`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (size, limit) = text.split_once('%').unwrap_or((text, text));
        let count = |text: &str| text.parse().map_err(|_| "expected a count such as 10, or 10%2".to_owned());
        Ok(Self { size: count(size)?, parallelism: count(limit)? })
    }
}

impl fmt::Display for Array {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size == self.parallelism {
            true => write!(formatter, "{}", self.size),
            false => write!(formatter, "{}%{}", self.size, self.parallelism),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Secret {
    /// `SECRET`: each of its keys is a variable.
    Whole(String),
    /// `VARIABLE=SECRET/KEY`.
    Key { variable: String, secret: String, key: String },
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((variable, source)) = text.split_once('=') else { return Ok(Self::Whole(text.into())) };
        // The text is not repeated, in case it is the secret value itself.
        let (secret, key) = source.split_once('/').ok_or("expected SECRET or VARIABLE=SECRET/KEY")?;
        Ok(Self::Key { variable: variable.into(), secret: secret.into(), key: key.into() })
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(secret) => formatter.write_str(secret),
            Self::Key { variable, secret, key } => write!(formatter, "{variable}={secret}/{key}"),
        }
    }
}

impl TryFrom<String> for Secret {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
