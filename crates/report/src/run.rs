//! The folder of a `train` or `run`.

use std::path::Path;

use hpurun_core::files::{self, Unreadable};
use hpurun_core::record::{self, RESULT_FILE, RunRecord, Status, Training};
use hpurun_core::{Finding, Result, Severity, counted};
use hpurun_study::{Label, Metrics, percent};
use serde::{Deserialize, Serialize};

use crate::layout::{Block, Section, TableOf, labelled, listed};
use crate::plot::learning_curves;
use crate::units::{self, bytes, figure, seconds};
use crate::usage::{Request, Usage};
use crate::{attempts, progress};

/// Written as each attempt begins.
pub(crate) const MARKER_FILE: &str = "run.json";

#[derive(Deserialize)]
struct Marker {
    attempt: u32,
}

/// Whatever a run has left, even if it was killed or is still running.
#[derive(Debug, Serialize)]
pub struct Run {
    pub(crate) labels: Vec<Label>,
    pub(crate) result: Option<RunRecord>,
    earlier_attempts: Vec<RunRecord>,
    pub(crate) usage: Option<Usage>,
    pub(crate) metrics: Metrics,
    /// What is missing or damaged.
    pub(crate) notes: Vec<String>,
}

impl Run {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let (path, mut notes) = (folder.join(RESULT_FILE), Vec::new());
        let result = match RunRecord::read(&path) {
            Ok(record) => Some(record),
            Err(Unreadable::Newer(error)) => return Err(error),
            Err(Unreadable::Damaged(error)) => {
                notes.push(match path.exists() {
                    true => format!("{error}."),
                    false => format!(
                        "There is no {RESULT_FILE}: the run is still running, or was killed. Its device \
                         is unknown, and may be a CPU or the emulator."
                    ),
                });
                None
            }
        };
        let marker = files::read_json::<Marker>(&folder.join(MARKER_FILE), record::FORMAT).ok();
        if let Some((ended, begun)) =
            result.as_ref().zip(marker).map(|(it, marker)| (it.attempt, marker.attempt))
            && begun > ended
        {
            notes.push(format!(
                "The status and numbers are from attempt {ended}. Attempt {begun} has no result: it is \
                 still running, was killed, or could not start."
            ));
        }
        let earlier_attempts = attempts::before(folder, result.as_ref().map_or(u32::MAX, |it| it.attempt))?;
        if let Some(record) = &result {
            notes.extend(gaps(record, &earlier_attempts));
        }
        let metrics = Metrics::read(folder)?;
        if metrics.unreadable_lines > 0 {
            let lines = counted(metrics.unreadable_lines, "line");
            notes.push(format!("The metrics have {lines} truncated or damaged; the rest is shown."));
        }
        let labels = result.as_ref().map(Label::of).unwrap_or_default();
        let usage = result.as_ref().map(|record| Usage::of(record, &earlier_attempts));
        Ok(Self { labels, result, earlier_attempts, usage, metrics, notes })
    }

    pub(crate) fn training(&self) -> Option<&Training> {
        self.result.as_ref()?.training.as_ref()
    }

    pub(crate) fn status(&self) -> String {
        self.result.as_ref().map_or("unfinished".into(), |record| units::status(record.status))
    }

    pub(crate) fn accuracy(&self) -> Option<f64> {
        self.training().and_then(hpurun_study::accuracy).or(self
            .metrics
            .tests
            .last()
            .map(|test| test.accuracy()))
    }

    pub(crate) fn time_share(&self) -> Option<f64> {
        self.usage.as_ref()?.time_share
    }

    pub(crate) fn section(&self, folder: &str) -> Section {
        let mut blocks = vec![Block::Facts(self.facts())];
        blocks.extend(self.notes.iter().cloned().map(Block::Note));
        blocks.extend(self.labels.iter().map(|label| Block::Note(label.meaning().into())));
        if !self.earlier_attempts.is_empty() {
            blocks
                .push(attempts::table(&self.earlier_attempts.iter().chain(&self.result).collect::<Vec<_>>()));
        }
        if let Some((record, usage)) = self.result.as_ref().zip(self.usage.as_ref()) {
            blocks.extend(record.findings.iter().filter(|it| it.severity != Severity::Note).map(finding));
            let progress = record.progress.as_ref();
            blocks
                .extend(progress.and_then(|it| it.profile.as_ref()).into_iter().flat_map(progress::profile));
            blocks.extend(usage_blocks(record, usage));
            let timing = self.training().and_then(|training| training.timing.as_ref());
            let name = labelled(counted(record.world_size, "rank"), &self.labels);
            let data = timing.and_then(|it| it.data_share()).or(progress.and_then(|it| it.data_share));
            let bar = data
                .map(|data| (name, data, timing.and_then(|it| it.communication_share(record.world_size))));
            blocks.push(Block::Breakdown(bar.into_iter().collect()));
        }
        blocks.push(Block::Plots(learning_curves(&[(labelled(folder, &self.labels), &self.metrics)])));
        Section { kind: "Run", name: folder.to_owned(), labels: self.labels.clone(), blocks }
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        let (record, training) = (self.result.as_ref(), self.training());
        let failure = record.and_then(|record| record.failure.as_ref());
        let timing = training.and_then(|training| training.timing.as_ref());
        let device = |record: &RunRecord| {
            let name = training.and_then(|training| training.device_name.as_ref());
            let name = name.map(|name| format!(": {name}")).unwrap_or_default();
            Some(format!("{} on {}{name}", counted(record.world_size, "rank"), record.device?))
        };
        let trained = |it: &Training| {
            let (epochs, steps) = (counted(it.epochs, "epoch"), counted(it.steps, "step"));
            format!(
                "{} on {} in {}, {} engine: {epochs}, {steps}",
                it.model, it.dataset, it.precision, it.engine
            )
        };
        let shares = timing.zip(record).and_then(|(timing, record)| {
            let communication =
                timing.communication_share(record.world_size).map_or("not measured".into(), percent);
            Some(format!("data {}, communication {communication}", percent(timing.data_share()?)))
        });
        let speed = training.and_then(|training| training.images_per_second);
        let card_hours = self.usage.as_ref().and_then(|usage| usage.card_hours);
        let facts = [
            ("status", Some(self.status())),
            (
                "exit code",
                record
                    .filter(|it| it.status != Status::Succeeded)
                    .and_then(|it| Some(it.exit_code?.to_string())),
            ),
            ("cause", failure.map(|failure| failure.error.message.clone())),
            ("fix", failure.and_then(|failure| failure.error.fix.clone())),
            (
                "attempt",
                record.filter(|it| it.attempt > 1).map(|it| {
                    format!("{}; all numbers except card-hours are for this attempt only", it.attempt)
                }),
            ),
            ("started", record.map(|record| record.started_at.clone())),
            ("wall time", record.map(wall_time)),
            ("time efficiency", self.time_share().map(percent)),
            ("card-hours", card_hours.map(figure)),
            ("device", record.and_then(device)),
            ("trained", training.map(trained)),
            (
                "last loss",
                self.metrics
                    .steps
                    .last()
                    .and_then(|step| Some(format!("{:.4} at step {}", step.loss?, step.step))),
            ),
            ("accuracy", self.accuracy().map(units::accuracy)),
            ("target", training.and_then(target)),
            ("speed", speed.map(|speed| labelled(format!("{} images/s", figure(speed)), &self.labels))),
            (
                "warm-up",
                timing.map(|it| {
                    format!("{} for {}", seconds(it.warmup_seconds), counted(it.warmup_steps, "step"))
                }),
            ),
            ("step time", shares),
            (
                "device memory",
                training.and_then(|training| training.device_peak_bytes).map(|peak| bytes(peak) + " at peak"),
            ),
        ];
        let of_script =
            record.and_then(|it| it.progress.as_ref()).map(|it| progress::facts(it, &self.labels));
        facts
            .into_iter()
            .chain(of_script.into_iter().flatten())
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }
}

