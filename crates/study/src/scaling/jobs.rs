//! `bench --submit`: one job for each size, which adds its runs to the study's folder on shared storage.

use std::path::PathBuf;

use hpurun_core::{Error, Result, counted};
use hpurun_job::Site;
use hpurun_kube::{Kubectl, status};
use hpurun_request::{Flags, FolderFlags, JobFlags};

use super::Study;
use super::measure::{open, save};
use super::workload::Work;

/// Returns the study's folder.
pub fn submit_and_gather(
    flags: &str,
    folder: &FolderFlags,
    work: &Work,
    study: &mut Study,
) -> Result<PathBuf> {
    let shared = parse(flags)?;
    let (_, site) = hpurun_submit::resolve_job(&shared)?;
    let path = shared_folder(folder, &site)?;
    let submit = |cards: u32, dry_run| {
        let job =
            JobFlags { cards: Some(cards), command: work.job(cards, &path).to_words(), ..shared.clone() };
        hpurun_submit::submit(&job, dry_run).map_err(|error| Error {
            message: format!("the job for {} was not submitted: {error}", counted(cards, "card")),
            ..error
        })
    };
    // Nothing is submitted unless everything can be.
    study.sizes().into_iter().try_for_each(|cards| submit(cards, true).map(drop))?;

    let folder = open(&FolderFlags { out: Some(path.clone().into()), resume: folder.resume }, study)?;
    let kubectl = Kubectl::new(site.namespace.clone());
    let known = status::all(&kubectl)?;
    let incomplete: Vec<_> =
        study.points.iter().filter(|point| study.missing(point) > 0).map(|point| point.cards).collect();
    for &cards in &incomplete {
        let earlier = study.jobs.get(&cards);
        if !known.iter().any(|job| Some(&job.name) == earlier && !job.state.is_final()) {
            study.jobs.insert(cards, submit(cards, false)?.target.name);
            save(study, &folder)?;
        }
    }
    tracing::info!(
        "the jobs continue if you stop waiting; `hpurun report {path}` shows what they have measured"
    );
    for cards in incomplete {
        let target = status::Target { kind: None, name: study.jobs[&cards].clone() };
        match target
            .among(status::all_patiently(&kubectl))
            .and_then(|job| status::wait(&kubectl, job, |_| false))
        {
            Ok(job) => hpurun_submit::log_ending(&job),
            Err(error) => error.log(),
        }
        study.gather(&folder.path)?;
        save(study, &folder)?;
    }
    Ok(folder.path)
}

/// The flags that all jobs share, with one card and a check standing in for each job's own.
fn parse(flags: &str) -> Result<JobFlags> {
    let words =
        shlex::split(flags).ok_or_else(|| Error::usage("--submit has a quote that is never closed"))?;
    let own = ["--cards", "--name", "--array", "--from-sbatch", "--"];
    if let Some(flag) = words.iter().find(|word| own.contains(&word.split('=').next().unwrap_or_default())) {
        return Err(
            Error::usage(format!("--submit cannot take {flag}: the study sets that")).fix("remove it")
        );
    }
    JobFlags::parse(&[words, ["--cards=1", "--", "check"].map(String::from).into()].concat()).map_err(|why| {
        Error::usage(format!("--submit: {why}")).fix("see the flags with `hpurun manifest --help`")
    })
}

fn shared_folder(flags: &FolderFlags, site: &Site) -> Result<String> {
    hpurun_launch::check_resume(flags)?;
    let new =
        || hpurun_launch::new_folders(site.storage.runs.as_ref(), "bench", None).find(|path| !path.exists());
    let folder = hpurun_submit::absolute(&flags.out.clone().or_else(new).unwrap_or_default())?;
    if !site.shares(&folder) || site.volume_of(&folder).is_some_and(|volume| volume.read_only) {
        return Err(Error::usage(format!("{folder} is not on storage that both this machine and the Pods can write to"))
            .fix("pass such a folder with --out, or run all sizes in one job: hpurun submit --cards 16 -- bench --cards 1,8,16"));
    }
    Ok(folder)
}
