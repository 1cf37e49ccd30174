//! Metrics as TensorBoard's event files: TFRecords that each hold an `Event` protocol buffer.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use hpurun_core::engine::StepOf;
use hpurun_core::record::RunRecord;
use hpurun_core::{Result, files};
use hpurun_study::{Label, Metrics};

use crate::layout::labelled;
use crate::{Content, Run, Subject};

/// TensorBoard reads any file with "tfevents" in its name. With one name, a second export replaces the first.
const EVENTS_FILE: &str = "events.out.tfevents.hpurun";

pub fn write(subjects: &[Subject], root: &Path) -> Result<usize> {
    let mut taken = BTreeSet::new();
    let mut add =
        |name: PathBuf, labels: &[Label], record: Option<&RunRecord>, metrics: &Metrics| -> Result<()> {
            if metrics.steps.is_empty() && metrics.tests.is_empty() {
                return Ok(());
            }
            let mut folder = root.join(labelled(name.display(), labels));
            for number in 2.. {
                if taken.insert(folder.clone()) {
                    break;
                }
                folder = root.join(labelled(format!("{}-{number}", name.display()), labels));
            }
            let started = record.and_then(|record| humantime::parse_rfc3339(&record.started_at).ok());
            let started = started.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
            fs_err::create_dir_all(&folder)?;
            files::write_atomic(&folder.join(EVENTS_FILE), &events(metrics, started.as_secs_f64()))
        };
    for Subject { path, content, .. } in subjects {
        let name = PathBuf::from(fs_err::canonicalize(path)?.file_name().unwrap_or("run".as_ref()));
        match content {
            Content::Run(run) => add(name, &run.labels, run.result.as_ref(), &run.metrics)?,
            Content::Study(study) => {
                for point in &study.points {
                    for sample in &point.samples {
                        let run = Run::read(&path.join(&sample.run))?;
                        let own = Path::new(&sample.run).file_name().unwrap_or_default();
                        let name = name.join(format!("cards-{}", point.cards)).join(own);
                        add(name, &run.labels, run.result.as_ref(), &run.metrics)?;
                    }
                }
            }
            Content::Comparison(comparison) => {
                for side in &comparison.sides {
                    if let Some(run) = &side.measurement {
                        add(
                            name.join(side.target.to_string()),
                            &run.labels,
                            Some(&run.result),
                            &run.metrics,
                        )?;
                    }
                }
            }
        }
    }
    Ok(taken.len())
}

fn events(metrics: &Metrics, started: f64) -> Vec<u8> {
    let mut scalars = Vec::new();
    for step in &metrics.steps {
        let at = (step.step, step.train_seconds);
        let own = match step.of {
            StepOf::BuiltIn { images_per_second, .. } => vec![("train/images_per_second", images_per_second)],
            StepOf::Script {
                examples_per_second, steps_per_second, data_share, device_peak_bytes, ..
            } => vec![
                ("train/examples_per_second", examples_per_second),
                ("train/steps_per_second", steps_per_second),
                ("train/data_share", data_share),
                ("train/device_peak_bytes", device_peak_bytes.map(|bytes| bytes as f64)),
            ],
        };
        let all =
            [("train/loss", step.loss), ("train/learning_rate", step.learning_rate)].into_iter().chain(own);
        scalars.extend(all.filter_map(|(tag, value)| Some((at, tag, value?))));
    }
    for test in &metrics.tests {
        let at = (test.step, test.train_seconds);
        scalars.extend([(at, "test/loss", test.loss), (at, "test/accuracy", test.accuracy())]);
    }
    scalars.sort_by_key(|((step, _), ..)| *step);
    // Event: wall_time = 1, step = 2, file_version = 3, summary = 5. Summary: value = 1. Value: tag = 1, simple_value = 2.
    let mut file = record(&[double(1, started), nested(3, b"brain.Event:2")].concat());
    for ((step, seconds), tag, value) in scalars {
        let summary = nested(1, &[nested(1, tag.as_bytes()), float(2, value as f32)].concat());
        file.extend(record(&[double(1, started + seconds), integer(2, step), nested(5, &summary)].concat()));
    }
    file
}

fn record(payload: &[u8]) -> Vec<u8> {
    let checksum =
        |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (payload.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), payload, &checksum(payload)].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn integer(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], varint(value)].concat()
}

fn double(field: u8, value: f64) -> Vec<u8> {
    [&[field << 3 | 1][..], &value.to_le_bytes()].concat()
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2][..], &varint(bytes.len() as u64), bytes].concat()
}

fn float(field: u8, value: f32) -> Vec<u8> {
    [&[field << 3 | 5][..], &value.to_le_bytes()].concat()
}
