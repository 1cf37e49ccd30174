//! What all of hpurun shares: errors, findings, times, variables, and the data that its programs exchange and store.
//! This crate knows no other part of hpurun.

mod cause;
mod choices;
mod duration;
pub mod engine;
mod error;
pub mod files;
mod finding;
pub mod job_record;
pub mod progress;
pub mod record;
pub mod secrets;
pub mod signals;
pub mod text;
mod topology;
pub mod trace;
mod training;
pub mod units;
pub mod variables;

pub use cause::Cause;
pub use choices::{Dataset, Device, EngineKind, Mode, Model, Precision, Scaling, Target};
pub use duration::{parse_duration, parse_time_limit};
pub use error::{Error, ErrorKind, Result};
pub use finding::{Finding, Findings, Severity};
pub use topology::{MAX_RANKS, Topology, slurm_counts};
pub use training::{DataSource, TrainOptions};

/// A count with its noun: "1 rank", "8 ranks".
pub fn counted(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Seconds since 1970.
pub fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
