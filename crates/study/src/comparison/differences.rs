//! How far two traces are apart, step by step and layer by layer. All differences are relative.

use std::fmt;

use hpurun_core::trace::{STEPS, Sketch, Trace, TracedLayer, TracedStep};
use hpurun_core::{Error, Model, Precision, Result};
use serde::{Deserialize, Serialize};

/// A tensor that is nearly nothing beside the whole model's is mostly rounding, so it is held against this
/// share of the whole.
const NEGLIGIBLE: f64 = 1e-3;

/// The most that two right runs may differ by in one step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tolerances {
    pub loss: f64,
    /// Of a layer's gradient at the initial weights.
    pub gradient: f64,
    /// Of a layer's change since the start.
    pub weights: f64,
}

impl Tolerances {
    /// Rounding adds up in the loss and the weights, so their limits rise from the first step to the last.
    /// docs/reference/performance.md has the measurements behind these.
    pub(super) fn at(step: u64, model: Model, precision: Precision, leniency: f64) -> Self {
        let (loss, gradient, weights) = match (precision, model) {
            (Precision::Fp32, Model::Cnn) => ([1e-3, 0.05], 0.05, [0.05, 0.3]),
            (Precision::Fp32, Model::WideResnet) => ([1e-3, 0.05], 0.1, [0.1, 1.4]),
            (Precision::Bf16, Model::Cnn) => ([0.01, 0.2], 0.3, [0.3, 0.75]),
            (Precision::Bf16, Model::WideResnet) => ([0.01, 0.2], 0.8, [0.8, 1.4]),
        };
        // Differences grow fastest at first.
        let along = ((step - 1) as f64 / (STEPS - 1) as f64).sqrt();
        let rising = |[first, last]: [f64; 2]| leniency * (first + along * (last - first));
        Self { loss: rising(loss), gradient: leniency * gradient, weights: rising(weights) }
    }
}

/// One step. A difference is `None` where a side has a value that is not finite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepDifference {
    /// From 1.
    pub step: u64,
    pub losses: [Option<f64>; 2],
    pub loss: Option<f64>,
    /// From the input to the output.
    pub layers: Vec<LayerDifference>,
    /// What is allowed at this step.
    pub tolerances: Tolerances,
    /// Of a script: the difference in how far the whole model has moved, and its tolerance. It shows a wrong learning
    /// rate even where rounding hides the direction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_size: Option<[f64; 2]>,
}

/// One parameter in one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerDifference {
    /// As in a PyTorch state dict.
    pub name: String,
    pub gradient: Option<f64>,
    /// Between the weights' changes since the start.
    pub weights: Option<f64>,
    /// Of a script: this layer's own tolerances for those two, in place of the step's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tolerances: Option<[f64; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    Loss,
    Gradient,
    Weights,
    StepSize,
    InitialWeights,
    /// A layer that only one side has, or trains.
    Use,
}

impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Loss => "loss",
            Self::Gradient => "gradient",
            Self::Weights => "weights",
            Self::StepSize => "size of the update",
            Self::InitialWeights => "initial weights",
            Self::Use => "use",
        })
    }
}

/// The first difference beyond its tolerance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parting {
    /// From 1.
    pub step: u64,
    pub quantity: Quantity,
    /// The parameter, unless only the loss differs.
    pub layer: Option<String>,
    /// `None` for a value that is not finite.
    pub difference: Option<f64>,
    pub tolerance: f64,
}

impl StepDifference {
    /// For the gradient and the weights.
    pub fn tolerances_of(&self, layer: &LayerDifference) -> [f64; 2] {
        layer.tolerances.unwrap_or([self.tolerances.gradient, self.tolerances.weights])
    }

    /// A wrong gradient spoils those computed after it, so layers are searched from the output, as they are
    /// computed.
    pub(super) fn parting(&self) -> Option<Parting> {
        let layers = || self.layers.iter().rev().map(|layer| (layer, self.tolerances_of(layer)));
        let gradients =
            layers().map(|(it, [limit, _])| (Quantity::Gradient, Some(&it.name), it.gradient, limit));
        let changes = layers().map(|(it, [_, limit])| (Quantity::Weights, Some(&it.name), it.weights, limit));
        let size =
            self.step_size.map(|[difference, limit]| (Quantity::StepSize, None, Some(difference), limit));
        let loss = (Quantity::Loss, None, self.loss, self.tolerances.loss);
        let mut all = gradients.chain(changes).chain(size).chain([loss]);
        let (quantity, layer, difference, tolerance) = all.find(|(.., difference, tolerance)| {
            difference.is_none_or(|difference| difference > *tolerance)
        })?;
        Some(Parting { step: self.step, quantity, layer: layer.cloned(), difference, tolerance })
    }
}

pub(super) fn between(
    first: &Trace,
    second: &Trace,
    tolerances: impl Fn(u64) -> Tolerances,
) -> Result<Vec<StepDifference>> {
    let refuse = |what: &str| {
        Err(Error::usage(format!("the two sides cannot be compared: {what}"))
            .fix("record both with the same hpurun, flags and data files"))
    };
    let names = |trace: &Trace| -> Vec<Vec<String>> {
        trace.steps.iter().map(|step| step.layers.iter().map(|layer| layer.name.clone()).collect()).collect()
    };
    if first.initial_weights_sha256 != second.initial_weights_sha256 {
        return refuse("they began with different weights");
    }
    if first.batches_sha256 != second.batches_sha256 {
        return refuse("they were given different batches");
    }
    if names(first) != names(second) {
        return refuse("their steps or layers are not the same");
    }
    Ok(of_steps(first, second, tolerances))
}

