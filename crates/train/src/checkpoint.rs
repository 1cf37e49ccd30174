//! Checkpoints: a folder of two safetensors files and a versioned description, which appears all at once.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use hpurun_core::files::{self, Unreadable};
use hpurun_core::record::{CHECKPOINTS_FOLDER, checkpoint_folder, checkpoints};
use hpurun_core::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::State;
use crate::hyperparameters::Hyperparameters;
use crate::state::is_weight;

const FORMAT: u32 = 1;
const KEPT: usize = 3;
const DESCRIPTION_FILE: &str = "checkpoint.json";
const MODEL_FILE: &str = "model.safetensors";
const OPTIMIZER_FILE: &str = "optimizer.safetensors";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// Epochs trained and tested.
    pub epochs: u32,
    /// Steps done in the epoch after those.
    pub epoch_steps: u64,
    pub steps: u64,
    /// The test accuracy after each epoch.
    pub accuracies: Vec<f64>,
    pub train_seconds: f64,
    /// Where the first weights came from. Early checkpoints do not say.
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    Seed,
    /// The file of `--checkpoint`, by its SHA-256.
    File(String),
}

#[derive(Serialize, Deserialize)]
struct Description {
    format: u32,
    #[serde(rename = "recipe")]
    hyperparameters: Hyperparameters,
    position: Position,
    world_size: u32,
    /// By file name. The description's own entry covers its hyperparameters and position.
    sha256: BTreeMap<String, String>,
}

pub(crate) struct Checkpoint {
    pub hyperparameters: Hyperparameters,
    pub position: Position,
    pub world_size: u32,
    pub state: State,
}

/// The checkpoints in a run folder.
pub(crate) struct Store<'a>(pub &'a Path);

impl Store<'_> {
    /// Older checkpoints are removed only once the new one is whole on disk.
    pub fn save(
        &self,
        hyperparameters: &Hyperparameters,
        position: &Position,
        world_size: u32,
        state: &State,
    ) -> Result<()> {
        let folder = checkpoint_folder(self.0, position.steps, position.epochs);
        if folder.exists() {
            return Ok(());
        }
        let parent = self.0.join(CHECKPOINTS_FOLDER);
        let partial = parent.join(".partial");
        let write = || {
            fs_err::create_dir_all(&partial)?;
            let mut sha256 =
                BTreeMap::from([(DESCRIPTION_FILE.to_owned(), own_digest(hyperparameters, position))]);
            for (name, weights) in [(MODEL_FILE, true), (OPTIMIZER_FILE, false)] {
                let bytes = state.to_safetensors(|tensor| is_weight(tensor) == weights);
                let mut file = fs_err::File::create(partial.join(name))?;
                file.write_all(&bytes)?;
                file.sync_all()?;
                sha256.insert(name.to_owned(), digest(&bytes));
            }
            let description = Description {
                format: FORMAT,
                hyperparameters: hyperparameters.clone(),
                position: position.clone(),
                world_size,
                sha256,
            };
            files::write_json(&partial.join(DESCRIPTION_FILE), &description)?;
            fs_err::rename(&partial, &folder)?;
            Ok::<_, Error>(fs_err::File::open(&parent)?.sync_all()?)
        };
        write().inspect_err(|_| drop(fs_err::remove_dir_all(&partial)))?;
        for old in checkpoints(self.0)?.iter().skip(KEPT) {
            fs_err::remove_dir_all(old)?;
        }
        Ok(())
    }

    /// The newest whole checkpoint. Damaged ones before it are reported and set aside, never deleted.
    pub fn newest(
        &self,
        hyperparameters: &Hyperparameters,
        warn: &mut dyn FnMut(Error),
    ) -> Result<Option<Checkpoint>> {
        let mut damaged: Vec<(PathBuf, Error)> = Vec::new();
        for folder in checkpoints(self.0)? {
            match read(&folder) {
                Err(Unreadable::Newer(error)) => return Err(error),
                Err(Unreadable::Damaged(error)) => damaged.push((folder, error)),
                Ok(checkpoint) => {
                    hyperparameters.check_matches(&checkpoint.hyperparameters)?;
                    for (folder, error) in damaged {
                        let aside = (1..)
                            .map(|n| folder.with_extension(format!("damaged-{n}")))
                            .find(|path| !path.exists());
                        fs_err::rename(&folder, aside.unwrap_or_default())?;
                        warn(Error::failed(format!("{error}; using an older checkpoint")));
                    }
                    return Ok(Some(checkpoint));
                }
            }
        }
        match damaged.first() {
            None => Ok(None),
            Some((_, error)) => Err(Error::usage(format!("no checkpoint can be read: {error}"))
                .fix("restore one from a backup, or start a new run with another --out")),
        }
    }
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn own_digest(hyperparameters: &impl Serialize, position: &impl Serialize) -> String {
    digest(&serde_json::to_vec(&(hyperparameters, position)).unwrap_or_default())
}

fn read(folder: &Path) -> std::result::Result<Checkpoint, Unreadable> {
    let damaged = |name: &str, why: &str| {
        Unreadable::Damaged(Error::usage(format!("{} is damaged: {why}", folder.join(name).display())))
    };
    // The digest is taken of the fields as stored, so that it holds when later versions add some.
    let stored: serde_json::Value = files::read_json(&folder.join(DESCRIPTION_FILE), FORMAT)?;
    let Description { hyperparameters, position, world_size, sha256, .. } =
        Description::deserialize(&stored).map_err(|error| damaged(DESCRIPTION_FILE, &error.to_string()))?;
    let verify = |name: &str, found: String| match sha256.get(name) {
        Some(recorded) if *recorded == found => Ok(()),
        _ => Err(damaged(name, "its SHA-256 checksum does not match")),
    };
    verify(DESCRIPTION_FILE, own_digest(&stored["recipe"], &stored["position"]))?;
    let mut state = State::default();
    for name in [MODEL_FILE, OPTIMIZER_FILE] {
        let bytes =
            fs_err::read(folder.join(name)).map_err(|error| damaged(name, &error.kind().to_string()))?;
        verify(name, digest(&bytes))?;
        state.0.extend(State::from_safetensors(&bytes).map_err(|why| damaged(name, &why))?.0);
    }
    state.check_against(hyperparameters.model()).map_err(|why| damaged(MODEL_FILE, &why))?;
    Ok(Checkpoint { hyperparameters, position, world_size, state })
}
