//! The attempts of a run that was resumed.

use std::path::Path;

use hpurun_core::Result;
use hpurun_core::files::Unreadable;
use hpurun_core::record::{self, RunRecord};
use hpurun_study::Label;

use crate::layout::{Block, TableOf, listed};
use crate::units::{self, figure, seconds};
use crate::usage::card_hours;

/// The records of the attempts before `attempt` that can be read.
pub fn before(folder: &Path, attempt: u32) -> Result<Vec<RunRecord>> {
    let mut records = Vec::new();
    for file in record::attempt_files(folder) {
        match RunRecord::read(&file) {
            Ok(record) if record.attempt < attempt => records.push(record),
            Err(Unreadable::Newer(error)) => return Err(error),
            Ok(_) | Err(Unreadable::Damaged(_)) => {}
        }
    }
    Ok(records)
}

pub fn table(attempts: &[&RunRecord]) -> Block {
    TableOf::new("Attempts", attempts)
        .number("attempt", |record| Some(record.attempt.to_string()))
        .text("status", |record| Some(units::status(record.status)))
        .text("started", |record| Some(record.started_at.clone()))
        .number("wall time", |record| Some(seconds(record.wall_seconds)))
        .number("card-hours", |record| card_hours(record).map(figure))
        .number("to step", |record| Some(record.steps()?.to_string()))
        .number("images/s", |record| record.training.as_ref()?.images_per_second.map(figure))
        .number("examples/s", |record| record.progress.as_ref()?.examples_per_second.map(figure))
        .text("labels", |record| listed(&Label::of(record)))
        .text("cause", |record| Some(record.failure.as_ref()?.error.message.clone()))
        .block()
}
