//! A scaling study: the same work at several sizes, and the size to use.

mod advice;
mod jobs;
mod measure;
mod runs;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub use hpurun_core::Scaling;
use hpurun_core::record::Status;
use hpurun_core::{Device, Error, Result, files, secrets};
use serde::{Deserialize, Serialize};

pub use self::advice::Advice;
pub use self::measure::bench;
pub(crate) use self::measure::plan;
pub use self::runs::{Sample, Size, THROUGHPUT_MARK};
use crate::Label;

pub const FORMAT: u32 = 1;
/// Its name in a study's folder.
pub const STUDY_FILE: &str = "study.json";

/// What is measured. Runs belong in one study only if all of this is equal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// The hpurun command of each run, without `-n` and `--out`.
    pub command: Vec<String>,
    /// What a script's steps show, or else as given.
    pub scaling: Scaling,
    /// `--scaling` or its default, which a script reads from its variable.
    #[serde(default)]
    pub given_scaling: Option<Scaling>,
    /// The accuracy to time, from 0 to 1.
    pub target_accuracy: Option<f64>,
}

impl Workload {
    pub fn given_scaling(&self) -> Scaling {
        self.given_scaling.unwrap_or(self.scaling)
    }

    pub fn is_script(&self) -> bool {
        self.command.first().is_some_and(|command| command == "run")
    }
}

/// What speed-ups are worked out from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Throughput,
    /// The time from a script's start to its end.
    WallTime,
}

/// A figure over the repeats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// `None` unless there are samples and each has the figure.
    fn of(samples: &[Sample], figure: impl Fn(&Sample) -> Option<f64>) -> Option<Self> {
        let mut values = samples.iter().map(figure).collect::<Option<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        let (&min, &max) = values.first().zip(values.last())?;
        Some(Self { median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), min, max })
    }
}

/// One size. Figures are medians, and `None` where nothing was measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// Cards, one per rank.
    pub cards: u32,
    pub device: Option<Device>,
    /// Why its speed is not that of real cards.
    pub labels: Vec<Label>,
    /// Over all ranks, without warm-up.
    pub images_per_second: Option<Spread>,
    /// Of a script, over all ranks.
    pub examples_per_step: Option<f64>,
    /// A whole run, start-up included.
    pub wall_seconds: Option<Spread>,
    /// Against the smallest size that was measured.
    pub speedup: Option<f64>,
    /// The speed-up over the ideal one.
    pub efficiency: Option<f64>,
    /// The first steps, which compile.
    pub warmup_seconds: Option<f64>,
    /// The share of a step spent assembling its batch.
    pub data_share: Option<f64>,
    /// The share of a step spent exchanging gradients and waiting for other ranks.
    pub communication_share: Option<f64>,
    /// At the end, from 0 to 1.
    pub accuracy: Option<f64>,
    /// Training time until the target accuracy, if every run reached it.
    pub seconds_to_target: Option<f64>,
    /// Cards times the wall time of one run.
    pub card_hours: Option<f64>,
    /// Why the last run failed, while runs are missing.
    pub failure: Option<Error>,
    pub samples: Vec<Sample>,
}

impl Point {
    /// Sums the runs up. Speed-up and efficiency need the other points.
    fn new(cards: u32, samples: Vec<Sample>, failure: Option<Error>) -> Self {
        let median = |figure: fn(&Sample) -> Option<f64>| Some(Spread::of(&samples, figure)?.median);
        let labels = Label::distinct(samples.iter().flat_map(|sample| &sample.labels));
        let wall_seconds = Spread::of(&samples, |sample| Some(sample.wall_seconds));
        Self {
            cards,
            device: samples.first().and_then(|sample| sample.device),
            labels,
            images_per_second: Spread::of(&samples, |sample| sample.images_per_second),
            examples_per_step: median(|sample| Some(sample.examples_per_step? as f64)),
            wall_seconds,
            speedup: None,
            efficiency: None,
            warmup_seconds: median(|sample| sample.warmup_seconds),
            data_share: median(|sample| sample.data_share),
            communication_share: median(|sample| sample.communication_share),
            accuracy: median(|sample| sample.accuracy),
            seconds_to_target: median(|sample| sample.seconds_to_target),
            card_hours: wall_seconds.map(|wall| f64::from(cards) * wall.median / 3600.0),
            failure,
            samples,
        }
    }

