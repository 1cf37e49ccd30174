//! A scaling study.

use hpurun_core::record::Status;
use hpurun_core::{Scaling, counted};
use hpurun_study::percent;
use hpurun_study::scaling::{Measure, Point, Spread, Study, THROUGHPUT_MARK};

use crate::layout::{Block, Section, TableOf, labelled, listed, shell_command};
use crate::plot::{Line, Plot};
use crate::units::{self, figure, seconds};

pub fn section(folder: &str, study: &Study) -> Section {
    let facts = vec![
        ("status", units::status(study.status)),
        ("each run", format!("hpurun {}", shell_command(&study.workload.command))),
        (
            "scaling",
            format!("{}, {} for each number of cards", study.workload.scaling, counted(study.repeats, "run")),
        ),
    ];
    let mut blocks = vec![Block::Facts(facts), speed_table(study), cost_table(study)];
    if study.measure == Measure::WallTime {
        blocks.push(Block::Note(format!(
            "Speed-ups use wall time, which includes start-up, since the script's examples per second are unknown. To \
             exclude it, have rank 0 print {THROUGHPUT_MARK}NUMBER."
        )));
    } else if study.points.iter().filter(|point| point.examples_per_step.is_some()).count() > 1 {
        blocks.push(Block::Note(String::from(match study.observed_scaling() {
            Some(Scaling::Weak) => {
                "The script keeps each card's batch the same, so more cards make a larger global batch."
            }
            Some(Scaling::Strong) => {
                "The script keeps its global batch the same, and divides it among the cards."
            }
            None => "The script keeps neither each card's batch nor the global batch the same.",
        })));
    }
    for point in &study.points {
        blocks.extend(point.failure.iter().map(|failure| {
            Block::Conclusion {
                headline: format!("{} failed", counted(point.cards, "card")),
                reasons: [failure.message.clone()]
                    .into_iter()
                    .chain(failure.fix.iter().map(|fix| format!("fix: {fix}")))
                    .collect(),
                is_bad: true,
            }
        }));
    }
    let bar = |point: &Point| {
        Some((
            labelled(counted(point.cards, "card"), &point.labels),
            point.data_share?,
            point.communication_share,
        ))
    };
    blocks.extend([
        Block::Plots(plots(study)),
        Block::Breakdown(study.points.iter().filter_map(bar).collect()),
        conclusion(study),
    ]);
    Section { kind: "Scaling study", name: folder.to_owned(), labels: study.labels(), blocks }
}

fn speed_table(study: &Study) -> Block {
    let range = |point: &Point, spread: Option<Spread>| {
        spread
            .filter(|_| point.samples.len() > 1)
            .map(|spread| format!("{} to {}", figure(spread.min), figure(spread.max)))
    };
    let table = TableOf::new("Speed", &study.points)
        .number("cards", |point| Some(point.cards.to_string()))
        .number("runs", |point| Some(point.samples.len().to_string()));
    let table = match study.measure {
        Measure::Throughput => table
            .number(if study.workload.is_script() { "examples/s" } else { "images/s" }, |point| {
                Some(figure(point.images_per_second?.median))
            })
            .number("range", |point| range(point, point.images_per_second)),
        Measure::WallTime => table
            .number("seconds", |point| Some(figure(point.wall_seconds?.median)))
            .number("range", |point| range(point, point.wall_seconds)),
    };
    table
        .number("examples/step", |point| Some(format!("{:.0}", point.examples_per_step?)))
        .number("speed-up", |point| Some(format!("{:.2}", point.speedup?)))
        .number("efficiency", |point| point.efficiency.map(percent))
        .number("data", |point| point.data_share.map(percent))
        .number("communication", |point| point.communication_share.map(percent))
        .text("labels", |point| listed(&point.labels))
        .block()
}

fn cost_table(study: &Study) -> Block {
    let target = study.workload.target_accuracy;
    TableOf::new("Cost of one run", &study.points)
        .number("cards", |point| Some(point.cards.to_string()))
        .number("wall time", |point| Some(seconds(point.wall_seconds?.median)))
        .number("warm-up", |point| point.warmup_seconds.map(seconds))
        .number("accuracy", |point| point.accuracy.map(units::accuracy))
        .number(&format!("time to {}", target.map(units::accuracy).unwrap_or_default()), |point| {
            target
                .and(point.samples.first())
                .map(|_| point.seconds_to_target.map_or("not reached".into(), seconds))
        })
        .number("card-hours", |point| point.card_hours.map(figure))
        .text("hardware", |point| Some(point.hardware().join(", ")).filter(|names| !names.is_empty()))
        .text("labels", |point| listed(&point.labels))
        .block()
}

fn plots(study: &Study) -> Vec<Plot> {
    let Some(base) = study.points.iter().find(|point| point.speedup.is_some()) else { return Vec::new() };
    let line = |name: String, height: &dyn Fn(&Point) -> Option<f64>| {
        Line::new(name, study.points.iter().filter_map(|point| Some((point.cards.into(), height(point)?))))
    };
    let plot =
        |title, y_axis, measured: &dyn Fn(&Point) -> Option<f64>, ideal: &dyn Fn(&Point) -> Option<f64>| {
            let ideal = Line { is_guide: true, ..line("ideal".into(), ideal) };
            let lines = vec![line(labelled("measured", &study.labels()), measured), ideal];
            Plot { title, x_axis: "cards", y_axis, from_zero: true, lines }
        };
    vec![
        plot("Speed-up", "times", &|point| point.speedup, &|point| {
            Some(f64::from(point.cards) / f64::from(base.cards))
        }),
        plot("Efficiency", "%", &|point| Some(100.0 * point.efficiency?), &|_| Some(100.0)),
    ]
}

fn conclusion(study: &Study) -> Block {
    let meanings = study.labels().into_iter().map(|label| label.meaning().to_owned());
    let other_labels = meanings.filter(|meaning| Some(meaning) != study.no_advice.as_ref());
    let (headline, reasons) = match &study.advice {
        Some(advice) => (format!("Use {}.", counted(advice.cards, "card")), advice.reasons.clone()),
        None => (
            "Cannot recommend a number of cards.".into(),
            study.no_advice.iter().cloned().chain(other_labels).collect(),
        ),
    };
    Block::Conclusion { headline, reasons, is_bad: study.advice.is_none() && study.status == Status::Failed }
}
