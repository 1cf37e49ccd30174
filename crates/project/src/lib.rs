//! A researcher's project as a job needs it: its code, a snapshot of that, and its packages.

mod code;
mod environment;
pub mod snapshot;

use std::path::Path;

use hpurun_core::Result;
use sha2::{Digest, Sha256};

pub use self::code::{Code, commit};
pub use self::environment::{Installed, Requirements};

/// A name for whatever these parts describe.
pub fn short_digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let digest = parts.into_iter().map(Sha256::digest).fold(Sha256::new(), Digest::chain_update);
    hex::encode(&digest.finalize()[..8])
}

/// Makes a folder that others see whole or not at all. If it is already there, it stays as it is.
pub fn make_folder_once(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let draft = draft_beside(path)?;
    fill(draft.path())?;
    match fs_err::rename(draft.path(), path) {
        Err(error) if !path.exists() => Err(error.into()),
        _ => Ok(()),
    }
}

fn draft_beside(path: &Path) -> Result<tempfile::TempDir> {
    let parent = path.parent().unwrap_or(path);
    fs_err::create_dir_all(parent)?;
    let prefix = format!(".{}-", path.file_name().unwrap_or_default().display());
    Ok(tempfile::Builder::new().prefix(&prefix).tempdir_in(parent)?)
}
