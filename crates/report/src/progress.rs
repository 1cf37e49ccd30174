//! What the probe learned of a script.

use hpurun_core::counted;
use hpurun_core::progress::{BridgeCounts, ExampleSource, Profile, Progress, SlowRank};
use hpurun_study::{Label, percent};

use crate::layout::{Block, TableOf, labelled};
use crate::units::{bytes, figure, seconds};

pub fn slow_rank(SlowRank { rank, node, extra_seconds }: &SlowRank) -> String {
    let extra = figure(1000.0 * extra_seconds);
    format!(
        "rank {rank} on {node} was the slowest in nearly every step, by {extra} ms, and the others waited for it"
    )
}

pub fn facts(progress: &Progress, labels: &[Label]) -> Vec<(&'static str, Option<String>)> {
    let Some(steps) = progress.steps else { return Vec::new() };
    let limit = if progress.stopped_at_step_limit { ", and then --steps ended the script" } else { "" };
    let speeds = [(progress.examples_per_second, "examples/s"), (progress.steps_per_second, "steps/s")];
    let speeds: Vec<_> =
        speeds.iter().filter_map(|(speed, unit)| Some(format!("{} {unit}", figure((*speed)?)))).collect();
    let batch = progress.examples_per_step.zip(progress.examples_from).map(|(examples, source)| {
        let source = match source {
            ExampleSource::Loader => "the loader",
            ExampleSource::ModelInput => "the model's input",
        };
        format!("{} on all ranks, counted from {source}", counted(examples, "example"))
    });
    vec![
        ("trained", Some(format!("{}{limit}", counted(steps, "step")))),
        ("each step", batch),
        ("speed", (!speeds.is_empty()).then(|| labelled(speeds.join(", "), labels))),
        ("warm-up", progress.rank_progress.first().map(|rank| seconds(rank.warmup_seconds))),
        ("step time", progress.data_share.map(|share| format!("data {}", percent(share)))),
        ("device memory", progress.device_peak_bytes.map(|peak| bytes(peak) + " at peak")),
        ("slowest rank", progress.slowest_rank.as_ref().map(slow_rank)),
    ]
}

pub fn profile(Profile { file, steps, operators, bridge }: &Profile) -> Vec<Block> {
    let has_device = operators.iter().any(|operator| operator.device_seconds > 0.0);
    let per_step = |seconds: f64| figure(1000.0 * seconds / *steps as f64);
    let table = TableOf::new(format!("Top operators of rank 0, over {}", counted(steps, "step")), operators)
        .text("operator", |operator| Some(operator.name.clone()))
        .number("calls", |operator| Some(operator.calls.to_string()))
        .number("host ms per step", |operator| Some(per_step(operator.cpu_seconds)))
        .number("card ms per step", |operator| has_device.then(|| per_step(operator.device_seconds)));
    let mut blocks = vec![
        table.block(),
        Block::Note(format!("The trace is {file} in the run folder; open it in Perfetto.")),
    ];
    if let Some(BridgeCounts { compilations, cpu_fallbacks, cpu_fallback_operators }) = bridge {
        let operators: Vec<_> =
            cpu_fallback_operators.iter().map(|(name, count)| format!("; {name}: {count}")).collect();
        blocks.push(Block::Facts(vec![
            ("graph compilations", compilations.to_string()),
            ("CPU fallbacks", format!("{cpu_fallbacks}{}", operators.concat())),
        ]));
    }
    blocks
}
