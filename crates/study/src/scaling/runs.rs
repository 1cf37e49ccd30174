//! The run folders of one size: `cards-8/run-1`, `run-2` and so on. A run that was cut short keeps its folder
//! and counts for nothing, since a time cannot be taken in two pieces.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use hpurun_core::engine::Timing;
use hpurun_core::files::Unreadable;
use hpurun_core::record::{LOGS_FOLDER, RESULT_FILE, RunRecord, Status};
use hpurun_core::{Device, Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Label, Metrics};

/// What a script's rank 0 prints before its throughput.
pub const THROUGHPUT_MARK: &str = "HPURUN_THROUGHPUT=";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// Its folder, within the study's.
    pub run: String,
    pub device: Option<Device>,
    /// The kind of card, as far as the run shows it.
    pub hardware: Option<String>,
    /// Why its speed is not that of real cards.
    pub labels: Vec<Label>,
    /// The version of the script.
    pub script_sha256: Option<String>,
    /// Its longest rank's time.
    pub wall_seconds: f64,
    /// The time over which hpurun took the speed.
    pub timed_seconds: Option<f64>,
    /// Over all ranks, without warm-up.
    pub images_per_second: Option<f64>,
    /// Whether that is a script's examples as the probe counted them, and not a throughput that it printed.
    #[serde(default)]
    pub is_measured_by_probe: bool,
    /// Of a script, over all ranks.
    pub examples_per_step: Option<u64>,
    /// Whether a script's ranks stepped without a process group of torch.distributed.
    #[serde(default)]
    pub has_no_process_group: bool,
    /// The first steps, which compile.
    pub warmup_seconds: Option<f64>,
    /// The share of a step spent assembling its batch.
    pub data_share: Option<f64>,
    /// The share of a step spent exchanging gradients and waiting for other ranks.
    pub communication_share: Option<f64>,
    /// At the end, from 0 to 1.
    pub accuracy: Option<f64>,
    /// Training time, warm-up included, until the first test that met the target.
    pub seconds_to_target: Option<f64>,
}

/// One size's part of a study's folder.
pub struct Size {
    study: PathBuf,
    name: String,
}

impl Size {
    /// Nothing is read or made yet.
    pub fn new(study: &Path, cards: u32) -> Self {
        Self { study: study.to_owned(), name: format!("cards-{cards}") }
    }

    pub(super) fn exists(&self) -> bool {
        self.study.join(&self.name).is_dir()
    }

    /// The numbers of cards that have a folder in a study's.
    pub(super) fn all_in(study: &Path) -> Result<Vec<u32>> {
        numbered(study, "cards-")
    }

    fn numbers(&self) -> Result<Vec<u32>> {
        numbered(&self.study.join(&self.name), "run-")
    }

    fn run(&self, number: u32) -> String {
        format!("{}/run-{number}", self.name)
    }

    /// A folder that no run has used.
    pub fn next_run(&self) -> Result<PathBuf> {
        Ok(self.study.join(self.run(self.numbers()?.last().map_or(1, |last| last.saturating_add(1)))))
    }

    /// The runs that succeeded, and why the last one failed if it did.
    pub(super) fn read(&self, target: Option<f64>) -> Result<(Vec<Sample>, Option<Error>)> {
        let (mut samples, mut failure) = (Vec::new(), None);
        for number in self.numbers()? {
            let run = self.run(number);
            let folder = self.study.join(&run);
            failure = None;
            let record = match RunRecord::read(&folder.join(RESULT_FILE)) {
                Ok(record) => record,
                Err(Unreadable::Damaged(_)) => continue,
                Err(Unreadable::Newer(error)) => return Err(error),
            };
            let measured = match record.status {
                Status::Succeeded => sample(&record, &folder, target),
                Status::Unfinished | Status::Interrupted => continue,
                Status::Failed => Err(record.failure.map_or(Error::failed("it failed"), |it| it.error)),
            };
            match measured {
                Ok(sample) => samples.push(Sample { run, ..sample }),
                Err(error) => failure = Some(Error { message: format!("{run}: {error}"), ..error }),
            }
        }
        Ok((samples, failure))
    }
}

/// The numbers after `prefix` in the names of a folder's entries, in order.
fn numbered(folder: &Path, prefix: &str) -> Result<Vec<u32>> {
    let mut numbers = Vec::new();
    if folder.is_dir() {
        for entry in fs_err::read_dir(folder)? {
            let name = entry?.file_name();
            numbers.extend(name.to_str().and_then(|name| name.strip_prefix(prefix)?.parse::<u32>().ok()));
        }
    }
    numbers.sort_unstable();
    Ok(numbers)
}

