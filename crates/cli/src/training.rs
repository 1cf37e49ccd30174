//! `hpurun train`, and the launch that `hpurun run` shares with it.

use std::sync::Arc;

use hpurun_core::record::{self, Failure, RunRecord, Status};
use hpurun_core::{DataSource, Result, counted};
use hpurun_data::Progress;
use hpurun_launch::{Outcome, Placement, Plan, Signals};
use hpurun_node::Environment;
use hpurun_request::{LogFormat, RunFlags, Train};
use indicatif::{ProgressBar, ProgressStyle};

use crate::logging::{self, BARS};
use crate::output;
use crate::plan_text::print_plan;
use crate::view::View;

pub fn train(request: &Train) -> Result<u8> {
    let (signals, environment) = (Signals::install()?, Environment::current());
    let plan = Plan::of_train(request, &environment)?;
    request.unused_flags().for_each(|message| tracing::warn!("{message}"));
    if request.run.plan {
        return print_plan(&plan, request.run.json, &environment);
    }
    // Ranks read the data again. Reading it here gives one download with a bar, and errors before any rank starts.
    if let Some(options) = plan.job.training().filter(|_| !matches!(plan.placement, Placement::Workers(..))) {
        fetch(&options.data)?;
    }
    let outcome = launch(&plan, &request.run, &signals)?;
    if plan.placement.is_first() {
        report(&outcome, request.run.json)?;
    }
    Ok(outcome.exit_code())
}

/// Runs a plan with its progress on stderr, and explains a failure.
pub fn launch(plan: &Plan, flags: &RunFlags, signals: &Signals) -> Result<Outcome> {
    let view = Arc::new(View::new(plan, flags.json));
    let outcome = hpurun_launch::launch(plan, &flags.folder, signals, view.clone());
    view.clear();
    let outcome = outcome?;
    let Outcome { record, folder, is_recorded, .. } = &outcome;
    if record.steps().is_some() || record.status != Status::Succeeded {
        view.end_line();
    }
    if let Some(failure) = &record.failure {
        // A single rank's last output is right above.
        if failure.rank.is_none() || record.world_size > 1 {
            show_log_tail(failure);
        }
        failure.error.log();
    }
    if record.status != Status::Succeeded && plan.placement.is_first() {
        let files = if *is_recorded { "logs and result.json" } else { "logs" };
        tracing::info!("{files} are in {}", folder.display());
    }
    Ok(outcome)
}

fn show_log_tail(Failure { rank, log_tail, .. }: &Failure) {
    let whose = rank.map_or("mpirun".to_owned(), |rank| format!("rank {rank}"));
    match logging::format() {
        _ if log_tail.is_empty() => {}
        LogFormat::Json => tracing::info!(target: logging::ALWAYS, log_tail, "the end of the log of {whose}"),
        _ => {
            let lines = log_tail.replace('\n', "\n  | ");
            tracing::info!(target: logging::ALWAYS, "the log of {whose} ends:\n  | {lines}");
        }
    }
}

fn fetch(source: &DataSource) -> Result<()> {
    if source.folder.is_none() {
        return Ok(());
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = BARS.add(ProgressBar::no_length().with_style(style));
    let loaded = hpurun_data::load(source, &mut |Progress { url, received, total }| {
        if received == 0 {
            tracing::info!("downloading {url}");
        }
        bar.set_length(total.unwrap_or(received));
        bar.set_position(received);
    });
    bar.finish_and_clear();
    loaded.map(drop)
}

fn report(Outcome { record, folder, .. }: &Outcome, as_json: bool) -> Result<()> {
    if record.status == Status::Interrupted {
        let steps = record.training.as_ref().map_or(0, |training| training.steps);
        if record::checkpoints(folder).is_ok_and(|saved| !saved.is_empty()) {
            let fix = format!("to continue, run the same command with --resume --out {}", folder.display());
            tracing::warn!(fix, "interrupted after {}", counted(steps, "step"));
        } else {
            tracing::warn!("interrupted before any checkpoint was saved");
        }
    }
    match summary(record) {
        _ if as_json => output::json(record),
        Some(summary) => output::text(&format!("{summary}run folder  {}\n", folder.display())),
        None => Ok(()),
    }
}

fn summary(record: &RunRecord) -> Option<String> {
    let training = record.training.as_ref().filter(|_| record.status == Status::Succeeded)?;
    let (correct, examples) = (training.test_correct?, training.test_examples?);
    let label = if record.emulated { " (EMULATED on the CPU, not a Gaudi's)" } else { "" };
    let speed = match training.images_per_second {
        Some(speed) => format!("{speed:.0} images/s{label}"),
        None => "not measured: no step came after the warm-up".to_owned(),
    };
    let target = training.target_accuracy.map_or(String::new(), |target| {
        let verdict = if training.target_met == Some(true) { "met" } else { "NOT met" };
        format!("; the target of {:.2}% was {verdict}", 100.0 * target)
    });
    Some(format!(
        "trained     {} on {} in {}: {}, {}\n\
         device      {}{}, {}\n\
         accuracy    {:.2}% ({correct} of {examples}), loss {:.4}{target}\n\
         speed       {speed}\n",
        training.model,
        training.dataset,
        training.precision,
        counted(training.epochs, "epoch"),
        counted(training.steps, "step"),
        record.device?,
        if record.emulated { " (emulated)" } else { "" },
        counted(record.world_size, "rank"),
        100.0 * correct as f64 / examples as f64,
        training.test_loss?,
    ))
}
