//! Two devices side by side: the code, then the numbers, then the verdict.

use hpurun_core::counted;
use hpurun_core::engine::{Excerpt, TOPICS};
use hpurun_core::record::{Status, Training};
use hpurun_study::Label;
use hpurun_study::comparison::{
    Comparison, LayerDifference, Measurement, Parting, Quantity, Side, StepDifference, Verdict,
};

use crate::layout::{Block, NONE, Section, TableOf, labelled, shell_command};
use crate::plot::learning_curves;
use crate::units::{self, bytes, figure, seconds};

type Pick = fn(&LayerDifference) -> Option<f64>;
type Figure = fn(&Measurement, &Training) -> Option<String>;

/// "cpu (cpu)" would say nothing.
pub fn name(side: &Side) -> String {
    labelled(
        side.target,
        &side.labels().iter().copied().filter(|&label| label != Label::Cpu).collect::<Vec<_>>(),
    )
}

pub fn section(folder: &str, comparison: &Comparison) -> Section {
    let sides = &comparison.sides;
    let labels = Label::distinct(sides.iter().flat_map(Side::labels));
    let mut facts = vec![("sides", format!("{} and {}", name(&sides[0]), name(&sides[1])))];
    let scripts = ["first runs", "second runs"].into_iter().zip(sides);
    facts.extend(
        scripts.filter_map(|(label, side)| Some((label, shell_command(&side.script.as_ref()?.command)))),
    );
    let has_code = sides.iter().any(|side| !side.code.excerpts.is_empty());
    let is_built_in =
        has_code || sides.iter().any(|side| side.measurement.is_some() && side.script.is_none());
    if is_built_in {
        facts.push(("each run", format!("hpurun train --no-dropout {}", shell_command(&comparison.flags))));
    }
    let curves = sides.iter().filter_map(|side| Some((name(side), &side.measurement.as_ref()?.metrics)));
    let mut blocks = vec![Block::Facts(facts)];
    blocks.extend(code(sides));
    blocks.extend([steps(comparison), layers(&comparison.steps)]);
    blocks.extend(is_built_in.then(|| results(sides)));
    blocks.extend([Block::Plots(learning_curves(&curves.collect::<Vec<_>>())), verdict(comparison)]);
    Section { kind: "Comparison", name: folder.to_owned(), labels, blocks }
}

fn code(sides: &[Side; 2]) -> Vec<Block> {
    let listing = |excerpts: Vec<&Excerpt>| {
        let mut parts = Vec::new();
        for of_one_file in excerpts.chunk_by(|a, b| a.file == b.file) {
            let file = &of_one_file[0].file;
            let texts: Vec<_> = of_one_file.iter().map(|excerpt| excerpt.text.as_str()).collect();
            parts.push(format!(
                "{} {file}\n{}",
                if file.ends_with(".rs") { "//" } else { "#" },
                texts.join("\n\n")
            ));
        }
        parts.join("\n\n")
    };
    let is_shared = |excerpt: &&Excerpt| sides.iter().all(|side| side.code.excerpts.contains(excerpt));
    let mut blocks = Vec::new();
    for topic in TOPICS {
        let [first, second] = sides.each_ref().map(|side| {
            side.code
                .excerpts
                .iter()
                .filter(|excerpt| excerpt.topic == topic)
                .partition::<Vec<_>, _>(is_shared)
        });
        if !first.0.is_empty() {
            blocks.push(Block::Code {
                title: format!("{topic}: in common"),
                columns: vec![("both".into(), listing(first.0))],
            });
        }
        if !(first.1.is_empty() && second.1.is_empty()) {
            let columns = vec![
                (sides[0].target.to_string(), listing(first.1)),
                (sides[1].target.to_string(), listing(second.1)),
            ];
            blocks.push(Block::Code { title: topic.to_owned(), columns });
        }
    }
    let mut variables: Vec<_> = sides[0].code.variables.iter().collect();
    variables.extend(
        sides[1].code.variables.iter().filter(|variable| !sides[0].code.variables.contains(variable)),
    );
    let mut table =
        TableOf::new("Variables", &variables).text("name", |variable| Some(variable.name.clone()));
    for side in sides {
        let mark = |has| Some(if has { "yes" } else { NONE }.to_owned());
        table = table.text(&side.target.to_string(), |variable| mark(side.code.variables.contains(variable)));
    }
    blocks.push(table.text("purpose", |variable| Some(variable.purpose.clone())).block());
    blocks
}

fn difference(difference: Option<f64>) -> String {
    match difference {
        None => "not finite".into(),
        Some(0.0) => "0".into(),
        Some(difference @ 1e-3..) => format!("{difference:.3}"),
        Some(difference) => format!("{difference:.1e}"),
    }
}

/// One that is not finite is the worst.
fn worst(differences: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    differences.collect::<Option<Vec<_>>>().map(|all| all.into_iter().fold(0.0, f64::max))
}

