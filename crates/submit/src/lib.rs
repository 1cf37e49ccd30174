//! From the flags of `manifest` and `submit` to a job on the cluster, and following it there.

mod command;
mod job;
mod logs;
mod programs;
mod project;
mod records;
mod resubmit;
mod sbatch;
mod submit;

use hpurun_core::{Error, Result};
use hpurun_kube::Kubectl;
use hpurun_kube::status::{self, Status, Target};
use hpurun_request::{Cancel, SiteFlags};

pub use self::job::{absolute, resolve_job, resolve_site};
pub use self::logs::show_logs;
pub use self::records::Progress;
pub use self::resubmit::resubmit;
pub use self::submit::{Submitted, manifest, submit};

pub fn kubectl(site: &SiteFlags) -> Result<Kubectl> {
    Ok(Kubectl::new(resolve_site(site)?.namespace))
}

/// A job as the user names it: `NAME` or `KIND/NAME`.
pub fn target(name: &str) -> Result<Target> {
    name.parse()
        .map_err(|why| Error::usage(format!("{name:?}: {why}")).fix("`hpurun status` lists your jobs"))
}

/// Removes the jobs. If one name is wrong, none is removed.
pub fn cancel(request: &Cancel) -> Result<()> {
    let targets = request.jobs.iter().map(|name| target(name)).collect::<Result<Vec<_>>>()?;
    let kubectl = kubectl(&request.site)?;
    let all = status::all(&kubectl)?;
    let mut jobs = targets.iter().map(|target| target.among(all.clone())).collect::<Result<Vec<_>>>()?;
    jobs.sort_by(|a, b| a.uid.cmp(&b.uid));
    jobs.dedup();
    for job in jobs {
        hpurun_kube::submit::cancel(&kubectl, &job)?;
        let kept =
            job.run_folder.map(|folder| format!("; what it saved stays in {folder}")).unwrap_or_default();
        tracing::info!("cancelled {} {}{kept}", job.kind, job.name);
    }
    Ok(())
}

pub fn log_ending(job: &Status) {
    let folder =
        job.run_folder.as_ref().map(|folder| format!("; its run folder is {folder}")).unwrap_or_default();
    match &job.why {
        Some(why) => tracing::error!(fix = why.fix, "{} {}: {}{folder}", job.name, job.state, why.message),
        None => tracing::info!("{} {}{folder}", job.name, job.state),
    }
    // hpurun's own workers leave within moments.
    if let Some(idle) = job.idle_cards().filter(|_| job.job_folder.is_none()) {
        tracing::warn!("{idle}");
    }
}
