//! `hpurun submit`

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use hpurun_core::{Error, Result, Severity};
use hpurun_job::site::Volume;
use hpurun_job::{Job, Site, Task};
use hpurun_kube::status::{self, Target};
use hpurun_kube::submit::{self, Programs};
use hpurun_kube::{Kubectl, Manifest};

use super::job_args::JobArgs;
use super::job_command::JobCommand;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  hpurun submit --cards 16 --time 2h -- run train.py --epochs 3")]
pub struct Args {
    /// Wait for the job to end, and exit with its exit code
    #[arg(long)]
    wait: bool,

    /// Only check that the cluster would take the job
    #[arg(long, conflicts_with_all = ["wait", "json"])]
    dry_run: bool,

    /// Print the job's status as JSON, not its name
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    job: JobArgs,
}

pub fn run(args: &Args) -> Result<u8> {
    let (mut job, site) = args.job.resolve()?;
    if !args.job.named() {
        // So that the same line can be submitted again.
        job.name = format!("{}-{:05x}", job.name, RandomState::new().hash_one(()) & 0xf_ffff);
    }
    let manifest = Manifest::new(&job, &site)?;
    lint(&manifest, &site)?;
    let programs = Programs::within_reach(&site);
    check_files(&job, &site, programs.as_ref())?;
    super::from_sbatch::require_reachable_script(&job)?;

    let kubectl = Kubectl::new(site.namespace.clone());
    submit::dry_run(&kubectl, &manifest)?;
    if args.dry_run {
        tracing::info!("the cluster would take {} {}; nothing was created", manifest.layout.kind, job.name);
        return Ok(0);
    }
    if !matches!(job.task, Task::Install { .. }) {
        programs.as_ref().map_or(Ok(()), Programs::provide_hpurun)?;
    }
    super::from_sbatch::save_script(&job, &site, args.job.from_sbatch.as_deref())?;
    submit::create(&kubectl, &manifest)?;
    let next = match job.task {
        Task::Shell => kubectl.line(&["exec", "-it", &job.name, "--", "bash"]),
        _ => format!("hpurun logs -f {}", job.name),
    };
    tracing::info!("submitted {} {1}; next: `hpurun status {1}`, `{next}`", manifest.layout.kind, job.name);
    if !args.json {
        output::text(&format!("{}\n", job.name))?;
    }
    if !(args.wait || args.json) {
        return Ok(0);
    }

    let target = Target { kind: Some(manifest.layout.kind), name: job.name };
    let submitted = status::wait(&kubectl, target.among(status::all(&kubectl)?)?, |_| !args.wait)?;
    match args.json {
        true => super::status::print_json(std::slice::from_ref(&submitted))?,
        false => super::status::announce(&submitted),
    }
    Ok(submitted.exit_code.unwrap_or(0))
}

fn lint(manifest: &Manifest, site: &Site) -> Result<()> {
    let mut findings = hpurun_lint::lint("manifest", &manifest.to_yaml()?, site)?;
    // An error is told last, and ends the submission.
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    for finding in findings {
        let message = format!("{} [{}]", finding.message, finding.rule);
        if finding.severity == Severity::Error {
            return Err(Error::failed(format!("not submitted: {message}")).fix(finding.fix));
        }
        tracing::warn!(fix = finding.fix, "{message}");
    }
    Ok(())
}

/// What the cluster would only find once the job had waited its turn.
fn check_files(job: &Job, site: &Site, programs: Option<&Programs>) -> Result<()> {
    match &job.task {
        Task::Hpurun(words) => {
            let command = JobCommand::parse(words)?;
            if command.needs_engine() {
                return programs.map_or(Ok(()), Programs::require_engine);
            }
            let start = job.working_dir.as_ref().unwrap_or(&site.storage.home);
            if words[0] == "run" && job.working_dir.is_none() {
                let fix = "submit from a folder on shared storage, or pass --mount . or --chdir DIR";
                tracing::warn!(fix, "Pods do not mount this folder, so the job starts in {start}");
            }
            match command.python_file().map(|script| Path::new(start).join(script)) {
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
                .fix("clone hpurun into your home, and run this there"))
        }
        _ => Ok(()),
    }
}
