//! Past jobs and runs, from their folders alone.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use hpurun_core::job_record::{self, JOB_FILE, JobRecord};
use hpurun_core::record::{RESULT_FILE, RunRecord, Status};
use hpurun_core::{Cause, Error, Result, counted, now};
use rayon::prelude::*;
use serde::Serialize;

use crate::units::{figure, seconds};
use crate::usage::card_hours;

/// An array's tasks, a batch script's steps and a study's runs are this far below the top at most.
const MAX_DEPTH: usize = 3;
/// On shared storage, the time goes into waiting for each file.
const THREADS: usize = 16;
/// A record is written every 30 s. One that is older than this, and has no end, was left by a killed hpurun.
const SILENT_SECONDS: f64 = 300.0;

#[derive(Serialize)]
pub struct History {
    pub format: u32,
    /// The oldest first.
    pub runs: Vec<Entry>,
    pub card_hours: f64,
    pub skipped: Vec<Skipped>,
}

#[derive(Serialize)]
pub struct Skipped {
    pub folder: PathBuf,
    pub why: String,
}

/// Its times and card-hours are over all attempts.
#[derive(Serialize)]
pub struct Entry {
    pub name: String,
    pub run_folder: PathBuf,
    pub started_at: String,
    pub wall_seconds: f64,
    pub state: &'static str,
    pub cause: Option<Cause>,
    pub exit_code: Option<u8>,
    pub cards: u32,
    pub card_hours: f64,
    #[serde(skip)]
    last_seen: f64,
    #[serde(skip)]
    is_job: bool,
}

impl History {
    pub fn read(folder: &Path, since: Option<Duration>) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(THREADS).build();
        let pool = pool.map_err(|error| Error::failed(format!("cannot start {THREADS} threads: {error}")))?;
        let top = std::path::absolute(folder)?;
        let (mut runs, mut skipped) = (Vec::new(), Vec::new());
        for found in if top.exists() { pool.install(|| below(&top, "", 1)) } else { Vec::new() } {
            found.map_or_else(|one| skipped.push(one), |entry| runs.push(entry));
        }
        // What a job ran in a folder of the user's choice is already counted.
        let of_jobs: HashSet<_> =
            runs.iter().filter(|it| it.is_job).map(|it| it.run_folder.clone()).collect();
        let earliest = since.map_or(f64::MIN, |since| now() - since.as_secs_f64());
        runs.retain(|entry| {
            entry.last_seen >= earliest
                && (entry.is_job || !entry.run_folder.ancestors().any(|it| of_jobs.contains(it)))
        });
        runs.sort_by(|a, b| (&a.started_at, &a.name).cmp(&(&b.started_at, &b.name)));
        let card_hours = runs.iter().fold(0.0, |sum, entry| sum + entry.card_hours);
        Ok(Self { format: 1, runs, card_hours, skipped })
    }

    pub fn to_text(&self) -> String {
        let row = |entry: &Entry| {
            vec![
                entry.name.clone(),
                entry.started_at.replacen('T', " ", 1).chars().take("2026-01-01 12:00".len()).collect(),
                seconds(entry.wall_seconds),
                entry.cards.to_string(),
                figure(entry.card_hours),
                entry.state.into(),
                entry.cause.map(|cause| cause.to_string()).unwrap_or_default(),
            ]
        };
        let headings = ["NAME", "STARTED (UTC)", "TIME", "CARDS", "CARD-HOURS", "STATE", "CAUSE"];
        let table = crate::table(&headings, self.runs.iter().map(row).collect());
        format!("{table}{} used {} card-hours\n", counted(self.runs.len(), "run"), figure(self.card_hours))
    }
}

fn below(parent: &Path, prefix: &str, depth: usize) -> Vec<std::result::Result<Entry, Skipped>> {
    let children = match fs_err::read_dir(parent) {
        Ok(children) => children.flatten().filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())),
        Err(error) => return vec![Err(Skipped { folder: parent.into(), why: error.to_string() })],
    };
    let read = |folder: PathBuf| {
        let own = folder.file_name().unwrap_or_default().to_string_lossy();
        let name = format!("{prefix}{}", job_record::name_and_uid(&own).map_or(&*own, |(name, _)| name));
        let entry = if own.starts_with('.') {
            return Vec::new();
        } else if folder.join(JOB_FILE).exists() {
            of_job(name, &folder)
        } else if [RESULT_FILE, "run.json"].iter().any(|file| folder.join(file).exists()) {
            of_run(name, &folder)
        } else {
            return if depth < MAX_DEPTH {
                below(&folder, &format!("{name}/"), depth + 1)
            } else {
                Vec::new()
            };
        };
        vec![entry.map_err(|error| Skipped { folder: folder.clone(), why: error.message })]
    };
    children.map(|child| child.path()).collect::<Vec<_>>().into_par_iter().flat_map(read).collect()
}

fn of_job(name: String, folder: &Path) -> Result<Entry> {
    let record = JobRecord::read(folder)?;
    let (Some(first), Some(last)) = (record.starts.first(), record.starts.last()) else {
        return Err(Error::usage(format!("{JOB_FILE} lists no start")));
    };
    // humantime panics beyond the year 9999.
    let started = UNIX_EPOCH + Duration::from_secs((first.started as u64).min(u32::MAX.into()));
    let ending = last.ending.as_ref();
    Ok(Entry {
        name,
        run_folder: record.out.clone(),
        started_at: humantime::format_rfc3339_seconds(started).to_string(),
        wall_seconds: record.starts.iter().map(|start| start.seconds).sum(),
        state: state(ending.map_or(Status::Unfinished, |ending| ending.status), last.updated),
        cause: ending.and_then(|ending| ending.cause),
        exit_code: ending.map(|ending| ending.exit_code),
        cards: record.cards,
        card_hours: record.starts.iter().map(|start| start.card_seconds / 3600.0).sum(),
        last_seen: last.updated,
        is_job: true,
    })
}

/// A run outside a job, or from a release without `job.json`. Only real cards count.
fn of_run(name: String, folder: &Path) -> Result<Entry> {
    let last = RunRecord::read(&folder.join(RESULT_FILE))?;
    let earlier = if last.attempt > 1 { crate::attempts::before(folder, last.attempt)? } else { Vec::new() };
    let all = || earlier.iter().chain([&last]);
    let started =
        humantime::parse_rfc3339(&last.started_at).ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    let last_seen = started.unwrap_or_default().as_secs_f64() + last.wall_seconds;
    Ok(Entry {
        name,
        run_folder: folder.into(),
        started_at: earlier.first().unwrap_or(&last).started_at.clone(),
        wall_seconds: all().map(|record| record.wall_seconds).sum(),
        state: state(last.status, last_seen),
        cause: last.failure.as_ref().map(|failure| failure.cause),
        exit_code: last.exit_code,
        cards: card_hours(&last).map_or(0, |_| last.world_size),
        card_hours: all().filter_map(card_hours).fold(0.0, |sum, hours| sum + hours),
        last_seen,
        is_job: false,
    })
}

fn state(status: Status, last_seen: f64) -> &'static str {
    match status {
        Status::Unfinished if now() - last_seen < SILENT_SECONDS => "running",
        Status::Unfinished => "lost",
        Status::Succeeded => "succeeded",
        Status::Interrupted => "interrupted",
        Status::Failed => "failed",
    }
}
