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
    LoggingFlags, RankFlags, Request, RunFlags, Train, TrainingFlags,
};

use super::{COMPARISON_FILE, Comparison, Evidence, Recording, Script, script};
use crate::Finished;

/// Otherwise cuDNN rounds an fp32 convolution's inputs to 10 bits, which is beyond fp32's tolerances.
pub(super) const NO_TF32: (&str, &str) = ("NVIDIA_TF32_OVERRIDE", "0");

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
    for (index, ((target, evidence), name)) in sides.into_iter().zip(names).enumerate() {
        let evidence = match evidence {
            Some(evidence) => evidence,
            None => measure(&request, index, &folder.path.join(name), &mut children)?,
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
    if has_script(request) {
        script::check_flags(request)?;
    }
    let request = read_recordings(request, &mut sides)?;
    if request.hyperparameters.epochs == Some(0) {
        return Err(Error::usage("--epochs 0 trains nothing to compare").fix("remove it"));
    }
    let (node, environment) = (Node::probe(&Root::from_environment()), Environment::current());
    for (index, (target, evidence)) in sides.iter_mut().enumerate().filter(|(_, (_, it))| it.is_none()) {
        *evidence = absence(target.device, emulates, &node, &environment).map(Evidence::Absent);
        if evidence.is_none() {
            Plan::of_child(&side_request(&request, index, ".".as_ref())).map_err(|error| {
                let message = format!("{target} cannot run, so nothing ran: {error}");
                Error { fix: error.fix, ..Error::usage(message) }
            })?;
        }
    }
    Ok((request, sides))
}

fn has_script(request: &Compare) -> bool {
    !request.script.command.is_empty()
}

fn code(request: &Compare, target: Target) -> Code {
    if has_script(request) {
        return Code::default();
    }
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

/// Fills in the sides that are recorded, and returns the request with their flags, for the others.
fn read_recordings(request: &Compare, sides: &mut Sides) -> Result<Compare> {
    let (mut flags, mut steps) = (request.hyperparameters.clone(), request.steps);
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
        match (&recording.script, has_script(request)) {
            (None, true) => {
                return Err(Error::usage(format!("{file} is a recording of a built-in model"))
                    .fix("record the script too, or remove it from this command"));
            }
            // The file may come from anyone, so its command is never run.
            (Some(script), false) if request.recorded.len() < 2 => {
                return Err(Error::usage(format!("{file} is a recording of `{}`", script.command.join(" ")))
                    .fix("end this command with the script and its arguments"));
            }
            (Some(script), _) if *steps.get_or_insert(script.steps) != script.steps => {
                return Err(Error::usage(format!("{file} was recorded with --steps {}", script.steps))
                    .fix("remove --steps; two recordings must have the same"));
            }
            _ => {}
        }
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
    Ok(Compare { hyperparameters: flags, steps, ..request.clone() })
}

/// The file may come from anyone, so it gets no other flags than these.
fn hyperparameters(recording: &Recording, file: &Path) -> Result<Hyperparameters> {
    Hyperparameters::parse(&recording.flags)
        .map_err(|why| Error::usage(format!("{} is damaged: {why}", file.display())))
}

/// The run of side `index`, into a folder within the comparison's.
fn side_request(request: &Compare, index: usize, out: &Path) -> Request {
    let train = training(request, request.targets()[index], out);
    let study = out.parent().filter(|parent| parent.is_dir()).unwrap_or(out);
    if has_script(request) { script::request(request, index, train, study).into() } else { train.into() }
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
fn measure(request: &Compare, index: usize, run: &Path, children: &mut Children) -> Result<Evidence> {
    let (target, flags) = (request.targets()[index], request.hyperparameters.to_words());
    let (file, side) = (run.with_extension("json"), side_request(request, index, &std::path::absolute(run)?));
    let script = if let Request::Run(run) = &side { Some(run.as_ref().clone()) } else { None };
    if file.exists() {
        let earlier = Recording::read(&file)?;
        let result = &earlier.measurement.result;
        if hyperparameters(&earlier, &file)? != request.hyperparameters
            || result.emulated != (target.device == Device::Hpu && request.card.emulation.emulate_hpu)
            || earlier.script != script.as_ref().map(Script::of)
        {
            return Err(Error::usage(format!("{} was measured with other flags", file.display()))
                .fix("use the earlier flags, or start a new comparison with another --out"));
        }
        // A script that has been edited since is measured again.
        if result.status == Status::Succeeded
            && result.script_sha256 == Plan::of_child(&side)?.job.script_digest()
        {
            return Ok(Evidence::Ran(earlier.into()));
        }
    }
    // An attempt that failed or was interrupted.
    files::set_aside(run)?;
    tracing::info!("measuring {target}");
    let recording = match script {
        Some(script) => script::record(script, target, &flags, children),
        None => {
            children.run(&side, None, |command| command.envs([NO_TF32]).stdout(Stdio::null()))?;
            Recording::of_run(target, &flags, code(request, target), run)
        }
    };
    Ok(match recording {
        Ok(recording) if children.interruption().is_none() => {
            files::write_json(&file, &recording)?;
            tracing::info!("recorded {target} in {}", file.display());
            Evidence::Ran(recording.into())
        }
        Ok(_) => Evidence::Failed(Error::failed("interrupted")),
        Err(error) => Evidence::Failed(error),
    })
}
