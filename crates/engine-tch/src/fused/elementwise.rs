//! Kernels that treat each value alone: plain loops without branches, for the compiler to vectorise.

use hpurun_core::Precision;

use crate::store::{EPSILON, RHO};

/// Autocast, for kernels that hold everything in fp32. A bf16 unit multiplies rounded operands and adds in fp32, so
/// rounding each layer's operands and results gives its numbers.
#[derive(Clone, Copy)]
pub struct Rounding(pub Precision);

impl Rounding {
    #[inline(always)]
    pub fn apply(self, values: &mut [f32]) {
        if self.0 == Precision::Bf16 {
            for value in values {
                *value = to_bf16(*value);
            }
        }
    }
}

#[inline(always)]
pub fn round_into(rounded: &mut [f32], exact: &[f32]) {
    for (rounded, &exact) in rounded.iter_mut().zip(exact) {
        *rounded = to_bf16(exact);
    }
}

/// The nearest bf16, and the even one of two.
#[inline(always)]
pub fn to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000);
    if value.is_nan() { value } else { rounded }
}

/// One layer's dropout. A mask is a hash of the seed, the image's row and the value's index, so none is stored,
/// and it does not matter which thread draws it.
#[derive(Clone, Copy)]
pub struct Dropout {
    key: u64,
    /// Hashes under this are dropped.
    threshold: u32,
    /// What the other values are multiplied by.
    pub scale: f32,
}

impl Dropout {
    /// Those of the pooled features and of the hidden units. Without a seed they drop nothing.
    pub fn of_layers(seed: Option<u64>) -> [Self; 2] {
        [(0, 0.25), (1, 0.5)].map(|(layer, share)| {
            let share = if seed.is_some() { share } else { 0.0 };
            let threshold = (share * f64::from(u32::MAX)) as u32;
            Self { key: split_mix(seed.unwrap_or(0), layer), threshold, scale: (1.0 / (1.0 - share)) as f32 }
        })
    }

    pub fn of_row(self, row: usize) -> Self {
        Self { key: split_mix(self.key, row as u64), ..self }
    }

    /// MurmurHash3's finaliser, with half of the key before each round.
    #[inline(always)]
    pub fn keeps(self, index: u32) -> bool {
        let hash = index.wrapping_mul(0x9e37_79b9).wrapping_add(self.key as u32);
        let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b) ^ (self.key >> 32) as u32;
        let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        hash ^ hash >> 16 >= self.threshold
    }

    /// ReLU and then dropout, on a layer's results from index `first` on.
    #[inline(always)]
    pub fn activate(self, values: &mut [f32], first: usize, rounding: Rounding) {
        rounding.apply(values);
        for (index, value) in values.iter_mut().enumerate() {
            let dead = (*value <= 0.0) | !self.keeps(first as u32 + index as u32);
            *value = if dead { 0.0 } else { *value * self.scale };
        }
        rounding.apply(values);
    }
}

/// The number at `index` in SplitMix64's sequence.
fn split_mix(seed: u64, index: u64) -> u64 {
    let mixed = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

#[inline(always)]
pub fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

/// A whole update in one pass over memory.
#[inline(always)]
pub fn adadelta(
    weights: &mut [f32],
    gradients: &[f32],
    square_avg: &mut [f32],
    acc_delta: &mut [f32],
    rate: f32,
) {
    for (((weight, &gradient), square_avg), acc_delta) in
        weights.iter_mut().zip(gradients).zip(square_avg).zip(acc_delta)
    {
        *square_avg = running_square(*square_avg, gradient);
        let change = gradient * ((*acc_delta + EPSILON as f32) / (*square_avg + EPSILON as f32)).sqrt();
        *acc_delta = running_square(*acc_delta, change);
        *weight -= rate * change;
    }
}

/// A dead unit's average would decay into subnormal numbers, which many CPUs are slow at. Beside epsilon it is 0.
#[inline(always)]
fn running_square(average: f32, value: f32) -> f32 {
    let average = RHO as f32 * average + (1.0 - RHO) as f32 * value * value;
    if average < 1e-30 { 0.0 } else { average }
}
