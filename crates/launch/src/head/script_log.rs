//! What the probes of a script's ranks report: joined into events for `metrics.jsonl`, and summed up for `result.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hpurun_core::engine::{Event, Step, StepOf};
use hpurun_core::progress::{Profile, Progress, RankProgress};
use hpurun_core::record::{self, METRICS_FILE};
use hpurun_core::{Finding, Severity};
use hpurun_probe::{Logged, Message, Stack};

use super::slow_rank::SlowRanks;
use crate::folder::{LogFile, RunFolder};

/// A step that so many later ones have overtaken no longer waits for the other ranks.
const MAX_OPEN_STEPS: usize = 64;
/// A few steps on the CPU may be a test of the model before it is moved.
const STEPS_THAT_SHOW_TRAINING: u64 = 3;
const TRAINS_ON_CPU: &str = "trains-on-cpu";

pub struct Rank {
    pub progress: RankProgress,
    /// The rank of the supervisor that it runs under.
    pub member: u32,
    pub node: String,
    /// Where its first step was.
    stack: Stack,
}

pub struct ScriptLog {
    /// `None` if another hpurun of the job writes the file.
    path: Option<PathBuf>,
    metrics: Option<LogFile>,
    world_size: u32,
    /// The ranks that this hpurun has started.
    own_ranks: usize,
    holds_real_cards: bool,
    pub ranks: BTreeMap<u32, Rank>,
    /// The logging steps that some ranks have reported.
    open: BTreeMap<u64, BTreeMap<u32, (RankProgress, Logged)>>,
    last_line: u64,
    slow_ranks: SlowRanks,
    has_used_card: bool,
    profile: Option<Profile>,
    pub findings: Vec<Finding>,
    /// What has been said once, and is not said again for another rank.
    said: BTreeSet<String>,
}

impl ScriptLog {
    pub fn new(folder: &RunFolder, is_first: bool, world_size: u32, own_ranks: usize) -> Self {
        let path = is_first.then(|| folder.path.join(METRICS_FILE));
        // A script counts its steps anew in each attempt. A file that it has written itself stays.
        if let (Some(path), Some(earlier)) = (&path, folder.earlier_record())
            && earlier.steps().is_some()
        {
            let kept = record::attempt_file(&folder.path, earlier.attempt).with_extension(METRICS_FILE);
            let _ = kept.parent().map(std::fs::create_dir_all);
            let _ = std::fs::rename(path, kept);
        }
        Self {
            path,
            metrics: None,
            world_size,
            own_ranks,
            holds_real_cards: false,
            ranks: BTreeMap::new(),
            open: BTreeMap::new(),
            last_line: 0,
            slow_ranks: SlowRanks::default(),
            has_used_card: false,
            profile: None,
            findings: Vec::new(),
            said: BTreeSet::new(),
        }
    }

    pub fn expect_real_cards(&mut self) {
        self.holds_real_cards = true;
    }

    /// How many ranks should report here. One rank of hpurun's may have started a whole process group.
    pub fn expected_ranks(&self) -> usize {
        let groups = self.ranks.values().filter_map(|rank| rank.progress.group_size);
        let has_all = self.own_ranks == self.world_size as usize;
        groups.filter(|_| has_all).map(|size| size as usize).fold(self.own_ranks, usize::max)
    }

    /// Returns what the user should see of it.
    pub fn record(&mut self, (member, node): (u32, &str), rank: u32, message: Message) -> Vec<Event> {
        let event = match message {
            Message::Hello { group_size, stack, .. } => {
                let steps = self.ranks.get(&rank).map_or(0, |earlier| earlier.progress.steps);
                let progress = RankProgress { rank, group_size, steps, ..RankProgress::default() };
                self.ranks.insert(rank, Rank { progress, member, node: node.to_owned(), stack });
                None
            }
            Message::Step { totals, is_on_card, logged } => {
                return self.on_step(rank, totals, is_on_card, logged);
            }
            Message::NotFinite { step, stack } => {
                let message =
                    format!("the loss is not finite; this was first seen at step {step}, on rank {rank}");
                let fix = "lower the learning rate, clip the gradients, or use bfloat16 in place of float16; \
                           torch.autograd.set_detect_anomaly(True) finds the operator";
                self.find(stack.locate(Finding::new("loss-not-finite", Severity::Error, message, fix)))
            }
            Message::Kept { file, copy, starts_over: true } => {
                let message = format!(
                    "this attempt has loaded nothing that an earlier one saved, and replaces {file}; the earlier \
                     file is kept as {copy}"
                );
                let fix = "pass the script's flag for resuming with --on-retry, as in --on-retry '--resume last.pt'";
                let finding = Finding::new("retry-starts-over", Severity::Warning, message, fix);
                self.find(finding).or_else(|| kept_note(&file, &copy))
            }
            Message::Kept { file, copy, .. } => kept_note(&file, &copy),
            Message::Fault { message } => self.said.insert("fault".into()).then(|| Event::Note {
                message: format!(
                    "the probe failed, and no longer measures this script, which goes on: {message}"
                ),
            }),
            Message::Profile(profile) => {
                self.profile = Some(profile);
                None
            }
            Message::LastStep => None,
        };
        event.into_iter().collect()
    }

