//! From flags to a job and its site.

use std::path::{Path, PathBuf};

use hpurun_core::{Error, Result};
use hpurun_job::site::Volume;
use hpurun_job::{Job, Site, Task, name_from};
use hpurun_request::{JobFlags, SiteFlags};

use crate::command::JobCommand;
use crate::sbatch;

/// The site profile, filled in for this user.
pub fn resolve_site(flags: &SiteFlags) -> Result<Site> {
    let mut site = Site::load(flags.site.as_deref())?;
    let login = || {
        let named = std::env::var("USER").ok().filter(|name| !name.is_empty());
        named.or_else(|| Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.name))
    };
    let user = (flags.user.clone().or_else(|| site.user.clone()).or_else(login))
        .filter(|name| !name.is_empty() && !name.starts_with('.') && !name.contains('/'))
        .ok_or_else(|| Error::usage("no usable user name was found").fix("pass --user NAME"))?;
    site.namespace = flags.namespace.clone().or(site.namespace);
    Ok(site.for_user(&user))
}

/// The job, and the site as the flags change it.
pub fn resolve_job(flags: &JobFlags) -> Result<(Job, Site)> {
    resolve_job_in(flags, &current_folder()?)
}

/// `here` is the current folder, by the name that Pods know.
pub fn resolve_job_in(flags: &JobFlags, here: &Path) -> Result<(Job, Site)> {
    let site = adjusted_site(flags, here)?;
    let working_dir = working_dir(flags, &site, here)?;
    let here = || absolute_in(here, Path::new("."));
    if let Some(file) = &flags.from_sbatch {
        let here = here().ok().filter(|here| site.volume_of(here).is_some());
        let submission = hpurun_slurm::Submission {
            file,
            folder: here.as_deref(),
            chdir: working_dir.as_deref().filter(|_| flags.chdir.is_some()),
            cards: flags.cards,
            time: flags.time,
            arguments: &flags.command,
            variables: &flags.env,
            secrets: &flags.secret,
            shell_variables: &Vec::from_iter(
                std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()),
            ),
            has_requirements: flags.requirements.is_some(),
        };
        let (mut job, mut site) = sbatch::convert(&submission, &site)?;
        site.generation = flags.generation.clone().or(site.generation);
        site.namespace = flags.site.namespace.clone().or(site.namespace);
        apply(flags, &mut job);
        return Ok((job, site));
    }
    let cards = flags.cards.unwrap_or(0);
    let command = (!flags.command.is_empty()).then(|| JobCommand::parse(&flags.command)).transpose()?;
    let (name, task) = match &command {
        Some(command) => (command.name(), Task::Hpurun(command.for_cards(cards, site.node()?.cards)?)),
        None if flags.shell => ("shell", Task::Shell),
        None => {
            ("install", Task::Install { source: working_dir.clone().map_or_else(here, Ok)?, pinned: None })
        }
    };
    let mut job = Job { working_dir, ..Job::new(name_from(name), task, cards, &site) };
    apply(flags, &mut job);
    if let Some(command) = &command {
        command.align(&mut job, &site)?;
    }
    Ok((job, site))
}

/// Flags override whatever the job had.
fn apply(flags: &JobFlags, job: &mut Job) {
    job.name = flags.name.clone().unwrap_or_else(|| job.name.clone());
    job.pod |= flags.pod;
    job.array = flags.array.or(job.array);
    job.cpus = flags.cpus.or(job.cpus);
    job.memory = flags.memory.or(job.memory);
    job.time = flags.time.unwrap_or(job.time);
    job.grace = flags.grace.unwrap_or(job.grace);
    job.keep = flags.keep.unwrap_or(job.keep);
    job.retries = flags.retries.unwrap_or(job.retries);
    job.env.extend(flags.env.iter().cloned());
    job.secrets.extend(flags.secret.iter().cloned());
    job.avoid_nodes.extend(flags.exclude.iter().cloned());
}

fn adjusted_site(flags: &JobFlags, here: &Path) -> Result<Site> {
    let mut site = resolve_site(&flags.site)?;
    site.generation = flags.generation.clone().or(site.generation);
    if let Some(name) = flags.image.as_ref().or(flags.stock_image.as_ref()) {
        site.image.name = name.clone();
        site.image.has_hpurun = flags.image.is_some();
    }
    for (number, mount) in (1..).zip(&flags.mount) {
        let (path, read_only) =
            mount.strip_suffix(":ro").map_or((mount.as_str(), false), |path| (path, true));
        let volume = Volume { path: absolute_in(here, Path::new(path))?, claim: None, read_only };
        if path.contains(':') {
            return Err(Error::usage(format!("cannot mount {mount:?}: a folder is mounted at its own path"))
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

fn working_dir(flags: &JobFlags, site: &Site, here: &Path) -> Result<Option<String>> {
    match &flags.chdir {
        Some(folder) => {
            let folder = absolute_in(here, folder)?;
            if Path::new(&folder).is_dir() && site.volume_of(&folder).is_none() {
                let fix = format!("add --mount {folder}, if the nodes have that folder");
                tracing::warn!(fix, "Pods do not mount {folder}, so the job will not see its files");
            }
            Ok(Some(folder))
        }
        None => Ok(absolute_in(here, Path::new(".")).ok().filter(|here| site.volume_of(here).is_some())),
    }
}

/// The shell's name for this folder, since a home is often a link that Pods know only by that name.
pub fn current_folder() -> Result<PathBuf> {
    let real = std::env::current_dir()?;
    let named = std::env::var_os("PWD").map(PathBuf::from);
    Ok(named
        .filter(|named| named.is_absolute() && named.canonicalize().is_ok_and(|it| it == real))
        .unwrap_or(real))
}

pub fn absolute(path: &Path) -> Result<String> {
    absolute_in(&current_folder()?, path)
}

pub fn absolute_in(here: &Path, path: &Path) -> Result<String> {
    if path.starts_with("~") {
        return Err(Error::usage(format!("the shell did not expand the ~ in {}", path.display()))
            .fix("write $HOME in its place"));
    }
    let full = here.join(path);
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
