//! `hpurun compare`: running or reading each side.

use std::path::Path;
use std::process::Stdio;

use hpurun_core::engine::Code;
use hpurun_core::record::Status;
use hpurun_core::{Device, Error, Result, Target, files, variables};
use hpurun_launch::{Children, Plan, StudyFolder, choose_device, engine, operators_hostfile};
use hpurun_node::{Environment, Node, Root, verdicts};
use hpurun_request::{
    CardFlags, Compare, DeviceFlags, Flags, FolderFlags, HostFlags, Hyperparameters, LaunchFlags,
    LoggingFlags, RankFlags, RunFlags, Train, TrainingFlags,
};

use super::{COMPARISON_FILE, Comparison, Evidence, Recording};
use crate::Finished;

/// Runs each side whose device is here and that has no recording, and compares the two.
pub fn compare(request: &Compare, logging: &LoggingFlags) -> Result<Finished<Comparison>> {
    let mut children = Children::new(logging)?;
    let (request, sides) = plan(request)?;
    let folder = StudyFolder::claim(&request.results.folder, "compare")?;
    let mut names = sides.each_ref().map(|(target, _)| target.to_string().replace(':', "-"));
    if names[0] == names[1] {
        names[1] += "-2";
    }
    let mut measured = Vec::new();
    for ((target, evidence), name) in sides.into_iter().zip(names) {
        let evidence = match evidence {
            Some(evidence) => evidence,
            None => measure(&request, target, &folder.path.join(name), &mut children)?,
        };
        if let Some(code) = children.interruption() {
            tracing::warn!(
                fix = format!("to continue, add --resume --out {}", folder.path.display()),
                "interrupted"
            );
            return Ok(Finished::unreported(code));
        }
        measured.push((target, evidence));
    }
    let Ok(sides) = <[_; 2]>::try_from(measured) else { unreachable!("there are two targets") };
    let comparison =
        Comparison::new(&sides, request.hyperparameters.to_words(), request.tolerance_factor(), &|target| {
            code(&request, target)
        })?;
    files::write_json(&folder.path.join(COMPARISON_FILE), &comparison)?;
    let exit_code = u8::from(comparison.status != Status::Succeeded);
    Ok(Finished { exit_code, result: Some((folder.path, comparison)) })
}

/// Each side, with its evidence unless it has to run here.
type Sides = [(Target, Option<Evidence>); 2];

/// Refuses what cannot work before anything runs. The request comes back with the recordings' training flags.
pub(crate) fn plan(request: &Compare) -> Result<(Compare, Sides)> {
    let emulates = request.card.emulation.emulate_hpu;
    if emulates && !has_hpu(request) {
        return Err(Error::usage("--emulate-hpu needs hpu in --devices").fix("use --devices cpu,hpu"));
    }
    let targets = <[Target; 2]>::try_from(request.targets()).map_err(|_| {
        Error::usage("--devices takes exactly two devices").fix("write them as in --devices cuda,hpu")
    })?;
    let mut sides = targets.map(|target| (target, None));
    let request = Compare { hyperparameters: read_recordings(request, &mut sides)?, ..request.clone() };
    if request.hyperparameters.epochs == Some(0) {
        return Err(Error::usage("--epochs 0 trains nothing to compare").fix("remove it"));
    }
    let (node, environment) = (Node::probe(&Root::from_environment()), Environment::current());
    for (target, evidence) in sides.iter_mut().filter(|(_, evidence)| evidence.is_none()) {
        *evidence = absence(target.device, emulates, &node, &environment).map(Evidence::Absent);
        if evidence.is_none() {
            Plan::of_child(&training(&request, *target, ".".as_ref()).into()).map_err(|error| {
                let message = format!("{target} cannot run, so nothing ran: {error}");
                Error { fix: error.fix, ..Error::usage(message) }
            })?;
        }
    }
    Ok((request, sides))
}

fn code(request: &Compare, target: Target) -> Code {
    let environment = Environment::current();
    let python = request.python.path.as_deref().or(environment.get(variables::PYTHON).map(Path::new));
    engine::code(target.engine, target.device, python, &environment)
}

fn has_hpu(request: &Compare) -> bool {
    request.targets().iter().any(|target| target.device == Device::Hpu)
}

