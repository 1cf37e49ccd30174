//! Measurements for `bench` and `compare`. They run before or after training, which they leave as it would be.

use std::time::Instant;

use hpurun_core::engine::Communication;
use hpurun_core::trace::{self, Sketch, Trace, TracedLayer, TracedStep};
use hpurun_core::{Error, Result, files};
use sha2::{Digest, Sha256};

use super::Session;
use crate::model::{self, Role};
use crate::{Engine, State};

/// Blocks with and without the exchange take turns, so that a drift in the machine's speed meets both alike.
const ROUNDS: u64 = 3;
const MAX_BLOCK_STEPS: u64 = 20;

impl Session<'_> {
    /// Writes the first steps' losses, weights and gradients to the run folder, and puts the model back.
    pub(super) fn trace(&self, engine: &mut dyn Engine) -> Result<()> {
        let options = &self.job.options;
        let mut parameters = model::tensors(options.model);
        let start = engine.export(&parameters)?;
        parameters.retain(|tensor| tensor.role == Role::Parameter);
        let order = self.schedule.order(options.seed, 0);
        let batches = || (0..trace::STEPS.min(self.steps_per_epoch())).map(|step| self.batch(&order, step));
        let (mut digest, mut steps) = (Sha256::new(), Vec::new());
        for batch in batches() {
            // One side may pad where the other does not.
            let rows = batch.weights.iter().filter(|&&weight| weight > 0.0).count();
            digest.update(bytemuck::cast_slice(&batch.images[..rows * hpurun_data::PIXELS]));
            digest.update(bytemuck::cast_slice(&batch.labels[..rows]));

            engine.step(&batch, options.learning_rate, 0)?;
            let loss = Some(engine.last_loss()?).filter(|loss| loss.is_finite());
            let weights = engine.export(&parameters)?;
            let layer = |name: &String| {
                let moved = values(&weights, name)?.iter().zip(values(&start, name)?);
                let weight_change = Sketch::of(moved.map(|(now, before)| now - before));
                Ok(TracedLayer { name: name.clone(), gradient: None, weight_change })
            };
            let layers = parameters.iter().map(|tensor| layer(&tensor.name)).collect::<Result<_>>()?;
            steps.push(TracedStep { loss, layers });
        }
        // Once rounding has moved two sides' weights apart, their gradients are soon unrelated. At the initial
        // weights, the tenth batch is as sharp a test as the first.
        engine.load(&start)?;
        for (batch, step) in batches().zip(&mut steps) {
            let gradients = engine.gradients(&batch)?;
            for layer in &mut step.layers {
                layer.gradient = Sketch::of(values(&gradients, &layer.name)?.iter().copied());
            }
        }
        engine.load(&start)?;
        if !self.is_first_rank() {
            return Ok(());
        }
        let trace = Trace {
            format: trace::FORMAT,
            initial_weights_sha256: start.weights_sha256(),
            batches_sha256: hex::encode(digest.finalize()),
            steps,
            ..Trace::default()
        };
        files::write_json(&self.job.out.join(trace::TRACE_FILE), &trace)
    }

    /// Times the same steps with and without the other ranks. The engine's state is of no use afterwards.
    pub(super) fn measure_communication(&self, engine: &mut dyn Engine) -> Result<Communication> {
        let began = Instant::now();
        let batch = self.batch(&self.schedule.order(self.job.options.seed, 0), 0);
        let block = (self.clock.timing().timed_steps / (4 * ROUNDS)).clamp(1, MAX_BLOCK_STEPS);
        let mut time = |together: bool, steps: u64| {
            engine.exchange_gradients(together)?;
            self.barrier();
            let since = Instant::now();
            for seed in 0..steps {
                engine.step(&batch, 0.0, seed)?;
                if together {
                    // The loop calls `agree_on_requests` after each step.
                    self.barrier();
                }
            }
            engine.synchronize().map(|()| since.elapsed().as_secs_f64())
        };
        // A step without the exchange is a new graph to compile.
        time(false, 2)?;
        let mut seconds = [0.0; 2];
        for _ in 0..ROUNDS {
            seconds[0] += time(false, block)?;
            seconds[1] += time(true, block)?;
        }
        self.group.sum(&mut seconds);
        let [alone_seconds, together_seconds] = seconds.map(|sum| sum / self.schedule.ranks as f64);
        let measuring_seconds = began.elapsed().as_secs_f64();
        Ok(Communication { steps: ROUNDS * block, alone_seconds, together_seconds, measuring_seconds })
    }
}

fn values<'a>(state: &'a State, name: &str) -> Result<&'a [f32]> {
    let tensor =
        state.0.get(name).ok_or_else(|| Error::failed(format!("the engine did not return {name}")))?;
    Ok(&tensor.values)
}
