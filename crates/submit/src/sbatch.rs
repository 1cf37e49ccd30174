//! `--from-sbatch`, for `manifest` and `submit`.

use std::path::Path;

use hpurun_core::{Error, Finding, Result, files, text};
use hpurun_job::{Job, Site, Task};
use hpurun_request::JobFlags;
use hpurun_slurm::{MAX_BYTES, Submission};

/// Converts the file that `submission` names, and shows what became of its lines.
pub fn convert(submission: &Submission, site: &Site) -> Result<(Job, Site)> {
    let file = submission.file;
    let text = text::read(file.as_ref(), MAX_BYTES).map_err(|error| match Path::new(file).is_file() {
        true => error,
        false => error.fix("--from-sbatch takes the script that you would give to sbatch"),
    })?;
    let conversion = hpurun_slurm::convert(&text, submission, site)?;
    conversion.findings.iter().for_each(Finding::log);
    let refused =
        || Error::usage(format!("{file} was not converted")).fix("change the lines that have an error");
    let mut job = conversion.job.ok_or_else(refused)?;
    if let (Task::Script(script), Some(folder)) = (&mut job.task, submission.folder) {
        script.path = format!("{}/{}", folder.trim_end_matches('/'), script.path);
    }
    Ok((job, conversion.site))
}

/// Refuses a job whose script would be saved where its Pods cannot read it.
pub fn require_reachable_script(job: &Job) -> Result<()> {
    match &job.task {
        Task::Script(script) if Path::new(&script.path).is_relative() => {
            Err(Error::usage("the job needs a script, and Pods do not mount this folder to read it from")
                .fix("submit from a folder on shared storage, or pass --mount ."))
        }
        _ => Ok(()),
    }
}

/// Saves the job's script in this folder, if it has one. It holds all that the sbatch file does, so it is as private.
pub fn save_script(job: &Job, site: &Site, flags: &JobFlags) -> Result<()> {
    let (Task::Script(script), Some(sbatch_file)) = (&job.task, &flags.from_sbatch) else { return Ok(()) };
    let path = Path::new(&script.path);
    if fs_err::read(path).is_ok_and(|there| there != script.text.as_bytes()) {
        return Err(Error::usage(format!("{} has been edited since it was written", script.path))
            .fix("make the change in the sbatch file, and delete or rename that script"));
    }
    files::write_as_private_as(sbatch_file.as_ref(), path, script.text.as_bytes())?;
    tracing::info!("wrote {}, which the job runs; keep it until the job has ended", script.path);
    if path.is_relative() {
        let folder = job.folder(site);
        tracing::warn!(fix = format!("copy it to {folder} on the cluster"), "Pods do not mount this folder");
    }
    Ok(())
}
