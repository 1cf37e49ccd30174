//! `hpurun cancel`

use hpurun_core::Result;
use hpurun_kube::status::{self, Target};
use hpurun_kube::submit;

use super::job_args::SiteArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The jobs, by their full names
    #[arg(value_name = "NAME", required = true)]
    jobs: Vec<Target>,

    #[command(flatten)]
    site: SiteArgs,
}

pub fn run(args: &Args) -> Result<u8> {
    let kubectl = args.site.kubectl()?;
    let all = status::all(&kubectl)?;
    // One wrong name cancels nothing.
    let mut jobs = args.jobs.iter().map(|target| target.among(all.clone())).collect::<Result<Vec<_>>>()?;
    jobs.sort_by(|a, b| a.uid.cmp(&b.uid));
    jobs.dedup();
    for job in jobs {
        submit::cancel(&kubectl, &job)?;
        let kept =
            job.run_folder.map(|folder| format!("; what it saved stays in {folder}")).unwrap_or_default();
        tracing::info!("cancelled {} {}{kept}", job.kind, job.name);
    }
    Ok(0)
}
