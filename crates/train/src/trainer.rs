//! The loop: epochs of steps, a test after each, checkpoints, and stopping together.

mod evaluate;
mod finish;
mod measure;
mod start;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hpurun_core::engine::{Assignment, Event, Finished, Started, Step, StepOf};
use hpurun_core::{Error, Result};
use hpurun_data::Data;

use crate::checkpoint::{Position, Store};
use crate::clock::Clock;
use crate::hyperparameters::Hyperparameters;
use crate::schedule::{self, Schedule};
use crate::{Batch, Engine, Group, State, model};

/// The name that Intel's example gives its saved model.
pub const SAVED_MODEL_FILE: &str = "mnist_cnn.pt";
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(60);

/// What signal handlers ask of the loop.
#[derive(Clone, Debug)]
pub struct Requests {
    /// The number of a signal that asks it to save and stop, or 0.
    pub stop: Arc<AtomicUsize>,
    /// Asks it to save and go on.
    pub save: Arc<AtomicBool>,
    /// True until training begins: there is nothing to save, so a handler may end the process.
    pub nothing_to_save: Arc<AtomicBool>,
}

impl Default for Requests {
    fn default() -> Self {
        Self { stop: Arc::default(), save: Arc::default(), nothing_to_save: Arc::new(AtomicBool::new(true)) }
    }
}

/// One rank's run. [`Session::open`] needs no engine, so unusable input is refused before torch is imported.
pub struct Session<'a> {
    job: &'a Assignment,
    group: &'a dyn Group,
    requests: &'a Requests,
    events: &'a dyn Fn(Event),
    data: Data,
    schedule: Schedule,
    hyperparameters: Hyperparameters,
    position: Position,
    resumed_state: Option<State>,
    clock: Clock,
    last_save: Instant,
    /// The signal that all ranks have agreed to stop for.
    stopping: Option<i32>,
}

