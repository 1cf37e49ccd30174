//! `hpurun validate`: the trial of a release on real cards, gathered in one folder.

mod steps;

use std::path::Path;
use std::time::{Duration, Instant};

use clap::{Arg, value_parser};
use hpurun_core::record::Status;
use hpurun_core::{Device, Error, Mode, Result, counted, files, parse_time_limit, variables};
use hpurun_report::Report;
use serde::{Deserialize, Serialize};

use self::steps::{Kind, Step};
use crate::launching::{DeviceFlags, RankFlags};
use crate::output;
use crate::sequence::{FolderFlags, Passed, Runs, Selection, flags_of, hpurun};

const FORMAT: u32 = 1;
const VALIDATION_FILE: &str = "validation.json";
/// A step gets at most this part of `--time`, so that one which hangs leaves time for others.
const STEPS_THAT_MAY_HANG: u32 = 4;

/// What every step takes.
struct Shared;

impl Selection for Shared {
    fn flags() -> Vec<Arg> {
        let emulation = flags_of::<DeviceFlags>(|long| long.starts_with("emulate-"));
        [emulation, flags_of::<RankFlags>(|long| long == "python")].concat()
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hpurun submit --cards 16 -- validate\n  \
    hpurun validate -n 2 --emulate-hpu --modes lazy")]
pub struct Args {
    /// The cards at hand; it trains on 1, on 8 and on all of them
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=256))]
    ranks: u32,

    /// The kind of card: hpu or cuda
    #[arg(
        long,
        env = variables::DEVICE,
        default_value = "hpu",
        ignore_case = true,
        hide_possible_values = true
    )]
    device: Device,

    /// The modes to train in [default: all that the device has]
    #[arg(long, value_name = "MODE,...", value_delimiter = ',', ignore_case = true)]
    modes: Vec<Mode>,

    /// The time for all steps after the check; one step gets at most a quarter of it
    #[arg(long, value_name = "TIME", default_value = "12m", value_parser = parse_time_limit)]
    time: Duration,

    #[command(flatten)]
    folder: FolderFlags,

    #[command(flatten)]
    shared: Passed<Shared>,
}

/// The whole of `validation.json`.
#[derive(Serialize, Deserialize)]
struct Validation {
    format: u32,
    hpurun: String,
    device: Device,
    emulated: bool,
    status: Status,
    steps: Vec<Outcome>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Outcome {
    name: String,
    command: Vec<String>,
    verdict: Verdict,
    message: String,
    seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Pass,
    Fail,
    Skip,
}

pub fn run(args: &Args) -> Result<u8> {
    let mut runs = Runs::new()?;
    let steps = steps::all(args.device, args.ranks, &args.modes()?, &args.shared.words);
    let folder = args.folder.claim(args.folder.choose("validate", None)?, "validate")?;
    let file = folder.path.join(VALIDATION_FILE);
    let earlier =
        if file.exists() { files::read_json::<Validation>(&file, FORMAT)?.steps } else { Vec::new() };
    let mut validation = Validation {
        format: FORMAT,
        hpurun: env!("CARGO_PKG_VERSION").into(),
        device: args.device,
        emulated: args.emulates(),
        status: Status::Interrupted,
        steps: steps.iter().map(|step| Outcome::so_far(step, &earlier)).collect(),
    };

    let mut left = args.time;
    for (index, step) in steps.iter().enumerate() {
        if validation.steps[index].verdict == Verdict::Pass || runs.interruption().is_some() {
            continue;
        }
        // The check has limits of its own, and it is where an MPIJob waits for its workers.
        let limit = (step.kind != Kind::Check).then(|| left.min(args.time / STEPS_THAT_MAY_HANG));
        if limit.is_some_and(|limit| limit.is_zero()) {
            validation.steps[index].message = "not run: --time was used up".into();
            continue;
        }
        tracing::info!("step {} of {}: {}", index + 1, steps.len(), step.name);
        let outcome = attempt(step, &folder.path, limit, &mut runs)?;
        if limit.is_some() {
            left = left.saturating_sub(Duration::from_secs_f64(outcome.seconds));
        }
        if runs.interruption().is_none() {
            validation.steps[index] = outcome;
            files::write_json(&file, &validation)?;
        }
    }
    let all_passed = validation.steps.iter().all(|step| step.verdict == Verdict::Pass);
    validation.status = match runs.interruption() {
        Some(_) => Status::Interrupted,
        None if all_passed => Status::Succeeded,
        None => Status::Failed,
    };

    files::write_json(&file, &validation)?;
    let summary = validation.summary();
    files::write_atomic(&folder.path.join("summary.txt"), summary.as_bytes())?;
    // There is nothing to plot if no run started.
    if let Ok(report) = Report::read(std::slice::from_ref(&folder.path)) {
        files::write_atomic(&folder.path.join("report.html"), report.html().as_bytes())?;
    }
    match args.folder.json {
        true => output::json(&validation)?,
        false => output::text(&format!("{summary}The folder to attach is {}\n", folder.path.display()))?,
    }
    Ok(runs.interruption().unwrap_or(u8::from(!all_passed)))
}

impl Args {
    fn emulates(&self) -> bool {
        self.shared.words.iter().any(|word| word == "--emulate-hpu")
    }