fn finding(finding: &Finding) -> Block {
    let mut lines = finding.to_string().lines().map(|line| line.trim().to_owned()).collect::<Vec<_>>();
    Block::Conclusion {
        headline: lines.remove(0),
        reasons: lines,
        is_bad: finding.severity == Severity::Error,
    }
}

/// What the records of a run do not cover.
fn gaps(record: &RunRecord, earlier: &[RunRecord]) -> Vec<String> {
    let mut notes = Vec::new();
    if record.status == Status::Unfinished {
        notes.push(format!(
            "The run has not ended: it is still running, or hpurun was killed or its Pod was deleted. This is what was \
             known {} after its start.",
            seconds(record.wall_seconds)
        ));
    }
    if let missing @ 1.. = (record.attempt as usize).saturating_sub(earlier.len() + 1) {
        notes.push(format!(
            "Card-hours do not include {} with no record.",
            counted(missing, "earlier attempt")
        ));
    }
    notes
}

fn target(training: &Training) -> Option<String> {
    let verdict = if training.target_met? { "met" } else { "NOT met" };
    Some(format!("{}, {verdict}", units::accuracy(training.target_accuracy?)))
}

fn wall_time(record: &RunRecord) -> String {
    let limit = record.time_limit_seconds.map(|limit| format!(" of {}", seconds(limit as f64)));
    seconds(record.wall_seconds) + &limit.unwrap_or_default()
}

