use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use hpurun_core::variables;

/// Where `/dev`, `/proc` and `/sys` are found: `/`, or a recorded tree.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub const VARIABLE: &str = variables::SYSROOT;

    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// `/`, unless [`Root::VARIABLE`] names another.
    pub fn from_environment() -> Self {
        Self::at(std::env::var_os(Self::VARIABLE).filter(|path| !path.is_empty()).unwrap_or("/".into()))
    }

    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path)
    }

    /// A file's text without its final newline. Kernels differ in which files they have, so absence is no error.
    pub(crate) fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.join(path)).ok()?.trim().to_owned())
    }

    pub(crate) fn value<T: FromStr>(&self, path: impl AsRef<Path>) -> Option<T> {
        self.text(path)?.parse().ok()
    }

    /// The first word after `key`, in a file with one key a line.
    pub(crate) fn field<T: FromStr>(&self, path: impl AsRef<Path>, key: &str) -> Option<T> {
        self.text(path)?.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            (words.next()? == key).then(|| words.next()?.parse().ok())?
        })
    }

    /// The numbers N, in order, for which `folder` has an entry named `prefix` and then N.
    pub(crate) fn numbered(&self, folder: &str, prefix: &str) -> Vec<u32> {
        let mut numbers: Vec<u32> = (fs::read_dir(self.join(folder)).into_iter().flatten().flatten())
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
            .collect();
        numbers.sort_unstable();
        numbers
    }
}
