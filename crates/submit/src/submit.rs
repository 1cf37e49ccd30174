//! `hpurun manifest` and `hpurun submit`.

use std::path::Path;

use hpurun_core::{Error, Finding, Result, Severity};
use hpurun_job::site::Volume;
use hpurun_job::{Job, Site, Task};
use hpurun_kube::status::{self, Status, Target};
use hpurun_kube::submit::{self, Programs};
use hpurun_kube::{Kubectl, Manifest};
use hpurun_request::JobFlags;

use crate::command::JobCommand;
use crate::{resolve_job, sbatch};

/// The job's manifest. A script that the job needs is saved in this folder.
pub fn manifest(flags: &JobFlags) -> Result<Manifest> {
    let (job, site) = resolve_job(flags)?;
    let manifest = Manifest::new(&job, &site)?;
    sbatch::save_script(&job, &site, flags).map(|()| manifest)
}

pub struct Submitted {
    pub target: Target,
    kubectl: Kubectl,
}

impl Submitted {
    /// Its status now, or once it has ended.
    pub fn status(&self, wait_for_end: bool) -> Result<Status> {
        status::wait(&self.kubectl, self.target.among(status::all(&self.kubectl)?)?, |_| !wait_for_end)
    }
}

/// Checks the job, here and with the cluster, and then creates it unless this is a dry run.
pub fn submit(flags: &JobFlags, dry_run: bool) -> Result<Submitted> {
    let (mut job, site) = resolve_job(flags)?;
    if flags.name.is_none() {
        // So that the same command can be submitted again.
        let random =
            getrandom::u32().map_err(|error| Error::failed(format!("no random numbers: {error}")))?;
        job.name = format!("{}-{:05x}", job.name, random & 0xf_ffff);
    }
    let manifest = Manifest::new(&job, &site)?;
    lint(&manifest, &site)?;
    let programs = Programs::within_reach(&site);
    check_files(&job, &site, programs.as_ref())?;
    sbatch::require_reachable_script(&job)?;

    let (kubectl, kind, name) = (Kubectl::new(site.namespace.clone()), manifest.layout.kind, &job.name);
    submit::dry_run(&kubectl, &manifest)?;
    if dry_run {
        tracing::info!("the cluster would accept {kind} {name}; nothing was created");
    } else {
        if !matches!(job.task, Task::Install { .. }) {
            programs.as_ref().map_or(Ok(()), Programs::provide_hpurun)?;
        }
        sbatch::save_script(&job, &site, flags)?;
        submit::create(&kubectl, &manifest)?;
        let next = match job.task {
            Task::Shell => kubectl.line(&["exec", "-it", name, "--", "bash"]),
            _ => format!("hpurun logs -f {name}"),
        };
        tracing::info!("submitted {kind} {name}; next: `hpurun status {name}`, `{next}`");
    }
    Ok(Submitted { target: Target { kind: Some(kind), name: job.name }, kubectl })
}

fn lint(manifest: &Manifest, site: &Site) -> Result<()> {
    let findings = hpurun_lint::lint("manifest", &manifest.to_yaml()?, site)?;
    let (errors, others): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|it| it.severity == Severity::Error);
    // The user has no file in which to look the line up.
    others.into_iter().for_each(|finding| Finding { file: None, line: None, ..finding }.log());
    match errors.into_iter().next() {
        Some(error) => {
            Err(Error::failed(format!("not submitted: {} [{}]", error.message, error.rule)).fix(error.fix))
        }
        None => Ok(()),
    }
}

/// What the cluster would only find after the job had waited in the queue.
fn check_files(job: &Job, site: &Site, programs: Option<&Programs>) -> Result<()> {
    match &job.task {
        Task::Hpurun(words) => {
            let command = JobCommand::parse(words)?;
            if command.request.needs_engine() {
                return programs.map_or(Ok(()), Programs::require_engine);
            }
            let start = job.folder(site);
            if command.script().is_some() && job.working_dir.is_none() {
                let fix = "submit from a folder on shared storage, or pass --mount . or --chdir DIR";
                tracing::warn!(fix, "Pods do not mount this folder, so the job starts in {start}");
            }
            let python_file = command.script().filter(|script| script.extension() == Some("py".as_ref()));
            match python_file.map(|script| Path::new(start).join(script)) {
                Some(script) if site.volume_of(&script).is_some_and(Volume::is_here) && !script.exists() => {
                    Err(Error::usage(format!("the job would not find {}", script.display()))
                        .fix("check the script's name, and submit from its folder"))
                }
                _ => Ok(()),
            }
        }
        Task::Install { source }
            if programs.is_some() && !Path::new(source).join("containers/install.sh").exists() =>
        {
            Err(Error::usage(format!("{source} is not hpurun's source folder"))
                .fix("clone hpurun into your home folder, and run this command there"))
        }
        _ => Ok(()),
    }
}