fn usage_blocks(record: &RunRecord, usage: &Usage) -> [Block; 3] {
    let nodes = TableOf::new("Resource usage", &usage.nodes)
        .text("node", |node| Some(node.node.clone()))
        .number("ranks", |node| Some(node.ranks.to_string()))
        .number("CPUs used", |node| Some(format!("{:.1} of {:.1}", node.cpus_used, node.cpus_available)))
        .number("CPU efficiency", |node| Some(percent(node.cpus_used / node.cpus_available)))
        .number("memory", |node| {
            let limit =
                node.memory_limit_bytes.map_or(", no limit".into(), |limit| format!(" of {}", bytes(limit)));
            Some(bytes(node.memory_bytes) + &limit)
        })
        .number("memory efficiency", |node| node.memory_share().map(percent));
    let cards = TableOf::new("Card usage, from hl-smi", &record.cards)
        .text("node", |card| Some(card.node.clone()))
        .number("module", |card| Some(card.module_id.to_string()))
        .number("busy", |card| Some(percent(card.mean_utilization_percent / 100.0)))
        .number("memory", |card| Some(format!("{} of {} MiB", card.peak_memory_mib, card.total_memory_mib)))
        .number("samples", |card| Some(card.samples.to_string()));
    let headline = match &usage.next_request {
        Some(Request { cards, cpus, memory_gib, minutes }) => {
            format!(
                "Next time: hpurun submit --cards {cards} --cpus {cpus} --memory {memory_gib}Gi --time {minutes}m"
            )
        }
        None => "Cannot recommend resources from this run.".into(),
    };
    let is_bad = record.status == Status::Failed;
    [nodes.block(), cards.block(), Block::Conclusion { headline, reasons: usage.remarks.clone(), is_bad }]
}

/// Several runs in one table and one pair of plots.
pub(crate) fn overview(runs: &[(&str, &Run)]) -> Option<Section> {
    if runs.len() < 2 {
        return None;
    }
    let table = TableOf::new("Side by side", runs)
        .text("run", |(folder, _)| Some((*folder).to_owned()))
        .text("status", |(_, run)| Some(run.status()))
        .text("device", |(_, run)| Some(run.result.as_ref()?.device?.to_string()))
        .number("ranks", |(_, run)| Some(run.result.as_ref()?.world_size.to_string()))
        .number("wall time", |(_, run)| run.result.as_ref().map(wall_time))
        .number("images/s", |(_, run)| run.training()?.images_per_second.map(figure))
        .number("examples/s", |(_, run)| {
            run.result.as_ref()?.progress.as_ref()?.examples_per_second.map(figure)
        })
        .number("accuracy", |(_, run)| run.accuracy().map(units::accuracy))
        .text("labels", |(_, run)| listed(&run.labels));
    let curves: Vec<_> =
        runs.iter().map(|(folder, run)| (labelled(folder, &run.labels), &run.metrics)).collect();
    let blocks = vec![table.block(), Block::Plots(learning_curves(&curves))];
    Some(Section { kind: "Overview", name: format!("of {} runs", runs.len()), labels: Vec::new(), blocks })
}
