//! The user's packages and code, as `submit` prepares them for a job.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use hpurun_core::job_record::Submission;
use hpurun_core::{Error, Result, counted, variables};
use hpurun_job::{Job, Site, Task};
use hpurun_project::{Code, Requirements};
use hpurun_request::{JobFlags, MakeEnvironment, Request};

use crate::command::JobCommand;
use crate::job::absolute_in;

/// Points the job to the environment of `--requirements`. Returns the task that makes it, if it is not there yet.
pub fn use_requirements(flags: &JobFlags, here: &Path, job: &mut Job, site: &Site) -> Result<Option<Task>> {
    let Some(file) = &flags.requirements else { return Ok(None) };
    let file = absolute_in(here, file)?;
    if let Task::Hpurun(words) = &job.task
        && JobCommand::parse(words)?.request.python_mut().is_some_and(|python| python.path.is_some())
    {
        return Err(
            Error::usage("--python would hide the packages of --requirements").fix("remove one of them")
        );
    }
    let device = site.cards.device.into();
    let requirements = Requirements::read(file.as_ref(), job.folder(site).as_ref(), device)?;
    let cache = site.storage.cache.clone().unwrap_or_else(|| site.storage.own("cache"));
    if site.volume_of(&file).is_none() {
        return Err(Error::usage(format!("Pods do not mount {file}, so no job could install it"))
            .fix("submit from a folder on shared storage, or pass --mount ."));
    }
    if site.volume_of(&cache).is_none_or(|volume| volume.read_only) {
        return Err(Error::usage(format!("an environment cannot be kept in {cache}"))
            .fix("set storage.cache in the site profile to a folder on a writable volume"));
    }
    requirements.check(&python_files(job)?)?;
    if flags.snapshot && requirements.has_editable_package() {
        tracing::warn!(fix = "remove -e from its line", "--snapshot does not freeze an editable package");
    }
    let into = requirements.environment(cache.as_ref(), &site.image.name);
    job.env.insert(variables::PYTHON.into(), into.join("bin/python").display().to_string());
    // The link to its Python leads into the image.
    let is_made = site.shares(&into) && into.join("pyvenv.cfg").exists();
    let make = MakeEnvironment {
        requirements: file.into(),
        sha256: requirements.sha256,
        into,
        device: Some(device),
    };
    Ok((!is_made).then(|| Task::Hpurun(Request::from(make).to_words())))
}

/// Those that the job's command or its batch script names.
fn python_files(job: &Job) -> Result<Vec<PathBuf>> {
    Ok(match &job.task {
        Task::Hpurun(words) => JobCommand::parse(words)?.request.python_files(),
        Task::Script(script) => {
            let lines = script.text.lines().filter(|line| !line.trim_start().starts_with('#'));
            let words = lines.flat_map(str::split_whitespace).map(|word| word.trim_matches(['"', '\'']));
            words.filter(|word| word.ends_with(".py")).map(PathBuf::from).collect()
        }
        _ => Vec::new(),
    })
}

/// The job's script and its arguments, if this machine has the folder that the job runs it in.
fn command_here(job: &Job, site: &Site) -> Result<Option<Vec<OsString>>> {
    let command = match &job.task {
        Task::Hpurun(words) => JobCommand::parse(words)?.request.own_command(),
        Task::Script(script) => vec![script.path.clone().into()],
        _ => Vec::new(),
    };
    Ok(Some(command).filter(|command| !command.is_empty() && site.shares(job.folder(site))))
}

/// Refuses a job that would leave its snapshot, and so not be frozen.
pub fn check_snapshot(job: &Job, site: &Site) -> Result<()> {
    let (Some(command), Task::Hpurun(words), true) =
        (command_here(job, site)?, &job.task, site.shares(&site.storage.home))
    else {
        return Err(Error::usage(
            "--snapshot needs a script, in a folder that this machine and the Pods share",
        )
        .fix("submit `-- run SCRIPT` on the login node, from the project's folder"));
    };
    let leaves = |path: &PathBuf| path.is_absolute() || path.iter().any(|part| part == "..");
    // A program such as /usr/bin/env is not the user's code.
    let scripts = command
        .first()
        .map(PathBuf::from)
        .filter(|script| script.extension().is_some())
        .into_iter()
        .chain(python_files(job)?);
    if let Some(script) = scripts.into_iter().find(leaves) {
        return Err(Error::usage(format!("--snapshot cannot freeze {}", script.display())).fix(
            "submit from the project's top folder, and name the script by its path inside that folder",
        ));
    }
    match JobCommand::parse(words)?.request.out().filter(|out| out.is_relative()) {
        Some(out) => {
            Err(Error::usage(format!("under --snapshot, --out {} would be inside the copy", out.display()))
                .fix("give --out an absolute path, or remove it"))
        }
        None => Ok(()),
    }
}

/// Notes what the project is like now, and with `takes_snapshot` copies it.
pub fn describe(submission: &mut Submission, job: &Job, site: &Site, takes_snapshot: bool) -> Result<()> {
    let Some(command) = command_here(job, site)? else { return Ok(()) };
    let folder = Path::new(job.folder(site));
    let code = Code::of(folder, &command);
    if takes_snapshot {
        let name = hpurun_project::short_digest([job.folder(site), &code.sha256]);
        let copy = Path::new(&site.storage.own("snapshots")).join(name);
        code.copy_to(&copy, &[])?;
        if code.beyond_limits > 0 {
            let count = counted(code.beyond_limits, "source or configuration file");
            tracing::warn!(
                "the snapshot leaves out {count} beyond its size limits; the job reads them when it runs"
            );
        }
        submission.snapshot = Some(copy);
    }
    (submission.commit, submission.code_sha256) = (hpurun_project::commit(folder), Some(code.sha256));
    Ok(())
}
