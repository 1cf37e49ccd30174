//! `bench --submit`: one job a size, each adding its runs to the study's folder on shared storage.

use std::process::Stdio;

use hpurun_core::{Error, Result, counted};
use hpurun_job::Site;
use hpurun_kube::{Kubectl, status};
use hpurun_study::scaling::{Study, Workload};

use super::Args;
use crate::commands::job_args::{JobArgs, absolute};
use crate::sequence::{hpurun, parse};

pub fn submit_and_gather(args: &Args, flags: &str, workload: &Workload, mut study: Study) -> Result<u8> {
    let flags =
        shlex::split(flags).ok_or_else(|| Error::usage("--submit has a quote that is never closed"))?;
    let own = ["--cards", "--name", "--array", "--"];
    if let Some(flag) = flags.iter().find(|word| own.contains(&word.split('=').next().unwrap_or_default())) {
        return Err(
            Error::usage(format!("--submit cannot take {flag}: the study decides that")).fix("leave it out")
        );
    }
    let words = |cards: u32, folder: &str| {
        [&flags[..], &[format!("--cards={cards}"), "--".into()], &args.for_job(workload, cards, folder)]
            .concat()
    };
    let site = site_of(&flags)?;
    let path = absolute(&args.folder.choose("bench", Some(site.storage.runs.as_ref()))?)?;
    check_reach(&site, &path)?;
    // Nothing is submitted unless everything can be.
    for cards in study.sizes() {
        submit(&["--dry-run".into()], &words(cards, &path), cards)?;
    }

    let folder = super::open(args, path.clone().into(), &mut study)?;
    let kubectl = Kubectl::new(site.namespace.clone());
    let known = status::all(&kubectl)?;
    let wanting: Vec<_> =
        study.points.iter().filter(|point| study.missing(point) > 0).map(|point| point.cards).collect();
    for &cards in &wanting {
        let earlier = study.jobs.get(&cards);
        if !known.iter().any(|job| Some(&job.name) == earlier && !job.state.is_final()) {
            study.jobs.insert(cards, submit(&[], &words(cards, &path), cards)?);
            super::save(&study, &folder)?;
        }
    }
    tracing::info!(
        "the jobs go on if you stop waiting; `hpurun report {path}` shows what they have measured"
    );
    for cards in wanting {
        let target = status::Target { kind: None, name: study.jobs[&cards].clone() };
        let ended =
            status::all(&kubectl).and_then(|jobs| status::wait(&kubectl, target.among(jobs)?, |_| false));
        match ended {
            Ok(job) => crate::commands::status::announce(&job),
            Err(error) => crate::logging::report(&error),
        }
        study.gather(&folder.path)?;
        super::save(&study, &folder)?;
    }
    let code = super::exit_code(&study);
    super::finish(args, study, &folder).map(|()| code)
}

/// The site as these flags of `hpurun submit` make it.
fn site_of(flags: &[String]) -> Result<Site> {
    let words = [flags, &["--cards=1".into(), "--".into(), "check".into()]].concat();
    let job = parse::<JobArgs>(&words).map_err(|why| {
        Error::usage(format!("--submit: {why}")).fix("see the flags with `hpurun manifest --help`")
    })?;
    Ok(job.resolve()?.1)
}

fn check_reach(site: &Site, folder: &str) -> Result<()> {
    if !site.volume_of(folder).is_some_and(|volume| volume.is_here() && !volume.read_only) {
        return Err(Error::usage(format!("{folder} is not on storage that both this machine and the Pods can write"))
            .fix("pass such a folder with --out, or run all sizes in one job: hpurun submit --cards 16 -- bench --cards 1,8,16"));
    }
    Ok(())
}

/// Returns the job's name.
fn submit(mode: &[String], words: &[String], cards: u32) -> Result<String> {
    let answer = hpurun(["submit"])?.args(mode).args(words).stderr(Stdio::inherit()).output()?;
    let refusal = format!("the job for {} was not submitted", counted(cards, "card"));
    match answer.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&answer.stdout).trim().to_owned()),
        Some(2) => Err(Error::usage(refusal)),
        _ => Err(Error::failed(refusal)),
    }
}
