//! What rank 0's engine reports: written to `metrics.jsonl` as it comes, and summed up for `result.json`.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use hpurun_core::engine::{Event, Started};
use hpurun_core::record::{METRICS_FILE, RunRecord, Training};
use hpurun_core::{Result, TrainOptions};

use crate::folder::{LogFile, RunFolder};

pub struct TrainingLog {
    path: PathBuf,
    /// `None` until training has started.
    metrics: Option<LogFile>,
    /// Where the file's last line begins, if that is an earlier attempt's test.
    last_test: Option<u64>,
    earlier: Option<RunRecord>,
    pub summary: Training,
}

impl TrainingLog {
    pub fn new(options: &TrainOptions, folder: &RunFolder) -> Self {
        let earlier = folder.earlier_record();
        // They stand until the engine says where it resumes.
        let progress = earlier.as_ref().and_then(|record| record.training.as_ref());
        let (epochs, steps) = progress.map_or((0, 0), |earlier| (earlier.epochs, earlier.steps));
        let summary = Training {
            engine: options.engine,
            model: options.model,
            dataset: options.data.dataset,
            precision: options.precision,
            batch_size: options.batch_size,
            device_name: None,
            torch_version: None,
            epochs,
            steps,
            images_per_second: None,
            test_examples: None,
            test_correct: None,
            test_loss: None,
            target_accuracy: options.target_accuracy,
            target_met: None,
            weights_sha256: None,
            timing: None,
            device_peak_bytes: None,
        };
        Self { path: folder.path.join(METRICS_FILE), metrics: None, last_test: None, earlier, summary }
    }

    pub fn has_started(&self) -> bool {
        self.metrics.is_some()
    }

    pub fn record(&mut self, event: &Event) {
        self.sum_up(event);
        let cut = match event {
            Event::Started(started) => self.drop_lines_after(started),
            Event::Step(_) => {
                self.last_test = None;
                Ok(())
            }
            // With no step since, this tests the same weights again.
            Event::Test(_) => self.last_test.take().map_or(Ok(()), |start| self.truncate(start)),
            _ => return,
        };
        if let Err(error) = cut {
            tracing::warn!(fix = error.fix, "{METRICS_FILE} may have some steps twice: {error}");
        }
        let metrics = self.metrics.get_or_insert_with(|| LogFile::new(self.path.clone()));
        if !matches!(event, Event::Started(_)) {
            metrics.append((serde_json::to_string(event).unwrap_or_default() + "\n").as_bytes());
        }
    }

    fn sum_up(&mut self, event: &Event) {
        let summary = &mut self.summary;
        match event {
            Event::Started(started) => {
                summary.device_name = Some(started.device_name.clone());
                summary.torch_version = Some(started.torch_version.clone());
                (summary.steps, summary.epochs) = (started.step, started.epoch - 1);
            }
            Event::Step(step) => {
                (summary.steps, summary.images_per_second) = (step.step, step.examples_per_second())
            }
            Event::Test(test) => summary.epochs = test.epoch,
            Event::Finished(finished) => {
                (summary.steps, summary.epochs) = (finished.steps, finished.epochs);
                summary.images_per_second = finished.timing.images_per_second();
                summary.test_examples = finished.test.as_ref().map(|test| test.examples);
                summary.test_correct = finished.test.as_ref().map(|test| test.correct);
                summary.test_loss = finished.test.as_ref().map(|test| test.loss);
                summary.target_met = finished.target_met;
                summary.weights_sha256 = Some(finished.weights_sha256.clone());
                summary.timing = Some(finished.timing.clone());
                summary.device_peak_bytes = finished.device_peak_bytes;
            }
            Event::Note { .. } | Event::Warning(_) | Event::Finding(_) | Event::Failed(_) => {}
        }
    }

    /// Lines from after the checkpoint describe steps that are about to be done again. Cutting needs no free space.
    fn drop_lines_after(&mut self, started: &Started) -> Result<()> {
        if !self.path.exists() {
            return Ok(());
        }
        let mut reader = BufReader::new(fs_err::File::open(&self.path)?);
        let (mut line, mut start) = (Vec::new(), 0);
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            self.last_test = match serde_json::from_slice(&line) {
                Ok(Event::Step(step)) if step.step > started.step => break,
                Ok(Event::Test(test)) if test.epoch >= started.epoch => break,
                Ok(Event::Test(test)) if test.step == started.step => Some(start),
                _ => None,
            };
            start += std::mem::take(&mut line).len() as u64;
        }
        self.truncate(start)
    }

    fn truncate(&self, length: u64) -> Result<()> {
        Ok(fs_err::OpenOptions::new().write(true).open(&self.path)?.set_len(length)?)
    }

    /// Tries again to write what a full disk has held back.
    pub fn flush(&mut self) {
        self.metrics.iter_mut().for_each(|metrics| drop(metrics.flush()));
    }

    /// An attempt that found nothing left to train keeps the speed of the one before, if its labels fit that speed.
    pub fn finish(mut self, record: &mut RunRecord) {
        self.metrics.iter_mut().for_each(LogFile::finish);
        let setup = |run: &RunRecord| {
            let training = run.training.as_ref();
            let work = training.map(|it| (it.engine, it.batch_size, it.steps, it.device_name.clone()));
            (run.device, run.emulated, run.mode, run.world_size, work)
        };
        let earlier = self.earlier.filter(|earlier| setup(earlier) == setup(record));
        if let (Some(earlier), Some(now)) = (earlier.and_then(|it| it.training), &mut record.training)
            && now.timing.as_ref().is_some_and(|timing| timing.warmup_steps == 0)
        {
            now.images_per_second = earlier.images_per_second;
            (now.timing, now.device_peak_bytes) = (earlier.timing, earlier.device_peak_bytes);
        }
    }
}