    /// What its runs were on, where that is known.
    pub fn hardware(&self) -> Vec<&str> {
        hardware(&self.samples).into_iter().collect()
    }
}

fn hardware<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> BTreeSet<&'a str> {
    samples.into_iter().filter_map(|sample| sample.hardware.as_deref()).collect()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Study {
    pub format: u32,
    /// The version of hpurun that wrote it.
    pub hpurun: String,
    /// `interrupted` while runs are missing and none has failed.
    pub status: Status,
    /// Whether any run was on the emulator.
    pub emulated: bool,
    #[serde(flatten)]
    pub workload: Workload,
    /// Runs wanted at each size.
    pub repeats: u32,
    /// The lowest efficiency at which a size is worth its cards.
    pub min_efficiency: f64,
    /// The threads of each rank, where the study fixed them.
    pub threads: Option<u32>,
    /// The name of the job that was last submitted for each size.
    pub jobs: BTreeMap<u32, String>,
    /// What speed-ups are worked out from.
    pub measure: Measure,
    /// From the smallest size.
    pub points: Vec<Point>,
    /// The size to use, once two can be compared.
    pub advice: Option<Advice>,
    /// Why there is no advice.
    pub no_advice: Option<String>,
}

impl Study {
    /// A study with no runs yet.
    pub fn new(workload: Workload, sizes: &[u32], repeats: u32, min_efficiency: f64) -> Self {
        let mut points: Vec<_> = sizes.iter().map(|&cards| Point::new(cards, Vec::new(), None)).collect();
        points.sort_by_key(|point| point.cards);
        points.dedup_by_key(|point| point.cards);
        Self {
            format: FORMAT,
            hpurun: env!("CARGO_PKG_VERSION").to_owned(),
            status: Status::Interrupted,
            emulated: false,
            workload: Workload { command: secrets::mask_command(&workload.command), ..workload },
            repeats,
            min_efficiency,
            threads: None,
            jobs: BTreeMap::new(),
            measure: Measure::Throughput,
            points,
            advice: None,
            no_advice: None,
        }
    }

