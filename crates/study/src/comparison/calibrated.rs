//! Two runs of a user's script, held to tolerances that come from its own model.
//!
//! Each side runs twice: as it is, and with noise of the size of rounding. Both are right, so their distance shows
//! what rounding alone does to each layer at each step. docs/reference/performance.md has the measurements behind the
//! constants.

use hpurun_core::trace::{Trace, TracedStep};
use hpurun_core::{Error, Result};

use super::differences::{
    LayerDifference, Parting, Quantity, StepDifference, Tolerances, of_steps, relative, whole,
};

/// One ReLU that rounding switches can move a layer this far, whether or not the noise happened to switch it.
const LEAST: Tolerances = Tolerances { loss: 1e-3, gradient: 0.05, weights: 0.1 };
const LEAST_STEP_SIZE: f64 = 0.2;
/// Enough for weights that one side stores in bfloat16.
const INITIAL_WEIGHTS: f64 = 0.02;
/// A tolerance is this multiple of the distance between two right runs, but no more than this far above it, since
/// no difference is over 2.
const MULTIPLE: f64 = 10.0;
const MARGIN: f64 = 0.6;
/// Rounding may show a step or two sooner in one run than in another.
const STEPS_AHEAD: usize = 2;
/// If most gradients of the first step are this far apart, the two runs had other data or weights.
const UNRELATED: f64 = 0.9;

/// Refuses a script whose two runs on one device have nothing in common, since any other run would then agree.
pub(super) fn check_repeats(plain: &Trace, noisy: &Trace) -> Result<()> {
    let first = differences(plain, noisy).into_iter().next();
    let is_related = first.is_some_and(|first| median(&first, |layer| layer.gradient) < UNRELATED);
    if is_related && structure(plain, noisy, 1.0).is_none() {
        return Ok(());
    }
    Err(Error::failed("two runs of the script from one seed are unrelated, so there is nothing to compare").fix(
        "remove seeds from the clock, give numpy.random.default_rng() a seed, and read the data in a fixed order",
    ))
}

/// `right_runs` has the plain and the noisy trace of each side. Tolerances are multiplied by `leniency`.
pub(super) fn between(
    [first, second]: [&Trace; 2],
    right_runs: &[[&Trace; 2]],
    leniency: f64,
) -> (Vec<StepDifference>, Option<Parting>) {
    if let Some(parting) = structure(first, second, leniency) {
        return (Vec::new(), Some(parting));
    }
    let noise: Vec<_> = right_runs.iter().map(|[plain, noisy]| differences(plain, noisy)).collect();
    let mut steps = differences(first, second);
    for (index, step) in steps.iter_mut().enumerate() {
        let noise: Vec<_> =
            noise.iter().flat_map(|steps| steps.iter().take(index + 1 + STEPS_AHEAD.min(index))).collect();
        calibrate(step, &noise, leniency);
    }
    let pairs = || first.steps.iter().zip(&second.steps);
    // Rounding can send a token to another expert in one step, but cannot leave a layer out of every step.
    let is_always_left_out =
        |layer: &&String| pairs().all(|(first, second)| one_sided(first, second) == Some(layer));
    let parting = pairs().zip(1..).find_map(|((first, second), number)| {
        // `None` from the first step on in which the two train other layers.
        let by_numbers = steps.get(number as usize - 1).map(StepDifference::parting);
        // A layer that one side leaves out explains all other differences.
        let unused =
            one_sided(first, second).filter(|layer| by_numbers != Some(None) || is_always_left_out(layer));
        unused.map(|layer| used_once(number, layer)).or(by_numbers.flatten())
    });
    (steps, parting)
}

fn calibrate(step: &mut StepDifference, noise: &[&StepDifference], leniency: f64) {
    let allowed = |noise: f64, least: f64| leniency * (MULTIPLE * noise).min(noise + MARGIN).max(least);
    let most =
        |figure: &dyn Fn(&StepDifference) -> f64| noise.iter().map(|step| figure(step)).fold(0.0, f64::max);
    let usual = [most(&|step| median(step, |it| it.gradient)), most(&|step| median(step, |it| it.weights))];
    // The loss is one number, which may be close by chance, so it also gets a share of what the gradients show.
    let loss = most(&|step| step.loss.unwrap_or(0.0)).max(usual[0] / 20.0);
    step.tolerances = Tolerances {
        loss: allowed(loss, LEAST.loss),
        gradient: allowed(usual[0], LEAST.gradient),
        weights: allowed(usual[1], LEAST.weights),
    };
    let size = most(&|step| step.step_size.map_or(0.0, |[difference, _]| difference));
    step.step_size =
        step.step_size.map(|[difference, _]| [difference, leniency * (2.0 * size + LEAST_STEP_SIZE)]);
    for (index, layer) in step.layers.iter_mut().enumerate() {
        let own = |pick: fn(&LayerDifference) -> Option<f64>| {
            let is_same = |it: &&LayerDifference| it.name == layer.name;
            let of_layer = |step: &StepDifference| {
                pick(step.layers.get(index).filter(is_same).or_else(|| step.layers.iter().find(is_same))?)
            };
            most(&|step| of_layer(step).unwrap_or(0.0))
        };
        let (gradient, weights) = (own(|it| it.gradient).max(usual[0]), own(|it| it.weights).max(usual[1]));
        layer.tolerances = Some([allowed(gradient, LEAST.gradient), allowed(weights, LEAST.weights)]);
    }
}

