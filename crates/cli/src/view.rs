//! A run as the user sees it: the ranks' output, and progress as a bar or as lines.

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hpurun_core::engine::{Event, Step};
use hpurun_launch::{Observer, Plan, RankPlan, Stream};
use hpurun_request::LogFormat;
use indicatif::{ProgressBar, ProgressStyle};

use crate::logging::{self, BARS};

pub struct View {
    ranks: String,
    python: Option<String>,
    is_first: bool,
    emulated: bool,
    /// False when stdout is for hpurun's own result.
    passes_stdout: bool,
    /// The last epoch, for `train`.
    epochs: Option<u32>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    steps_per_epoch: u64,
    bar: Option<ProgressBar>,
}

impl View {
    pub fn new(plan: &Plan, prints_json: bool) -> Self {
        let python = plan.job.python.as_ref().filter(|_| plan.job.training().is_none());
        Self {
            ranks: plan.placement.describe(),
            python: python.map(|python| format!("Python {} ({})", python.path.display(), python.origin)),
            is_first: plan.placement.is_first(),
            emulated: plan.job.emulation.is_some(),
            passes_stdout: plan.job.training().is_none() && !prints_json,
            epochs: plan.job.training().map(|options| options.epochs),
            progress: Mutex::default(),
        }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn clear(&self) {
        if let Some(bar) = self.progress().bar.take() {
            bar.finish_and_clear();
        }
    }

    fn step(&self, step: &Step) {
        let mut progress = self.progress();
        let Step { epoch, epoch_step, loss, images_per_second, .. } = *step;
        let (epochs, steps, emulated) =
            (self.epochs.unwrap_or(epoch), progress.steps_per_epoch, self.emulated);
        let label = if emulated { " (emulated)" } else { "" };
        let speed = images_per_second.map_or(String::new(), |speed| format!(", {speed:.0} images/s{label}"));
        if logging::format() != LogFormat::Bars {
            let text = format!("epoch {epoch}/{epochs}, step {epoch_step}/{steps}: loss {loss:.4}{speed}");
            return tracing::info!(
                event = "step",
                epoch,
                step = step.step,
                loss,
                images_per_second,
                emulated,
                "{text}"
            );
        }
        let bar = progress.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg}, {eta} left");
            BARS.add(
                ProgressBar::new(steps).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())),
            )
        });
        bar.set_prefix(format!("epoch {epoch}/{epochs}"));
        bar.set_message(format!("loss {loss:.4}{speed}"));
        bar.set_position(epoch_step);
    }
}

impl Observer for View {
    fn starting(&self, ranks: &[&RankPlan], folder: &Path) {
        let first = ranks[0];
        if !self.is_first {
            return;
        }
        let (device, emulated) = (first.device.to_string(), self.emulated);
        let mode = first.mode.map_or(String::new(), |mode| format!("; {mode} mode ({})", first.mode_reason));
        tracing::info!(event = "device", device, emulated, "device {device} ({}){mode}", first.device_reason);
        let python = self.python.as_ref().map_or(String::new(), |python| format!("; {python}"));
        tracing::info!("{}{python}; run folder {}", self.ranks, folder.display());
        let mut shown = Vec::new();
        for warning in ranks.iter().flat_map(|rank| &rank.warnings) {
            if !shown.contains(&warning) {
                tracing::warn!(fix = warning.fix, "{warning}");
                shown.push(warning);
            }
        }
    }

    fn event(&self, event: &Event) {
        match event {
            Event::Started(started) => {
                self.progress().steps_per_epoch = started.steps_per_epoch;
                let label = if self.emulated { ", emulated" } else { "" };
                let (device, torch, examples) =
                    (&started.device_name, &started.torch_version, started.train_examples);
                tracing::info!(
                    event = "started",
                    "PyTorch {torch} on {device}{label}; {examples} training examples"
                );
            }
            Event::Step(step) => self.step(step),
            Event::Test(test) => {
                self.clear();
                let (epoch, correct, examples, loss) = (test.epoch, test.correct, test.examples, test.loss);
                let text =
                    format!("{correct}/{examples} correct ({:.2}%), loss {loss:.4}", 100.0 * test.accuracy());
                tracing::info!(
                    event = "test",
                    epoch,
                    correct,
                    examples,
                    loss,
                    "test after epoch {epoch}: {text}"
                );
            }
            Event::Note { message } => tracing::info!("{message}"),
            Event::Warning(warning) => tracing::warn!(fix = warning.fix, "{warning}"),
            Event::Finished(_) | Event::Failed(_) => {}
        }
    }

    fn output(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if stream == Stream::Stdout && self.passes_stdout {
            let mut stdout = io::stdout().lock();
            return stdout.write_all(bytes).and_then(|()| stdout.flush());
        }
        if logging::format() == LogFormat::Json {
            String::from_utf8_lossy(bytes)
                .lines()
                .for_each(|line| tracing::info!(target: logging::ALWAYS, event = "output", "{line}"));
            return Ok(());
        }
        BARS.suspend(|| io::stderr().write_all(bytes))
    }

    fn is_transparent(&self) -> bool {
        self.passes_stdout && logging::format() != LogFormat::Json
    }
}
