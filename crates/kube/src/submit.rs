//! Submits and cancels jobs.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use hpurun_core::{EngineKind, Error, Result, files};
use serde_json::json;

use crate::status::Status;
use crate::{Kind, Kubectl, Manifest};
use hpurun_job::Site;

const DRY_RUN: &[&str] = &["create", "--dry-run=server", "-f", "-"];

/// Asks the cluster whether it would accept the job, and creates nothing.
pub fn dry_run(kubectl: &Kubectl, manifest: &Manifest) -> Result<()> {
    kubectl.run(DRY_RUN, &manifest.to_yaml()?)?;
    // A cluster accepts a Job whose Pods it will reject, and then keeps trying to create them.
    let spec = &manifest.object["spec"];
    let holders = match manifest.layout.kind {
        Kind::Pod => vec![],
        Kind::Job => vec![spec],
        Kind::MpiJob => vec![&spec["mpiReplicaSpecs"]["Launcher"], &spec["mpiReplicaSpecs"]["Worker"]],
    };
    for holder in holders {
        let metadata = json!({"generateName": "dry-run-"});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
        pod["spec"] = holder["template"]["spec"].clone();
        pod["spec"]["restartPolicy"] = "Never".into();
        match kubectl.try_run(DRY_RUN, &pod.to_string())? {
            Err(failure) if failure.contains("exceeded quota") => {
                tracing::warn!(
                    "the job will stay pending until your resource quota allows it: {}",
                    failure.0
                );
            }
            // Some sites let users create Jobs but not Pods.
            Err(failure) if failure.contains("cannot create resource") => {}
            answer => drop(answer?),
        }
    }
    Ok(())
}

/// Creates the job, from the same text that `hpurun manifest` prints.
pub fn create(kubectl: &Kubectl, manifest: &Manifest) -> Result<()> {
    kubectl.run(&["create", "-f", "-"], &manifest.to_yaml()?).map(drop)
}

/// Removes one job. Its Pods get their grace period.
pub fn cancel(kubectl: &Kubectl, job: &Status) -> Result<()> {
    kubectl.run(&["delete", job.kind.resource(), &job.name, "--wait=false"], "").map(drop)
}

/// Where Pods find hpurun when their image lacks it.
pub struct Programs(PathBuf);

impl Programs {
    /// The folder, if the site uses one and this machine has the Pods' storage at the same path.
    pub fn within_reach(site: &Site) -> Option<Self> {
        let folder = site.storage.programs();
        (site.volume_of(&folder)?.is_here() && !site.image.has_hpurun).then(|| Self(folder.into()))
    }

    fn has_engine(&self) -> bool {
        self.0.join(EngineKind::Torch.program()).exists()
    }

    /// Refuses to train without the engine, which only a job in the image itself can build.
    pub fn require_engine(&self) -> Result<()> {
        if self.has_engine() {
            return Ok(());
        }
        Err(Error::usage(format!(
            "a built-in model needs hpurun's engine, which is not installed in {}",
            self.0.display()
        ))
        .fix("run `hpurun submit --install --wait` once, in hpurun's source folder; or pass --image"))
    }

    /// Copies the running program there, unless an install Job has installed hpurun with its engine.
    pub fn provide_hpurun(&self) -> Result<()> {
        let installed = self.0.join("hpurun");
        if self.has_engine() && installed.exists() {
            return Ok(());
        }
        let program = fs_err::read(std::env::current_exe()?)?;
        if fs_err::read(&installed).is_ok_and(|there| there == program) {
            return Ok(());
        }
        tracing::info!("copying hpurun to {}, so that Pods can run it", installed.display());
        fs_err::create_dir_all(&self.0)?;
        files::write_atomic(&installed, &program)?;
        Ok(fs_err::set_permissions(&installed, PermissionsExt::from_mode(0o755))?)
    }
}