impl Session<'_> {
    /// Trains to the end, or to the step at which all ranks learn of a signal.
    pub fn run(mut self, engine: &mut dyn Engine) -> Result<Finished> {
        self.load_weights(engine)?;
        let options = &self.job.options;
        if options.trace {
            self.trace(engine)?;
        }
        let steps_to_do =
            u64::from(options.epochs.saturating_sub(self.position.epochs)) * self.steps_per_epoch();
        self.clock = Clock::new(steps_to_do.saturating_sub(self.position.epoch_steps));
        let info = engine.info()?;
        self.requests.nothing_to_save.store(false, Ordering::SeqCst);
        self.barrier();
        self.report(Event::Started(Started {
            device_name: info.device_name,
            torch_version: info.torch_version,
            step: self.position.steps,
            epoch: self.position.epochs + 1,
            steps_per_epoch: self.steps_per_epoch(),
            train_examples: self.schedule.examples,
        }));

        let first_position = self.position.clone();
        let mut test = None;
        while self.has_work() {
            self.train_epoch(engine)?;
            test = self.test(engine, self.position.epochs + 1)?;
            let Some(test) = &test else { break };
            self.position.accuracies.push(test.accuracy());
            self.position.epochs += 1;
            self.position.epoch_steps = 0;
            if self.has_work() {
                self.save_and_continue(engine)?;
            }
        }
        if test.is_none() {
            test = self.test(engine, self.position.epochs)?;
        }
        self.finish(engine, self.position != first_position, test)
    }

    fn has_work(&self) -> bool {
        self.position.epochs < self.job.options.epochs && !self.target_is_met()
    }

    fn target_is_met(&self) -> bool {
        let options = &self.job.options;
        options.target_accuracy.is_some_and(|target| {
            let streak = self.position.accuracies.iter().rev().take_while(|&&accuracy| accuracy >= target);
            streak.count() >= options.patience as usize
        })
    }

    fn steps_per_epoch(&self) -> u64 {
        self.schedule.steps().min(self.job.options.max_steps.unwrap_or(u64::MAX))
    }

    fn train_epoch(&mut self, engine: &mut dyn Engine) -> Result<()> {
        let options = &self.job.options;
        let rank = self.group.topology().rank;
        let order = self.schedule.order(options.seed, self.position.epochs);
        let learning_rate = schedule::learning_rate(options, self.position.epochs);
        while self.position.epoch_steps < self.steps_per_epoch() && self.stopping.is_none() {
            self.clock.start();
            let step = self.position.epoch_steps;
            let gathering = Instant::now();
            let batch = self.batch(&order, step);
            let data_time = gathering.elapsed();
            let dropout_seed = model::dropout_seed(options.seed, self.position.steps, rank);
            engine.step(&batch, learning_rate, dropout_seed)?;
            self.position.steps += 1;
            self.position.epoch_steps += 1;

            let warmed_up = self.clock.count(self.schedule.positions(step).len(), data_time);
            let save = self.agree_on_requests();
            let last = self.position.epoch_steps == self.steps_per_epoch() || self.stopping.is_some();
            let log = last || step == 0 || (step + 1).is_multiple_of(options.log_interval);
            if warmed_up || save || log {
                engine.synchronize()?;
                self.position.train_seconds += self.clock.stop();
            }
            // The loss is read before a save too, so that weights which have diverged are never saved.
            if log || save {
                let loss = self.mean_loss(engine)?;
                if log {
                    self.log_step(loss, learning_rate);
                }
            }
            if save && self.stopping.is_none() {
                self.save_and_continue(engine)?;
            }
        }
        Ok(())
    }

    fn batch(&self, order: &[usize], step: u64) -> Batch {
        let shard = self.schedule.shard(step, self.group.topology().rank);
        let weight = self.schedule.weight(step);
        Batch::gather(self.job.options.model, &self.data.train, &order[shard.positions], shard.rows, weight)
    }

    /// Shares each rank's stop and save requests, so that all ranks act at the same step. Returns whether to save.
    fn agree_on_requests(&mut self) -> bool {
        let due = match self.job.options.checkpoint_every {
            Some(steps) => self.position.steps.is_multiple_of(steps),
            None => self.is_first_rank() && self.last_save.elapsed() >= CHECKPOINT_PERIOD,
        };
        let save = self.requests.save.swap(false, Ordering::SeqCst) || due;
        // One count for each signal number. No signal has the number 0, so that place counts saves.
        let mut votes = [0.0; 32];
        votes[self.requests.stop.load(Ordering::SeqCst)] = 1.0;
        votes[0] = f64::from(u8::from(save));
        self.group.sum(&mut votes);
        self.stopping = (1..).zip(&votes[1..]).find(|(_, votes)| **votes > 0.0).map(|(signal, _)| signal);
        votes[0] > 0.0
    }

    fn mean_loss(&self, engine: &mut dyn Engine) -> Result<f64> {
        let mut loss = [engine.last_loss()?];
        self.group.sum(&mut loss);
        self.finite(loss[0] / self.schedule.ranks as f64)
    }

    fn log_step(&self, loss: f64, learning_rate: f64) {
        self.report(Event::Step(Step {
            step: self.position.steps,
            loss: Some(loss),
            learning_rate: Some(learning_rate),
            train_seconds: self.position.train_seconds,
            of: StepOf::BuiltIn {
                epoch: self.position.epochs + 1,
                epoch_step: self.position.epoch_steps,
                images_per_second: self.clock.timing().images_per_second(),
            },
        }));
    }

    fn finite(&self, loss: f64) -> Result<f64> {
        if loss.is_finite() {
            return Ok(loss);
        }
        Err(Error::failed(format!(
            "training has diverged: the loss is {loss} at step {}",
            self.position.steps
        ))
        .fix("lower --lr"))
    }

    /// A checkpoint that cannot be written is no reason to throw the run away.
    fn save_and_continue(&mut self, engine: &mut dyn Engine) -> Result<()> {
        if self.is_first_rank() {
            let state = engine.export(&model::tensors(self.job.options.model))?;
            if let Err(error) = self.save(&state) {
                self.report(Event::Warning(Error {
                    message: format!("{error}; training continues"),
                    ..error
                }));
            }
        }
        self.barrier();
        self.last_save = Instant::now();
        Ok(())
    }

    fn save(&self, state: &State) -> Result<()> {
        let world_size = self.group.topology().world_size;
        let saved = Store(&self.job.out).save(&self.hyperparameters, &self.position, world_size, state);
        let context = format!("step {} was not saved, and older checkpoints are intact", self.position.steps);
        saved.map_err(|error| Error { message: format!("{context}: {error}"), ..error })
    }

    fn barrier(&self) {
        self.group.sum(&mut [0.0]);
    }

    fn is_first_rank(&self) -> bool {
        self.group.topology().rank == 0
    }

    fn note(&self, message: String) {
        self.report(Event::Note { message });
    }

    fn report(&self, event: Event) {
        if self.is_first_rank() {
            (self.events)(event);
        }
    }
}
