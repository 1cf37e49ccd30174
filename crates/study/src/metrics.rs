use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;

use hpurun_core::engine::{Event, Step, Test};
use hpurun_core::record::METRICS_FILE;
use hpurun_core::{Result, text};
use serde::{Deserialize, Serialize};

/// What can be read of a run's `metrics.jsonl`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    pub steps: Vec<Step>,
    /// The passes over the test set.
    pub tests: Vec<Test>,
    /// Lines that are cut off or damaged.
    pub unreadable_lines: usize,
}

impl Metrics {
    /// A folder without the file has no metrics.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut metrics = Self::default();
        let file = match fs_err::File::open(folder.join(METRICS_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(metrics),
            opened => opened?,
        };
        for line in BufReader::new(file).split(b'\n') {
            let line = line?;
            match serde_json::from_str(&text::decode(&line).unwrap_or_default()) {
                Ok(Event::Step(step)) => metrics.steps.push(step),
                Ok(Event::Test(test)) if test.examples > 0 => metrics.tests.push(test),
                _ => metrics.unreadable_lines += usize::from(!line.trim_ascii().is_empty()),
            }
        }
        Ok(metrics)
    }
}
