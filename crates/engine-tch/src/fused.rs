//! `cnn` on a CPU, in kernels that do several layers while an image is in the cache. libtorch keeps `fc2` and the loss.
//!
//! Work is cut into pieces of a fixed size, and pieces are added up in order, so the number of threads changes no bit.

// In the kernels, one index over several arrays of a fixed size reads as the formula does.
#![expect(clippy::needless_range_loop)]

mod conv1;
mod conv2;
mod elementwise;
mod fc1;
mod passes;
mod pool;
mod simd;
#[cfg(test)]
mod tests;
mod winograd;

use hpurun_core::{Error, Precision, Result};
use hpurun_train::Batch;
use hpurun_train::model::TensorSpec;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tch::Tensor;

use self::elementwise::{Dropout, Rounding};
use self::passes::Passes;
pub use self::simd::Level;
use self::simd::{LANES, vectorised};
use crate::engine::Learner;
use crate::store::{self, Layout, Store};
use crate::{Torch, autograd};

/// Images that are tested at once. More would only take memory.
const IMAGES_AT_ONCE: usize = 128;
/// Values in one thread's piece of a pass over all parameters.
const PIECE: usize = 1 << 14;

/// Each kernel's vectors run along the innermost dimension.
pub fn layout(spec: &TensorSpec) -> Layout {
    let dimensions = match spec.name.as_str() {
        "conv1.weight" => vec![32, 1, 3, 3],
        "fc1.weight" => vec![128, 64, 11, 11],
        _ => return Layout::channels_last(spec),
    };
    Layout { dimensions, order: vec![2, 3, 1, 0] }
}

pub struct FusedCnn {
    level: Level,
    threads: ThreadPool,
    precision: Precision,
    dropout: bool,
    passes: Passes,
}

impl FusedCnn {
    pub fn new(level: Level, threads: usize, precision: Precision, dropout: bool) -> Result<Self> {
        let passes = Passes::new(level, threads, Rounding(precision));
        let threads = ThreadPoolBuilder::new().num_threads(threads).build().map_err(|error| {
            Error::failed(format!("cannot start {threads} threads: {error}")).fix("lower OMP_NUM_THREADS")
        })?;
        Ok(Self { level, threads, precision, dropout, passes })
    }

    /// The input of `fc2`.
    fn hidden(&mut self, store: &mut Store, images: &[f32], dropouts: [Dropout; 2]) -> Torch<Tensor> {
        let weights = store::in_place(&mut store.weights);
        let hidden = self.threads.install(|| self.passes.forward(weights, images, dropouts));
        Tensor::f_from_slice(hidden)?.f_view([-1, (fc1::WIDTH * LANES) as i64])
    }
}

impl Learner for FusedCnn {
    fn device_name(&self, _: &Store) -> String {
        format!("CPU ({}, threads: {})", self.level.name(), self.threads.current_num_threads())
    }

    fn backward(&mut self, store: &mut Store, batch: &Batch, dropout_seed: u64) -> Torch<Tensor> {
        let dropouts = Dropout::of_layers(self.dropout.then_some(dropout_seed));
        let hidden = autograd::leaf(&self.hidden(store, &batch.images, dropouts)?)?;

        let fc2 = &mut store.parameters[6..];
        let (weight, bias) = (autograd::leaf(&fc2[0].value)?, autograd::leaf(&fc2[1].value)?);
        let loss =
            autograd::weighted_loss(&autograd::linear(&hidden, &weight, &bias, self.precision)?, batch)?;
        let found = Tensor::f_run_backward(&[&loss], &[weight, bias, hidden], false, false)?;
        for (parameter, gradient) in fc2.iter_mut().zip(&found) {
            parameter.gradient.f_copy_(gradient)?;
        }

        let hidden_gradient = store::values(&found[2])?;
        let (weights, gradients) =
            (store::in_place(&mut store.weights), store::in_place(&mut store.gradients));
        self.threads.install(|| self.passes.backward(weights, dropouts, &hidden_gradient, gradients));
        loss.f_detach()
    }

    fn update(&mut self, store: &mut Store, learning_rate: f64) -> Torch<()> {
        let [square_avg, acc_delta] = store.memory.as_mut().expect("cnn is trained by Adadelta");
        let [weights, gradients, square_avg, acc_delta] =
            [&mut store.weights, &mut store.gradients, square_avg, acc_delta]
                .map(|flat| store::in_place(flat).par_chunks_mut(PIECE));
        let (level, rate) = (self.level, learning_rate as f32);
        self.threads.install(|| {
            (weights, gradients, square_avg, acc_delta).into_par_iter().for_each(
                |(weights, gradients, squares, deltas)| {
                    vectorised!(level, |_simd| elementwise::adadelta(
                        weights, gradients, squares, deltas, rate
                    ));
                },
            );
        });
        Ok(())
    }

    fn predict(&mut self, store: &mut Store, batch: &Batch) -> Torch<Vec<f32>> {
        let mut logits = Vec::new();
        for images in batch.images.chunks(IMAGES_AT_ONCE * conv1::IMAGE * conv1::IMAGE) {
            let hidden = self.hidden(store, images, Dropout::of_layers(None))?;
            let (weight, bias) = (&store.named["fc2.weight"], &store.named["fc2.bias"]);
            logits.extend(store::values(&autograd::linear(&hidden, weight, bias, self.precision)?)?);
        }
        Ok(logits)
    }
}