    /// Each rule is reported once.
    pub fn find(&mut self, finding: Finding) -> Option<Event> {
        self.said.insert(finding.rule.clone()).then(|| {
            self.findings.push(finding.clone());
            Event::Finding(finding)
        })
    }

    fn on_step(
        &mut self,
        rank: u32,
        totals: RankProgress,
        is_on_card: bool,
        logged: Option<Logged>,
    ) -> Vec<Event> {
        let Some(known) = self.ranks.get_mut(&rank) else { return Vec::new() };
        let loss = logged.as_ref().and_then(|logged| logged.loss);
        known.progress = RankProgress { rank, group_size: known.progress.group_size, loss, ..totals };
        let (progress, step) = (known.progress.clone(), known.progress.steps);
        let mut events = Vec::new();
        if is_on_card && !std::mem::replace(&mut self.has_used_card, true) {
            self.findings.retain(|finding| finding.rule != TRAINS_ON_CPU);
        } else if self.holds_real_cards && !self.has_used_card && step >= STEPS_THAT_SHOW_TRAINING {
            let message =
                "the job holds cards, but the script trains on the CPU: its weights and its loss are there";
            let fix = "move the model and each batch to the card with .to(device); `hpurun port` rewrites a CUDA script";
            let finding = known.stack.locate(Finding::new(TRAINS_ON_CPU, Severity::Error, message, fix));
            events.extend(self.find(finding));
        }
        if let Some(logged) = logged.filter(|_| step > self.last_line) {
            let expected = self.expected_ranks();
            let reports = self.open.entry(step).or_default();
            reports.insert(rank, (progress, logged));
            if reports.len() >= expected {
                // The earlier ones are steps that not all ranks chose to log.
                self.open = self.open.split_off(&step);
                events.extend(self.write_first_line());
            } else if self.open.len() > MAX_OPEN_STEPS {
                events.extend(self.write_first_line());
            }
        }
        events
    }

    fn write_first_line(&mut self) -> Option<Event> {
        let (step, reports) = self.open.pop_first()?;
        let (ranks, logged): (Vec<_>, Vec<_>) = reports.into_values().unzip();
        self.slow_ranks.add(step, ranks.iter().map(|it| it.rank).zip(logged.iter().cloned()).collect());
        let (count, all) = (ranks.len(), Progress::of(ranks, self.world_size));
        let event = Event::Step(Step {
            step,
            loss: logged.iter().map(|it| it.loss).sum::<Option<f64>>().map(|sum| sum / count as f64),
            learning_rate: logged[0].learning_rate,
            train_seconds: logged[0].seconds,
            of: StepOf::Script {
                ranks: count as u32,
                steps_per_second: all.steps_per_second,
                examples_per_second: all.examples_per_second,
                data_share: all.data_share,
                device_peak_bytes: all.device_peak_bytes,
            },
        });
        self.last_line = step;
        let path = self.path.as_ref()?;
        let line = serde_json::to_string(&event).unwrap_or_default() + "\n";
        self.metrics.get_or_insert_with(|| LogFile::new(path.clone())).append(line.as_bytes());
        Some(event)
    }

    pub fn summary(&self) -> Progress {
        let slowest_rank = self.slow_ranks.slowest(|rank| self.ranks.get(&rank).map(|it| it.node.clone()));
        let ranks = self.ranks.values().map(|rank| rank.progress.clone()).collect();
        Progress { slowest_rank, profile: self.profile.clone(), ..Progress::of(ranks, self.world_size) }
    }

    /// Tries again to write what a full disk has held back.
    pub fn flush(&mut self) {
        self.metrics.iter_mut().for_each(|metrics| drop(metrics.flush()));
    }

    /// Writes the steps that some ranks never reached.
    pub fn finish(&mut self) {
        while !self.open.is_empty() {
            self.write_first_line();
        }
        self.metrics.iter_mut().for_each(LogFile::finish);
    }
}

fn kept_note(file: &str, copy: &str) -> Option<Event> {
    Some(Event::Note {
        message: format!("this attempt replaces {file} without having read it, so it is kept as {copy}"),
    })
}
