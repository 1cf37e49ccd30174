//! Finding an engine's program, and a Python that it can use.

pub mod libtorch;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hpurun_core::engine::{Code, Description, LIBTORCH_VERSION};
use hpurun_core::{Device, EngineKind, Error, Result, variables};
use hpurun_node::Environment;
use hpurun_node::command::{self, Answer};
use hpurun_node::python::{self, Candidate, Interpreter};

const REBUILD: &str =
    "build hpurun on this machine, with `make build` or `pip install .` in its source folder";

/// The engine's program: in `HPURUN_ENGINE_DIR`, or else beside hpurun.
pub fn find(kind: EngineKind, environment: &Environment) -> Result<PathBuf> {
    let program = match environment.get(variables::ENGINE_DIR) {
        Some(folder) => std::path::absolute(folder)?.join(kind.program()),
        None => std::env::current_exe()?.with_file_name(kind.program()),
    };
    if program.is_file() {
        return Ok(program);
    }
    let missing = format!("--engine {kind} needs {}, which does not exist", program.display());
    Err(match kind {
        EngineKind::Torch => Error::usage(missing)
            .fix(format!("{REBUILD}; in an unmodified image, run `hpurun submit --install` once")),
        EngineKind::Tch => Error::usage(format!(
            "{missing}: it is optional, and its build was skipped or failed"
        ))
        .fix(format!(
            "use --engine torch, or run `make build` in hpurun's source folder, with torch {LIBTORCH_VERSION}"
        )),
    })
}

/// The code that an engine runs on a device. It is empty, with a warning, if the engine cannot say.
pub fn code(kind: EngineKind, device: Device, python: Option<&Path>, environment: &Environment) -> Code {
    let of_device = |codes: Vec<(Device, Code)>| codes.into_iter().find(|(listed, _)| *listed == device);
    match ask_for_code(kind, python, environment) {
        Ok(codes) => of_device(codes).map(|(_, code)| code).unwrap_or_default(),
        Err(error) => {
            tracing::warn!("cannot show the code of the {kind} engine: {error}");
            Code::default()
        }
    }
}

fn ask_for_code(
    kind: EngineKind,
    python: Option<&Path>,
    environment: &Environment,
) -> Result<Vec<(Device, Code)>> {
    let engine = find(kind, environment)?;
    let ask = |python: Option<&Interpreter>| {
        let answer = ask(&engine, "--code", python, environment)?;
        serde_json::from_str(&answer.stdout).map_err(|_| does_not_start(&engine, answer.last_line()))
    };
    match ask(None) {
        // The loader may find libpython only in the library folder of the user's Python.
        Err(_) if kind == EngineKind::Torch => ask(Some(&python_for(&engine, python, environment)?.1)),
        answer => answer,
    }
}

fn ask(engine: &Path, flag: &str, python: Option<&Interpreter>, environment: &Environment) -> Result<Answer> {
    let libraries = python.and_then(|python| library_path(python, environment));
    let mut command = Command::new(engine);
    command.arg(flag).envs(libraries.map(|path| ("LD_LIBRARY_PATH", path)));
    command::ask(&mut command, Duration::from_secs(60))
        .map_err(|error| does_not_start(engine, &error.to_string()))
}

fn does_not_start(engine: &Path, reason: &str) -> Error {
    Error::usage(format!("{} does not start: {reason}", engine.display())).fix(REBUILD)
}

/// The first of the user's Pythons that has torch, and whose libpython the engine is linked to.
pub fn python_for(
    engine: &Path,
    named: Option<&Path>,
    environment: &Environment,
) -> Result<(Candidate, Interpreter)> {
    let mut errors: Vec<Error> = Vec::new();
    for candidate in python::candidates(named, environment)? {
        match python::describe(&candidate.path)
            .and_then(|found| check(engine, &found, environment).map(|()| found))
        {
            Ok(interpreter) => {
                for error in errors {
                    tracing::warn!("{error}; using {} instead", candidate.path.display());
                }
                return Ok((candidate, interpreter));
            }
            Err(error) => errors.push(error),
        }
    }
    let causes: Vec<_> = errors.iter().map(Error::to_string).collect();
    let first = errors.into_iter().next().ok_or_else(python::not_found)?;
    Err(Error { message: causes.join("\n  "), ..first })
}

fn check(engine: &Path, python: &Interpreter, environment: &Environment) -> Result<()> {
    let Interpreter { executable, version, .. } = python;
    let (name, executable) = (engine.display(), executable.display());
    let other_version = |linked: &str| {
        Error::usage(format!("{name} embeds Python {linked}, and {executable} is Python {version}")).fix(
            format!("pass --python with a Python {linked} that has torch, or run `{executable} -m pip install .` in hpurun's source folder"),
        )
    };
    let answer = ask(engine, "--describe", Some(python), environment)?;
    let Ok(description) = serde_json::from_str::<Description>(&answer.stdout) else {
        // The loader names the library that it misses, as in "libpython3.10.so.1.0: cannot open".
        let linked =
            answer.stderr.split_once(": libpython").and_then(|(_, rest)| Some(rest.split_once(".so")?.0));
        return Err(match linked {
            Some(linked) if linked != version => other_version(linked),
            Some(_) => {
                Error::usage(format!("{executable} has no shared libpython{version} for {name} to embed"))
                    .fix(format!(
                        "install it (`apt-get install libpython{version}`), or pass --python with another"
                    ))
            }
            None => does_not_start(engine, answer.last_line()),
        });
    };
    check_version(engine, &description)?;
    if let Some(linked) = description.python.filter(|linked| linked != version) {
        return Err(other_version(&linked));
    }
    if python.torch.is_none() {
        return Err(Error::usage(format!("{executable} has no torch"))
            .fix("activate the environment that has PyTorch, or pass --python PATH"));
    }
    Ok(())
}

fn check_version(engine: &Path, Description { version, .. }: &Description) -> Result<()> {
    let own = env!("CARGO_PKG_VERSION");
    if version != own {
        return Err(Error::usage(format!("{} is version {version}, and hpurun is {own}", engine.display()))
            .fix(REBUILD));
    }
    Ok(())
}

/// The loader's path with the Python's library folder at its end, unless the loader looks there anyway.
pub(crate) fn library_path(python: &Interpreter, environment: &Environment) -> Option<OsString> {
    let system = ["/usr/lib", "/usr/lib64", "/lib", "/lib64"];
    let folder =
        python.library_folder.clone().filter(|folder| !system.iter().any(|root| folder.starts_with(root)))?;
    let listed = environment.get("LD_LIBRARY_PATH").into_iter().flat_map(std::env::split_paths);
    std::env::join_paths(listed.chain([folder])).ok()
}
