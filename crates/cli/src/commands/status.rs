//! `hpurun status`

use std::time::{Duration, SystemTime};

use hpurun_core::Result;
use hpurun_kube::status::{self, State, Status, Target};
use serde_json::json;

use super::job_args::SiteArgs;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The job to describe [default: list all in your namespace]
    #[arg(value_name = "NAME")]
    job: Option<Target>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    site: SiteArgs,
}

pub fn run(args: &Args) -> Result<u8> {
    let mut jobs = status::all(&args.site.kubectl()?)?;
    if let Some(target) = &args.job {
        jobs = vec![target.among(jobs)?];
    }
    match (&jobs[..], &args.job) {
        _ if args.json => print_json(&jobs)?,
        ([job], Some(_)) => output::text(&description(job))?,
        ([], _) => tracing::info!("you have no jobs"),
        _ => output::text(&table(&jobs))?,
    }
    Ok(u8::from(args.job.is_some() && jobs[0].state == State::Failed))
}

pub fn print_json(jobs: &[Status]) -> Result<()> {
    output::json(&json!({"format": 1, "jobs": jobs}))
}

/// Tells how a job ended.
pub fn announce(job: &Status) {
    let folder =
        job.run_folder.as_ref().map(|folder| format!("; its run folder is {folder}")).unwrap_or_default();
    match &job.why {
        Some(why) => tracing::error!(fix = why.fix, "{} {}: {}{folder}", job.name, job.state, why.message),
        None => tracing::info!("{} {}{folder}", job.name, job.state),
    }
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
    let width = jobs.iter().map(|job| job.name.len()).max().unwrap_or(0).max("NAME".len());
    let line = |[name, kind, cards, age, state, why]: [&str; 6]| {
        format!("{name:<width$}  {kind:<6}  {cards:>5}  {age:>4}  {state:<9}  {why}").trim_end().to_owned()
            + "\n"
    };
    let rows = jobs.iter().map(|job| {
        let why = job.why.as_ref().map_or("", |why| &why.message);
        line([
            &job.name,
            &job.kind.to_string(),
            &job.cards.to_string(),
            &age(job),
            &job.state.to_string(),
            why,
        ])
    });
    [line(["NAME", "KIND", "CARDS", "AGE", "STATE", "WHY"])].into_iter().chain(rows).collect()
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
