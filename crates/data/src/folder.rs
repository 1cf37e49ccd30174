//! Finding the four files, as people keep them.

use std::io;
use std::path::{Path, PathBuf};

use hpurun_core::{Error, Result};

use crate::catalog::FILES;

/// The files of one folder, in the order of [`FILES`].
pub(crate) struct Found {
    pub folder: PathBuf,
    pub files: [Option<PathBuf>; 4],
}

impl Found {
    fn count(&self) -> usize {
        self.files.iter().flatten().count()
    }

    pub fn is_complete(&self) -> bool {
        self.count() == FILES.len()
    }

    pub fn paths(&self) -> Result<Vec<&Path>> {
        self.files.iter().map(|path| path.as_deref().ok_or_else(|| self.incomplete())).collect()
    }

    pub fn incomplete(&self) -> Error {
        let missing =
            FILES.iter().zip(&self.files).filter(|(_, path)| path.is_none()).map(|(file, _)| file.name);
        Error::usage(format!(
            "{} is missing {}",
            self.folder.display(),
            missing.collect::<Vec<_>>().join(", ")
        ))
        .fix("put all four IDX files there, gzipped or not, or use --dataset sample without --data-path")
    }
}

/// Looks in torchvision's folders under `root`, and in `root` itself, and takes the fullest.
pub(crate) fn search(root: &Path, subfolder: &str) -> Result<Found> {
    if root.exists() && !root.is_dir() {
        return Err(Error::usage(format!("{} is a file", root.display()))
            .fix("set --data-path to the folder that contains the four IDX files"));
    }
    let child = |parent: &Path, name: &str| {
        let entries = entries(parent).unwrap_or_default();
        entries
            .into_iter()
            .find(|(lower, path)| lower.eq_ignore_ascii_case(name) && path.is_dir())
            .map(|entry| entry.1)
    };
    let named = child(root, subfolder);
    let nested = [child(root, "raw"), named.clone(), named.and_then(|named| child(&named, "raw"))];
    let mut best = look_in(root)?;
    for folder in nested.into_iter().flatten() {
        let found = look_in(&folder)?;
        if found.count() >= best.count().max(1) {
            best = found;
        }
    }
    Ok(best)
}

fn look_in(folder: &Path) -> Result<Found> {
    let entries = entries(folder)?;
    let files = FILES.map(|file| {
        // The entries are sorted, so an unpacked file comes before its archive.
        let matches =
            |name: &str| name.strip_suffix(".gz").unwrap_or(name).replace(".idx", "-idx") == file.name;
        entries.iter().find(|(name, path)| matches(name) && path.is_file()).map(|(_, path)| path.clone())
    });
    Ok(Found { folder: folder.to_owned(), files })
}

/// Names in lower case, with their paths. A folder that is yet to be made has none.
fn entries(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut entries: Vec<_> = match fs_err::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => {
            return Err(Error::usage(error.to_string()).fix("set --data-path to a folder that you can read"));
        }
        Ok(entries) => entries
            .flatten()
            .map(|entry| (entry.file_name().to_string_lossy().to_lowercase(), entry.path()))
            .collect(),
    };
    entries.sort();
    Ok(entries)
}
