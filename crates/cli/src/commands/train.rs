//! `hpurun train`.

pub(super) mod flags;

use hpurun_core::record::{self, RunRecord, Status};
use hpurun_core::{DataSource, Device, EngineKind, Error, Mode, Result, counted};
use hpurun_data::Progress;
use hpurun_launch::{Outcome, Placement, Plan, Signals, Work, engine};
use hpurun_node::Environment;
use indicatif::{ProgressBar, ProgressStyle};

use self::flags::TrainFlags;
use crate::launching::{self, DeviceFlags, RankFlags, RunFlags};
use crate::logging::BARS;
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  hpurun train --dataset sample\n  hpurun train -n 8 --hpu --autocast --epochs 3\n  \
    hpurun train -n 2 --emulate-hpu --dataset sample --dry-run"
)]
pub struct Args {
    #[command(flatten)]
    training: TrainFlags,

    #[command(flatten)]
    ranks: RankFlags,

    #[command(flatten)]
    device: DeviceFlags,

    /// The same as --device hpu
    #[arg(long, help_heading = "Device")]
    hpu: bool,

    /// Keep --device auto off CUDA
    #[arg(long, help_heading = "Device")]
    no_cuda: bool,

    /// The same as --mode compile
    #[arg(long, help_heading = "Device")]
    use_torch_compile: bool,

    #[command(flatten)]
    run: RunFlags,
}

pub fn run(args: &Args) -> Result<u8> {
    let signals = Signals::install()?;
    let environment = Environment::current();
    let plan = plan(args, &environment)?;
    if args.run.plan {
        return launching::print_plan(&plan, args.run.json, &environment);
    }
    // Ranks read the data again. Reading it here gives one download with a bar, and errors before any rank starts.
    if let Some(options) = plan.job.training().filter(|_| !matches!(plan.placement, Placement::Workers(..))) {
        fetch(&options.data)?;
    }
    let outcome = launching::launch(&plan, &args.run, &signals)?;
    if plan.placement.is_first() {
        report(&outcome, args.run.json)?;
    }
    Ok(outcome.exit_code())
}

fn plan(args: &Args, environment: &Environment) -> Result<Plan> {
    let placement = args.ranks.placement(args.ranks.count(), environment)?;
    let options = args.training.resolve(placement.world_size(), args.run.resume, environment)?;
    args.training.warn_of_unused();
    let kind = options.engine;
    // What an engine cannot do is the better news, so a missing one is reported after it.
    let program = engine::find(kind, environment);
    let work = Work::Train { options: Box::new(options), engine: program.clone().unwrap_or_default() };
    let mut job = args.run.apply(args.device.job("train", work)?)?;

    let contradiction = |flag: &str, other: String| {
        Error::usage(format!("{flag} contradicts {other}")).fix("leave one of them out")
    };
    job.allow_cuda = !args.no_cuda;
    match job.device {
        Some(Device::Cuda) if args.no_cuda => return Err(contradiction("--no-cuda", "--device cuda".into())),
        Some(device) if args.hpu && device != Device::Hpu => {
            return Err(contradiction("--hpu", format!("--device {device}")));
        }
        _ => job.device = job.device.or(args.hpu.then_some(Device::Hpu)),
    }
    match job.mode {
        Some(mode) if args.use_torch_compile && mode != Mode::Compile => {
            return Err(contradiction("--use-torch-compile", format!("--mode {mode}")));
        }
        _ => job.mode = job.mode.or(args.use_torch_compile.then_some(Mode::Compile)),
    }
    match kind {
        EngineKind::Torch => {
            let (python, interpreter) =
                engine::python_for(&program?, args.ranks.python.as_deref(), environment)?;
            (job.python, job.interpreter) = (Some(python), Some(interpreter));
        }
        EngineKind::Tch => {
            engine::libtorch::check_job(&job)?;
            engine::libtorch::check_library(&program?)?;
        }
    }
    let node = job.probe_node();
    Plan::new(job, placement, args.run.out.as_deref(), &node, environment)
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
            let fix = format!("to carry on, run the same command with --resume --out {}", folder.display());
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
