//! The commands that talk to the cluster, and `history`.

use std::path::PathBuf;

use hpurun_core::units::seconds;
use hpurun_core::{Error, Result, counted};
use hpurun_kube::cards::{Cards, Generation};
use hpurun_kube::status::{Snapshot, State, Status};
use hpurun_report::History;
use hpurun_request::{Manifest, Resubmit, Submit};
use hpurun_submit::{Progress, Submitted};
use serde::Serialize;
use serde_json::json;

use crate::{output, view};

pub fn manifest(request: &Manifest) -> Result<u8> {
    let manifest = hpurun_submit::manifest(&request.job)?;
    if request.json { output::json(&manifest.object) } else { output::text(&manifest.to_yaml()?) }.map(|()| 0)
}

pub fn submit(request: &Submit) -> Result<u8> {
    let submitted = hpurun_submit::submit(&request.job, request.dry_run)?;
    if request.dry_run { Ok(0) } else { show_submitted(&submitted, request.wait, request.json) }
}

pub fn resubmit(request: &Resubmit) -> Result<u8> {
    show_submitted(&hpurun_submit::resubmit(request)?, request.wait, request.json)
}

fn show_submitted(submitted: &Submitted, wait: bool, as_json: bool) -> Result<u8> {
    if !as_json {
        output::text(&format!("{}\n", submitted.target.name))?;
    }
    if !(wait || as_json) {
        return Ok(0);
    }
    let job = Shown::from(submitted.status(wait)?);
    match as_json {
        true => print_json(std::slice::from_ref(&job))?,
        false => hpurun_submit::log_ending(&job.status),
    }
    Ok(job.status.exit_code.unwrap_or(0))
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    status: Status,
    progress: Option<Progress>,
}

impl From<Status> for Shown {
    fn from(status: Status) -> Self {
        Self { progress: Progress::of(&status), status }
    }
}

pub fn status(request: &hpurun_request::Status) -> Result<u8> {
    let target = request.job.as_deref().map(hpurun_submit::target).transpose()?;
    let kubectl = hpurun_submit::kubectl(&request.site)?;
    let snapshot = Snapshot::take(&kubectl)?;
    let mut jobs = hpurun_kube::submit::remove_expired(&kubectl, snapshot.jobs());
    if snapshot.hides_mpijobs && jobs.is_empty() {
        return Err(Error::failed("you have no Jobs or Pods, and whether you have MPIJobs is not known")
            .fix("ask the cluster's administrators to let you list MPIJobs"));
    }
    if let Some(target) = &target {
        jobs = vec![target.among(jobs)?];
    }
    let jobs: Vec<_> = jobs.into_iter().map(Shown::from).collect();
    match (&jobs[..], &target) {
        _ if request.json => print_json(&jobs)?,
        ([job], Some(_)) => output::text(&description(job))?,
        ([], _) => tracing::info!("you have no jobs"),
        _ => output::text(&table(&jobs))?,
    }
    Ok(u8::from(target.is_some() && jobs[0].status.state == State::Failed))
}

fn print_json(jobs: &[Shown]) -> Result<()> {
    output::json(&json!({"format": 1, "jobs": jobs}))
}

fn description(Shown { status: job, progress }: &Shown) -> String {
    let mut rows = vec![("state", job.state.to_string())];
    rows.extend(progress.as_ref().map(|progress| ("progress", progress_text(progress))));
    if let Some(why) = &job.why {
        rows.extend([("why", why.message.clone()), ("fix", why.fix.clone())]);
        rows.extend(why.detail.clone().map(|detail| ("cluster", detail)));
    }
    let cards = job.idle_cards().map_or(job.cards.to_string(), |idle| format!("{}; {idle}", job.cards));
    rows.extend([("cards", cards), ("submitted", format!("{} ago", age(job)))]);
    rows.extend(job.run_folder.clone().map(|folder| ("run folder", folder)));
    for pod in &job.pods {
        let node = pod.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        rows.push(("pod", format!("{}{node}", pod.name)));
    }
    let rows = rows.iter().map(|(label, text)| format!("  {label:<10}  {text}\n"));
    [format!("{} {}\n", job.kind, job.name)].into_iter().chain(rows).collect()
}

