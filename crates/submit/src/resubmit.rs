//! `hpurun resubmit`: the flags that a job was submitted with, once more, into its run folder.

use std::path::{Path, PathBuf};

use hpurun_core::job_record::{self, Submission};
use hpurun_core::{Error, Result, secrets, variables};
use hpurun_job::{Job, Site};
use hpurun_kube::Kubectl;
use hpurun_kube::status::{self, Status};
use hpurun_request::{Flags, JobFlags, Request, Resubmit};

use crate::command::JobCommand;
use crate::submit::{Submitted, submit_from};
use crate::{records, resolve_site};

/// The job that is submitted again.
pub struct Earlier {
    name: String,
    /// `None` if it never got as far as having one.
    folder: Option<PathBuf>,
    pub submission: Submission,
    /// Its object, if Kubernetes still has it.
    pub listed: Option<Status>,
}

impl Earlier {
    pub fn continue_in(&self, job: &mut Job, site: &mut Site) {
        job.name.clone_from(&self.name);
        job.env.insert(variables::RESUME.into(), "true".into());
        if let Some((runs, folder)) =
            self.folder.as_ref().and_then(|it| it.parent().zip(it.file_name()?.to_str()))
        {
            site.storage.runs = runs.display().to_string();
            job.continues = job_record::name_and_uid(folder).map(|(_, uid)| uid.to_owned());
        }
    }
}

pub fn resubmit(request: &Resubmit) -> Result<Submitted> {
    let site = resolve_site(&request.site)?;
    let kubectl = Kubectl::new(site.namespace.clone());
    let earlier = find(&kubectl, &site, &request.job)?;
    let args = with_secrets(&kubectl, &earlier, &request.env)?;
    let mut flags = JobFlags::parse(&args)
        .map_err(|why| Error::usage(format!("{} cannot be submitted as it was: {why}", earlier.name)))?;
    change(&mut flags, request)?;
    let here = earlier.submission.folder.clone();
    std::env::set_current_dir(&here).map_err(|error| {
        Error::usage(format!("cannot enter {}, from which it was submitted: {error}", here.display()))
    })?;
    submit_from(&here, &flags, Some(earlier), false)
}

fn find(kubectl: &Kubectl, site: &Site, name: &str) -> Result<Earlier> {
    let target = crate::target(name)?;
    let (folder, submission, listed) = match target.among(status::all(kubectl)?) {
        Ok(job) if !job.state.is_final() => {
            return Err(Error::usage(format!("{name} is still {}", job.state))
                .fix(format!("wait for it to end, or stop it with `hpurun cancel {name}`")));
        }
        Ok(job) if job.job_folder.is_some() || job.submission.is_none() || !job.is_expired => {
            (job.job_folder.clone().map(PathBuf::from), job.submission.clone(), Some(job))
        }
        // Kubernetes has forgotten it, or has removed the launcher that names its folder.
        found => match (records::newest_folder(site, &target.name), found) {
            (Some(folder), found) => (Some(folder.clone()), records::submission(&folder), found.ok()),
            (None, found) => found.map(|job| (None, job.submission.clone(), Some(job)))?,
        },
    };
    let submission = submission.ok_or_else(|| {
        let out = folder.as_deref().unwrap_or(Path::new("RUN_FOLDER")).display();
        Error::usage(format!("{name} has no record of how it was submitted"))
            .fix(format!("submit it with `--out {out} --resume` right after `train` or `run`"))
    })?;
    Ok(Earlier { name: target.name, folder, submission, listed })
}

/// No record holds a token. It comes from `--env`, from the earlier job's Secret, or from this shell.
fn with_secrets(kubectl: &Kubectl, earlier: &Earlier, given: &[(String, String)]) -> Result<Vec<String>> {
    let Earlier { name: job, submission, .. } = earlier;
    let mut args = submission.args.clone();
    for name in &submission.private {
        let reference = format!("$({name})");
        if !args.iter().any(|arg| arg.contains(&reference)) {
            continue;
        }
        let value = (given.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone()))
            .or_else(|| hpurun_kube::submit::secret_value(kubectl, &submission.secret_name(job), name))
            .or_else(|| std::env::var(name).ok())
            .ok_or_else(|| {
                let place = args.iter().find(|arg| arg.contains(&reference)).map(|arg| secrets::mask(arg));
                Error::usage(format!(
                    "the Secret of {job} has gone, with the value for {}",
                    place.unwrap_or_default()
                ))
                .fix(format!("set {name} in this shell, or pass --env {name}=VALUE"))
            })?;
        args.iter_mut().for_each(|arg| *arg = arg.replace(&reference, &value));
    }
    Ok(args)
}

fn change(flags: &mut JobFlags, request: &Resubmit) -> Result<()> {
    flags.time = request.time.or(flags.time);
    flags.cards = request.cards.or(flags.cards);
    flags.cpus = request.cpus.or(flags.cpus);
    flags.memory = request.memory.or(flags.memory);
    flags.retries = request.retries.or(flags.retries);
    flags.grace = request.grace.or(flags.grace);
    flags.generation = request.generation.clone().or(flags.generation.take());
    flags.exclude.extend(request.exclude.iter().cloned());
    flags.env.retain(|(name, _)| request.env.iter().all(|(new, _)| new != name));
    flags.env.extend(request.env.iter().cloned());
    if request.on_retry.is_some() {
        let command =
            flags.from_sbatch.is_none().then(|| JobCommand::parse(&flags.command)).and_then(Result::ok);
        let Some(Request::Run(mut run)) = command.map(|command| command.request) else {
            return Err(Error::usage("--on-retry is for a job whose command is `run`")
                .fix("`train` resumes by itself, and a batch script is converted again as it is now"));
        };
        run.retry.on_retry.clone_from(&request.on_retry);
        flags.command = Request::Run(run).to_words();
    }
    Ok(())
}
