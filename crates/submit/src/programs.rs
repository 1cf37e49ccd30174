//! hpurun for an image that lacks it. Each version has a folder of its own, so an update changes no queued job.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hpurun_core::{EngineKind, Error, Result, files};
use hpurun_job::{Site, Task};
use hpurun_project::{make_folder_once, short_digest};

include!(concat!(env!("OUT_DIR"), "/source.rs"));

pub struct Programs {
    /// Where the manifests of `hpurun manifest` look.
    plain: PathBuf,
    /// Where an install Job puts this version, built in this image.
    built: PathBuf,
    source: PathBuf,
}

impl Programs {
    /// `None` if the image has hpurun, or this machine does not have the Pods' storage at the same path.
    pub fn within_reach(site: &Site) -> Option<Self> {
        let plain = PathBuf::from(site.storage.programs());
        if site.image.has_hpurun || !site.shares(&plain) {
            return None;
        }
        let version = short_digest(SOURCE.iter().flat_map(|(name, content)| [name.as_bytes(), content]));
        let built = plain.join(format!("built-{}", short_digest([&version, &site.image.name])));
        Some(Self { source: plain.join(format!("source-{version}")), plain, built })
    }

    /// The install Job puts hpurun there last.
    pub fn has_engine(&self) -> bool {
        self.built.join("hpurun").exists()
    }

    pub fn has_engine_for_manifests(&self) -> bool {
        self.plain.join(EngineKind::Torch.program()).exists()
    }

    /// The folder for a job. Unless the engine is or will be built, it has a copy of the running program.
    pub fn folder(&self, needs_engine: bool) -> Result<String> {
        let folder =
            if needs_engine || self.has_engine() { self.built.clone() } else { self.copy(&running()?) };
        Ok(folder.display().to_string())
    }

    fn copy(&self, program: &[u8]) -> PathBuf {
        self.plain.join(format!("copy-{}", short_digest([program])))
    }

    pub fn provide_hpurun(&self) -> Result<()> {
        if self.has_engine() {
            return Ok(());
        }
        let program = running()?;
        let install = |folder: &Path| {
            files::write_atomic(&folder.join("hpurun"), &program)?;
            Ok(fs_err::set_permissions(folder.join("hpurun"), Permissions::from_mode(0o755))?)
        };
        let copy = self.copy(&program);
        if !copy.exists() {
            tracing::info!("copying hpurun to {}, so that Pods can run it", copy.display());
            make_folder_once(&copy, install).map_err(|error| self.unwritable(error))?;
        }
        let is_current = || fs_err::read(self.plain.join("hpurun")).is_ok_and(|there| there == program);
        if self.has_engine_for_manifests() || is_current() { Ok(()) } else { install(&self.plain) }
    }

    /// The task that builds `source`, or else the source that this program carries.
    pub fn install_task(&self, source: Option<String>) -> Task {
        let source = source.unwrap_or_else(|| self.source.display().to_string());
        // Queued jobs may be about to run what is there.
        Task::Install { source, pinned: (!self.has_engine()).then(|| self.built.display().to_string()) }
    }

    /// It also makes the folder as the user, before a Pod can make it as root.
    pub fn provide_source(&self) -> Result<()> {
        let unpack = |folder: &Path| {
            SOURCE.iter().map(|(name, content)| (folder.join(name), content)).try_for_each(
                |(path, content)| {
                    path.parent().map_or(Ok(()), fs_err::create_dir_all)?;
                    Ok(fs_err::write(path, content)?)
                },
            )
        };
        make_folder_once(&self.source, unpack).map_err(|error| self.unwritable(error))
    }

    fn unwritable(&self, error: Error) -> Error {
        let folder = self.plain.display();
        let fix = format!(
            "if a Pod has made {folder} as root, rename it, or the first folder above it that root owns"
        );
        Error { fix: error.fix.clone().or(Some(fix)), ..error }
    }
}

/// Also after an update has replaced the file.
fn running() -> Result<Vec<u8>> {
    Ok(fs_err::read("/proc/self/exe")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn installing_again_leaves_the_folder_of_queued_jobs_alone() {
        let home = tempfile::tempdir().unwrap();
        let [plain, built, source] = ["bin", "built", "source"].map(|name| home.path().join(name));
        let programs = Programs { plain, built: built.clone(), source };
        let pinned = || match programs.install_task(None) {
            Task::Install { pinned, .. } => pinned,
            _ => unreachable!(),
        };
        assert_eq!(pinned(), Some(programs.folder(true).unwrap()));
        fs_err::create_dir(&built).unwrap();
        fs_err::write(built.join("hpurun"), "").unwrap();
        assert_eq!(pinned(), None);
    }
}
