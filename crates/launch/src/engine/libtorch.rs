//! Whether `--engine tch` can do a job, and has the libtorch that it was built for.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hpurun_core::engine::LIBTORCH_VERSION;
use hpurun_core::{Device, Error, Mode, Result};
use hpurun_node::command;

use crate::Job;

const LIBRARY: &str = "libtorch_cpu.so";

pub(crate) fn no_hpu() -> Error {
    Error::usage("--engine tch does not support the HPU").fix("use --engine torch, or --device cpu")
}

/// Refuses what only the other engine does. It needs neither a card nor the engine.
pub fn check_job(job: &Job) -> Result<()> {
    if job.device == Some(Device::Hpu) || job.emulation.is_some() {
        return Err(no_hpu());
    }
    let flag = match job.mode {
        Some(mode @ (Mode::Lazy | Mode::Compile)) => format!("{mode} mode"),
        _ if job.training().is_some_and(|options| options.graphs) => "--graphs".to_owned(),
        _ => return Ok(()),
    };
    Err(Error::usage(format!("--engine tch does not support {flag}"))
        .fix("use --engine torch, or remove that flag"))
}

/// Another libtorch would stop the engine at a missing C++ symbol, or let it run on other layouts of its objects.
pub fn check_library(engine: &Path) -> Result<()> {
    let fix = format!("install torch=={LIBTORCH_VERSION} and run `make build`, or use --engine torch");
    let built_for = format!("{} was built for libtorch {LIBTORCH_VERSION}", engine.display());
    let no_start = |why: &str| Error::usage(format!("{built_for}, and does not start: {why}")).fix(&fix);
    let ask = |command: &mut Command| {
        command::ask(command, Duration::from_secs(60)).map_err(|error| no_start(&error.to_string()))
    };
    // With this variable the loader lists the libraries that it finds, and runs nothing.
    let listing = ask(Command::new(engine).env("LD_TRACE_LOADED_OBJECTS", "1"))?;
    let Some(library) = listed_library(&listing.stdout) else {
        return Err(Error::usage(format!("{built_for}, but cannot find {LIBRARY}")).fix(fix));
    };
    if let Some(found) = version_of(&library) {
        // Starting the engine only to ask would load libtorch twice, and add half to the time to the first step.
        if found == LIBTORCH_VERSION {
            return Ok(());
        }
        return Err(Error::usage(format!("{built_for}, and {} is version {found}", library.display()))
            .fix(format!("if LD_LIBRARY_PATH contains that folder, remove it; otherwise {fix}")));
    }
    let answer = ask(Command::new(engine).arg("--describe"))?;
    let description = serde_json::from_str(&answer.stdout).map_err(|_| no_start(answer.last_line()))?;
    super::check_version(engine, &description)
}

/// From a line such as `libtorch_cpu.so => /lib/libtorch_cpu.so (0x7f00)`.
fn listed_library(listing: &str) -> Option<PathBuf> {
    let found = listing.lines().find_map(|line| line.trim().strip_prefix(LIBRARY)?.strip_prefix(" => "))?;
    Some(found.rsplit_once(" (0x")?.0.into())
}

/// A wheel, a conda package and libtorch's own archive all have this header.
fn version_of(library: &Path) -> Option<String> {
    let header = library.parent()?.join("../include/torch/csrc/api/include/torch/version.h");
    let header = std::fs::read_to_string(header).ok()?;
    let part = |name| {
        let definition = format!("#define TORCH_VERSION_{name} ");
        header.lines().find_map(|line| line.strip_prefix(&definition))
    };
    Some([part("MAJOR")?, part("MINOR")?, part("PATCH")?].join("."))
}
