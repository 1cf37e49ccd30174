//! `hpurun logs`

use std::time::Instant;

use hpurun_core::{Error, Result};
use hpurun_kube::status::{self, PodStatus, Status};
use hpurun_request::Logs;

/// A Pod's status lags behind its end. One that still runs after so many looks has restarted, or kubectl has lost
/// its connection, which it reports as success.
const POLLS_TO_SETTLE: u32 = 6;

/// Passes the job's log to stdout, and returns the exit code.
pub fn show_logs(args: &Logs) -> Result<u8> {
    let (target, kubectl) = (crate::target(&args.job)?, crate::kubectl(&args.site)?);
    let mut job = target.among(status::all(&kubectl)?)?;
    // The Pod whose log was shown last, and when that ended.
    let mut shown: Option<(String, Instant)> = None;
    loop {
        let mut polls = 0;
        let mut due = |job: &Status| {
            let pod = latest(job, args.index.unwrap_or(0))?;
            match shown.as_ref().filter(|(name, _)| *name == pod.name) {
                None => Some((pod, args.tail.map(|lines| format!("--tail={lines}")))),
                Some((_, ended)) => {
                    polls += 1;
                    let since = format!("--since={}s", ended.elapsed().as_secs() + 1);
                    (pod.running && polls > POLLS_TO_SETTLE && !job.state.is_final())
                        .then_some((pod, Some(since)))
                }
            }
        };
        job = status::wait(&kubectl, job, |job| !args.follow || due(job).is_some())?;
        let Some((pod, start)) = due(&job) else { break };
        let mut command = vec!["logs", &pod.name, "-c", &pod.container];
        command.extend(args.follow.then_some("-f").into_iter().chain(start.as_deref()));
        let succeeded = kubectl.pass_through(&command)?;
        if !(succeeded && args.follow) {
            return Ok(u8::from(!succeeded));
        }
        shown = Some((pod.name, Instant::now()));
    }
    if shown.is_none() {
        return Err(no_log(&job));
    }
    crate::log_ending(&job);
    Ok(0)
}

/// The latest attempt that has a log.
fn latest(job: &Status, index: u32) -> Option<PodStatus> {
    job.pods.iter().rfind(|pod| pod.started && !pod.worker && pod.index.unwrap_or(0) == index).cloned()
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
