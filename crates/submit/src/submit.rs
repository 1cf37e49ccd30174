//! `hpurun manifest` and `hpurun submit`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use hpurun_core::job_record::Submission;
use hpurun_core::{Error, Finding, Result, Severity, variables};
use hpurun_job::{Job, Site, Task};
use hpurun_kube::status::{self, State, Status, Target};
use hpurun_kube::{Kubectl, Manifest, submit};
use hpurun_request::{Flags, JobFlags};

use crate::command::JobCommand;
use crate::job::{current_folder, resolve_job_in};
use crate::programs::Programs;
use crate::resubmit::Earlier;
use crate::{logs, project, sbatch};

/// A release build on a slow node, with its downloads.
const SETUP_TIME: Duration = Duration::from_secs(2 * 3600);

/// The job's manifest. A script that the job needs is saved in this folder.
pub fn manifest(flags: &JobFlags) -> Result<Manifest> {
    if flags.snapshot {
        return Err(Error::usage("a snapshot is taken at submission").fix("use `hpurun submit --snapshot`"));
    }
    let here = current_folder()?;
    let (mut job, site) = resolve_job_in(flags, &here)?;
    if project::use_requirements(flags, &here, &mut job, &site)?.is_some() {
        let fix = "make it with `hpurun submit --cards 0 --requirements FILE -- check`";
        tracing::warn!(fix, "the job needs an environment that may not have been made yet");
    }
    let manifest = Manifest::new(&job, &site)?;
    if needs_engine(&job)? && Programs::within_reach(&site).is_some_and(|it| !it.has_engine_for_manifests()) {
        tracing::warn!(fix = "run `hpurun submit --install --wait` once", "the job needs hpurun's engine");
    }
    if !manifest.private.is_empty() {
        let values: Vec<_> =
            manifest.private.keys().map(|name| format!("--from-literal={name}=VALUE")).collect();
        let words = ["create", "secret", "generic", &manifest.secret_name].into_iter();
        let words: Vec<_> = words.chain(values.iter().map(String::as_str)).collect();
        let fix =
            format!("use `hpurun submit`, or run `{}`", Kubectl::new(site.namespace.clone()).line(&words));
        tracing::warn!(fix, "tokens are not written to a manifest, so this one needs a Secret");
    }
    sbatch::save_script(&job, &site, flags).map(|()| manifest)
}

pub struct Submitted {
    pub target: Target,
    kubectl: Kubectl,
}

impl Submitted {
    /// Its status now, or once it has ended.
    pub fn status(&self, wait_for_end: bool) -> Result<Status> {
        let job = status::of_new_job(&self.kubectl, &self.target, wait_for_end)?;
        status::wait(&self.kubectl, job, |_| !wait_for_end)
    }
}

/// Checks the job, here and with the cluster, and then creates it unless this is a dry run.
pub fn submit(flags: &JobFlags, dry_run: bool) -> Result<Submitted> {
    submit_from(&current_folder()?, flags, None, dry_run)
}

pub(crate) fn submit_from(
    here: &Path,
    flags: &JobFlags,
    earlier: Option<Earlier>,
    dry_run: bool,
) -> Result<Submitted> {
    if flags.snapshot && flags.from_sbatch.is_some() {
        return Err(Error::usage("--snapshot cannot freeze a batch script, which may change to any folder")
            .fix("remove --snapshot, or submit the script's command after `-- run`"));
    }
    let (mut job, mut site) = resolve_job_in(flags, here)?;
    match &earlier {
        Some(earlier) => earlier.continue_in(&mut job, &mut site),
        // So that the same command can be submitted again.
        None if flags.name.is_none() => job.name = with_random_end(&job.name)?,
        None => {}
    }
    let environment = project::use_requirements(flags, here, &mut job, &site)?;
    let programs = Programs::within_reach(&site);
    let unpinned = site.clone();
    pin_programs(programs.as_ref(), &mut job, &mut site)?;
    lint(&Manifest::new(&job, &site)?, &site)?;
    let frozen = earlier.as_ref().map(|earlier| &earlier.submission).filter(|it| it.snapshot.is_some());
    if frozen.is_none() {
        check_files(&job, &site, flags)?;
    }
    // A value that a later --env replaces would not be known as a secret.
    let env = BTreeMap::from_iter(flags.env.clone()).into_iter().collect();
    let args = JobFlags { env, ..flags.clone() }.to_words();
    let mut submission = Submission { folder: here.into(), args, ..frozen.cloned().unwrap_or_default() };
    job.submission = Some(submission.clone());
    let mut manifest = Manifest::new(&job, &site)?;

    let (kubectl, kind, name) =
        (Kubectl::new(site.namespace.clone()), manifest.layout.kind, job.name.clone());
    submit::check_secrets(&kubectl, &job, &site)?;
    // A user who may create jobs but not list them can still submit.
    let jobs = status::all(&kubectl).unwrap_or_default();
    let replaces = earlier.is_some() || jobs.iter().any(|job| job.is_expired && job.name == name);
    submit::dry_run(&kubectl, &mut manifest, replaces)?;
    let submitted = Submitted { target: Target { kind: Some(kind), name: name.clone() }, kubectl };
    let kubectl = &submitted.kubectl;
    if dry_run {
        tracing::info!("the cluster would accept {kind} {name}; nothing was created");
        return Ok(submitted);
    }

    sbatch::save_script(&job, &site, flags)?;
    if frozen.is_none() {
        project::describe(&mut submission, &job, &site, flags.snapshot)?;
    }
    submission.at = hpurun_core::now();
    if let Some(programs) = &programs {
        provide_programs(kubectl, programs, &job, &unpinned)?;
    }
    if let Some(task) = environment {
        run_first(kubectl, ("requirements", "installs the requirements"), task, &job, &site)?;
    }
    submit::remove_expired(kubectl, jobs);
    if let Some(old) = earlier.and_then(|earlier| earlier.listed) {
        submit::cancel(kubectl, &old)?;
    }
    job.submission = Some(submission);
    submit::create(kubectl, &Manifest::new(&job, &site)?.as_accepted(&manifest))?;
    let next = match job.task {
        Task::Shell => kubectl.line(&["exec", "-it", &name, "--", "bash"]),
        _ => format!("hpurun logs -f {name}"),
    };
    tracing::info!("submitted {kind} {name}; next: `hpurun status {name}`, `{next}`");
    Ok(submitted)
}

