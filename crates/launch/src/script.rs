//! Working out what `hpurun run` was given: a script, a module or a program.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use hpurun_core::{Error, Result};
use hpurun_node::Environment;
use hpurun_node::python::{self, Candidate};
use sha2::{Digest, Sha256};

use crate::Work;

/// Programs and modules that start ranks of their own.
const LAUNCHERS: [&str; 8] = [
    "torchrun",
    "accelerate",
    "deepspeed",
    "mpirun",
    "mpiexec",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
];

/// A larger file is a program or data, which would take long to read.
const LARGEST_SCRIPT: u64 = 16 << 20;

/// `command` is the script, module or program, and then its arguments.
pub fn resolve(
    mut command: Vec<OsString>,
    is_module: bool,
    python: Option<&Candidate>,
    environment: &Environment,
) -> Result<Work> {
    let first = command.first().cloned().unwrap_or_default();
    let path = Path::new(&first);
    let has_extension =
        |wanted: &str| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
    let folder = std::env::current_dir().unwrap_or_default();
    let missing = || {
        Error::usage(format!(
            "there is no script or program {} (the working folder is {})",
            path.display(),
            folder.display()
        ))
        .fix("check the path; in a Pod, the file must be in the image or on a mounted volume")
    };
    if has_extension("ipynb") && !is_module {
        return Err(Error::usage(format!("{} is a notebook", path.display()))
            .fix("turn it into a script with `jupyter nbconvert --to script`"));
    }
    if !is_module && !has_extension("py") {
        let search = search_path(python, environment).or(environment.raw("PATH").map(Into::into));
        if which::which_in(path, search, &folder).is_ok() {
            return Ok(Work::Program(command));
        }
        if which::which_in(Path::new(".").join(path), None::<&str>, &folder).is_ok() {
            command[0] = Path::new(".").join(path).into();
            return Ok(Work::Program(command));
        }
        if has_extension("sh") && path.is_file() {
            command.insert(0, "bash".into());
            return Ok(Work::Program(command));
        }
        if let Some(interpreter) = interpreter_line(path).filter(|line| !line.contains("python")) {
            return Err(Error::usage(format!(
                "{} is for {interpreter}, and is not executable",
                path.display()
            ))
            .fix("run `chmod +x` on it; for an sbatch file, see `hpurun submit --from-sbatch`"));
        }
    }
    if is_module {
        command.insert(0, "-m".into());
    } else if !path.exists() {
        return Err(missing());
    }
    python.map(|_| Work::Python(command)).ok_or_else(python::not_found)
}

/// One digest of the script, module or program, and of the other scripts that its arguments name.
pub(crate) fn digest(work: &Work) -> Option<String> {
    let (Work::Python(words) | Work::Program(words)) = work else { return None };
    let is_script = |path: &&Path| path.extension().is_some_and(|kind| kind == "py" || kind == "sh");
    let mut paths: Vec<PathBuf> = words.first().into_iter().map(PathBuf::from).collect();
    paths.extend(words.iter().skip(1).map(Path::new).filter(is_script).map(Path::to_owned));
    if let Some(module) = words.iter().skip_while(|word| *word != "-m").nth(1) {
        let folder = PathBuf::from(module.to_string_lossy().replace('.', "/"));
        paths.extend([folder.with_extension("py"), folder.join("__main__.py")]);
    }
    paths.retain(|path| path.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST_SCRIPT));
    let texts = paths.iter().flat_map(std::fs::read);
    (!paths.is_empty()).then(|| hex::encode(texts.fold(Sha256::new(), Digest::chain_update).finalize()))
}

/// What follows `#!` in a file's first line.
fn interpreter_line(path: &Path) -> Option<String> {
    let mut line = String::new();
    let file = std::fs::File::open(path.is_file().then_some(path)?).ok()?;
    BufReader::new(file.take(256)).read_line(&mut line).ok()?;
    Some(line.strip_prefix("#!")?.trim().to_owned())
}

/// `PATH` with the Python's folder first, so that `python` and `torchrun` are its own. `None` if it is on `PATH`.
pub(crate) fn search_path(python: Option<&Candidate>, environment: &Environment) -> Option<OsString> {
    let folder = python?.path.parent()?;
    let mut folders: Vec<_> =
        std::env::split_paths(environment.raw("PATH").unwrap_or("/usr/bin:/bin".as_ref())).collect();
    if folders.iter().any(|listed| listed == folder) {
        return None;
    }
    folders.insert(0, folder.to_owned());
    std::env::join_paths(folders).ok()
}

/// Whether the work is itself a launcher, whose children would all inherit one card and one share of the CPUs.
pub(crate) fn starts_ranks(work: &Work) -> bool {
    let (Work::Python(words) | Work::Program(words)) = work else { return false };
    let module = words.iter().take(3).skip_while(|word| *word != "-m").nth(1);
    let program = words.first().filter(|_| matches!(work, Work::Program(_)));
    (program
        .and_then(|program| Path::new(program).file_name())
        .into_iter()
        .chain(module.map(OsString::as_os_str)))
    .any(|name| LAUNCHERS.iter().any(|launcher| name == *launcher))
}
