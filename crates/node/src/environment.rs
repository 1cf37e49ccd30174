use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use hpurun_core::variables;

/// A set of environment variables as a value, so that planning stays a pure function.
#[derive(Clone, Debug, Default)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }

    /// A variable's text. An empty one counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.raw(name)?.to_str().filter(|value| !value.is_empty())
    }

    /// A variable exactly as it is.
    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    /// The folder for downloaded data sets and the compiled emulator.
    pub fn cache_folder(&self) -> PathBuf {
        let under = |name, rest| self.get(name).map(|base| PathBuf::from(base).join(rest));
        let folder = (self.get(variables::CACHE).map(PathBuf::from))
            .or_else(|| under("XDG_CACHE_HOME", "hpurun"))
            // A container's user without an account has `/` as its home.
            .or_else(|| under("HOME", ".cache/hpurun").filter(|_| self.get("HOME") != Some("/")))
            .unwrap_or_else(|| self.scratch_folder().join("cache"));
        std::path::absolute(&folder).unwrap_or(folder)
    }

    /// Another place for the Gaudi software's logs, if `HABANA_LOGS` is not writable, as for a user in Intel's image.
    pub fn spare_log_folder(&self) -> Option<PathBuf> {
        let is_unusable = !crate::is_writable(self.get("HABANA_LOGS")?.as_ref());
        is_unusable.then(|| self.scratch_folder().join("habana_logs"))
    }

    /// This user's folder on the node's own disk.
    pub fn scratch_folder(&self) -> PathBuf {
        PathBuf::from(self.get("TMPDIR").unwrap_or("/tmp")).join(format!("hpurun-{}", nix::unistd::geteuid()))
    }
}

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Environment {
    /// Of two values for one name, the later stays.
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
