//! The flags that describe a job, shared by the commands that talk about the cluster.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use hpurun_core::{Error, Result, parse_duration, parse_time_limit, variables};
use hpurun_job::site::Volume;
use hpurun_job::{Array, Bytes, Cpus, Job, Secret, Site, Task, name_from};
use hpurun_kube::Kubectl;

use super::job_command::JobCommand;

#[derive(Args)]
#[command(next_help_heading = "Site")]
pub struct SiteArgs {
    /// The site profile [default: ~/.config/hpurun/site.toml if it exists, else voyager]
    #[arg(long, env = variables::SITE, value_name = "voyager|FILE")]
    site: Option<String>,

    /// Your name at the site [default: your login name]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,

    /// The namespace [default: the profile's]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
}

impl SiteArgs {
    pub fn resolve(&self) -> Result<Site> {
        let mut site = Site::load(self.site.as_deref())?;
        let login = || {
            let named = std::env::var("USER").ok().filter(|name| !name.is_empty());
            named.or_else(|| Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.name))
        };
        let user = (self.user.clone().or_else(|| site.user.clone()).or_else(login))
            .filter(|name| !name.is_empty() && !name.starts_with('.') && !name.contains('/'))
            .ok_or_else(|| Error::usage("no usable user name was found").fix("pass --user NAME"))?;
        site.namespace = self.namespace.clone().or(site.namespace);
        Ok(site.for_user(&user))
    }

    pub fn kubectl(&self) -> Result<Kubectl> {
        Ok(Kubectl::new(self.resolve()?.namespace))
    }
}

#[derive(Args)]
pub struct JobArgs {
    /// Cards in all: part of one node, whole nodes, or 0 for none
    #[arg(long, value_name = "N", required_unless_present_any = ["install", "from_sbatch"])]
    cards: Option<u32>,

    /// In place of a command: convert a Slurm batch script. Flags win over its header, and what follows -- is
    /// its arguments
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shell", "install", "array"])]
    pub from_sbatch: Option<String>,

    /// The job's name [default: from the command]
    #[arg(long)]
    name: Option<String>,

    /// The time limit, such as 90m, 2h or 02:00:00 [default: 1h]
    #[arg(long, value_parser = parse_time_limit)]
    time: Option<Duration>,

    /// Make a bare Pod, not a Job
    #[arg(long, conflicts_with_all = ["retries", "keep"])]
    pod: bool,

    /// In place of a command: a Pod to open a shell in, until --time is up
    #[arg(long, conflicts_with_all = ["command", "install", "retries", "keep"])]
    shell: bool,

    /// In place of a command: build hpurun in the stock image, from the source in the working folder
    #[arg(long, conflicts_with_all = ["command", "image", "array"])]
    install: bool,

    /// Run N copies, at most LIMIT at a time; each has its number in $JOB_COMPLETION_INDEX
    #[arg(long, value_name = "N[%LIMIT]", value_parser = array)]
    array: Option<Array>,

    /// CPUs for each Pod [default: its cards' share of the node]
    #[arg(long, value_name = "N", help_heading = "Resources")]
    cpus: Option<Cpus>,

    /// Memory for each Pod, such as 64Gi [default: its cards' share of the node]
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    memory: Option<Bytes>,

    /// Run only on this generation of cards, as the site profile names it
    #[arg(long, value_name = "NAME", help_heading = "Resources")]
    generation: Option<String>,

    /// Nodes to avoid
    #[arg(long, value_name = "NODE,...", value_delimiter = ',', help_heading = "Resources")]
    exclude: Vec<String>,

    /// An image that has hpurun
    #[arg(long, value_name = "NAME", help_heading = "Container")]
    image: Option<String>,

    /// An image without hpurun, which then comes from your home [default: Intel's, on Voyager]
    #[arg(long, value_name = "NAME", conflicts_with = "image", help_heading = "Container")]
    stock_image: Option<String>,

    /// The working folder [default: this one if Pods mount it, else your home]
    #[arg(long, value_name = "DIR", help_heading = "Container")]
    chdir: Option<PathBuf>,

    /// Also mount this folder of the nodes, at the same path
    #[arg(long, value_name = "DIR[:ro]", help_heading = "Container")]
    mount: Vec<String>,

    /// Set a variable; without a value, to the one that it has here
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable, help_heading = "Container")]
    env: Vec<(String, String)>,

    /// Set variables from a Kubernetes Secret: all of its keys, or one
    #[arg(long, value_name = "SECRET|NAME=SECRET/KEY", help_heading = "Container")]
    secret: Vec<Secret>,

    /// How often a failed job starts again, resuming from its checkpoint [default: 0]
    #[arg(long, value_name = "N", help_heading = "Ending")]
    retries: Option<u32>,

    /// How long the program has to save once it is told to stop [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Ending")]
    grace: Option<Duration>,

    /// How long a finished job stays listed [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = parse_time_limit, help_heading = "Ending")]
    keep: Option<Duration>,

    /// The hpurun command to run there, such as `run train.py --epochs 3`
    #[arg(last = true, required_unless_present_any = ["shell", "install", "from_sbatch"])]
    command: Vec<String>,

    #[command(flatten)]
    site: SiteArgs,
}

impl JobArgs {
    /// Whether the user chose the name.
    pub fn named(&self) -> bool {
        self.name.is_some()
    }

