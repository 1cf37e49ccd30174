//! What several runs say together. This crate reads run folders and starts nothing.

pub mod comparison;
mod label;
mod metrics;
pub mod scaling;

pub use label::Label;
pub use metrics::Metrics;

/// A share from 0 to 1 as a percentage, with a decimal where it is small.
pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share.abs() < 0.0995), 100.0 * share)
}

/// The share of the test set that a run's final weights got right.
pub fn accuracy(training: &hpurun_core::record::Training) -> Option<f64> {
    Some(training.test_correct? as f64 / training.test_examples.filter(|&examples| examples > 0)? as f64)
}
