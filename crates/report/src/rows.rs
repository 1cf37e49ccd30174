//! CSV: one table for all kinds of subject, with the columns that any of its rows has.

use hpurun_core::record::RunRecord;
use hpurun_core::{Error, Result};
use hpurun_study::Label;
use hpurun_study::comparison::{Comparison, Side, StepDifference};
use hpurun_study::scaling::{Point, Study};
use serde_json::{Value, json};

use crate::layout::listed;
use crate::usage::{NodeUse, Usage};
use crate::{Content, Run, Subject};

pub fn csv(subjects: &[Subject]) -> Result<String> {
    let mut rows = Vec::new();
    for Subject { folder, content, .. } in subjects {
        match content {
            Content::Run(run) => rows.push(of_run(folder, run)),
            Content::Study(study) => {
                rows.extend(study.points.iter().map(|point| of_point(folder, study, point)))
            }
            Content::Comparison(comparison) => {
                rows.extend(comparison.sides.iter().map(|side| of_side(folder, comparison, side)));
                rows.extend(comparison.steps.iter().flat_map(|step| of_step(folder, comparison, step)));
            }
        }
    }
    let mut columns = Vec::new();
    for name in rows.iter().filter_map(Value::as_object).flat_map(|row| row.keys()) {
        if !columns.contains(&name) {
            columns.push(name);
        }
    }
    let mut text = Vec::new();
    let mut write = || {
        let mut writer = csv::Writer::from_writer(&mut text);
        writer.write_record(&columns)?;
        rows.iter().try_for_each(|row| writer.write_record(columns.iter().map(|&name| cell(&row[name]))))?;
        csv::Result::Ok(writer.flush()?)
    };
    write().map_err(|error| Error::failed(error.to_string()))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// A spreadsheet runs text that begins like a formula, unless an apostrophe comes first.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{text}"),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn of_run(folder: &str, run: &Run) -> Value {
    let (record, training, usage) = (run.result.as_ref(), run.training(), run.usage.as_ref());
    let total = |figure: fn(&NodeUse) -> f64| usage.map(|usage| usage.nodes.iter().map(figure).sum::<f64>());
    json!({
        "kind": "run",
        "folder": folder,
        "status": run.status(),
        "labels": listed(&run.labels),
        "device": record.and_then(|record| record.device),
        "ranks": record.map(|record| record.world_size),
        "wall_seconds": record.map(|record| record.wall_seconds),
        "time_limit_seconds": record.and_then(|record| record.time_limit_seconds),
        "time_share": run.time_share(),
        "card_hours": usage.and_then(|usage| usage.card_hours),
        "images_per_second": training.and_then(|training| training.images_per_second),
        "examples_per_second": record.and_then(RunRecord::examples_per_second),
        "accuracy": run.accuracy(),
        "model": training.map(|training| training.model),
        "precision": training.map(|training| training.precision),
        "steps": record.and_then(RunRecord::steps).or(run.metrics.steps.last().map(|step| step.step)),
        "last_loss": run.metrics.steps.last().and_then(|step| step.loss),
        "cpus_used": total(|node| node.cpus_used),
        "cpus_available": total(|node| node.cpus_available),
        "memory_bytes": total(|node| node.memory_bytes as f64).map(|bytes| bytes as u64),
        "memory_limit_bytes": usage.and_then(Usage::memory_limit_bytes),
        "cards_busy_share": usage.and_then(|usage| usage.cards_busy_share),
        "notes": run.notes.join(" "),
    })
}

fn of_point(folder: &str, study: &Study, point: &Point) -> Value {
    json!({
        "kind": "size",
        "folder": folder,
        "status": study.status,
        "labels": listed(&point.labels),
        "device": point.device,
        "ranks": point.cards,
        "wall_seconds": point.wall_seconds.map(|spread| spread.median),
        "card_hours": point.card_hours,
        "images_per_second": point.images_per_second.map(|spread| spread.median),
        "accuracy": point.accuracy,
        "scaling": study.workload.scaling,
        "runs": point.samples.len(),
        "images_per_second_min": point.images_per_second.map(|spread| spread.min),
        "images_per_second_max": point.images_per_second.map(|spread| spread.max),
        "speedup": point.speedup,
        "efficiency": point.efficiency,
        "warmup_seconds": point.warmup_seconds,
        "data_share": point.data_share,
        "communication_share": point.communication_share,
        "seconds_to_target": point.seconds_to_target,
        "advised": study.advice.as_ref().map(|advice| advice.cards == point.cards),
    })
}

fn of_side(folder: &str, comparison: &Comparison, side: &Side) -> Value {
    let record = side.measurement.as_ref().map(|measurement| &measurement.result);
    let training = record.and_then(|record| record.training.as_ref());
    json!({
        "kind": "side",
        "folder": folder,
        "status": record.map_or(json!("not measured"), |record| json!(record.status)),
        "labels": listed(side.labels()),
        "device": side.target.to_string(),
        "wall_seconds": record.map(|record| record.wall_seconds),
        "images_per_second": training.and_then(|training| training.images_per_second),
        "accuracy": training.and_then(hpurun_study::accuracy),
        "verdict": comparison.verdict,
    })
}

fn of_step(folder: &str, comparison: &Comparison, step: &StepDifference) -> Vec<Value> {
    let labels = listed(&Label::distinct(comparison.sides.iter().flat_map(Side::labels)));
    let row = |layer: &hpurun_study::comparison::LayerDifference| {
        json!({
            "kind": "layer",
            "folder": folder,
            "labels": labels,
            "step": step.step,
            "layer": layer.name,
            "first_loss": step.losses[0],
            "second_loss": step.losses[1],
            "gradient_difference": layer.gradient,
            "weights_difference": layer.weights,
        })
    };
    step.layers.iter().map(row).collect()
}
