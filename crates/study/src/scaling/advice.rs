//! The size to use: the fastest of those that are efficient enough and reach the target.

use hpurun_core::counted;
use hpurun_request::Request;
use serde::{Deserialize, Serialize};

use super::{Measure, Point, Sample, Study, THROUGHPUT_MARK};
use crate::{Label, percent};

/// A share of a step that is worth naming as the cause of a loss.
const LARGE_SHARE: f64 = 0.1;
/// Caches can lift an efficiency a little over 100%, but seldom over this.
const TOO_EFFICIENT: f64 = 1.2;
/// Under this, one pause of the machine can decide a speed.
const MIN_TIMED_SECONDS: f64 = 1.0;
/// Under this, a script's wall time is mostly the start of Python and PyTorch.
const MIN_WALL_SECONDS: f64 = 10.0;

/// The end of a study.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub cards: u32,
    pub reasons: Vec<String>,
}

/// A point that has been measured.
#[derive(Clone, Copy)]
struct Measured<'a> {
    point: &'a Point,
    speedup: f64,
    efficiency: f64,
}

/// The size to use, or why the runs cannot tell.
pub(super) fn advise(study: &Study) -> Result<Advice, String> {
    let misleading = [Label::Emulated, Label::MixedHardware, Label::ChangedScript];
    if let Some(label) = study.labels().into_iter().find(|label| misleading.contains(label)) {
        return Err(label.meaning().to_owned());
    }
    let advice = choose(study).ok_or("Two sizes must have been measured.")?;
    let shortest = |seconds: fn(&Sample) -> Option<f64>, least: f64| {
        let samples = study.points.iter().flat_map(|point| &point.samples);
        let (seconds, run) =
            samples.filter_map(|it| Some((seconds(it)?, &it.run))).min_by(|a, b| a.0.total_cmp(&b.0))?;
        (seconds < least).then(|| {
            format!("The runs are too short to measure: {run} was timed for {seconds:.3} s, under {least} s.")
        })
    };
    let too_short = match study.measure {
        Measure::Throughput => shortest(|sample| sample.timed_seconds, MIN_TIMED_SECONDS).map(|why| {
            match study.workload.is_script() {
                true => format!("{why} Raise --steps, or give the script more work."),
                false => format!("{why} Raise --epochs or --max-training-step."),
            }
        }),
        // With the same steps at each size, only the examples in a step would say how much work was done.
        Measure::WallTime if Request::parse(&study.workload.command).is_ok_and(|it| has_step_limit(&it)) => {
            Some(format!(
                "The script's examples per second are unknown. Raise --steps, or have it print {THROUGHPUT_MARK}NUMBER."
            ))
        }
        Measure::WallTime => shortest(|sample| Some(sample.wall_seconds), MIN_WALL_SECONDS)
            .map(|why| format!("{why} Give the script more work, or have it print {THROUGHPUT_MARK}NUMBER.")),
    };
    too_short.map_or(Ok(advice), Err)
}

fn has_step_limit(request: &Request) -> bool {
    matches!(request, Request::Run(run) if run.probe.steps.is_some())
}

fn choose(study: &Study) -> Option<Advice> {
    let measured = |point| Some(Measured { point, speedup: point.speedup?, efficiency: point.efficiency? });
    let sizes: Vec<Measured<'_>> = study.points.iter().filter_map(measured).collect();
    let [base, _, ..] = sizes[..] else { return None };
    let by_target = sizes.iter().any(|size| size.point.seconds_to_target.is_some());
    let cost =
        |size: &Measured<'_>| if by_target { size.point.seconds_to_target } else { Some(-size.speedup) };
    let usable: Vec<_> = sizes.iter().filter_map(|size| Some((*size, cost(size)?))).collect();
    let efficient = usable.iter().filter(|(size, _)| size.efficiency >= study.min_efficiency);
    // If only inefficient sizes reach the target, the smallest of them wastes least.
    let (chosen, _) = *efficient.min_by(|a, b| a.1.total_cmp(&b.1)).or(usable.first())?;

    let mut reasons = Vec::new();
    if chosen.point.cards > base.point.cards {
        reasons.push(format!("{}.", gain(chosen, base)));
    }
    match (study.workload.target_accuracy, chosen.point.seconds_to_target) {
        (Some(target), Some(seconds)) => {
            reasons.push(format!(
                "It reaches {:.2}% accuracy after {seconds:.1} s of training.",
                100.0 * target
            ));
        }
        (Some(_), None) => {
            reasons.push(
                "No size reached the target accuracy, so this advice is based on speed only; raise --epochs."
                    .into(),
            );
        }
        (None, _) => {}
    }
    let mut larger = sizes.iter().filter(|size| size.point.cards > chosen.point.cards);
    reasons.push(match larger.next() {
        Some(&next) => format!("{}, {}.", gain(next, base), objection(study, next, by_target)),
        None => "It is the largest size measured, so more cards may pay too.".into(),
    });
    if sizes.iter().any(|size| size.point.cards > base.point.cards && is_close(study, size, base)) {
        reasons
            .push("The repeats of a size fall on both sides of the efficiency limit; add --repeats.".into());
    }
    if sizes.iter().any(|size| size.efficiency > TOO_EFFICIENT) {
        reasons.push(
            "An efficiency far over 100% suggests that something slowed the smallest size; measure again."
                .into(),
        );
    }
    if study.points.iter().flat_map(|point| &point.samples).any(|sample| sample.has_no_process_group) {
        reasons.push(
            "The script does not use torch.distributed. Unless its ranks share gradients in another way, each trains \
             its own copy of the model, and more cards do not help."
                .into(),
        );
    }
    if study.points.iter().any(|point| study.missing(point) > 0) {
        reasons.push("The study is incomplete.".into());
    }
    reasons.extend(study.labels().into_iter().map(|label| Label::meaning(label).to_owned()));
    Some(Advice { cards: chosen.point.cards, reasons })
}

fn gain(size: Measured<'_>, base: Measured<'_>) -> String {
    let (cards, base) = (size.point.cards, counted(base.point.cards, "card"));
    format!(
        "{cards} cards are {:.2} times as fast as {base}, at {} efficiency",
        size.speedup,
        percent(size.efficiency)
    )
}

fn objection(study: &Study, size: Measured<'_>, by_target: bool) -> String {
    if size.efficiency >= study.min_efficiency {
        return match size.point.seconds_to_target {
            _ if !by_target => "which is no faster".into(),
            Some(seconds) => format!("but need {seconds:.1} s to reach the target"),
            None => "but do not reach the target accuracy".into(),
        };
    }
    let shares = [("communication", size.point.communication_share), ("data", size.point.data_share)];
    let shares = shares.into_iter().filter_map(|(name, share)| Some((name, share?)));
    let largest = shares.filter(|(_, share)| *share >= LARGE_SHARE).max_by(|a, b| a.1.total_cmp(&b.1));
    let cause = largest.map(|(name, share)| format!(": {name} takes {} of a step", percent(share)));
    format!("under the limit of {}{}", percent(study.min_efficiency), cause.unwrap_or_default())
}

/// Whether the slowest and the fastest repeat would be judged differently.
fn is_close(study: &Study, size: &Measured<'_>, base: Measured<'_>) -> bool {
    study.speed(size.point).zip(study.speed(base.point)).is_some_and(|(speed, base_speed)| {
        let limit = study.min_efficiency * base_speed.median * f64::from(size.point.cards)
            / f64::from(base.point.cards);
        speed.min < limit && limit <= speed.max
    })
}