    /// Reads a folder's study, brought up to date with the run folders in it. A lone `study.json` has their figures.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut study: Self = files::read_json(&folder.join(STUDY_FILE), FORMAT)?;
        study.workload.command = secrets::mask_command(&study.workload.command);
        if study.sizes().into_iter().any(|cards| Size::new(folder, cards).exists()) {
            study.gather(folder)?;
        } else {
            study.conclude();
        }
        Ok(study)
    }

    /// The numbers of cards, from the smallest.
    pub fn sizes(&self) -> Vec<u32> {
        self.points.iter().map(|point| point.cards).collect()
    }

    /// How many runs a point still lacks.
    pub fn missing(&self, point: &Point) -> usize {
        (self.repeats as usize).saturating_sub(point.samples.len())
    }

    /// Each label that any point has.
    pub fn labels(&self) -> Vec<Label> {
        Label::distinct(self.points.iter().flat_map(|point| &point.labels))
    }

    /// Works every figure out anew from the run folders. A size that an earlier attempt finished stays in the study.
    pub fn gather(&mut self, folder: &Path) -> Result<()> {
        for cards in Size::all_in(folder)? {
            if let Err(place) = self.points.binary_search_by_key(&cards, |point| point.cards)
                && Size::new(folder, cards).read(None)?.0.len() >= self.repeats as usize
            {
                self.points.insert(place, Point::new(cards, Vec::new(), None));
            }
        }
        for point in &mut self.points {
            let (samples, failure) = Size::new(folder, point.cards).read(self.workload.target_accuracy)?;
            let failure = failure.filter(|_| samples.len() < self.repeats as usize);
            *point = Point::new(point.cards, samples, failure);
        }
        self.conclude();
        Ok(())
    }

    fn conclude(&mut self) {
        let samples = || self.points.iter().flat_map(|point| &point.samples);
        // A script's own throughput may be in any unit.
        let units: BTreeSet<_> = samples().map(|sample| sample.is_measured_by_probe).collect();
        let has_throughput = samples().all(|sample| sample.images_per_second.is_some()) && units.len() < 2;
        self.measure = if has_throughput { Measure::Throughput } else { Measure::WallTime };
        // What a wall time means depends on the script's number of steps too.
        let given = *self.workload.given_scaling.get_or_insert(self.workload.scaling);
        self.workload.scaling = self.observed_scaling().filter(|_| has_throughput).unwrap_or(given);
        let base = self.points.iter().find_map(|point| Some((point.cards, self.speed(point)?.median)));
        for index in 0..self.points.len() {
            let speed = self.speed(&self.points[index]);
            let point = &mut self.points[index];
            if let Some(((base_cards, base_speed), speed)) = base.zip(speed) {
                let speedup = speed.median / base_speed;
                point.speedup = Some(speedup);
                point.efficiency = Some(speedup * f64::from(base_cards) / f64::from(point.cards));
            }
        }
        self.emulated = self.labels().contains(&Label::Emulated);
        let status = |point: &Point| match (self.missing(point), &point.failure) {
            (0, _) => Status::Succeeded,
            (_, None) => Status::Interrupted,
            (_, Some(_)) => Status::Failed,
        };
        self.status = self.points.iter().map(status).max().unwrap_or(Status::Interrupted);
        // Jobs of their own may each get another generation of cards, and each reads the script when it starts.
        let samples = || self.points.iter().flat_map(|point| &point.samples);
        let scripts: BTreeSet<_> = samples().filter_map(|sample| sample.script_sha256.as_ref()).collect();
        let kinds =
            [(Label::MixedHardware, hardware(samples()).len()), (Label::ChangedScript, scripts.len())];
        for point in self.points.iter_mut().filter(|point| !point.samples.is_empty()) {
            let mixed = kinds.iter().filter(|(_, count)| *count > 1).map(|(label, _)| label);
            point.labels = Label::distinct(point.labels.iter().chain(mixed));
        }
        (self.advice, self.no_advice) = match advice::advise(self) {
            Ok(advice) => (Some(advice), None),
            Err(why) => (None, Some(why)),
        };
    }

    /// What the examples in a script's step show, if they stay the same for each card or for all cards together.
    pub fn observed_scaling(&self) -> Option<Scaling> {
        let sizes: Vec<_> =
            self.points.iter().filter_map(|it| Some((it.examples_per_step?, f64::from(it.cards)))).collect();
        let [(first, first_cards), _, ..] = sizes[..] else { return None };
        // A batch that the cards do not divide is rounded on each.
        let follows = |ideal: &dyn Fn(f64) -> f64| {
            sizes.iter().all(|&(examples, cards)| {
                (examples - ideal(cards)).abs() < (0.1 * examples).max(cards - 1.0).max(0.5)
            })
        };
        match follows(&|cards| first * cards / first_cards) {
            true => Some(Scaling::Weak),
            false => follows(&|_| first).then_some(Scaling::Strong),
        }
    }

    /// Work per second, in a unit that all points share.
    pub fn speed(&self, point: &Point) -> Option<Spread> {
        let work = match (self.measure, self.workload.scaling) {
            (Measure::Throughput, _) => return point.images_per_second,
            (Measure::WallTime, Scaling::Weak) => f64::from(point.cards),
            (Measure::WallTime, Scaling::Strong) => 1.0,
        };
        let wall = point.wall_seconds?;
        Some(Spread { median: work / wall.median, min: work / wall.max, max: work / wall.min })
    }
}

#[cfg(test)]
mod tests;
