//! What differs between clusters: names, images, node sizes, storage and the user's defaults.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hpurun_core::{Error, Result, text};
use serde::{Deserialize, Deserializer};
use toml::{Table, Value};

use crate::{Bytes, Cpus};

const VOYAGER: &str = include_str!("../sites/voyager.toml");
const FORMAT: u32 = 1;
const MAX_BYTES: usize = 1 << 20;

pub type Labels = BTreeMap<String, String>;

/// A site profile. Names and paths may hold `{user}` until [`Site::for_user`] has replaced it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Site {
    pub name: String,
    /// The user's name there, if it is not the login name.
    pub user: Option<String>,
    /// Where jobs go. The default is that of kubectl's context.
    pub namespace: Option<String>,
    pub service_account: Option<String>,
    /// The key of `nodes` to run on. The default is any.
    pub generation: Option<String>,
    /// Whether Pods with cards share the host's IPC namespace, as Intel's examples do.
    #[serde(default)]
    pub host_ipc: bool,
    /// The account that Pods run as. Without one, the image decides.
    pub run_as: Option<RunAs>,
    pub priority_class: Option<String>,
    /// Keys of taints that Pods with cards tolerate.
    #[serde(default)]
    pub tolerations: Vec<String>,
    /// Labels for every job, such as a queue's or an account's.
    #[serde(default)]
    pub labels: Labels,
    pub image: Image,
    pub cards: Cards,
    /// The nodes that have cards, by generation. Never empty.
    pub nodes: BTreeMap<String, NodeType>,
    /// The nodes for Pods without cards. If unset, such Pods run on any node.
    pub cpu_nodes: Option<CpuNodes>,
    #[serde(default)]
    pub launcher: Size,
    pub storage: Storage,
    /// The storage that every Pod mounts, by volume name.
    pub volumes: BTreeMap<String, Volume>,
    #[serde(default)]
    pub defaults: Defaults,
    /// What an sbatch option means here, by the option's name and then its value or `*`.
    #[serde(default)]
    pub slurm: BTreeMap<String, BTreeMap<String, SlurmMapping>>,
}

/// The settings that replace one value of an sbatch option. They may hold `{value}` and `{user}`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SlurmMapping {
    generation: Option<String>,
    namespace: Option<String>,
    priority_class: Option<String>,
    #[serde(default)]
    labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// With its registry and tag.
    pub name: String,
    /// Whether hpurun is on its `PATH`. If not, hpurun comes from [`Storage::programs`].
    pub has_hpurun: bool,
    /// The Secret that a private registry needs.
    pub pull_secret: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cards {
    /// The extended resource, such as `habana.ai/gaudi`.
    pub resource: String,
    /// What `--device` calls them.
    pub device: CardDevice,
    /// The counts that one Pod may have. Empty allows any.
    #[serde(default)]
    pub shares: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CardDevice {
    Hpu,
    Cuda,
}

impl From<CardDevice> for hpurun_core::Device {
    fn from(device: CardDevice) -> Self {
        match device {
            CardDevice::Hpu => Self::Hpu,
            CardDevice::Cuda => Self::Cuda,
        }
    }
}

/// One kind of node with cards. Its sizes are the most that one Pod can get there.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeType {
    pub cards: u32,
    /// Logical CPUs.
    pub cpus: Cpus,
    /// Memory, not counting huge pages.
    pub memory: Bytes,
    /// The `hugepages-2Mi` of every Pod with cards, whatever their number.
    pub huge_pages: Option<Bytes>,
    #[serde(default)]
    pub selector: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CpuNodes {
    /// The most logical CPUs that one Pod can get.
    pub cpus: Cpus,
    /// The most memory that one Pod can get.
    pub memory: Bytes,
    #[serde(default)]
    pub selector: Labels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Size {
    /// Logical CPUs.
    pub cpus: Cpus,
    pub memory: Bytes,
}

impl Default for Size {
    fn default() -> Self {
        Self { cpus: Cpus::whole(2), memory: Bytes::gib(4) }
    }
}

/// An account other than the image's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunAs {
    pub uid: u32,
    pub gid: u32,
}

/// Folders that outlive a Pod, as Pods see them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Storage {
    /// The working folder of a job that names none.
    pub home: String,
    /// Holds a run folder for each job.
    pub runs: String,
    /// Holds downloads and environments. The default is `.cache` in the home.
    pub cache: Option<String>,
    pub programs: Option<String>,
}

