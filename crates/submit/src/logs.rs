//! `hpurun logs`. The log in the job's folder is whole, so it comes before Kubernetes' own.

use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use hpurun_core::job_record::{JOB_LOG, JobRecord};
use hpurun_core::record::LOGS_FOLDER;
use hpurun_core::{Error, Result};
use hpurun_kube::status::{self, PodStatus, Status};
use hpurun_kube::{Kubectl, PodLog};
use hpurun_request::Logs;

use crate::records;

/// A Pod's status lags behind its end, and a shared disk behind a new file. Each has this many looks.
const POLLS_TO_SETTLE: u32 = 4;
const FILE_POLL: Duration = Duration::from_millis(300);

pub type Output<'a> = dyn Write + Send + 'a;
/// The task of an array, and how many lines before the end to start.
type Part = (u32, Option<u32>);

/// Passes the job's log to stdout, and returns the exit code.
pub fn show_logs(args: &Logs) -> Result<u8> {
    let mut output = Stdout { is_closed: false };
    match show(args, &mut output) {
        Err(_) if output.is_closed => Ok(0),
        shown => shown.map(|()| 0),
    }
}

/// Tells a reader that has left, such as `head`, from a failure.
struct Stdout {
    is_closed: bool,
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
        self.is_closed |= written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        written.map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn show(args: &Logs, output: &mut Output) -> Result<()> {
    let (target, site) = (crate::target(&args.job)?, crate::resolve_site(&args.site)?);
    let (kubectl, part @ (index, tail)) =
        (Kubectl::new(site.namespace.clone()), (args.index.unwrap_or(0), args.tail));
    let from_folder = |output: &mut Output| match records::newest_folder(&site, &target.name) {
        Some(folder) => show_saved(&folder, part, output),
        None => Ok(false),
    };
    let jobs = status::all(&kubectl)?;
    let is_listed = jobs.iter().any(|job| job.name == target.name);
    let job = match target.among(jobs) {
        Err(_) if !is_listed && from_folder(output)? => return Ok(()),
        job => job?,
    };
    let (job, was_shown) = match (args.follow, saved_log(&job, index), latest(&job, index)) {
        (true, ..) => follow(&kubectl, job, part, output)?,
        (false, Some(file), _) => copy_from(&file, start_of(&file, tail)?, output).map(|_| (job, true))?,
        (false, None, Some(pod)) => {
            let mut log = PodLog::new(pod, tail);
            match log.copy(&kubectl, false, output)? {
                Ok(()) => log.finish(output).map(|()| (job, true))?,
                Err(_) if show_run_folder(&job, part, output)? => (job, true),
                Err(error) => return Err(error),
            }
        }
        (false, None, None) => (job, false),
    };
    if !(was_shown || show_run_folder(&job, part, output)? || (job.is_expired && from_folder(output)?)) {
        return Err(no_log(&job));
    }
    warn_if_cut_off(&kubectl, &job, index);
    if args.follow {
        crate::log_ending(&job);
    }
    Ok(())
}

/// Shows the log until the job ends. Returns its last status, and whether it had a log.
pub fn follow(kubectl: &Kubectl, job: Status, part: Part, output: &mut Output) -> Result<(Status, bool)> {
    let (index, mut polls) = (part.0, 0);
    let job = status::wait(kubectl, job, |job| {
        polls += u32::from(latest(job, index).is_some());
        let may_get_one = job
            .job_folder
            .as_ref()
            .is_some_and(|folder| Path::new(folder).parent().is_some_and(Path::exists));
        saved_log(job, index).is_some() || polls > if may_get_one { 2 * POLLS_TO_SETTLE } else { 0 }
    })?;
    match saved_log(&job, index) {
        Some(file) => follow_file(kubectl, job, &file, part.1, output).map(|job| (job, true)),
        None => follow_pods(kubectl, job, part, output),
    }
}

/// The file goes on being shown while the cluster does not answer.
fn follow_file(
    kubectl: &Kubectl,
    job: Status,
    file: &Path,
    tail: Option<u32>,
    output: &mut Output,
) -> Result<Status> {
    let mut position = start_of(file, tail)?;
    let (ended, end) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let copier = scope.spawn(move || {
            let mut is_last = false;
            loop {
                position = copy_from(file, position, output)?;
                if is_last {
                    return Ok::<_, Error>(());
                }
                is_last = end.recv_timeout(FILE_POLL) != Err(RecvTimeoutError::Timeout);
            }
        });
        let job = status::wait(kubectl, job, |_| copier.is_finished());
        drop(ended);
        copier.join().unwrap_or(Ok(())).and(job)
    })
}

fn follow_pods(
    kubectl: &Kubectl,
    mut job: Status,
    (index, tail): Part,
    output: &mut Output,
) -> Result<(Status, bool)> {
    let (mut log, mut was_shown): (Option<PodLog>, _) = (None, false);
    while let Some(pod) = latest(&job, index) {
        if let Some(earlier) = log.take_if(|log| log.pod.name != pod.name) {
            was_shown |= read_to_the_end(kubectl, earlier, output)?;
        }
        let current = log.get_or_insert_with(|| PodLog::new(pod.clone(), tail));
        if job.state.is_final() {
            break;
        }
        current.copy(kubectl, true, output)?.unwrap_or_else(|error| tracing::debug!("{error}"));
        let mut polls = 0;
        job = status::wait(kubectl, job, |job| {
            polls += 1;
            latest(job, index)
                .is_some_and(|now| now.name != pod.name || (now.running && polls > POLLS_TO_SETTLE))
        })?;
    }
    was_shown |= log.map_or(Ok(false), |log| read_to_the_end(kubectl, log, output))?;
    Ok((job, was_shown))
}