fn progress_text(progress: &Progress) -> String {
    let figures = view::figures(
        progress.loss,
        (progress.examples_per_second, progress.steps_per_second),
        progress.emulated,
    );
    let step = progress.step.map(|step| format!("step {step}{figures}"));
    let left = progress.seconds_left.map(|left| format!("{} left of its time limit", seconds(left)));
    step.into_iter().chain(left).collect::<Vec<_>>().join("; ")
}

fn table(jobs: &[Shown]) -> String {
    let row = |Shown { status: job, progress }: &Shown| {
        let why = job.why.as_ref().map(|why| why.message.clone());
        let idle = job.idle_cards().filter(|_| job.state.is_final());
        let notes: Vec<_> = [why, idle, progress.as_ref().map(progress_text)].into_iter().flatten().collect();
        let (kind, cards) = (job.kind.to_string(), job.cards.to_string());
        vec![job.name.clone(), kind, cards, age(job), job.state.to_string(), notes.join("; ")]
    };
    let headings = ["NAME", "KIND", "CARDS", "AGE", "STATE", "DETAILS"];
    hpurun_report::table(&headings, jobs.iter().map(row).collect())
}

fn age(job: &Status) -> String {
    match (hpurun_core::now() as i64 - job.created).max(0) {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds @ 7200..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn history(request: &hpurun_request::History) -> Result<u8> {
    let folder = match &request.folder {
        Some(folder) if !folder.is_dir() => {
            return Err(Error::usage(format!("{} is not a folder", folder.display()))
                .fix("name the folder that holds the run folders"));
        }
        Some(folder) => folder.clone(),
        None => {
            let site = hpurun_submit::resolve_site(&request.site)?;
            let is_here = site.shares(&site.storage.runs);
            PathBuf::from(if is_here { &site.storage.runs } else { hpurun_launch::DEFAULT_PARENT })
        }
    };
    let history = History::read(&folder, request.since)?;
    for skipped in &history.skipped {
        tracing::info!("skipped {}: {}", skipped.folder.display(), skipped.why);
    }
    match history.runs.is_empty() {
        _ if request.json => output::json(&history)?,
        true => tracing::info!("there are no runs in {}", folder.display()),
        false => output::text(&history.to_text())?,
    }
    Ok(0)
}

pub fn cards(request: &hpurun_request::Cards) -> Result<u8> {
    let site = hpurun_submit::resolve_site(&request.site)?;
    let Cards { generations, quotas } = Cards::ask(&hpurun_submit::kubectl(&request.site)?, &site)?;
    if request.json {
        return output::json(&json!({"format": 1, "generations": generations, "quotas": quotas})).map(|()| 0);
    }
    let mut text = match &generations {
        None => "You may not list the cluster's nodes, so its cards are not shown.\n".to_owned(),
        Some(generations) if generations.is_empty() => format!("No node has {}.\n", site.cards.resource),
        Some(generations) => cards_table(generations),
    };
    match quotas.as_deref() {
        None => text += "You may not list your quota.\n",
        Some([]) => text += "You have no quota on cards.\n",
        Some(quotas) => text.extend(quotas.iter().map(|quota| {
            format!(
                "Your quota {} allows {}, and you use {}.\n",
                quota.name,
                counted(quota.limit, "card"),
                quota.used
            )
        })),
    }
    output::text(&text).map(|()| 0)
}

fn cards_table(generations: &[Generation]) -> String {
    let row = |it: &Generation| {
        let counts = [Some(it.nodes), Some(it.cards), it.used, Some(it.unavailable), it.free, it.free_nodes];
        let name = format!("{}{}", it.generation, if it.inferred { "*" } else { "" });
        [name].into_iter().chain(counts.map(|count| count.map_or("?".into(), |it| it.to_string()))).collect()
    };
    let headings = ["GENERATION", "NODES", "CARDS", "USED", "UNAVAILABLE", "FREE", "FREE NODES"];
    let mut text = hpurun_report::table(&headings, generations.iter().map(row).collect());
    if generations.iter().any(|it| it.inferred) {
        text += "* Judged by the nodes' memory, since the site profile has no node label for it.\n";
    }
    if generations.iter().any(|it| it.used.is_none()) {
        text += "You may not list other users' Pods, so the cards in use are not known.\n";
    }
    text
}
