//! `trace.json`: a run's first steps, layer by layer, for `hpurun compare`.

use serde::{Deserialize, Serialize};

/// The trace's version. It changes with anything that changes a [`Sketch`].
pub const FORMAT: u32 = 1;
/// The trace's name in a run folder.
pub const TRACE_FILE: &str = "trace.json";
/// How many steps are traced. After these, rounding alone parts any two runs.
pub const STEPS: u64 = 10;
/// A prime, so that no row or channel of a tensor falls into one sum.
const SUMS: usize = 251;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub format: u32,
    /// Of a built-in model: the digest of the weights before the first step.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub initial_weights_sha256: String,
    /// Of a built-in model: the digest of the traced steps' images and labels.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub batches_sha256: String,
    /// Of a script: each parameter before its first step. Two machines may round these differently.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub initial_weights: Vec<(String, Option<Sketch>)>,
    /// Of a script: the kinds of device that its parameters were on, as PyTorch names them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    pub steps: Vec<TracedStep>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracedStep {
    /// `None` if it is unknown or not finite.
    pub loss: Option<f64>,
    /// Each parameter, from the input to the output.
    pub layers: Vec<TracedLayer>,
}

/// One parameter in one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracedLayer {
    /// As in a PyTorch state dict.
    pub name: String,
    /// Its gradient for this step's batch; for a built-in model, at the initial weights. `None` if any of it is not
    /// finite.
    pub gradient: Option<Sketch>,
    /// How far it has moved since before the first step. `None` if any of it is not finite.
    pub weight_change: Option<Sketch>,
}

/// A tensor folded into a few sums with fixed, random signs (a count sketch). Every element counts, and
/// distances between sketches are those between the tensors to within about a tenth.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sketch(Vec<f32>);

impl Sketch {
    /// `None` if a value is not finite.
    pub fn of(values: impl ExactSizeIterator<Item = f32>) -> Option<Self> {
        let mut sums = vec![0.0; SUMS.min(values.len())];
        for (index, value) in values.enumerate() {
            sums[index % SUMS] += f64::from(if is_negated(index as u64) { -value } else { value });
        }
        let sums: Vec<_> = sums.into_iter().map(|sum: f64| sum as f32).collect();
        sums.iter().all(|sum| sum.is_finite()).then_some(Self(sums))
    }

    pub fn length(&self) -> f64 {
        self.0.iter().map(|&sum| f64::from(sum).powi(2)).sum::<f64>().sqrt()
    }

    /// The Euclidean distance, unless the two are of tensors with different sizes.
    pub fn distance(&self, other: &Self) -> Option<f64> {
        let squares =
            self.0.iter().zip(&other.0).map(|(&own, &other)| (f64::from(own) - f64::from(other)).powi(2));
        (self.0.len() == other.0.len()).then(|| squares.sum::<f64>().sqrt())
    }
}

/// One bit of SplitMix64.
fn is_negated(index: u64) -> bool {
    let mut word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb) >> 63 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn distance(length: usize, change: impl Fn(usize) -> f32) -> f64 {
        let sketch =
            |share: f32| Sketch::of((0..length).map(|at| (at as f32).sin() + share * change(at))).unwrap();
        sketch(0.0).distance(&sketch(1.0)).unwrap()
    }

    #[test]
    fn distances_survive_the_folding() {
        for length in [10, 251, 288, 18_432, 991_232] {
            let shifted = distance(length, |_| 0.01) / (0.01 * (length as f64).sqrt());
            assert!((0.88..1.12).contains(&shifted), "{length}: {shifted}");
            let one_element = distance(length, |at| f32::from(u8::from(at == length - 3)));
            assert!((one_element - 1.0).abs() < 1e-4, "{length}: {one_element}");
        }
    }

    #[test]
    fn a_value_that_is_not_finite_leaves_no_sketch() {
        for bad in [f32::NAN, f32::INFINITY] {
            assert_eq!(Sketch::of([1.0, bad].into_iter()), None);
        }
    }
}
