//! Fits a job to a site's nodes, and refuses one that cannot work there.

use std::collections::BTreeSet;
use std::path::Path;

use hpurun_core::{Error, Result};

use hpurun_job::site::{Labels, Size};
use hpurun_job::{Bytes, Cpus, Job, Secret, Site, Task, is_dns_label, is_object_name};

use crate::names;

/// Far beyond any site; it keeps counts within Kubernetes' integers.
const MAX_NODES: u32 = 4096;
/// Kubernetes' limit for an indexed Job whose copies fail separately.
const MAX_ARRAY_SIZE: u32 = 100_000;
const SIZE_WITHOUT_CARDS: Size = Size { cpus: Cpus::whole(8), memory: Bytes::gib(32) };

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Kind {
    /// One container, once.
    Pod,
    /// One Pod, with retries and clean-up.
    Job,
    /// A launcher and a worker on each node.
    #[serde(rename = "MPIJob")]
    MpiJob,
}

impl Kind {
    /// What kubectl calls it. Other projects also have a kind called Job, hence the groups.
    pub fn resource(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Job => "job.batch",
            Self::MpiJob => "mpijob.kubeflow.org",
        }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::Pod => "Pod",
            Self::Job => "Job",
            Self::MpiJob => "MPIJob",
        })
    }
}

/// The Pods that run a job's ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub kind: Kind,
    /// How many work together.
    pub pods: u32,
    /// The cards of each.
    pub cards: u32,
    /// The CPUs and memory of each.
    pub size: Size,
    /// The huge pages of each.
    pub huge_pages: Option<Bytes>,
    pub selector: Labels,
}

impl Layout {
    /// Validates a job against the site, and chooses its kind and Pod sizes.
    pub fn of(job: &Job, site: &Site) -> Result<Self> {
        let layout = if job.cards == 0 { without_cards(job, site)? } else { with_cards(job, site)? };
        check_kind(job, &layout)?;
        check_names(job, site, &layout)?;
        check_paths(job, site)?;
        check_limits(job, &layout)?;
        let Self { kind, pods, cards, size: Size { cpus, memory }, .. } = layout;
        let reason = match kind {
            Kind::MpiJob => "its cards are on several nodes",
            Kind::Job => "it fits on one node",
            Kind::Pod => "--pod or --shell was given",
        };
        tracing::debug!(pods, cards, %cpus, %memory, "{} has the kind {kind}, because {reason}", job.name);
        Ok(layout)
    }
}

fn one_pod_kind(job: &Job) -> Kind {
    if job.pod || job.task == Task::Shell { Kind::Pod } else { Kind::Job }
}

fn without_cards(job: &Job, site: &Site) -> Result<Layout> {
    let (max, selector) = match &site.cpu_nodes {
        Some(nodes) => (Size { cpus: nodes.cpus, memory: nodes.memory }, nodes.selector.clone()),
        None => site.node().map(|node| (Size { cpus: node.cpus, memory: node.memory }, Labels::new()))?,
    };
    let default = Size {
        cpus: SIZE_WITHOUT_CARDS.cpus.min(max.cpus),
        memory: SIZE_WITHOUT_CARDS.memory.min(max.memory),
    };
    let size = pod_size(job, default, max, false)?;
    Ok(Layout { kind: one_pod_kind(job), pods: 1, cards: 0, size, huge_pages: None, selector })
}