fn sample(record: &RunRecord, folder: &Path, target: Option<f64>) -> Result<Sample> {
    // The record's own time includes the wait for an MPIJob's workers, which only the first run has.
    let longest_rank = record.ranks.iter().map(|rank| rank.wall_seconds).reduce(f64::max);
    let common = Sample {
        device: record.device,
        hardware: hardware(record),
        labels: Label::of(record),
        script_sha256: record.script_sha256.clone(),
        wall_seconds: longest_rank.unwrap_or(record.wall_seconds),
        ..Sample::default()
    };
    let Some(training) = &record.training else { return script_sample(record, folder, common) };
    let timing = training.timing.as_ref();
    let measuring = timing.and_then(|timing| Some(timing.communication.as_ref()?.measuring_seconds));
    let tests = Metrics::read(folder)?.tests;
    let on_target = target.and_then(|target| tests.iter().find(|test| test.accuracy() >= target));
    Ok(Sample {
        wall_seconds: common.wall_seconds - measuring.unwrap_or(0.0),
        timed_seconds: timing.map(|timing| timing.timed_seconds),
        images_per_second: training.images_per_second,
        warmup_seconds: timing.map(|timing| timing.warmup_seconds),
        data_share: timing.and_then(Timing::data_share),
        communication_share: timing.and_then(|timing| timing.communication_share(record.world_size)),
        accuracy: crate::accuracy(training),
        seconds_to_target: on_target.map(|test| test.train_seconds),
        ..common
    })
}

/// A throughput that the script prints wins over the probe's.
fn script_sample(record: &RunRecord, folder: &Path, common: Sample) -> Result<Sample> {
    let log = fs_err::File::open(folder.join(LOGS_FOLDER).join("rank-0.log"));
    let printed = log.map_or(Ok(None), reported_throughput)?;
    let progress = record.progress.clone().unwrap_or_default();
    let first = progress.rank_progress.first();
    let measured = progress.examples_per_second.filter(|_| printed.is_none());
    Ok(Sample {
        images_per_second: printed.or(measured),
        is_measured_by_probe: measured.is_some(),
        timed_seconds: measured.and(first).map(|rank| rank.timed_seconds),
        examples_per_step: progress.examples_per_step,
        has_no_process_group: record.world_size > 1 && first.is_some_and(|rank| rank.group_size.is_none()),
        warmup_seconds: first.map(|rank| rank.warmup_seconds),
        data_share: progress.data_share,
        ..common
    })
}

/// A script does not name its cards, but their memory tells the generations apart.
fn hardware(record: &RunRecord) -> Option<String> {
    match (record.device?, &record.training) {
        // A CPU's name has its number of threads, which is no other hardware.
        (Device::Cpu, _) => Some("CPU".into()),
        _ if record.emulated => Some("emulator".into()),
        (_, Some(training)) => training.device_name.clone(),
        (_, None) => Some(format!("{} GiB cards", record.cards.first()?.total_memory_mib.div_ceil(1024))),
    }
}

/// The number after the last mark, wherever a logger has put that in a line.
pub(super) fn reported_throughput(log: impl std::io::Read) -> Result<Option<f64>> {
    let after_mark =
        |line: Vec<u8>| Some(String::from_utf8_lossy(&line).rsplit_once(THROUGHPUT_MARK)?.1.to_owned());
    let lines = BufReader::new(log).split(b'\n').map_while(std::io::Result::ok);
    let Some(rest) = lines.filter_map(after_mark).last() else { return Ok(None) };
    let mut words = rest.trim_start().split(|c: char| c.is_whitespace() || c.is_control());
    let mut value = words.next().unwrap_or_default().to_owned();
    // Some countries group digits with spaces, and 1 900 must not be read as 1.
    if let Some(group) = words.next().filter(|it| it.bytes().take_while(u8::is_ascii_digit).count() == 3)
        && value.bytes().all(|byte| byte.is_ascii_digit())
    {
        value = format!("{value} {group}");
    }
    match value.trim_end_matches([',', ';', '.', '"', '\'', ')', ']', '}']).parse::<f64>() {
        Ok(number) if number.is_normal() && number > 0.0 => Ok(Some(number)),
        _ => Err(Error::failed(format!(
            "the script printed {THROUGHPUT_MARK}{value:.60}, which is not a number above 0"
        ))
        .fix("print a plain number, such as 1900.5, with no separators or unit; use float() on a tensor")),
    }
}
