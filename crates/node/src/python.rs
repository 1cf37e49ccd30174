//! Finding the user's Python, and asking it what it has without importing torch.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hpurun_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::gaudi::Release;
use crate::{Environment, command};

const DESCRIBE: &str = include_str!("../../../python/describe_interpreter.py");
/// A cold interpreter on a network file system is slow.
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    /// Not resolved, since a virtual environment is known by the path of its link.
    pub path: PathBuf,
    /// Such as "from PATH".
    pub origin: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interpreter {
    /// `sys.executable`, which sees through shims.
    pub executable: PathBuf,
    /// Such as "3.10".
    pub version: String,
    /// The folder of its libpython.
    pub library_folder: Option<PathBuf>,
    pub torch: Option<String>,
    /// The version of its Gaudi bridge: "unknown" for one without package metadata.
    pub bridge: Option<String>,
}

impl Interpreter {
    pub fn release(&self) -> Option<Release> {
        self.bridge.as_ref()?.parse().ok()
    }
}

/// The interpreters to consider, best first. One that the user named is the only one.
pub fn candidates(named: Option<&Path>, environment: &Environment) -> Result<Vec<Candidate>> {
    let find = |name: &Path, origin: &str| {
        let path =
            which::which_in(name, environment.raw("PATH"), std::env::current_dir().unwrap_or_default())
                .ok()?;
        Some(Candidate { path, origin: origin.to_owned() })
    };
    if let Some(named) = named {
        let missing = Error::usage(format!("--python {} is not a program", named.display()))
            .fix("give the path of an interpreter, such as .venv/bin/python");
        return Ok(vec![find(named, "from --python").ok_or(missing)?]);
    }
    let activated =
        |name| find(&Path::new(environment.get(name)?).join("bin/python"), &format!("from {name}"));
    let beside = || {
        let home = std::env::current_exe().ok()?.ancestors().nth(2)?.to_owned();
        home.join("pyvenv.cfg").exists().then(|| find(&home.join("bin/python"), "beside hpurun"))?
    };
    let mut found: Vec<Candidate> = Vec::new();
    for candidate in [
        activated("VIRTUAL_ENV"),
        // Conda activates its base in every shell, which is nobody's choice.
        activated("CONDA_PREFIX").filter(|_| environment.get("CONDA_DEFAULT_ENV") != Some("base")),
        beside(),
        find(Path::new("python3"), "from PATH"),
        find(Path::new("python"), "from PATH"),
    ]
    .into_iter()
    .flatten()
    {
        if found.iter().all(|earlier| earlier.path.parent() != candidate.path.parent()) {
            found.push(candidate);
        }
    }
    Ok(found)
}

pub fn not_found() -> Error {
    Error::usage("no Python was found on PATH")
        .fix("activate the environment that has PyTorch, or pass --python PATH")
}

pub fn describe(python: &Path) -> Result<Interpreter> {
    let unusable = |why: &str| {
        Error::usage(format!("{} does not work as a Python 3: {why}", python.display()))
            .fix("choose another with --python PATH")
    };
    let answer = command::ask(Command::new(python).args(["-c", DESCRIBE]), TIME_LIMIT)
        .map_err(|error| unusable(&error.to_string()))?;
    // A sitecustomize may print before the answer.
    serde_json::from_str(answer.stdout.lines().last().unwrap_or_default())
        .map_err(|_| unusable(answer.last_line()))
}
