//! `hpurun compare`.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use clap::Arg;
use hpurun_core::record::Status;
use hpurun_core::{Device, Error, Result, files};
use hpurun_launch::{choose_device, operators_hostfile};
use hpurun_node::{Environment, Node, Root};
use hpurun_report::{Content, Report};
use hpurun_study::comparison::{COMPARISON_FILE, Comparison, Evidence, Recording, Target};

use super::train::flags::TrainFlags;
use crate::launching::{DeviceFlags, RankFlags, RunFlags};
use crate::output;
use crate::sequence::{FolderFlags, Passed, Runs, Selection, flags_of, hpurun, parse};

/// What both sides must share, and so what a recording keeps.
struct Training;

impl Selection for Training {
    fn flags() -> Vec<Arg> {
        let shared = [
            "model",
            "dataset",
            "batch-size",
            "epochs",
            "lr",
            "gamma",
            "seed",
            "autocast",
            "max-training-step",
        ];
        flags_of::<TrainFlags>(|long| shared.contains(&long))
    }
}

/// What belongs to this machine.
struct Local;

impl Selection for Local {
    fn flags() -> Vec<Arg> {
        [
            flags_of::<TrainFlags>(|long| {
                ["data-path", "mirror", "test-batch-size", "log-interval"].contains(&long)
            }),
            flags_of::<RankFlags>(|long| long == "python"),
            flags_of::<RunFlags>(|long| ["grace", "no-check"].contains(&long)),
        ]
        .concat()
    }
}

/// What goes to the HPU's side alone, if there is one.
struct Card;

impl Selection for Card {
    fn flags() -> Vec<Arg> {
        flags_of::<DeviceFlags>(|long| long != "device")
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hpurun compare --devices cpu,hpu --emulate-hpu --dataset sample\n  \
    hpurun compare --devices cuda,hpu --out on-gpu                  # where the GPUs are\n  \
    hpurun compare --devices cuda,hpu --recorded on-gpu/cuda.json   # where the Gaudi cards are")]
pub struct Args {
    /// The two sides: cpu, cuda or hpu, with :tch for the engine without Python
    #[arg(long, value_name = "A,B", default_value = "cuda,hpu", value_delimiter = ',')]
    devices: Vec<Target>,

    /// Take a side, and the training flags, from the file that another comparison wrote for it
    #[arg(long, value_name = "FILE")]
    recorded: Vec<PathBuf>,

    /// Multiply every tolerance by this
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = super::train::flags::not_negative)]
    tolerance: f64,

    #[command(flatten)]
    folder: FolderFlags,

    #[command(flatten)]
    training: Passed<Training>,

    #[command(flatten)]
    local: Passed<Local>,

    #[command(flatten)]
    card: Passed<Card>,
}

pub fn run(args: &Args) -> Result<u8> {
    let mut runs = Runs::new()?;
    let targets = args.targets()?;
    let (mut evidence, flags) = args.read_recordings(targets)?;
    let (node, environment) = (Node::probe(&Root::from_environment()), Environment::current());
    let options = parse::<TrainFlags>(&flags).map_err(Error::usage)?;
    if options.resolve(1, false, &environment)?.epochs == 0 {
        return Err(Error::usage("--epochs 0 trains nothing to compare").fix("leave it out"));
    }
    let path = args.folder.choose("compare", None)?;
    for (evidence, target) in evidence.iter_mut().zip(targets).filter(|(evidence, _)| evidence.is_none()) {
        *evidence = absence(target.device, args.emulates(), &node, &environment).map(Evidence::Absent);
        let mut plan = args.command(target, &flags)?;
        if evidence.is_none() && !plan.arg("--plan").stdout(Stdio::null()).status()?.success() {
            return runs
                .interruption()
                .ok_or(Error::usage(format!("the {target} side cannot run, so nothing ran")));
        }
    }

    let folder = args.folder.claim(path, "compare")?;
    let mut names = targets.map(|target| target.to_string().replace(':', "-"));
    if names[0] == names[1] {
        names[1] += "-2";
    }
    let mut sides = Vec::new();
    for ((target, evidence), name) in targets.into_iter().zip(evidence).zip(names) {
        let evidence = match evidence {
            Some(evidence) => evidence,
            None => args.measure(target, &flags, &folder.path.join(name), &mut runs)?,
        };
        if let Some(code) = runs.interruption() {
            tracing::warn!(
                fix = format!("to carry on, add --resume --out {}", folder.path.display()),
                "interrupted"
            );
            return Ok(code);
        }
        sides.push((target, evidence));
    }
    let Ok(sides) = <[_; 2]>::try_from(sides) else { unreachable!("there are two targets") };
    let comparison = Comparison::new(&sides, flags, args.tolerance)?;
    files::write_json(&folder.path.join(COMPARISON_FILE), &comparison)?;
    let code = u8::from(comparison.status != Status::Succeeded);
    match args.folder.json {
        true => output::json(&comparison)?,
        false => super::report::print(&Report::of(&folder.path, Content::Comparison(comparison.into())))?,
    }
    Ok(code)
}