impl Storage {
    /// Holds hpurun for an image that lacks it.
    pub fn programs(&self) -> String {
        self.programs.clone().unwrap_or_else(|| self.own("bin"))
    }

    /// A folder of hpurun's in the home.
    pub fn own(&self, name: &str) -> String {
        format!("{}/.hpurun/{name}", self.home.trim_end_matches('/'))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    /// Where Pods see it, and where the nodes have it unless there is a `claim`.
    pub path: String,
    pub claim: Option<String>,
    #[serde(default)]
    pub read_only: bool,
}

/// Default settings of a job. Each field is described on [`crate::Job`].
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    #[serde(deserialize_with = "time_limit")]
    pub time: Duration,
    #[serde(deserialize_with = "duration")]
    pub grace: Duration,
    #[serde(deserialize_with = "time_limit")]
    pub keep: Duration,
    #[serde(deserialize_with = "duration")]
    pub wait_for_workers: Duration,
    pub retries: u32,
    pub env: BTreeMap<String, String>,
    pub secrets: Vec<crate::Secret>,
    pub avoid_nodes: Vec<String>,
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            time: Duration::from_secs(3600),
            grace: Duration::from_secs(60),
            keep: Duration::from_secs(7 * 24 * 3600),
            wait_for_workers: Duration::from_secs(1800),
            retries: 0,
            env: BTreeMap::new(),
            secrets: Vec::new(),
            avoid_nodes: Vec::new(),
        }
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Duration, D::Error> {
    hpurun_core::parse_duration(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

fn time_limit<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Duration, D::Error> {
    hpurun_core::parse_time_limit(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

impl Site {
    pub fn voyager() -> Self {
        Self::parse(VOYAGER, "voyager").expect("the built-in profile is valid")
    }

    /// The profile that `--site` names: `voyager` or a file. Without a choice it is the user's own
    /// `~/.config/hpurun/site.toml` if there is one, or else Voyager's.
    pub fn load(choice: Option<&str>) -> Result<Self> {
        let path = match choice {
            Some(name) if name.eq_ignore_ascii_case("voyager") => None,
            Some(file) => Some(PathBuf::from(file)),
            None => own_profile().filter(|path| path.exists()),
        };
        let Some(path) = path else {
            tracing::debug!("using the built-in site profile, voyager");
            return Ok(Self::voyager());
        };
        tracing::debug!("using the site profile {}", path.display());
        let text = text::read(&path, MAX_BYTES).map_err(|error| {
            Error::usage(format!("cannot read the site profile: {}", error.message))
                .fix("--site takes `voyager` or a TOML file in UTF-8")
        })?;
        Self::parse(&text, &path.display().to_string())
    }

    /// Reads a profile's text. `origin` names it in errors.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let invalid = |problem: String| {
            Error::usage(format!("site profile {origin}: {}", problem.trim_end())).fix(
                "see docs/reference/site-profile.md; start with `extends = \"voyager\"` to change only a few settings",
            )
        };
        let table = |text: &str| text.parse::<Table>().map_err(|error| invalid(error.to_string()));
        let mut settings = table(text)?;
        if let Some(format) = settings.remove("format").filter(|format| *format != Value::from(FORMAT)) {
            return Err(invalid(format!("it has format {format}, and this hpurun reads format {FORMAT}")));
        }
        match settings.remove("extends") {
            None => {}
            Some(base) if base.as_str().is_some_and(|name| name.eq_ignore_ascii_case("voyager")) => {
                settings = merged(table(VOYAGER)?, settings);
                settings.remove("format");
            }
            Some(base) => {
                return Err(invalid(format!("it extends {base}, but only \"voyager\" is built in")));
            }
        }
        let site: Self =
            settings.try_into().map_err(|error| invalid(error.to_string().replace('\n', " ")))?;
        if site.nodes.is_empty() || site.nodes.values().any(|node| !(1..=1024).contains(&node.cards)) {
            return Err(invalid("it needs a [nodes.GENERATION] table, each with 1 to 1024 cards".into()));
        }
        Ok(site)
    }

    /// Replaces `{user}` in names and paths.
    #[must_use]
    pub fn for_user(mut self, user: &str) -> Self {
        let Storage { home, runs, cache, programs } = &mut self.storage;
        let optional = [&mut self.namespace, &mut self.service_account, cache, programs];
        let volumes =
            self.volumes.values_mut().flat_map(|volume| volume.claim.iter_mut().chain([&mut volume.path]));
        let texts = [home, runs, &mut self.image.name].into_iter().chain(optional.into_iter().flatten());
        for text in texts.chain(volumes).chain(self.labels.values_mut()).chain(self.defaults.env.values_mut())
        {
            *text = text.replace("{user}", user);
        }
        self.user = Some(user.to_owned());
        self
    }

    /// Applies the profile's settings for an sbatch option. Returns false if it has none.
    pub fn apply_slurm_option(&mut self, option: &str, value: &str) -> bool {
        let Some(mapping) = self.slurm.get(option).and_then(|values| values.get(value).or(values.get("*")))
        else {
            return false;
        };
        let user = self.user.as_deref().unwrap_or_default();
        let fill = |text: &String| text.replace("{user}", user).replace("{value}", value);
        self.generation = mapping.generation.as_ref().map(fill).or(self.generation.take());
        self.namespace = mapping.namespace.as_ref().map(fill).or(self.namespace.take());
        self.priority_class = mapping.priority_class.as_ref().map(fill).or(self.priority_class.take());
        self.labels.extend(mapping.labels.iter().map(|(name, text)| (name.clone(), fill(text))));
        true
    }

    /// The nodes that a job is sized for: the chosen generation's, or else the smallest, which fits any.
    pub fn node(&self) -> Result<&NodeType> {
        let Some(generation) = &self.generation else {
            let smallest = self.nodes.values().min_by_key(|node| (node.cards, node.cpus, node.memory));
            return smallest.ok_or_else(|| Error::usage(format!("site {} has no nodes", self.name)));
        };
        let node = self.nodes.get(generation).ok_or_else(|| {
            let known = self.nodes.keys().cloned().collect::<Vec<_>>().join(", ");
            Error::usage(format!("site {} has no generation {generation:?}", self.name))
                .fix(format!("choose one of: {known}"))
        })?;
        if node.selector.is_empty() && self.nodes.len() > 1 {
            let message = format!("the site profile of {} has no node selector for {generation}", self.name);
            return Err(Error::usage(message).fix(format!(
                "find the label with `kubectl get nodes --show-labels`, and set nodes.{generation}.selector in \
                 your own site profile (docs/reference/site-profile.md)"
            )));
        }
        Ok(node)
    }

    /// The innermost volume that holds a path, if Pods can see that path at all.
    pub fn volume_of(&self, path: impl AsRef<Path>) -> Option<&Volume> {
        let holding = self.volumes.values().filter(|volume| path.as_ref().starts_with(&volume.path));
        holding.max_by_key(|volume| volume.path.len())
    }

    /// Whether this machine and the Pods see the same files at this path, as on a login node.
    pub fn shares(&self, path: impl AsRef<Path>) -> bool {
        self.volume_of(path).is_some_and(|volume| volume.claim.is_none() && Path::new(&volume.path).is_dir())
    }
}

fn own_profile() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("hpurun/site.toml"))
}

/// Tables merge key by key, and an empty string removes a setting.
fn merged(mut base: Table, changes: Table) -> Table {
    for (key, change) in changes {
        match (base.remove(&key), change) {
            (Some(Value::Table(old)), Value::Table(new)) => base.insert(key, merged(old, new).into()),
            (Some(_), Value::String(text)) if text.is_empty() => None,
            (_, change) => base.insert(key, change),
        };
    }
    base
}
