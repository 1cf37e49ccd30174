//! `hpurun manifest`

use hpurun_core::Result;
use hpurun_kube::Manifest;

use super::job_args::JobArgs;
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  hpurun manifest --cards 8 --time 2h -- run train.py --epochs 3 > job.yaml"
)]
pub struct Args {
    /// Print JSON, not YAML
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    job: JobArgs,
}

pub fn run(args: &Args) -> Result<u8> {
    let (job, site) = args.job.resolve()?;
    let manifest = Manifest::new(&job, &site)?;
    super::from_sbatch::save_script(&job, &site, args.job.from_sbatch.as_deref())?;
    if args.json { output::json(&manifest.object) } else { output::text(&manifest.to_yaml()?) }.map(|()| 0)
}