/// Of the steps that both have, whose layers must be the same.
pub(super) fn of_steps(
    first: &Trace,
    second: &Trace,
    tolerances: impl Fn(u64) -> Tolerances,
) -> Vec<StepDifference> {
    let difference = |((first, second), step): ((&TracedStep, &TracedStep), u64)| {
        let gradients = of_layers([first, second], |layer| layer.gradient.as_ref());
        let changes = of_layers([first, second], |layer| layer.weight_change.as_ref());
        let layers = first.layers.iter().zip(gradients).zip(changes);
        StepDifference {
            step,
            losses: [first.loss, second.loss],
            loss: first.loss.zip(second.loss).map(|(a, b)| relative((a - b).abs(), a.abs().max(b.abs()))),
            layers: layers
                .map(|((layer, gradient), weights)| LayerDifference {
                    name: layer.name.clone(),
                    gradient,
                    weights,
                    tolerances: None,
                })
                .collect(),
            tolerances: tolerances(step),
            step_size: None,
        }
    };
    first.steps.iter().zip(&second.steps).zip(1..).map(difference).collect()
}

fn of_layers(steps: [&TracedStep; 2], tensor: fn(&TracedLayer) -> Option<&Sketch>) -> Vec<Option<f64>> {
    // The smaller, so that one side's explosion hides nothing.
    let floor = NEGLIGIBLE * whole(steps[0], tensor).min(whole(steps[1], tensor));
    let difference = |(first, second)| {
        let (first, second) = tensor(first).zip(tensor(second))?;
        Some(relative(first.distance(second)?, first.length().max(second.length()).max(floor)))
    };
    steps[0].layers.iter().zip(&steps[1].layers).map(difference).collect()
}

/// The norm of one tensor of all layers together.
pub(super) fn whole(step: &TracedStep, tensor: fn(&TracedLayer) -> Option<&Sketch>) -> f64 {
    step.layers.iter().filter_map(tensor).map(|sketch| sketch.length().powi(2)).sum::<f64>().sqrt()
}

pub(super) fn relative(distance: f64, size: f64) -> f64 {
    if distance == 0.0 { 0.0 } else { distance / size }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three layers for ten steps, each gradient and weight change multiplied by `scale(step, layer)`.
    fn trace(scale: impl Fn(u64, &str) -> [f32; 2]) -> Trace {
        let layer = |step, name: &str| {
            let [gradient, weight_change] =
                scale(step, name).map(|scale| Sketch::of((0..1000).map(|at| scale * (at as f32).cos())));
            TracedLayer { name: name.into(), gradient, weight_change }
        };
        let step = |step| TracedStep {
            loss: Some(2.0),
            layers: ["a", "b", "c"].map(|name| layer(step, name)).into(),
        };
        let steps = (1..=10).map(step).collect();
        Trace {
            format: 1,
            initial_weights_sha256: "w".into(),
            batches_sha256: "b".into(),
            steps,
            ..Trace::default()
        }
    }

    fn parting(other: &Trace, precision: Precision) -> Option<(u64, Quantity, Option<String>)> {
        let steps =
            between(&trace(|_, _| [1.0; 2]), other, |step| Tolerances::at(step, Model::Cnn, precision, 1.0))
                .unwrap();
        steps.iter().find_map(StepDifference::parting).map(|found| (found.step, found.quantity, found.layer))
    }

    #[test]
    fn a_fault_is_named_where_it_begins_and_not_where_it_spreads() {
        let spreading = trace(|step, name| if step >= 4 && name != "c" { [2.0; 2] } else { [1.0; 2] });
        assert_eq!(parting(&spreading, Precision::Fp32), Some((4, Quantity::Gradient, Some("b".into()))));
        let frozen = trace(|_, name| [1.0, if name == "a" { 0.0 } else { 1.0 }]);
        assert_eq!(parting(&frozen, Precision::Bf16), Some((1, Quantity::Weights, Some("a".into()))));
    }

    #[test]
    fn what_bf16_may_round_away_is_a_fault_in_fp32() {
        let rounded = trace(|_, _| [1.12; 2]);
        assert_eq!(parting(&rounded, Precision::Bf16), None);
        assert_eq!(parting(&rounded, Precision::Fp32), Some((1, Quantity::Gradient, Some("c".into()))));
    }

    #[test]
    fn a_value_that_is_not_finite_never_agrees() {
        let broken = trace(|step, name| [if (step, name) == (10, "a") { f32::NAN } else { 1.0 }, 1.0]);
        assert_eq!(parting(&broken, Precision::Bf16), Some((10, Quantity::Gradient, Some("a".into()))));
        let mut lost = trace(|_, _| [1.0; 2]);
        lost.steps[2].loss = None;
        assert_eq!(parting(&lost, Precision::Fp32), Some((3, Quantity::Loss, None)));
    }

    #[test]
    fn sides_that_had_different_work_get_no_verdict() {
        let own = trace(|_, _| [1.0; 2]);
        let others = [
            Trace { batches_sha256: "other".into(), ..own.clone() },
            Trace { initial_weights_sha256: "other".into(), ..own.clone() },
            Trace { steps: own.steps[..9].to_vec(), ..own.clone() },
        ];
        assert!(others.iter().all(|other| {
            between(&own, other, |step| Tolerances::at(step, Model::Cnn, Precision::Fp32, 1.0)).is_err()
        }));
    }
}