/// Up to the first step in which the two train other layers.
fn differences(first: &Trace, second: &Trace) -> Vec<StepDifference> {
    let names = |step: &TracedStep| step.layers.iter().map(|layer| layer.name.clone()).collect::<Vec<_>>();
    let pairs = || first.steps.iter().zip(&second.steps);
    let mut steps = of_steps(first, second, |_| LEAST);
    steps.truncate(pairs().take_while(|(first, second)| names(first) == names(second)).count());
    // A loss that passes through zero has no size of its own there.
    let largest_loss = steps.iter().flat_map(|step| step.losses).flatten().map(f64::abs).fold(0.0, f64::max);
    for (step, (first, second)) in steps.iter_mut().zip(pairs()) {
        // The probe cannot know every loss. One that is not finite shows in the gradients.
        let [a, b] = step.losses;
        step.loss =
            Some(a.zip(b).map_or(0.0, |(a, b)| {
                relative((a - b).abs(), a.abs().max(b.abs()).max(largest_loss / 10.0))
            }));
        let [a, b] = [first, second].map(|step| whole(step, |layer| layer.weight_change.as_ref()));
        step.step_size = Some([relative((a - b).abs(), a.max(b)), LEAST_STEP_SIZE]);
    }
    steps
}

fn median(step: &StepDifference, pick: fn(&LayerDifference) -> Option<f64>) -> f64 {
    let mut all: Vec<_> =
        step.layers.iter().filter_map(pick).filter(|difference| *difference > 0.0).collect();
    all.sort_by(f64::total_cmp);
    all.get(all.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}

/// The first layer that one side lacks, or begins with other weights.
fn structure(first: &Trace, second: &Trace, leniency: f64) -> Option<Parting> {
    let tolerance = leniency * INITIAL_WEIGHTS;
    let search = |own: &Trace, other: &Trace| {
        own.initial_weights.iter().find_map(|(name, own)| {
            let Some((_, other)) = other.initial_weights.iter().find(|(other, _)| other == name) else {
                return Some(used_once(1, name));
            };
            let distance = own.as_ref().zip(other.as_ref());
            let difference =
                distance.and_then(|(a, b)| Some(relative(a.distance(b)?, a.length().max(b.length()))));
            let (quantity, layer) = (Quantity::InitialWeights, Some(name.clone()));
            difference.is_none_or(|it| it > tolerance).then_some(Parting {
                step: 1,
                quantity,
                layer,
                difference,
                tolerance,
            })
        })
    };
    // The larger model has the layer that is missing, and that changes the random weights of those after it.
    let mut sides = [first, second];
    sides.sort_by_key(|side| std::cmp::Reverse(side.initial_weights.len()));
    search(sides[0], sides[1]).or_else(|| search(sides[1], sides[0]))
}

/// A layer that has a gradient on one side only.
fn one_sided<'a>(first: &'a TracedStep, second: &'a TracedStep) -> Option<&'a String> {
    let search = |own: &'a TracedStep, other: &TracedStep| {
        // A gradient that is nothing but rounding may be exactly zero on another device.
        let least = 1e-3 * whole(own, |layer| layer.gradient.as_ref());
        let is_left_out =
            |name: &String, size: f64| match other.layers.iter().find(|layer| layer.name == *name) {
                Some(layer) => size > least && layer.gradient.as_ref().is_some_and(|it| it.length() == 0.0),
                None => true,
            };
        own.layers.iter().find(|it| is_left_out(&it.name, it.gradient.as_ref().map_or(0.0, |it| it.length())))
    };
    search(first, second).or_else(|| search(second, first)).map(|layer| &layer.name)
}

fn used_once(step: u64, layer: &str) -> Parting {
    Parting {
        step,
        quantity: Quantity::Use,
        layer: Some(layer.to_owned()),
        difference: Some(1.0),
        tolerance: 0.0,
    }
}