/// Why a device is not here at all. Cards that are here but unusable are an error, which the run explains.
fn absence(device: Device, emulates: bool, node: &Node, environment: &Environment) -> Option<Error> {
    let elsewhere = |file| format!("run this where there is one, and pass its {file} with --recorded");
    match device {
        // The cards are on the workers, where the run goes.
        _ if operators_hostfile(environment).is_some() => None,
        Device::Hpu
            if !emulates
                && node.cards.is_empty()
                && hpurun_check::unusable_cards(node, environment).is_none() =>
        {
            Some(
                Error::usage("this machine has no Gaudi card")
                    .fix(elsewhere("hpu.json") + ", or add --emulate-hpu"),
            )
        }
        Device::Cuda => {
            let without_cards = Node { cards: Vec::new(), ..node.clone() };
            let is_absent = node.gpus == 0
                || matches!(
                    choose_device(None, true, None, &without_cards, environment),
                    Ok((Device::Cpu, _))
                );
            is_absent.then(|| Error::usage("this machine shows no GPU").fix(elsewhere("cuda.json")))
        }
        _ => None,
    }
}

impl Args {
    fn emulates(&self) -> bool {
        self.card.words.iter().any(|word| word == "--emulate-hpu")
    }

    fn has_hpu(&self) -> bool {
        self.devices.iter().any(|target| target.device == Device::Hpu)
    }

    fn targets(&self) -> Result<[Target; 2]> {
        if self.emulates() && !self.has_hpu() {
            return Err(Error::usage("--emulate-hpu needs hpu among --devices").fix("use --devices cpu,hpu"));
        }
        let not_two =
            |_| Error::usage("--devices takes exactly two").fix("write them as in --devices cuda,hpu");
        self.devices.as_slice().try_into().map_err(not_two)
    }

    /// The sides that are recorded, and the training flags for the others.
    fn read_recordings(&self, targets: [Target; 2]) -> Result<([Option<Evidence>; 2], Vec<String>)> {
        let (mut evidence, mut flags) = ([None, None], self.training.words.clone());
        for (index, path) in self.recorded.iter().enumerate() {
            let (recording, file) = (Recording::read(path)?, path.display().to_string());
            let Some(side) =
                (0..2).find(|&side| targets[side] == recording.target && evidence[side].is_none())
            else {
                return Err(Error::usage(format!(
                    "{file} records {}, which is no open side of --devices",
                    recording.target
                ))
                .fix(format!("use --devices {},hpu or the like", recording.target)));
            };
            // The file may come from anyone, so it gets no other flags than these.
            let own = parse::<Passed<Training>>(&recording.flags)
                .map_err(|why| Error::usage(format!("{file} is damaged: {why}")))?
                .words;
            if flags.iter().any(|flag| !own.contains(flag)) || (index > 0 && flags != own) {
                return Err(Error::usage(format!("{file} was recorded with `{}`, not `{}`", own.join(" "), flags.join(" ")))
                    .fix("leave the training flags out, since a recording brings its own; two recordings must share theirs"));
            }
            (flags, evidence[side]) = (own, Some(Evidence::Recorded(recording.into(), file)));
        }
        Ok((evidence, flags))
    }

    fn command(&self, target: Target, flags: &[String]) -> Result<std::process::Command> {
        let mut command = hpurun(["train", "--trace", "--no-dropout", "-n", "1"])?;
        command.args([format!("--device={}", target.device), format!("--engine={}", target.engine)]);
        command.args(flags).args(&self.local.words);
        // Otherwise cuDNN rounds an fp32 convolution's inputs to 10 bits, which is beyond fp32's tolerances.
        command.env("NVIDIA_TF32_OVERRIDE", "0");
        if target.device == Device::Hpu || !self.has_hpu() {
            command.args(&self.card.words);
        }
        Ok(command)
    }

    /// Runs a side in the folder `run`, and writes its recording beside that.
    fn measure(&self, target: Target, flags: &[String], run: &Path, runs: &mut Runs) -> Result<Evidence> {
        let file = run.with_extension("json");
        if file.exists() {
            let earlier = Recording::read(&file)?;
            let result = &earlier.measurement.result;
            if earlier.flags != flags || result.emulated != (self.emulates() && target.device == Device::Hpu)
            {
                return Err(Error::usage(format!("{} was measured with other flags", file.display()))
                    .fix("use the earlier flags, or start afresh with another --out"));
            }
            if result.status == Status::Succeeded {
                return Ok(Evidence::Ran(earlier.into()));
            }
        }
        // An attempt that failed or was cut short.
        files::set_aside(run)?;
        tracing::info!("measuring {target}");
        runs.run(
            self.command(target, flags)?.arg("--out").arg(std::path::absolute(run)?).stdout(Stdio::null()),
            run,
        )?;
        Ok(match Recording::of_run(target, flags, run) {
            Ok(recording) if runs.interruption().is_none() => {
                files::write_json(&file, &recording)?;
                tracing::info!("recorded {target} in {}", file.display());
                Evidence::Ran(recording.into())
            }
            Ok(_) => Evidence::Failed(Error::failed("interrupted")),
            Err(error) => Evidence::Failed(error),
        })
    }
}