fn steps(comparison: &Comparison) -> Block {
    let mut table = TableOf::new(
        "By step: relative differences of the loss and the worst layer, with their tolerances",
        &comparison.steps,
    )
    .number("step", |step| Some(step.step.to_string()));
    for (index, side) in comparison.sides.iter().enumerate() {
        let loss = |step: &StepDifference| {
            step.losses[index]
                .map_or(if step.loss.is_some() { "unknown" } else { "not finite" }.into(), |loss| {
                    format!("{loss:.6}")
                })
        };
        table = table.number(&name(side), |step| Some(loss(step)));
    }
    let against = |found, allowed: f64| Some(format!("{} of {allowed:.3}", difference(found)));
    // Each layer of a script has its own tolerance, so the worst is the one that is closest to it.
    let of = |step: &StepDifference, pick: Pick, quantity: usize| {
        let layers = step.layers.iter().map(|layer| (pick(layer), step.tolerances_of(layer)[quantity]));
        let share =
            |(found, allowed): &(Option<f64>, f64)| found.map_or(f64::INFINITY, |it| it / allowed.max(1e-30));
        layers
            .max_by(|a, b| share(a).total_cmp(&share(b)))
            .and_then(|(found, allowed)| against(found, allowed))
    };
    table
        .number("loss", |step| against(step.loss, step.tolerances.loss))
        .number("gradient", |step| of(step, |layer| layer.gradient, 0))
        .number("weights", |step| of(step, |layer| layer.weights, 1))
        .block()
}

fn layers(steps: &[StepDifference]) -> Block {
    let first = steps.first().map_or(&[][..], |step| &step.layers);
    let of = |own: &LayerDifference, pick: Pick| {
        let all = steps.iter().flat_map(|step| &step.layers).filter(|layer| layer.name == own.name);
        Some(difference(worst(all.map(pick))))
    };
    TableOf::new("By layer: relative differences", first)
        .text("layer", |layer| Some(layer.name.clone()))
        .number("gradient, step 1", |layer| Some(difference(layer.gradient)))
        .number("gradient, worst", |layer| of(layer, |layer| layer.gradient))
        .number("weights, worst", |layer| of(layer, |layer| layer.weights))
        .block()
}

fn results(sides: &[Side; 2]) -> Block {
    let figures: [(&str, Figure); 10] = [
        ("device", |_, training| training.device_name.clone()),
        ("PyTorch", |_, training| training.torch_version.clone()),
        ("mode", |run, training| Some(format!("{}, {}", run.result.mode?, training.precision))),
        ("started", |run, _| Some(run.result.started_at.clone())),
        ("steps", |_, training| Some(training.steps.to_string())),
        ("accuracy", |_, training| hpurun_study::accuracy(training).map(units::accuracy)),
        ("images/s", |run, training| Some(labelled(figure(training.images_per_second?), &run.labels))),
        ("wall time", |run, _| Some(seconds(run.result.wall_seconds))),
        ("host memory", |run, _| Some(bytes(run.result.ranks.first()?.peak_memory_bytes))),
        ("card memory", |_, training| training.device_peak_bytes.map(bytes)),
    ];
    let mut table = TableOf::new("The whole run", &figures).text("", |(name, _)| Some((*name).to_owned()));
    for side in sides {
        table = table.text(&name(side), |(_, figure)| match &side.measurement {
            Some(run) => figure(run, run.result.training.as_ref()?),
            None => Some("not measured".into()),
        });
    }
    table.block()
}

fn verdict(comparison: &Comparison) -> Block {
    let headline = match (&comparison.parting, comparison.verdict) {
        (Some(Parting { step, quantity: Quantity::Use, layer: Some(layer), .. }), _) => {
            format!("The sides DIFFER, first at step {step}: only one of them trains {layer}.")
        }
        (Some(Parting { step, quantity, layer, difference: found, tolerance }), _) => {
            let layer = layer.as_ref().map(|layer| format!(" of {layer}")).unwrap_or_default();
            let by = found.map_or("a value is not finite".into(), |found| {
                format!("the difference is {}, and the tolerance is {}", figure(found), figure(*tolerance))
            });
            format!("The sides DIFFER, first at step {step} in the {quantity}{layer}: {by}.")
        }
        (None, _) if comparison.is_empty() => "FAILED: nothing was measured here.".into(),
        (None, Verdict::NotMeasured) => "No verdict: a side was not measured.".into(),
        (None, _) => format!("The sides agree over the first {}.", counted(comparison.steps.len(), "step")),
    };
    let mut reasons = Vec::new();
    for side in &comparison.sides {
        let target = side.target;
        reasons.extend(side.recorded_in.iter().map(|file| format!("{target} is the recording in {file}.")));
        if let Some(why) = &side.not_measured {
            let fix = why.fix.as_ref().map(|fix| format!("; {fix}")).unwrap_or_default();
            reasons.push(format!("{target} was not measured: {why}{fix}."));
        }
        if let Some(failure) = side.measurement.as_ref().and_then(|run| run.result.failure.as_ref()) {
            reasons.push(format!("{target} failed after the compared steps: {}.", failure.error));
        }
    }
    if comparison.emulated {
        reasons.push(
            "The HPU was EMULATED on the CPU: this shows the code path, not a Gaudi's rounding or speed."
                .into(),
        );
    }
    Block::Conclusion { headline, reasons, is_bad: comparison.status == Status::Failed }
}
