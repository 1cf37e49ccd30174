//! The kernels in order, shared among the threads, with buffers that last from step to step.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hpurun_core::Precision;
use rayon::prelude::*;

use super::conv1::{self, Image};
use super::conv2::{self, CHANNELS, SparseGradient};
use super::elementwise::{self, Dropout, Rounding};
use super::pool::{self, PLACES, Pooled};
use super::simd::{LANES, Level, Line, Lines, vectorised};
use super::winograd::{self, Tiles};
use super::{PIECE, fc1};

/// Images whose gradients for the convolutions one thread adds up.
const GROUP: usize = 4;
/// Lines of parameters in both convolutions, which come first in the store.
const CONVOLUTIONS: usize = conv1::PARAMETERS + conv2::WEIGHTS + conv2::DEPTH;

/// The store's flat weights, by layer.
struct Weights<'a> {
    conv1: &'a [Line],
    conv2: &'a [Line],
    conv2_bias: &'a [Line],
    fc1: &'a [Line],
    fc1_bias: &'a [Line],
}

impl<'a> Weights<'a> {
    fn new(flat: &'a [f32]) -> Self {
        let (conv1, rest) = flat.as_chunks().0.split_at(conv1::PARAMETERS);
        let (conv2, rest) = rest.split_at(conv2::WEIGHTS);
        let (conv2_bias, rest) = rest.split_at(conv2::DEPTH);
        let (fc1, rest) = rest.split_at(fc1::WEIGHTS);
        Self { conv1, conv2, conv2_bias, fc1, fc1_bias: &rest[..fc1::WIDTH] }
    }
}

/// One thread's room for one image.
struct Scratch {
    first: Lines,
    /// All zeros between images.
    first_gradient: Lines,
    tiles: Tiles,
    second: Lines,
    second_gradient: SparseGradient,
}

impl Scratch {
    fn new() -> Self {
        Self {
            first: Lines::zeros(conv1::OUTPUT),
            first_gradient: Lines::zeros(conv1::OUTPUT),
            tiles: Tiles::new(),
            second: Lines::zeros(conv2::OUTPUT),
            second_gradient: SparseGradient::new(),
        }
    }

    fn of_thread(all: &[Mutex<Self>]) -> MutexGuard<'_, Self> {
        all[rayon::current_thread_index().unwrap_or(0)].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Everything up to the input of `fc2`.
pub struct Passes {
    level: Level,
    rounding: Rounding,
    scratch: Vec<Mutex<Scratch>>,
    /// Under autocast, the weights as the layers see them.
    rounded: Lines,
    filters: Lines,
    images: Vec<Image>,
    pooled: Vec<[Pooled; PLACES]>,
    hidden: Lines,
    hidden_gradient: Lines,
    /// By place, image and channel.
    pooled_gradient: Lines,
    /// Each piece's part of a sum.
    parts: Lines,
}

impl Passes {
    pub fn new(level: Level, threads: usize, rounding: Rounding) -> Self {
        Self {
            level,
            rounding,
            scratch: (0..threads).map(|_| Mutex::new(Scratch::new())).collect(),
            rounded: Lines::default(),
            filters: Lines::zeros(winograd::FILTERS),
            images: Vec::new(),
            pooled: Vec::new(),
            hidden: Lines::default(),
            hidden_gradient: Lines::default(),
            pooled_gradient: Lines::default(),
            parts: Lines::default(),
        }
    }

    /// Each image's hidden units, after ReLU and dropout.
    pub fn forward(&mut self, weights: &[f32], images: &[f32], dropouts: [Dropout; 2]) -> &[f32] {
        let Self { level, rounding, .. } = *self;
        self.images.clear();
        self.images.extend(images.as_chunks().0);
        vectorised!(level, |_simd| rounding.apply(self.images.as_flattened_mut()));
        if rounding.0 == Precision::Bf16 {
            let rounded = self.rounded.reuse(weights.len() / LANES).as_flattened_mut();
            rounded.par_chunks_mut(PIECE).zip(weights.par_chunks(PIECE)).for_each(|(rounded, exact)| {
                vectorised!(level, |_simd| elementwise::round_into(rounded, exact));
            });
        }
        let weights =
            Weights::new(if self.rounded.is_empty() { weights } else { self.rounded.as_flattened() });
        vectorised!(level, |simd| winograd::transform_filters(simd, weights.conv2, &mut self.filters));

        self.pooled.resize(self.images.len(), [Pooled::EMPTY; PLACES]);
        (&self.images, &mut self.pooled).into_par_iter().enumerate().with_max_len(1).for_each(
            |(row, (image, pooled))| {
                let Scratch { first, tiles, second, .. } = &mut *Scratch::of_thread(&self.scratch);
                vectorised!(level, |simd| conv1::forward(simd, weights.conv1, image, first));
                vectorised!(level, |_simd| rounding.apply(first.as_flattened_mut()));
                vectorised!(level, |simd| tiles.convolve(simd, &self.filters, first, second));
                let dropout = dropouts[0].of_row(row);
                vectorised!(level, |_simd| pool::forward(
                    second,
                    weights.conv2_bias,
                    dropout,
                    rounding,
                    pooled
                ));
            },
        );

        let length = self.images.len() * fc1::WIDTH;
        self.parts.reuse(pool::SIDE * length).par_chunks_mut(length).enumerate().with_max_len(1).for_each(
            |(y, part)| {
                part.fill(Line::default());
                for place in y * pool::SIDE..(y + 1) * pool::SIDE {
                    vectorised!(level, |simd| fc1::forward(simd, place, weights.fc1, &self.pooled, part));
                }
            },
        );
        let hidden = self.hidden.reuse(length);
        hidden.chunks_exact_mut(fc1::WIDTH).for_each(|units| units.copy_from_slice(weights.fc1_bias));
        add_parts(level, hidden, &self.parts);
        for (row, units) in hidden.chunks_exact_mut(fc1::WIDTH).enumerate() {
            vectorised!(level, |_simd| dropouts[1].of_row(row).activate(
                units.as_flattened_mut(),
                0,
                rounding
            ));
        }
        hidden.as_flattened()
    }