fn with_cards(job: &Job, site: &Site) -> Result<Layout> {
    let node = site.node()?;
    let shares = &site.cards.shares;
    let works = |count: &u32| match count.is_multiple_of(node.cards) {
        true => count / node.cards <= MAX_NODES,
        false => *count < node.cards && (shares.is_empty() || shares.contains(count)),
    };
    if !works(&job.cards) {
        let max = MAX_NODES * node.cards;
        let nearest = [(1..job.cards.min(max + 1)).rev().find(works), (job.cards..=max).find(works)];
        let nearest: Vec<_> = nearest.iter().flatten().map(|count| format!("--cards {count}")).collect();
        let reason = if job.cards < node.cards {
            let counts: Vec<_> = (1..=node.cards).filter(works).map(|count| count.to_string()).collect();
            format!("the supported counts on one node are {}", counts.join(", "))
        } else {
            format!(
                "a multi-node job must use all {} cards of each node, on at most {MAX_NODES} nodes",
                node.cards
            )
        };
        let message = format!("cannot request {} cards on {}: {reason}", job.cards, site.name);
        return Err(Error::usage(message).fix(nearest.join(" or ")));
    }
    let cards = job.cards.min(node.cards);
    let pods = job.cards / cards;
    let share =
        Size { cpus: node.cpus.share(cards, node.cards), memory: node.memory.share(cards, node.cards) };
    let any_generation = site.generation.is_none() && site.nodes.len() > 1;
    Ok(Layout {
        kind: if pods > 1 { Kind::MpiJob } else { one_pod_kind(job) },
        pods,
        cards,
        size: pod_size(job, share, Size { cpus: node.cpus, memory: node.memory }, any_generation)?,
        huge_pages: node.huge_pages,
        selector: if any_generation { Labels::new() } else { node.selector.clone() },
    })
}

fn pod_size(job: &Job, default: Size, max: Size, any_generation: bool) -> Result<Size> {
    let size = Size { cpus: job.cpus.unwrap_or(default.cpus), memory: job.memory.unwrap_or(default.memory) };
    let too_much = |wanted: String, flag: &str, max: String| {
        let (nodes, other) = match any_generation {
            true => ("the site's smallest nodes", ", or choose larger nodes with --generation"),
            false => ("the job's nodes", ""),
        };
        let message = format!("a Pod with {wanted} would stay Pending, because {nodes} have only {max}");
        Err(Error::usage(message).fix(format!("--{flag} {max} or less{other}")))
    };
    if size.cpus > max.cpus {
        return too_much(format!("{} CPUs", size.cpus), "cpus", max.cpus.to_string());
    }
    if size.memory > max.memory {
        return too_much(format!("{} of memory", size.memory), "memory", max.memory.to_string());
    }
    Ok(size)
}

fn check_kind(job: &Job, layout: &Layout) -> Result<()> {
    let one_node = format!("--cards {} or fewer", layout.cards);
    let (problem, fix) = match (layout.kind, &job.task, job.array) {
        (Kind::MpiJob, Task::Shell, _) => ("--shell can use only one node", one_node),
        (Kind::MpiJob, ..) if job.pod => {
            ("a Pod can use only one node", format!("remove --pod, or use {one_node}"))
        }
        (Kind::MpiJob, _, Some(_)) => (
            "a job array cannot contain multi-node jobs",
            format!("submit each job separately, or use {one_node}"),
        ),
        (Kind::Pod, _, Some(_)) => ("a job array needs a Job, not a Pod", "remove --pod or --shell".into()),
        (_, Task::Install { .. }, _) if job.cards > 0 => {
            ("--install does not use cards", "remove --cards".into())
        }
        _ => return Ok(()),
    };
    Err(Error::usage(problem).fix(fix))
}

