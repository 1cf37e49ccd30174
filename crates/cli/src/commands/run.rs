//! `hpurun run`.

use std::ffi::OsString;

use hpurun_core::{Finding, Result, Severity};
use hpurun_launch::{Job, Plan, Signals, script};
use hpurun_node::{Environment, python};

use crate::launching::{self, DeviceFlags, RankFlags, RunFlags};
use crate::logging::{self, LogFormat};
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "hpurun's own flags go before the script. Everything after it is the script's, untouched.\n\n\
    Examples:\n  hpurun run -n 8 train.py --epochs 3\n  hpurun run --emulate-hpu -n 2 -m package.train"
)]
pub struct Args {
    /// Run a Python module, as `python -m` does
    #[arg(short, long)]
    module: bool,

    /// The script, module or program, and its arguments
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    ranks: RankFlags,

    #[command(flatten)]
    device: DeviceFlags,

    #[command(flatten)]
    run: RunFlags,
}

pub fn run(args: Args) -> Result<u8> {
    let signals = Signals::install()?;
    let environment = Environment::current();
    let python = python::candidates(args.ranks.python.as_deref(), &environment)?.into_iter().next();
    let work = script::resolve(args.command, args.module, python.as_ref(), &environment)?;
    let job = args.run.apply(Job { python, ..args.device.job("run", work)? })?;
    let placement = args.ranks.placement(args.ranks.count(), &environment)?;
    let node = job.probe_node();
    let plan = Plan::new(job, placement, args.run.out.as_deref(), &node, &environment)?;
    if args.run.plan {
        return launching::print_plan(&plan, args.run.json, &environment);
    }
    let outcome = launching::launch(&plan, &args.run, &signals)?;
    let record = &outcome.record;
    if plan.placement.is_first() {
        if record.emulated {
            tracing::info!("this was a rehearsal on the emulator: no speed here is a Gaudi's");
        }
        // The finding that failed the run has been shown as its error.
        let is_cause = |it: &Finding| {
            record.failure.as_ref().is_some_and(|failure| failure.error.message.ends_with(&it.message))
        };
        record.findings.iter().filter(|finding| !is_cause(finding)).for_each(show);
        if args.run.json {
            output::json(record)?;
        }
    }
    Ok(outcome.exit_code())
}

pub fn show(finding: &Finding) {
    let Finding { rule, severity, message, fix, file, line } = finding;
    match (logging::format(), severity) {
        (LogFormat::Json, Severity::Note) => tracing::info!(rule, fix, file, line, "{message}"),
        (LogFormat::Json, Severity::Warning) => tracing::warn!(rule, fix, file, line, "{message}"),
        (LogFormat::Json, Severity::Error) => tracing::error!(rule, fix, file, line, "{message}"),
        _ => tracing::info!("{finding}"),
    }
}
