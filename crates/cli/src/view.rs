//! A run as the user sees it: the ranks' output, and progress as a bar or as lines.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hpurun_core::engine::{Event, Step, StepOf};
use hpurun_launch::{Observer, Plan, RankPlan, Stream};
use hpurun_request::LogFormat;
use indicatif::{ProgressBar, ProgressStyle};

use crate::logging::{self, BARS};

/// Between two lines of a script's progress.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);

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
    /// For stdout and stderr, whether the script has left a line unfinished, as a progress bar of its own does.
    is_mid_line: [AtomicBool; 2],
}

#[derive(Default)]
struct Progress {
    steps_per_epoch: u64,
    bar: Option<ProgressBar>,
    shown_at: Option<Instant>,
}

/// Such as ": loss 0.1234, 512 examples/s". `speeds` are in examples and in steps.
pub fn figures(loss: Option<f64>, speeds: (Option<f64>, Option<f64>), emulated: bool) -> String {
    let label = if emulated { " (emulated)" } else { "" };
    let speed = speeds.0.map(|it| (it, "examples")).or(speeds.1.map(|it| (it, "steps")));
    let speed = speed.map(|(speed, unit)| format!("{} {unit}/s{label}", hpurun_report::figure(speed)));
    let known: Vec<_> = loss.map(|loss| format!("loss {loss:.4}")).into_iter().chain(speed).collect();
    if known.is_empty() { String::new() } else { format!(": {}", known.join(", ")) }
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
            is_mid_line: Default::default(),
        }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// So that hpurun's next message does not join the script's unfinished line.
    pub fn end_line(&self) {
        let was_mid_line = self.is_mid_line.each_ref().map(|it| it.swap(false, Ordering::Relaxed));
        if was_mid_line.contains(&true) && logging::format() != LogFormat::Json {
            let _ = io::stderr().write_all(b"\n");
        }
    }

    pub fn clear(&self) {
        if let Some(bar) = self.progress().bar.take() {
            bar.finish_and_clear();
        }
    }

    /// A whole line now and then, since a bar would fight the script's own output for the terminal.
    fn script_step(&self, &Step { step, loss, .. }: &Step, speeds: (Option<f64>, Option<f64>)) {
        let mut progress = self.progress();
        let is_due = progress.shown_at.is_none_or(|at| at.elapsed() >= PROGRESS_INTERVAL)
            && !self.is_mid_line.iter().any(|it| it.load(Ordering::Relaxed));
        if is_due || logging::format() == LogFormat::Json {
            progress.shown_at = Some(Instant::now());
            let (examples_per_second, emulated, text) =
                (speeds.0, self.emulated, figures(loss, speeds, self.emulated));
            tracing::info!(event = "step", step, loss, examples_per_second, emulated, "step {step}{text}");
        }
    }

    fn step(&self, step: &Step) {
        let (epoch, epoch_step, images_per_second) = match step.of {
            StepOf::BuiltIn { epoch, epoch_step, images_per_second } => {
                (epoch, epoch_step, images_per_second)
            }
            StepOf::Script { examples_per_second, steps_per_second, .. } => {
                return self.script_step(step, (examples_per_second, steps_per_second));
            }
        };
        let (mut progress, loss) = (self.progress(), step.loss.unwrap_or(f64::NAN));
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
        if matches!(event, Event::Note { .. } | Event::Warning(_) | Event::Finding(_)) {
            self.end_line();
        }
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
            Event::Finding(finding) => finding.log(),
            Event::Finished(_) | Event::Failed(_) => {}
        }
    }

    fn output(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        self.is_mid_line[stream as usize - 1].store(!bytes.ends_with(b"\n"), Ordering::Relaxed);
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
