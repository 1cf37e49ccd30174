//! `--requirements` on this machine, and the Job that `submit --requirements` starts.

use std::path::{Path, PathBuf};

use hpurun_core::{Device, Error, Result};
use hpurun_node::{Environment, Node, Root, python};
use hpurun_project::Requirements;
use hpurun_request::{MakeEnvironment, Request};

/// Makes the environment if it is missing, and turns the flag into `--python`.
pub fn apply(request: &mut Request) -> Result<()> {
    let scripts = request.python_files();
    let is_for_jobs = matches!(request, Request::Bench(bench) if bench.submit.is_some());
    let avoids_cards = request.avoids_cards();
    let Some(flags) = request.python_mut() else { return Ok(()) };
    let Some(file) = flags.requirements.take() else { return Ok(()) };
    if is_for_jobs {
        return Err(Error::usage("with --submit, the jobs need the requirements, and this machine does not")
            .fix(format!("write --submit='--requirements {}'", file.display())));
    }
    let uses_gpus = !avoids_cards && Node::probe(&Root::from_environment()).gpus > 0;
    let device = if uses_gpus { Device::Cuda } else { Device::Hpu };
    let requirements = Requirements::read(&file, &std::env::current_dir()?, device)?;
    requirements.check(&scripts)?;
    let cache = Environment::current().cache_folder();
    flags.path = Some(requirements.provide(&base_python(flags.path.as_deref())?, &cache)?);
    Ok(())
}

pub fn make_environment(request: &MakeEnvironment) -> Result<u8> {
    let device = request.device.unwrap_or(Device::Hpu);
    let requirements = Requirements::read(&request.requirements, &std::env::current_dir()?, device)?;
    if requirements.sha256 != request.sha256 {
        return Err(Error::usage(format!(
            "{} has changed since it was submitted",
            request.requirements.display()
        ))
        .fix("submit the job again"));
    }
    requirements.make(&base_python(None)?, &request.into).map(|()| 0)
}

fn base_python(named: Option<&Path>) -> Result<PathBuf> {
    let first = python::candidates(named, &Environment::current())?.into_iter().next();
    first.map(|python| python.path).ok_or_else(python::not_found)
}