fn check_names(job: &Job, site: &Site, layout: &Layout) -> Result<()> {
    let suffix = match (layout.kind, job.array) {
        (Kind::MpiJob, _) => format!("-worker-{}", layout.pods - 1),
        (_, Some(array)) => format!("-{}", array.size.saturating_sub(1)),
        _ => String::new(),
    };
    names::check_job_name(&job.name, &suffix)?;

    let check = |what: &str, name: &str, valid: fn(&str) -> bool, fix: &str| match valid(name) {
        true => Ok(()),
        false => Err(Error::usage(format!("{name:?} is not a valid name for {what}")).fix(fix)),
    };
    let own = "check --user, or set it in a site profile; use lowercase letters, digits and dashes";
    let dns = "use lowercase letters, digits, dashes and dots";
    let word = "use letters, digits and underscores, and start with a letter";
    site.namespace.iter().try_for_each(|name| check("a namespace", name, is_dns_label, own))?;
    site.service_account.iter().try_for_each(|name| check("a service account", name, is_object_name, own))?;
    let free = |name: &str| is_dns_label(name) && !["scratch", "shm"].contains(&name);
    site.volumes.keys().try_for_each(|name| {
        check("a volume", name, free, "use a lowercase word other than scratch and shm")
    })?;
    check(
        "an image",
        &site.image.name,
        |name| name.split_whitespace().eq([name]),
        "write REGISTRY/NAME:TAG",
    )?;
    job.avoid_nodes.iter().try_for_each(|name| check("a node", name, is_object_name, dns))?;
    job.env.keys().try_for_each(|name| check("an environment variable", name, names::is_variable, word))?;
    let mut variables: BTreeSet<_> = job.env.keys().collect();
    for secret in &job.secrets {
        let (Secret::Whole(name) | Secret::Key { secret: name, .. }) = secret;
        check("a Secret", name, is_object_name, dns)?;
        if let Secret::Key { variable, key, .. } = secret {
            check("an environment variable", variable, names::is_variable, word)?;
            check("a Secret's key", key, names::is_key, word)?;
            if !variables.insert(variable) {
                return Err(Error::usage(format!("{variable} is set twice"))
                    .fix("set it with only one --env or --secret"));
            }
        }
    }
    Ok(())
}

fn check_paths(job: &Job, site: &Site) -> Result<()> {
    let mut mounted = BTreeSet::from([Path::new("/scratch"), Path::new("/dev/shm")]);
    for path in site.volumes.values().map(|volume| &volume.path) {
        let steps_up = path.split('/').any(|part| part == "..");
        if !path.starts_with('/') || steps_up || !mounted.insert(Path::new(path)) {
            return Err(Error::usage(format!("cannot mount {path:?}"))
                .fix("give each volume a unique absolute path, without `..`"));
        }
    }
    if let Some(folder) = job.working_dir.as_ref().filter(|folder| !folder.starts_with('/')) {
        return Err(
            Error::usage(format!("the working folder {folder:?} is relative")).fix("use an absolute path")
        );
    }
    let on_volume = |what: &str, path: &str, written: bool| match site.volume_of(path) {
        Some(volume) if !(written && volume.read_only) => Ok(()),
        _ => {
            let paths: Vec<_> = site.volumes.values().map(|volume| volume.path.as_str()).collect();
            let volume = if written { "writable volume" } else { "volume" };
            Err(Error::usage(format!("{what}, {path}, is not on a {volume} that Pods mount"))
                .fix(format!("choose a folder under {}, or add one with --mount", paths.join(" or "))))
        }
    };
    on_volume("the folder for run results", &site.storage.runs, true)?;
    match &job.task {
        Task::Install { source, .. } => {
            on_volume("hpurun's source", source, false)?;
            on_volume("the folder for hpurun", &site.storage.programs(), true)
        }
        _ if !site.image.has_hpurun => on_volume("the folder for hpurun", &site.storage.programs(), false),
        _ => Ok(()),
    }
}

fn check_limits(job: &Job, layout: &Layout) -> Result<()> {
    let times = [job.time, job.grace, job.keep, job.wait_for_workers];
    let (problem, fix) = if job.time.as_secs() == 0 {
        ("the time limit is zero", "set a time such as --time 2h")
    } else if times.iter().any(|time| time.as_secs() >= 1 << 30) {
        ("a duration is too long for Kubernetes (the maximum is 34 years)", "set a time such as --time 2h")
    } else if layout.kind == Kind::MpiJob && crate::pod::worker_deadline(job).as_secs() >= 1 << 31 {
        ("its workers' deadline is too long for Kubernetes", "lower --time, --retries or wait_for_workers")
    } else if job.retries > 1000 {
        ("a job can be retried at most 1000 times", "lower --retries")
    } else if job
        .array
        .is_some_and(|a| ![a.size, a.parallelism].iter().all(|n| (1..=MAX_ARRAY_SIZE).contains(n)))
    {
        ("a job array must have 1 to 100000 tasks, and run at least 1 at a time", "change --array")
    } else {
        return Ok(());
    };
    Err(Error::usage(problem).fix(fix))
}
