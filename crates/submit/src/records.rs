//! What a job's folder tells, where this machine has the Pods' storage.

use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use hpurun_core::job_record::{self, JobRecord, Submission};
use hpurun_core::record::{METRICS_FILE, RESULT_FILE, RunRecord};
use hpurun_job::Site;
use hpurun_kube::status::{State, Status};
use serde::Serialize;
use serde_json::Value;

/// Far more than the lines between two logging steps.
const METRICS_END_BYTES: i64 = 1 << 16;

/// Of a running job. What it has not recorded is `None`.
#[derive(Debug, Default, Serialize)]
pub struct Progress {
    pub step: Option<u64>,
    pub loss: Option<f64>,
    pub examples_per_second: Option<f64>,
    pub steps_per_second: Option<f64>,
    /// If so, the speeds are not a Gaudi's.
    pub emulated: bool,
    /// Until its time limit.
    pub seconds_left: Option<f64>,
}

impl Progress {
    /// For an array, that of its first running task.
    pub fn of(job: &Status) -> Option<Self> {
        let pod =
            job.pods.iter().find(|pod| pod.running && !pod.worker).filter(|_| job.state == State::Running)?;
        let of_task =
            |folder: &String| Path::new(folder).join(pod.index.map(|it| it.to_string()).unwrap_or_default());
        let record = job.job_folder.as_ref().and_then(|folder| JobRecord::read(&of_task(folder)).ok());
        let deadline = record.and_then(|record| record.starts.last()?.deadline);
        let run = job.run_folder.as_ref().and_then(|folder| latest_run(&of_task(folder)));
        let step = run.as_deref().and_then(last_step).unwrap_or_default();
        (deadline.is_some() || !step.is_null()).then(|| Self {
            step: step["step"].as_u64(),
            loss: step["loss"].as_f64(),
            examples_per_second: step["examples_per_second"].as_f64().or(step["images_per_second"].as_f64()),
            steps_per_second: step["steps_per_second"].as_f64(),
            emulated: run
                .is_some_and(|run| RunRecord::read(&run.join(RESULT_FILE)).is_ok_and(|it| it.emulated)),
            seconds_left: deadline.map(|deadline| (deadline - hpurun_core::now()).max(0.0).round()),
        })
    }
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A batch script or a study has a folder for each of its runs.
fn latest_run(folder: &Path) -> Option<PathBuf> {
    let below =
        subfolders(folder).flat_map(|child| [child.clone()].into_iter().chain(subfolders(&child).take(1000)));
    let written = |run: PathBuf| Some((run.join(RESULT_FILE).metadata().ok()?.modified().ok()?, run));
    written(folder.to_owned()).or_else(|| below.filter_map(written).max()).map(|(_, run)| run)
}

fn last_step(run: &Path) -> Option<Value> {
    let (mut file, mut end) = (std::fs::File::open(run.join(METRICS_FILE)).ok()?, Vec::new());
    // A shorter file is read whole.
    let _ = file.seek(SeekFrom::End(-METRICS_END_BYTES));
    file.read_to_end(&mut end).ok()?;
    let lines =
        end.rsplit(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Value>(line).ok());
    lines.into_iter().find(|line| line["event"] == "step")
}

/// The folder of the last job with this name.
pub fn newest_folder(site: &Site, name: &str) -> Option<PathBuf> {
    let is_meant = |folder: &PathBuf| {
        let own = folder.file_name().and_then(|own| own.to_str()).unwrap_or_default();
        job_record::name_and_uid(own).is_some_and(|(own, _)| own == name)
    };
    let folders = subfolders(site.storage.runs.as_ref()).filter(is_meant);
    folders.max_by_key(|folder| folder.metadata().and_then(|it| it.modified()).ok())
}

/// An array has it in each task's folder.
pub fn submission(folder: &Path) -> Option<Submission> {
    let folders = [folder.to_owned()].into_iter().chain(subfolders(folder));
    let all = folders.filter_map(|folder| JobRecord::read(&folder).ok()?.submission);
    all.max_by(|a, b| a.at.total_cmp(&b.at))
}
