//! `hpurun bench`.

mod flags;
mod jobs;

use std::path::Path;
use std::process::{Command, Stdio};

use hpurun_core::record::Status;
use hpurun_core::{Error, Result, counted, files, variables};
use hpurun_launch::RankPlan;
use hpurun_report::{Content, Report};
use hpurun_study::scaling::{STUDY_FILE, Size, Study, Workload};
use serde::Deserialize;

pub use self::flags::Args;
use crate::output;
use crate::sequence::{Folder, Runs, hpurun};

pub fn run(args: &Args) -> Result<u8> {
    // The study keeps this with its secrets masked.
    let workload = args.workload()?;
    let mut study = Study::new(workload.clone(), &args.cards, args.repeats, args.min_efficiency);
    if let Some(flags) = &args.submit {
        return jobs::submit_and_gather(args, flags, &workload, study);
    }
    let mut runs = Runs::new()?;
    let path = args.folder.choose("bench", None)?;
    if args.part {
        measure(args, &workload, &mut study, &path, &mut runs, |_| Ok(()))?;
        return Ok(runs.interruption().unwrap_or(exit_code(&study)));
    }
    // Every size is planned before any runs, so that one which cannot work costs no card time.
    for cards in study.sizes() {
        let planned = plan(args, &workload, cards)?;
        if let Some(code) = runs.interruption() {
            return Ok(code);
        }
        let Some(plan) = planned else {
            return Err(Error::usage(format!(
                "the study cannot run on {}, so nothing ran",
                counted(cards, "card")
            )));
        };
        study.threads = plan.threads();
    }
    let folder = open(args, path, &mut study)?;
    measure(args, &workload, &mut study, &folder.path, &mut runs, |study| save(study, &folder))?;
    let code = runs.interruption().unwrap_or(exit_code(&study));
    finish(args, study, &folder).map(|()| code)
}

#[derive(Deserialize)]
struct Plan {
    ranks: Vec<RankPlan>,
}

impl Plan {
    /// Left alone, a lone rank would take every core, and the study would compare unequal cards.
    fn threads(&self) -> Option<u32> {
        let variable = self.ranks.first()?.variables.iter().find(|it| it.name == "OMP_NUM_THREADS")?;
        variable.value.as_ref()?.parse().ok()
    }
}

/// `None` if the child refuses, which it has then explained.
fn plan(args: &Args, workload: &Workload, cards: u32) -> Result<Option<Plan>> {
    let answer = command(args, workload, cards, ["--plan", "--json"])?.stderr(Stdio::inherit()).output()?;
    Ok(serde_json::from_slice(&answer.stdout).ok())
}

fn command(
    args: &Args,
    workload: &Workload,
    cards: u32,
    more: [impl AsRef<std::ffi::OsStr>; 2],
) -> Result<Command> {
    let (name, work) = workload.command.split_at(1);
    let mut command = hpurun(name)?;
    command.args(["-n", &cards.to_string()]).args(more).args(&args.launch.words).args(work);
    command.env(variables::SCALING, workload.scaling.to_string());
    Ok(command)
}

/// Takes the folder, and whatever an earlier attempt measured in it.
fn open(args: &Args, path: std::path::PathBuf, study: &mut Study) -> Result<Folder> {
    let folder = args.folder.claim(path, "bench")?;
    if folder.path.join(STUDY_FILE).exists() {
        let earlier = Study::read(&folder.path)?;
        if earlier.workload != study.workload {
            let (scaling, command) = (earlier.workload.scaling, earlier.workload.command.join(" "));
            return Err(Error::usage(format!(
                "{} is a study of other work: {scaling} scaling of `{command}`",
                folder.path.display()
            ))
            .fix("use the earlier flags, or start afresh with another --out"));
        }
        (study.threads, study.jobs) = (earlier.threads, earlier.jobs);
    }
    study.gather(&folder.path)?;
    save(study, &folder)?;
    Ok(folder)
}

fn save(study: &Study, folder: &Folder) -> Result<()> {
    files::write_json(&folder.path.join(STUDY_FILE), study)
}

/// The sizes take turns, so that a drift in the machine's speed meets all alike. One that fails is given up.
fn measure(
    args: &Args,
    workload: &Workload,
    study: &mut Study,
    folder: &Path,
    runs: &mut Runs,
    save: impl Fn(&Study) -> Result<()>,
) -> Result<()> {
    study.gather(folder)?;
    let mut given_up = Vec::new();
    while runs.interruption().is_none() {
        let wanting =
            study.points.iter().filter(|point| study.missing(point) > 0 && !given_up.contains(&point.cards));
        let Some((done, cards)) = wanting.map(|point| (point.samples.len(), point.cards)).min() else {
            break;
        };
        tracing::info!(
            event = "point",
            cards,
            "{}, run {} of {}",
            counted(cards, "card"),
            done + 1,
            study.repeats
        );
        let out = Size::new(folder, cards).next_run()?;
        let mut command =
            command(args, workload, cards, ["--out".as_ref(), std::path::absolute(&out)?.as_os_str()])?;
        command.envs(study.threads.map(|threads| ("OMP_NUM_THREADS", threads.to_string())));
        // Only the study's results go to stdout.
        command.stdout(if args.script.is_empty() { Stdio::null() } else { std::io::stderr().into() });
        runs.run(&mut command, &out)?;
        study.gather(folder)?;
        save(study)?;
        if study.points.iter().any(|point| point.cards == cards && point.samples.len() == done) {
            given_up.push(cards);
        }
    }
    Ok(())
}

fn exit_code(study: &Study) -> u8 {
    u8::from(study.status != Status::Succeeded)
}

fn finish(args: &Args, study: Study, folder: &Folder) -> Result<()> {
    if study.status != Status::Succeeded {
        let fix = format!(
            "to carry on, run the same command with `--resume --out {}` right after `bench`",
            folder.path.display()
        );
        tracing::warn!(fix, "the study is incomplete; its finished runs are kept");
    }
    match args.folder.json {
        true => output::json(&study),
        false => super::report::print(&Report::of(&folder.path, Content::Study(study.into()))),
    }
}
