//! What the commands that start ranks share: their flags, the printed plan, and how a run is shown.

mod flags;
mod plan_text;
mod view;

use std::sync::Arc;

use hpurun_core::Result;
use hpurun_core::record::Status;
use hpurun_launch::{Outcome, Plan, Signals};

pub use self::flags::{DeviceFlags, RankFlags, RunFlags};
pub use self::plan_text::print_plan;
use self::view::View;
use crate::logging::{self, LogFormat};

/// Runs a plan with its progress on stderr, and explains a failure.
pub fn launch(plan: &Plan, flags: &RunFlags, signals: &Signals) -> Result<Outcome> {
    let view = Arc::new(View::new(plan, flags.json));
    let outcome = hpurun_launch::launch(plan, &flags.folder(), signals, view.clone());
    view.clear();
    let outcome = outcome?;
    let Outcome { record, folder, is_recorded } = &outcome;
    if let Some(failure) = &record.failure {
        // A lone rank's last words are right above.
        let is_on_screen = failure.rank.is_some() && record.world_size == 1;
        if !failure.log_tail.is_empty() && !is_on_screen {
            let whose = failure.rank.map_or("mpirun".to_owned(), |rank| format!("rank {rank}"));
            match logging::format() {
                LogFormat::Json => {
                    tracing::info!(log_tail = failure.log_tail, "the end of the log of {whose}")
                }
                _ => tracing::info!(
                    "the log of {whose} ends:\n  | {}",
                    failure.log_tail.replace('\n', "\n  | ")
                ),
            }
        }
        logging::report(&failure.error);
    }
    if record.status != Status::Succeeded && plan.placement.is_first() {
        let files = if *is_recorded { "logs and result.json" } else { "logs" };
        tracing::info!("{files} are in {}", folder.display());
    }
    Ok(outcome)
}
