//! `hpurun bench`: planning a study, and running what it lacks.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use hpurun_core::record::Status;
use hpurun_core::{Error, Result, counted, files, variables};
use hpurun_launch::{Children, Plan, StudyFolder};
use hpurun_request::{Bench, FolderFlags, LoggingFlags, Request};

use super::workload::Work;
use super::{STUDY_FILE, Size, Study, jobs};
use crate::Finished;

/// Measures here, or with `--submit` in one job for each size.
pub fn bench(request: &Bench, logging: &LoggingFlags) -> Result<Finished<Study>> {
    let work = Work::new(request)?;
    let (repeats, min_efficiency) = request.repeats_and_min_efficiency();
    let mut study = Study::new(work.workload(), &request.cards, repeats, min_efficiency);
    if let Some(flags) = &request.submit {
        let folder = jobs::submit_and_gather(flags, &request.results.folder, &work, &mut study)?;
        return Ok(finish(study, folder, None));
    }
    let mut children = Children::new(logging)?;
    if let (true, Some(folder)) = (request.part, &request.results.folder.out) {
        fs_err::create_dir_all(folder)?;
        measure(&work, &mut study, folder, &mut children, |_| Ok(()))?;
        return Ok(Finished::unreported(children.interruption().unwrap_or(exit_code(&study))));
    }
    study.threads = plan(request)?;
    if let Some(code) = children.interruption() {
        return Ok(Finished::unreported(code));
    }
    let folder = open(&request.results.folder, &mut study)?;
    measure(&work, &mut study, &folder.path, &mut children, |study| save(study, &folder))?;
    Ok(finish(study, folder.path, children.interruption()))
}

/// Plans every size before any runs, so that one which cannot work costs no card time. Returns the threads of a rank
/// at the largest size: a single rank would otherwise take every core, and the study would compare unequal cards.
pub(crate) fn plan(request: &Bench) -> Result<Option<u32>> {
    let (work, mut sizes) = (Work::new(request)?, request.cards.clone());
    sizes.sort_unstable();
    let mut threads = None;
    for cards in sizes {
        let plan = Plan::of_child(&work.run(cards, ".".as_ref(), ".".as_ref())).map_err(|error| {
            let message = format!("the study cannot run on {}: {error}", counted(cards, "card"));
            Error { fix: error.fix, ..Error::usage(message) }
        })?;
        let mut variables = plan.ranks.iter().take(1).flat_map(|rank| &rank.variables);
        threads =
            variables.find(|it| it.name == "OMP_NUM_THREADS").and_then(|it| it.value.as_ref()?.parse().ok());
    }
    Ok(threads)
}

/// Takes the folder, and whatever an earlier attempt measured in it.
pub(super) fn open(flags: &FolderFlags, study: &mut Study) -> Result<StudyFolder> {
    let folder = StudyFolder::claim(flags, "bench")?;
    if folder.path.join(STUDY_FILE).exists() {
        let earlier = Study::read(&folder.path)?;
        let meaning =
            |study: &Study| (Request::parse(&study.workload.command), study.workload.given_scaling());
        if meaning(&earlier) != meaning(study) {
            let (scaling, command) = (earlier.workload.given_scaling(), earlier.workload.command.join(" "));
            let message = format!(
                "{} is a study of other work: {scaling} scaling of `{command}`",
                folder.path.display()
            );
            return Err(
                Error::usage(message).fix("use the earlier flags, or start a new study with another --out")
            );
        }
        (study.threads, study.jobs) = (earlier.threads, earlier.jobs);
    }
    study.gather(&folder.path)?;
    save(study, &folder).map(|()| folder)
}

pub(super) fn save(study: &Study, folder: &StudyFolder) -> Result<()> {
    files::write_json(&folder.path.join(STUDY_FILE), study)
}

/// The sizes take turns, so that a drift in the machine's speed affects all alike. One that fails is not repeated.
fn measure(
    work: &Work,
    study: &mut Study,
    folder: &Path,
    children: &mut Children,
    save: impl Fn(&Study) -> Result<()>,
) -> Result<()> {
    study.gather(folder)?;
    let mut failed = Vec::new();
    while children.interruption().is_none() {
        let open =
            study.points.iter().filter(|point| study.missing(point) > 0 && !failed.contains(&point.cards));
        let Some((done, cards)) = open.map(|point| (point.samples.len(), point.cards)).min() else { break };
        tracing::info!(
            event = "point",
            cards,
            "{}, run {} of {}",
            counted(cards, "card"),
            done + 1,
            study.repeats
        );
        let run = work.run(
            cards,
            &std::path::absolute(folder)?,
            &std::path::absolute(Size::new(folder, cards).next_run()?)?,
        );
        // Only the study's results go to stdout.
        let stdout = if run.script().is_some() { std::io::stderr().into() } else { Stdio::null() };
        children.run(&run, None, |command| {
            command.env(variables::SCALING, work.scaling().to_string()).stdout(stdout);
            command.envs(study.threads.map(|threads| ("OMP_NUM_THREADS", threads.to_string())))
        })?;
        study.gather(folder)?;
        save(study)?;
        if study.points.iter().any(|point| point.cards == cards && point.samples.len() == done) {
            failed.push(cards);
        }
    }
    Ok(())
}

fn exit_code(study: &Study) -> u8 {
    u8::from(study.status != Status::Succeeded)
}

fn finish(study: Study, folder: PathBuf, interruption: Option<u8>) -> Finished<Study> {
    if study.status != Status::Succeeded {
        let fix = format!(
            "to continue, run the same command with `--resume --out {}` right after `bench`",
            folder.display()
        );
        tracing::warn!(fix, "the study is incomplete; its finished runs are kept");
    }
    Finished { exit_code: interruption.unwrap_or(exit_code(&study)), result: Some((folder, study)) }
}