/// kubectl may report a broken connection as the log's end, so a log is read once more after its Pod has ended.
/// Returns whether any of it was shown.
fn read_to_the_end(kubectl: &Kubectl, mut log: PodLog, output: &mut Output) -> Result<bool> {
    for tries_left in (0..POLLS_TO_SETTLE).rev() {
        match log.copy(kubectl, false, output)? {
            Err(error) if error.message.contains("(NotFound)") => break,
            Err(error) if tries_left == 0 => tracing::warn!("the log's end may be missing: {error}"),
            Err(_) => drop(status::all_patiently(kubectl)),
            Ok(()) => break,
        }
    }
    let was_shown = log.was_shown();
    log.finish(output).map(|()| was_shown)
}

/// A full disk, or a Pod that was killed, leaves the job's own log without its end.
fn warn_if_cut_off(kubectl: &Kubectl, job: &Status, index: u32) {
    let (Some(file), Some(pod)) = (saved_log(job, index), latest(job, index)) else { return };
    let record = file.ancestors().nth(2).and_then(|folder| JobRecord::read(folder).ok());
    if job.state.is_final() && record.is_none_or(|record| record.ending().is_none()) {
        let fix = format!("`{}` may have more", kubectl.line(&["logs", &pod.name]));
        tracing::warn!(fix, "the job could not finish its record, so this log may be cut off");
    }
}

/// The latest attempt that has a log. A launcher that came after the job's end has none of interest.
fn latest(job: &Status, index: u32) -> Option<PodStatus> {
    let mut pods =
        job.pods.iter().filter(|pod| pod.started && !pod.worker && pod.index.unwrap_or(0) == index);
    pods.clone().find(|pod| pod.has_ended_the_job).or_else(|| pods.next_back()).cloned()
}

/// The folder itself, or that of an array's task.
fn folders(folder: &Path, index: u32) -> impl Iterator<Item = PathBuf> + use<> {
    [folder.join(index.to_string())].into_iter().chain((index == 0).then(|| folder.to_owned()))
}

fn saved_log(job: &Status, index: u32) -> Option<PathBuf> {
    folders(job.job_folder.as_ref()?.as_ref(), index)
        .map(|folder| folder.join(JOB_LOG))
        .find(|file| file.is_file())
}

fn show_run_folder(job: &Status, part: Part, output: &mut Output) -> Result<bool> {
    job.run_folder.as_ref().map_or(Ok(false), |folder| show_saved(folder.as_ref(), part, output))
}

/// The job's log, or else each rank's. Returns whether there was any.
fn show_saved(folder: &Path, (index, tail): Part, output: &mut Output) -> Result<bool> {
    let files = |folder: PathBuf| -> Vec<PathBuf> {
        let ranks = (0..).map(|rank| folder.join(LOGS_FOLDER).join(format!("rank-{rank}.log")));
        let whole = Some(folder.join(JOB_LOG)).filter(|file| file.is_file());
        whole.map_or_else(|| ranks.take_while(|file| file.is_file()).collect(), |file| vec![file])
    };
    let files = folders(folder, index).map(files).find(|files| !files.is_empty()).unwrap_or_default();
    for file in &files {
        tracing::info!("Kubernetes no longer has the log, so this is {}", file.display());
        copy_from(file, start_of(file, tail)?, output)?;
    }
    Ok(!files.is_empty())
}

/// Returns the new position. The file is opened anew, which makes a network file system look for more.
fn copy_from(file: &Path, position: u64, output: &mut Output) -> Result<u64> {
    let mut file = fs_err::File::open(file)?;
    file.seek(SeekFrom::Start(position))?;
    Ok(position + io::copy(&mut file, output)?)
}

/// Where the last `tail` lines begin.
fn start_of(file: &Path, tail: Option<u32>) -> Result<u64> {
    let Some(mut left) = tail else { return Ok(0) };
    let file = fs_err::File::open(file)?.into_file();
    let (length, mut block) = (file.metadata()?.len(), vec![0; 1 << 16]);
    // The last line's own end does not count.
    let mut end = length.saturating_sub(1);
    while end > 0 && left > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for at in (0..block.len()).rev().filter(|&at| block[at] == b'\n') {
            left -= 1;
            if left == 0 {
                return Ok(start + at as u64 + 1);
            }
        }
        end = start;
    }
    Ok(if left == 0 { length } else { 0 })
}

fn no_log(job: &Status) -> Error {
    let why = job.why.as_ref().map(|why| format!(": {}", why.message)).unwrap_or_default();
    let error = Error::failed(format!("{} has no Pod with a log; its state is {}{why}", job.name, job.state));
    match &job.run_folder {
        _ if !job.state.is_final() => error.fix(format!("`hpurun logs -f {}` waits for one", job.name)),
        Some(folder) => error.fix(format!("if it ran, its logs are in {folder}")),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_the_last_lines() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let long = "x".repeat(100_000);
        for text in [String::new(), "\n".into(), "a\n\nb".into(), format!("a\n{long}\n{long}\nb\n")] {
            std::fs::write(&file, &text).unwrap();
            let lines: Vec<_> = text.split_inclusive('\n').collect();
            for count in 0..6 {
                let start = start_of(file.path(), Some(count)).unwrap() as usize;
                assert_eq!(text[start..], lines[lines.len().saturating_sub(count as usize)..].concat());
            }
        }
    }
}