    /// Overwrites the gradients of all layers but `fc2`, for the last forward pass.
    pub fn backward(
        &mut self,
        weights: &[f32],
        dropouts: [Dropout; 2],
        hidden_gradient: &[f32],
        gradients: &mut [f32],
    ) {
        let Self { level, rounding, .. } = *self;
        let weights =
            Weights::new(if self.rounded.is_empty() { weights } else { self.rounded.as_flattened() });
        let (convolutions, rest) = gradients.as_chunks_mut().0.split_at_mut(CONVOLUTIONS);
        let (fc1_gradient, rest) = rest.split_at_mut(fc1::WEIGHTS);
        let fc1_bias_gradient = &mut rest[..fc1::WIDTH];

        let changes = self.hidden_gradient.reuse(self.hidden.len()).as_flattened_mut();
        for ((change, unit), gradient) in
            changes.iter_mut().zip(self.hidden.as_flattened()).zip(hidden_gradient)
        {
            *change = if *unit == 0.0 { 0.0 } else { gradient * dropouts[1].scale };
        }
        fc1_bias_gradient.fill(Line::default());
        add_parts(level, fc1_bias_gradient, &self.hidden_gradient);
        rounding.apply(fc1_bias_gradient.as_flattened_mut());

        let rows = self.images.len();
        let by_place = self.pooled_gradient.reuse(PLACES * rows * conv2::DEPTH).as_flattened_mut();
        let places =
            fc1_gradient.par_chunks_mut(fc1::PLACE_WEIGHTS).zip(by_place.par_chunks_mut(rows * CHANNELS));
        places.enumerate().with_max_len(4).for_each(|(place, (of_weights, of_features))| {
            vectorised!(level, |simd| {
                of_features.fill(0.0);
                fc1::backward(
                    simd,
                    place,
                    weights.fc1,
                    &self.pooled,
                    &self.hidden_gradient,
                    of_weights,
                    of_features,
                );
                rounding.apply(of_weights.as_flattened_mut());
                for gradient in of_features.iter_mut() {
                    *gradient *= dropouts[0].scale;
                }
                rounding.apply(of_features);
            });
        });

        let by_place = self.pooled_gradient.as_flattened();
        let parts = self.parts.reuse(rows.div_ceil(GROUP) * CONVOLUTIONS);
        parts.par_chunks_mut(CONVOLUTIONS).enumerate().with_max_len(1).for_each(|(group, part)| {
            let Scratch { first, first_gradient, second_gradient, .. } =
                &mut *Scratch::of_thread(&self.scratch);
            part.fill(Line::default());
            let (of_conv1, of_conv2) = part.split_at_mut(conv1::PARAMETERS);
            for row in group * GROUP..rows.min((group + 1) * GROUP) {
                let image = &self.images[row];
                vectorised!(level, |simd| conv1::forward(simd, weights.conv1, image, first));
                vectorised!(level, |_simd| rounding.apply(first.as_flattened_mut()));
                vectorised!(level, |_simd| for (place, pooled) in self.pooled[row].iter().enumerate() {
                    second_gradient.unpool(
                        place,
                        pooled,
                        &by_place[(place * rows + row) * CHANNELS..][..CHANNELS],
                    );
                });
                vectorised!(level, |simd| second_gradient.backward(
                    simd,
                    weights.conv2,
                    first,
                    first_gradient,
                    of_conv2
                ));
                vectorised!(level, |_simd| rounding.apply(first_gradient.as_flattened_mut()));
                vectorised!(level, |simd| conv1::backward(simd, image, first, first_gradient, of_conv1));
            }
        });
        convolutions.fill(Line::default());
        add_parts(level, convolutions, parts);
        rounding.apply(convolutions.as_flattened_mut());
    }
}

/// Adds the parts to `sum`, in order. Each is as long as it is.
fn add_parts(level: Level, sum: &mut [Line], parts: &[Line]) {
    for part in parts.chunks_exact(sum.len()) {
        vectorised!(level, |_simd| elementwise::add(sum.as_flattened_mut(), part.as_flattened()));
    }
}