/// Why a device is not here at all. Cards that are here but unusable are an error, which the plan explains.
fn absence(device: Device, emulates: bool, node: &Node, environment: &Environment) -> Option<Error> {
    let elsewhere = |file| format!("run this where there is one, and pass its {file} with --recorded");
    match device {
        // The cards are on the workers, where the run goes.
        _ if operators_hostfile(environment).is_some() => None,
        Device::Hpu
            if !emulates
                && node.cards.is_empty()
                && verdicts::unusable_cards(node, environment).is_none() =>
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

/// Fills in the sides that are recorded, and returns the training flags for the others.
fn read_recordings(request: &Compare, sides: &mut Sides) -> Result<Hyperparameters> {
    let mut flags = request.hyperparameters.clone();
    for (index, path) in request.recorded.iter().enumerate() {
        let (recording, file) = (Recording::read(path)?, path.display().to_string());
        let target = recording.target;
        let Some((_, side)) = sides.iter_mut().find(|(it, evidence)| *it == target && evidence.is_none())
        else {
            return Err(Error::usage(format!(
                "{file} is a recording of {target}, which --devices does not need"
            ))
            .fix(format!(
                "name it in --devices, as in --devices {target},hpu, and pass one recording for it"
            )));
        };
        let recorded = hyperparameters(&recording, path)?;
        let (own, given) = (recorded.to_words(), flags.to_words());
        if given.iter().any(|flag| !own.contains(flag)) || (index > 0 && given != own) {
            return Err(Error::usage(format!(
                "{file} was recorded with `{}`, not `{}`",
                own.join(" "),
                given.join(" ")
            ))
            .fix(
                "remove the training flags, since a recording has its own; two recordings must have the same",
            ));
        }
        (flags, *side) = (recorded, Some(Evidence::Recorded(recording.into(), file)));
    }
    Ok(flags)
}

/// The file may come from anyone, so it gets no other flags than these.
fn hyperparameters(recording: &Recording, file: &Path) -> Result<Hyperparameters> {
    Hyperparameters::parse(&recording.flags)
        .map_err(|why| Error::usage(format!("{} is damaged: {why}", file.display())))
}

fn training(request: &Compare, target: Target, out: &Path) -> Train {
    let Compare { hyperparameters, local, python, supervision, card, .. } = request.clone();
    let card = if target.device == Device::Hpu || !has_hpu(request) { card } else { CardFlags::default() };
    let launch = LaunchFlags { supervision: supervision.0, ..LaunchFlags::default() };
    Train {
        training: TrainingFlags {
            hyperparameters,
            local: local.0,
            engine: Some(target.engine),
            no_dropout: true,
            ..TrainingFlags::default()
        },
        trace: true,
        ranks: RankFlags::total(1, HostFlags { python: python.0, ..HostFlags::default() }),
        device: DeviceFlags::new(target.device, card),
        run: RunFlags { folder: FolderFlags::at(out), launch, ..RunFlags::default() },
        ..Train::default()
    }
}

/// Runs a side in the folder `run`, and writes its recording next to that.
fn measure(request: &Compare, target: Target, run: &Path, children: &mut Children) -> Result<Evidence> {
    let (file, train) = (run.with_extension("json"), training(request, target, &std::path::absolute(run)?));
    if file.exists() {
        let earlier = Recording::read(&file)?;
        let result = &earlier.measurement.result;
        if hyperparameters(&earlier, &file)? != request.hyperparameters
            || result.emulated != train.device.card.emulation.emulate_hpu
        {
            return Err(Error::usage(format!("{} was measured with other flags", file.display()))
                .fix("use the earlier flags, or start a new comparison with another --out"));
        }
        if result.status == Status::Succeeded {
            return Ok(Evidence::Ran(earlier.into()));
        }
    }
    // An attempt that failed or was interrupted.
    files::set_aside(run)?;
    tracing::info!("measuring {target}");
    // Otherwise cuDNN rounds an fp32 convolution's inputs to 10 bits, which is beyond fp32's tolerances.
    children
        .run(&train.into(), None, |command| command.env("NVIDIA_TF32_OVERRIDE", "0").stdout(Stdio::null()))?;
    Ok(match Recording::of_run(target, &request.hyperparameters.to_words(), code(request, target), run) {
        Ok(recording) if children.interruption().is_none() => {
            files::write_json(&file, &recording)?;
            tracing::info!("recorded {target} in {}", file.display());
            Evidence::Ran(recording.into())
        }
        Ok(_) => Evidence::Failed(Error::failed("interrupted")),
        Err(error) => Evidence::Failed(error),
    })
}
