//! `hpurun run`.

use hpurun_core::record::{RunRecord, Status};
use hpurun_core::{Finding, Result, counted};
use hpurun_launch::{Plan, Signals};
use hpurun_node::Environment;
use hpurun_request::{FolderFlags, Run};

use crate::plan_text::print_plan;
use crate::training::launch;
use crate::{output, view};

pub fn run(request: &Run) -> Result<u8> {
    let (signals, environment) = (Signals::install()?, Environment::current());
    let (mut plan, mut flags) = (Plan::of_run(request, &environment)?, request.run.clone());
    if flags.plan {
        return print_plan(&plan, flags.json, &environment);
    }
    let mut outcome = launch(&plan, &flags, &signals)?;
    while let Some(next) = plan.retry(&outcome) {
        (plan, flags.folder) = (next, FolderFlags { out: Some(outcome.folder), resume: true });
        outcome = launch(&plan, &flags, &signals)?;
    }
    if plan.placement.is_first() {
        summarize(&plan, &outcome.record);
        if flags.json {
            output::json(&outcome.record)?;
        }
    }
    Ok(outcome.exit_code())
}

fn summarize(plan: &Plan, record: &RunRecord) {
    let (progress, asked) =
        (record.progress.clone().unwrap_or_default(), plan.job.script.clone().unwrap_or_default());
    if let Some(steps @ 1..) = progress.steps {
        let speeds = (progress.examples_per_second, progress.steps_per_second);
        let figures = view::figures(progress.loss, speeds, record.emulated);
        tracing::info!("the script made {}{figures}", counted(steps, "step"));
    }
    if progress.stopped_at_step_limit {
        tracing::info!("--steps ended the script, so the rest of it, such as its last save, did not run");
    }
    if let Some(slow) = &progress.slowest_rank {
        tracing::info!("{}", hpurun_report::slow_rank(slow));
    }
    let unmet = [
        (asked.preempt_at.is_some(), "--preempt-at"),
        (asked.steps.is_some() && progress.steps < asked.steps, "--steps"),
        (asked.profile && progress.profile.is_none(), "--profile"),
    ];
    for (_, flag) in unmet.iter().filter(|(is_unmet, _)| *is_unmet && record.status == Status::Succeeded) {
        match progress.steps {
            Some(steps) => {
                tracing::warn!("{flag} had no effect: the script ended after {}", counted(steps, "step"))
            }
            None => tracing::warn!(
                fix = "a step is a call of a torch.optim optimizer's step(); a shell script must add to PYTHONPATH, \
                       not replace it",
                "{flag} had no effect: no step of the script was seen"
            ),
        }
    }
    if record.emulated {
        tracing::info!("this was a rehearsal on the emulator: no speed here is a Gaudi's");
    }
    // The finding that failed the run has been shown as its error.
    let cause = record.failure.as_ref().map_or("", |failure| &failure.error.message);
    record.findings.iter().filter(|finding| !cause.ends_with(&finding.message)).for_each(Finding::log);
}