fn with_random_end(name: &str) -> Result<String> {
    let random = getrandom::u32().map_err(|error| Error::failed(format!("no random numbers: {error}")))?;
    Ok(format!("{name}-{:05x}", random & 0xf_ffff))
}

fn needs_engine(job: &Job) -> Result<bool> {
    let Task::Hpurun(words) = &job.task else { return Ok(false) };
    Ok(JobCommand::parse(words)?.request.needs_engine())
}

fn pin_programs(programs: Option<&Programs>, job: &mut Job, site: &mut Site) -> Result<()> {
    match (programs, &job.task) {
        (Some(programs), Task::Install { source, .. }) => {
            let is_source = Path::new(source).join("containers/install.sh").exists();
            job.task = programs.install_task(is_source.then(|| source.clone()));
        }
        (Some(programs), _) => site.storage.programs = Some(programs.folder(needs_engine(job)?)?),
        (None, _) => {}
    }
    Ok(())
}

fn provide_programs(kubectl: &Kubectl, programs: &Programs, job: &Job, site: &Site) -> Result<()> {
    if matches!(job.task, Task::Install { .. }) {
        return programs.provide_source();
    }
    if needs_engine(job)? && !programs.has_engine() {
        programs.provide_source()?;
        return run_first(
            kubectl,
            ("install", "builds hpurun's engine"),
            programs.install_task(None),
            job,
            site,
        );
    }
    programs.provide_hpurun()
}

/// Runs a Job without cards to its end, so that `main` does not do this work while it holds cards.
fn run_first(
    kubectl: &Kubectl,
    (name, does): (&str, &str),
    task: Task,
    main: &Job,
    site: &Site,
) -> Result<()> {
    let mut job = Job::new(with_random_end(name)?, task, 0, site);
    (job.time, job.retries, job.working_dir) = (SETUP_TIME, 0, main.working_dir.clone());
    // These may name a package index or a proxy.
    (job.env, job.secrets, job.avoid_nodes) =
        (main.env.clone(), main.secrets.clone(), main.avoid_nodes.clone());
    job.env.retain(|name, _| ![variables::PYTHON, variables::OUT].contains(&name.as_str()));
    let mut manifest = Manifest::new(&job, site)?;
    submit::dry_run(kubectl, &mut manifest, false)?;
    submit::create(kubectl, &manifest)?;
    tracing::info!(
        "first, the Job {} {does}, once and without cards; your job is created when it ends",
        job.name
    );

    let target = Target { kind: Some(manifest.layout.kind), name: job.name };
    let (mut shown, mut hidden) = (std::io::stderr(), std::io::sink());
    let output: &mut logs::Output =
        if tracing::enabled!(tracing::Level::INFO) { &mut shown } else { &mut hidden };
    let (ended, _) = logs::follow(kubectl, status::of_new_job(kubectl, &target, true)?, (0, None), output)?;
    match &ended.why {
        Some(why) if ended.state == State::Failed => {
            Err(Error::failed(format!("not submitted, since the Job that {does} failed: {}", why.message))
                .fix(format!("`hpurun logs {}` shows why", ended.name)))
        }
        _ => submit::cancel(kubectl, &ended),
    }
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
fn check_files(job: &Job, site: &Site, flags: &JobFlags) -> Result<()> {
    sbatch::require_reachable_script(job)?;
    if flags.snapshot {
        project::check_snapshot(job, site)?;
    }
    let Task::Hpurun(words) = &job.task else { return Ok(()) };
    let (command, start) = (JobCommand::parse(words)?, job.folder(site));
    if command.script().is_some() && job.working_dir.is_none() {
        let fix = "submit from a folder on shared storage, or pass --mount . or --chdir DIR";
        tracing::warn!(fix, "Pods do not mount this folder, so the job starts in {start}");
    }
    let python_file = command.script().filter(|script| script.extension() == Some("py".as_ref()));
    match python_file.map(|script| Path::new(start).join(script)) {
        Some(script) if site.shares(&script) && !script.exists() => {
            Err(Error::usage(format!("the job would not find {}", script.display()))
                .fix("check the script's name, and submit from its folder"))
        }
        _ => Ok(()),
    }
}
