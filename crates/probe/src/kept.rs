//! The files that the probe keeps from being replaced. Each lies below a folder of kept files, under its full path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use hpurun_core::{Error, Result, files};

/// In a run folder of a study: what the script saved, under its full path.
pub const SAVED_FOLDER: &str = "saved";
/// `files.py` lists a run's new checkpoints here.
const NEW_CHECKPOINTS_FILE: &str = ".new-checkpoints";

/// Where a study keeps the user's files while a run goes on.
pub fn folder_of_study(study: &Path) -> PathBuf {
    study.join("kept")
}

/// Where a retry keeps the files of the attempts before it.
pub fn folder_of_retry(run: &Path, attempt: u32) -> PathBuf {
    run.join("kept").join(format!("before-attempt-{attempt}"))
}

/// Puts the user's files back, and moves what the script has saved into the folder of its run.
pub fn restore(study: &Path, run: &Path) -> Result<()> {
    let (kept, listing) = (folder_of_study(study), run.join(NEW_CHECKPOINTS_FILE));
    if let Ok(paths) = std::fs::read(&listing) {
        for path in paths.split(|&byte| byte == 0).filter(|path| !path.is_empty()) {
            save(Path::new(OsStr::from_bytes(path)), run)?;
        }
        fs_err::remove_file(listing)?;
    }
    if kept.exists() {
        // The runs of `bench --submit` share the folder.
        let _lock = files::lock(&kept.with_extension("lock"))?;
        put_back(&kept, Path::new("/"), run).map_err(|error| {
            error.fix(format!("your original files are in {}, under their full paths", kept.display()))
        })?;
    }
    Ok(())
}

fn put_back(kept: &Path, original: &Path, run: &Path) -> Result<()> {
    let Ok(facts) = kept.symlink_metadata() else { return Ok(()) };
    if facts.is_dir() {
        for entry in fs_err::read_dir(kept)? {
            let name = entry?.file_name();
            put_back(&kept.join(&name), &original.join(&name), run)?;
        }
        return Ok(fs_err::remove_dir(kept)?);
    }
    if original.symlink_metadata().is_ok_and(|now| (now.dev(), now.ino()) == (facts.dev(), facts.ino())) {
        return Ok(fs_err::remove_file(kept)?);
    }
    save(original, run)?;
    tracing::debug!("putting {} back", original.display());
    move_to(kept, original)
}

fn save(path: &Path, run: &Path) -> Result<()> {
    if path.symlink_metadata().is_err() {
        return Ok(());
    }
    let folder = run.join(SAVED_FOLDER);
    // The folders that the files came from may be private.
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let target = folder.join(path.strip_prefix("/").unwrap_or(path));
    files::set_aside(&target)?;
    move_to(path, &target)
}

/// `mv` also moves a folder to another file system, with its times and ACLs.
fn move_to(from: &Path, to: &Path) -> Result<()> {
    fs_err::create_dir_all(to.parent().unwrap_or(to))?;
    if std::fs::rename(from, to).is_ok() {
        return Ok(());
    }
    let moved = Command::new("mv").args(["-f", "--"]).args([from, to]).output()?;
    match moved.status.success() {
        true => Ok(()),
        false => Err(Error::failed(String::from_utf8_lossy(&moved.stderr).trim())),
    }
}
