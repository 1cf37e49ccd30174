//! `hpurun manifest`, `submit` and `status`.

use std::time::{Duration, SystemTime};

use hpurun_core::Result;
use hpurun_kube::status::{self, State, Status};
use hpurun_request::{Manifest, Submit};
use serde_json::json;

use crate::output;

pub fn manifest(request: &Manifest) -> Result<u8> {
    let manifest = hpurun_submit::manifest(&request.job)?;
    if request.json { output::json(&manifest.object) } else { output::text(&manifest.to_yaml()?) }.map(|()| 0)
}

pub fn submit(request: &Submit) -> Result<u8> {
    let submitted = hpurun_submit::submit(&request.job, request.dry_run)?;
    if !(request.dry_run || request.json) {
        output::text(&format!("{}\n", submitted.target.name))?;
    }
    if !(request.wait || request.json) {
        return Ok(0);
    }
    let job = submitted.status(request.wait)?;
    match request.json {
        true => print_json(std::slice::from_ref(&job))?,
        false => hpurun_submit::log_ending(&job),
    }
    Ok(job.exit_code.unwrap_or(0))
}

pub fn status(request: &hpurun_request::Status) -> Result<u8> {
    let target = request.job.as_deref().map(hpurun_submit::target).transpose()?;
    let mut jobs = status::all(&hpurun_submit::kubectl(&request.site)?)?;
    if let Some(target) = &target {
        jobs = vec![target.among(jobs)?];
    }
    match (&jobs[..], &target) {
        _ if request.json => print_json(&jobs)?,
        ([job], Some(_)) => output::text(&description(job))?,
        ([], _) => tracing::info!("you have no jobs"),
        _ => output::text(&table(&jobs))?,
    }
    Ok(u8::from(target.is_some() && jobs[0].state == State::Failed))
}

fn print_json(jobs: &[Status]) -> Result<()> {
    output::json(&json!({"format": 1, "jobs": jobs}))
}

fn description(job: &Status) -> String {
    let mut rows = vec![("state", job.state.to_string())];
    if let Some(why) = &job.why {
        rows.extend([("why", why.message.clone()), ("fix", why.fix.clone())]);
        rows.extend(why.detail.clone().map(|detail| ("cluster", detail)));
    }
    rows.extend([("cards", job.cards.to_string()), ("submitted", format!("{} ago", age(job)))]);
    rows.extend(job.run_folder.clone().map(|folder| ("run folder", folder)));
    for pod in &job.pods {
        let node = pod.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        rows.push(("pod", format!("{}{node}", pod.name)));
    }
    let rows = rows.iter().map(|(label, text)| format!("  {label:<10}  {text}\n"));
    [format!("{} {}\n", job.kind, job.name)].into_iter().chain(rows).collect()
}

fn table(jobs: &[Status]) -> String {
    let row = |job: &Status| {
        let why = job.why.as_ref().map(|why| why.message.clone()).unwrap_or_default();
        vec![
            job.name.clone(),
            job.kind.to_string(),
            job.cards.to_string(),
            age(job),
            job.state.to_string(),
            why,
        ]
    };
    hpurun_report::table(&["NAME", "KIND", "CARDS", "AGE", "STATE", "WHY"], jobs.iter().map(row).collect())
}

fn age(job: &Status) -> String {
    let created = SystemTime::UNIX_EPOCH + Duration::from_secs(job.created.max(0) as u64);
    match created.elapsed().unwrap_or_default().as_secs() {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds @ 7200..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