    fn modes(&self) -> Result<Vec<Mode>> {
        let mut modes = match self.device {
            Device::Hpu => vec![Mode::Lazy, Mode::Eager, Mode::Compile],
            Device::Cuda if !self.emulates() && !self.modes.contains(&Mode::Lazy) => {
                vec![Mode::Eager, Mode::Compile]
            }
            Device::Cuda => {
                return Err(Error::usage("lazy mode and --emulate-hpu are not for --device cuda")
                    .fix("leave them out"));
            }
            Device::Cpu => {
                return Err(Error::usage(
                    "validate tries cards against the CPU, so its device cannot be cpu",
                )
                .fix("use --device hpu or cuda; without a card, add --emulate-hpu"));
            }
        };
        modes.retain(|mode| self.modes.is_empty() || self.modes.contains(mode));
        Ok(modes)
    }
}

fn attempt(step: &Step, parent: &Path, limit: Option<Duration>, runs: &mut Runs) -> Result<Outcome> {
    let out = std::path::absolute(parent.join(&step.name))?;
    let log_path = out.with_extension("log");
    // An attempt that failed is evidence too.
    files::set_aside(&out)?;
    files::set_aside(&log_path)?;
    let log = fs_err::File::create(&log_path)?.into_file();
    let mut command = hpurun(&step.words)?;
    command.arg("--out").arg(&out).stdout(log.try_clone()?).stderr(log);
    command.env(variables::LOG_FORMAT, "plain").env(variables::GRACE, "10s");

    let started = Instant::now();
    let code = runs.run_within(limit, &mut command, &out)?;
    let taken = started.elapsed();
    let judged = match limit {
        Some(limit) if code != 0 && taken >= limit => {
            Err(format!("stopped after {:.0} s, its share of --time", limit.as_secs_f64()))
        }
        _ => step.judge(code, &out, &String::from_utf8_lossy(&fs_err::read(&log_path)?)),
    };
    let (verdict, message) = match judged {
        Ok(message) => (Verdict::Pass, message),
        Err(message) => (Verdict::Fail, format!("{message} (see {}.log)", step.name)),
    };
    let seconds = taken.as_secs_f64();
    Ok(Outcome { name: step.name.clone(), command: step.words.clone(), verdict, message, seconds })
}

impl Outcome {
    /// A step that passed in an earlier attempt stands.
    fn so_far(step: &Step, earlier: &[Self]) -> Self {
        let passed = earlier.iter().find(|it| it.verdict == Verdict::Pass && it.command == step.words);
        passed.cloned().unwrap_or_else(|| Self {
            name: step.name.clone(),
            command: step.words.clone(),
            verdict: Verdict::Skip,
            message: "not run".into(),
            seconds: 0.0,
        })
    }
}

impl Validation {
    fn summary(&self) -> String {
        let mut text = String::new();
        for Outcome { name, verdict, message, seconds, .. } in &self.steps {
            let word = match verdict {
                Verdict::Pass => "pass",
                Verdict::Fail => "FAIL",
                Verdict::Skip => "skip",
            };
            text += &format!("{word}  {name:17} {seconds:4.0} s  {message}\n");
        }
        let passed = self.steps.iter().filter(|step| step.verdict == Verdict::Pass).count();
        let label = if self.emulated { " The HPU was EMULATED: this validates no real card." } else { "" };
        let (steps, Self { hpurun, device, .. }) = (counted(self.steps.len(), "step"), self);
        text + &format!("\nhpurun {hpurun} on {device}: {passed} of {steps} passed.{label}\n")
    }
}
