//! Unpacks the emulator and has it compile its device.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hpurun_core::{Error, Result, files};
use serde::Deserialize;

include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// What `build.py` prints.
#[derive(Deserialize)]
#[serde(untagged)]
enum Answer {
    Device { compiled: bool },
    Failure { message: String, fix: String },
}

/// Makes the emulator ready for `python`, and returns the folder to add to `PYTHONPATH`.
///
/// Many processes may call this at once. It refuses a Python that has Intel's own bridge.
pub fn install(python: &Path, cache: &Path) -> Result<PathBuf> {
    let folder = unpack(&std::path::absolute(cache)?.join("emulator"))?;
    if !is_compiled_after(python, &folder, "status")? {
        tracing::info!(
            "compiling the HPU emulator for this PyTorch, which happens once and takes up to a minute"
        );
        is_compiled_after(python, &folder, "compile")?;
    }
    Ok(folder)
}

/// The folder appears whole or not at all.
fn unpack(parent: &Path) -> Result<PathBuf> {
    let folder = parent.join(DIGEST);
    if folder.is_dir() {
        return Ok(folder);
    }
    fs_err::create_dir_all(parent)?;
    let _lock = files::lock(&parent.join("unpack.lock"))?;
    if !folder.is_dir() {
        let partial = folder.with_extension("partial");
        for (name, content) in FILES {
            let path = partial.join(name);
            fs_err::create_dir_all(path.parent().unwrap_or(&partial))?;
            files::write_atomic(&path, content)?;
        }
        fs_err::rename(partial, &folder)?;
    }
    Ok(folder)
}

fn is_compiled_after(python: &Path, folder: &Path, command: &str) -> Result<bool> {
    let output = Command::new(python)
        .arg(folder.join("hpurun_emulator/build.py"))
        .arg(command)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| {
            Error::usage(format!("cannot start {} for the HPU emulator: {error}", python.display()))
                .fix("pass --python with a Python that has PyTorch")
        })?;
    // Start-up hooks in the user's environment may print first.
    let stdout = String::from_utf8_lossy(&output.stdout);
    match stdout.lines().rev().find_map(|line| serde_json::from_str(line).ok()) {
        Some(Answer::Device { compiled }) => Ok(compiled),
        Some(Answer::Failure { message, fix }) => Err(Error::usage(message).fix(fix)),
        None => Err(Error::failed(format!(
            "{} could not prepare the HPU emulator ({}):\n{}",
            python.display(),
            output.status,
            String::from_utf8_lossy(&output.stderr).trim_end()
        ))
        .fix("use Python 3.10 or later in which `import torch` works")),
    }
}
