//! Whole-file writes that lose nothing and expose nothing, versioned JSON, and locks.

mod access;

use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Replaces a file so that a reader, or a crash, sees either the old content or the new. It stays as private as
/// it was.
pub fn write_atomic(path: &Path, content: &[u8]) -> Result<()> {
    write_as_private_as(path, path, content)
}

/// As [`write_atomic`], for a file that is made from `model`: only those who may read that may read this.
pub fn write_as_private_as(model: &Path, path: &Path, content: &[u8]) -> Result<()> {
    let write = || {
        let has_model = model.exists();
        let mut options = AtomicWriteFile::options();
        options.preserve_mode(false).preserve_owner(false).mode(if has_model { 0o600 } else { 0o666 });
        let mut file = options.open(path)?;
        if has_model {
            access::copy(model, file.as_file())?;
        }
        file.write_all(content)?;
        file.commit()
    };
    write().map_err(|error| cannot_write(path, &error))
}

/// A new file that is as private as `model`, without the wait for the disk.
pub fn create_as_private_as(model: &Path, path: &Path, content: &[u8]) -> Result<()> {
    access::copy(model, &create_private(path, content)?).map_err(|error| cannot_write(path, &error))
}

/// A new file that only its owner can read.
pub fn create_private(path: &Path, content: &[u8]) -> Result<std::fs::File> {
    let file = std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(content).map(|()| file))
        .map_err(|error| cannot_write(path, &error))
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display())).into()
}

/// Changes a user's file in place, so that it keeps its links, owner, ACL and other attributes. A copy of the old
/// content lies beside it until the new is on disk.
pub fn rewrite(path: &Path, content: &[u8]) -> Result<()> {
    let file = fs_err::OpenOptions::new().write(true).open(path)?.into_file();
    let (old, copy) = (fs_err::read(path)?, free_name(path));
    write_as_private_as(path, &copy, &old)?;
    let write = |content: &[u8]| {
        file.write_all_at(content, 0)?;
        file.set_len(content.len() as u64)?;
        file.sync_all()
    };
    let written = write(content).map_err(|error| cannot_write(path, &error));
    if written.is_err() && write(&old).is_err() {
        return written.map_err(|error| error.fix(format!("its old content is in {}", copy.display())));
    }
    fs_err::remove_file(copy)?;
    written
}

/// Writes a file. One that was there with other content is kept under a new name, which is returned.
pub fn write_keeping_old(path: &Path, content: &[u8]) -> Result<Option<PathBuf>> {
    if path.is_dir() {
        return Err(cannot_write(path, &io::ErrorKind::IsADirectory.into()));
    }
    let has_same_size = std::fs::metadata(path).is_ok_and(|old| old.len() == content.len() as u64);
    if has_same_size && std::fs::read(path).is_ok_and(|old| old == content) {
        return Ok(None);
    }
    let Some(old) = set_aside(path)? else { return write_atomic(path, content).map(|()| None) };
    write_as_private_as(&old, path, content).inspect_err(|_| drop(std::fs::rename(&old, path)))?;
    Ok(Some(old))
}

/// Renames whatever is at `path`, such as `model.pt` to `model.1.pt`, and returns the new name.
pub fn set_aside(path: &Path) -> Result<Option<PathBuf>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let aside = free_name(path);
    fs_err::rename(path, &aside)?;
    Ok(Some(aside))
}

fn free_name(path: &Path) -> PathBuf {
    let extension = path.extension().map(|it| format!(".{}", it.display())).unwrap_or_default();
    let mut names = (1..).map(|number: u64| path.with_extension(format!("{number}{extension}")));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}

/// Writes indented JSON with [`write_atomic`].
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let mut text = serde_json::to_vec_pretty(value)
        .map_err(|error| Error::failed(format!("cannot write {}: {error}", path.display())))?;
    text.push(b'\n');
    write_atomic(path, &text)
}

/// Why a stored document could not be read.
#[derive(Debug)]
pub enum Unreadable {
    /// It is missing, cut off or malformed.
    Damaged(Error),
    /// A later hpurun wrote it, so it must be left alone.
    Newer(Error),
}

impl From<Unreadable> for Error {
    fn from(unreadable: Unreadable) -> Self {
        let (Unreadable::Damaged(error) | Unreadable::Newer(error)) = unreadable;
        error
    }
}

/// Reads a JSON document whose `format` field is at most `newest`.
pub fn read_json<T: DeserializeOwned>(path: &Path, newest: u32) -> std::result::Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let damaged = |error: serde_json::Error| {
        Unreadable::Damaged(Error::usage(format!("{} is damaged: {error}", path.display())))
    };
    let text = fs_err::read(path).map_err(|error| Unreadable::Damaged(Error::usage(error.to_string())))?;
    let Version { format } = serde_json::from_slice(&text).map_err(damaged)?;
    if format > newest {
        let message =
            format!("{} has format {format}, but this hpurun reads formats up to {newest}", path.display());
        return Err(Unreadable::Newer(
            Error::usage(message).fix("use the hpurun that wrote it, or a later one"),
        ));
    }
    serde_json::from_slice(&text).map_err(damaged)
}

/// Waits for an exclusive lock on `path`, which is held until the file is dropped or the process dies.
pub fn lock(path: &Path) -> Result<fs_err::File> {
    let file = open_lock(path)?;
    file.lock()?;
    Ok(file)
}

/// Opens a lock file without locking it.
pub fn open_lock(path: &Path) -> Result<fs_err::File> {
    Ok(fs_err::OpenOptions::new().create(true).truncate(false).read(true).write(true).open(path)?)
}