    /// The job, and the site as the flags change it.
    pub fn resolve(&self) -> Result<(Job, Site)> {
        let site = self.adjusted_site()?;
        let working_dir = self.working_dir(&site)?;
        if let Some(file) = &self.from_sbatch {
            let here = absolute(Path::new(".")).ok().filter(|here| site.volume_of(here).is_some());
            let submission = hpurun_slurm::Submission {
                file,
                folder: here.as_deref(),
                chdir: working_dir.as_deref().filter(|_| self.chdir.is_some()),
                cards: self.cards,
                time: self.time,
                arguments: &self.command,
                variables: &self.env,
            };
            let (mut job, mut site) = super::from_sbatch::convert(&submission, &site)?;
            site.generation = self.generation.clone().or(site.generation);
            site.namespace = self.site.namespace.clone().or(site.namespace);
            self.apply(&mut job);
            return Ok((job, site));
        }
        let cards = self.cards.unwrap_or(0);
        let command = (!self.command.is_empty()).then(|| JobCommand::parse(&self.command)).transpose()?;
        let (name, task) = match &command {
            Some(command) => (command.name(), Task::Hpurun(command.for_cards(cards, site.node()?.cards)?)),
            None if self.shell => ("shell".into(), Task::Shell),
            None => {
                let here = || absolute(Path::new("."));
                ("install".into(), Task::Install { source: working_dir.clone().map_or_else(here, Ok)? })
            }
        };
        let mut job = Job { working_dir, ..Job::new(name_from(&name), task, cards, &site) };
        self.apply(&mut job);
        if let Some(command) = command {
            command.align(&mut job, &site)?;
        }
        Ok((job, site))
    }

    /// Flags win over whatever the job had.
    fn apply(&self, job: &mut Job) {
        job.name = self.name.clone().unwrap_or_else(|| job.name.clone());
        job.pod |= self.pod;
        job.array = self.array.or(job.array);
        job.cpus = self.cpus.or(job.cpus);
        job.memory = self.memory.or(job.memory);
        job.time = self.time.unwrap_or(job.time);
        job.grace = self.grace.unwrap_or(job.grace);
        job.keep = self.keep.unwrap_or(job.keep);
        job.retries = self.retries.unwrap_or(job.retries);
        job.env.extend(self.env.iter().cloned());
        job.secrets.extend(self.secret.iter().cloned());
        job.avoid_nodes.extend(self.exclude.iter().cloned());
    }

    fn adjusted_site(&self) -> Result<Site> {
        let mut site = self.site.resolve()?;
        site.generation = self.generation.clone().or(site.generation);
        if let Some(name) = self.image.as_ref().or(self.stock_image.as_ref()) {
            site.image.name = name.clone();
            site.image.has_hpurun = self.image.is_some();
        }
        for (number, mount) in (1..).zip(&self.mount) {
            let (path, read_only) =
                mount.strip_suffix(":ro").map_or((mount.as_str(), false), |path| (path, true));
            let volume = Volume { path: absolute(Path::new(path))?, claim: None, read_only };
            if path.contains(':') {
                return Err(Error::usage(format!(
                    "cannot mount {mount:?}: a folder is mounted at its own path"
                ))
                .fix("write --mount DIR, or --mount DIR:ro"));
            }
            // As with `--mount .` in one's home.
            if site.volumes.values().any(|known| *known == volume) {
                continue;
            }
            site.volumes.insert(format!("mount-{number}"), volume);
        }
        Ok(site)
    }

    fn working_dir(&self, site: &Site) -> Result<Option<String>> {
        match &self.chdir {
            Some(folder) => {
                let folder = absolute(folder)?;
                if Path::new(&folder).is_dir() && site.volume_of(&folder).is_none() {
                    let fix = format!("add --mount {folder}, if the nodes have that folder");
                    tracing::warn!(fix, "Pods do not mount {folder}, so the job will not see its files");
                }
                Ok(Some(folder))
            }
            None => Ok(absolute(Path::new(".")).ok().filter(|here| site.volume_of(here).is_some())),
        }
    }
}

/// Starts from the shell's name for this folder, since a home is often a link that Pods know only by that name.
pub fn absolute(path: &Path) -> Result<String> {
    if path.starts_with("~") {
        return Err(Error::usage(format!("no shell has expanded the ~ in {}", path.display()))
            .fix("write $HOME in its place"));
    }
    let mut full = path.to_owned();
    if path.is_relative() {
        let real = std::env::current_dir()?;
        let named = std::env::var_os("PWD").map(PathBuf::from);
        let named =
            named.filter(|named| named.is_absolute() && named.canonicalize().is_ok_and(|it| it == real));
        full = named.unwrap_or(real).join(path);
    }
    let mut clean = PathBuf::new();
    for part in full.components() {
        match part {
            std::path::Component::ParentDir => drop(clean.pop()),
            _ => clean.push(part),
        }
    }
    let not_text = |_| Error::usage(format!("{} is not UTF-8, so no manifest can name it", full.display()));
    clean.into_os_string().into_string().map_err(not_text)
}

fn variable(text: &str) -> std::result::Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), std::env::var(text).map_err(|_| format!("{text} is not set here"))?)),
    }
}

fn array(text: &str) -> std::result::Result<Array, String> {
    let (size, limit) = text.split_once('%').unwrap_or((text, text));
    let count = |text: &str| text.parse().map_err(|_| "expected a count such as 10, or 10%2".to_owned());
    Ok(Array { size: count(size)?, parallelism: count(limit)? })
}
