//! The options of `hpurun train`, with every default filled in.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Dataset, EngineKind, Model, Precision};

/// Where the examples come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataSource {
    pub dataset: Dataset,
    /// The folder that holds its IDX files, or will after a download. The sample has none.
    pub folder: Option<PathBuf>,
    /// Addresses to download from, in order. Empty means the data set's own.
    pub mirrors: Vec<String>,
}

/// What to train, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainOptions {
    pub engine: EngineKind,
    pub model: Model,
    pub data: DataSource,
    /// The forward pass's number format.
    pub precision: Precision,
    /// Training examples per step on each rank.
    pub batch_size: usize,
    /// Test examples a pass on each rank.
    pub test_batch_size: usize,
    /// The epoch to end with. 0 only evaluates.
    pub epochs: u32,
    /// The first epoch's learning rate.
    pub learning_rate: f64,
    /// What the rate is multiplied by after each epoch.
    pub gamma: f64,
    /// Decides initial weights, shuffling and dropout.
    pub seed: u64,
    /// Whether the model's dropout layers act.
    pub dropout: bool,
    /// Steps between readings of the loss.
    pub log_interval: u64,
    /// The most steps an epoch.
    pub max_steps: Option<u64>,
    /// The most test examples, for a dry run.
    pub max_test_examples: Option<usize>,
    /// Stop once test accuracy has been at least this for `patience` epochs in a row.
    pub target_accuracy: Option<f64>,
    pub patience: u32,
    /// Steps between checkpoints within an epoch. `None` goes by the clock.
    pub checkpoint_every: Option<u64>,
    /// Whether to resume from the run folder's newest checkpoint.
    pub resume: bool,
    /// A file in torch's format to start from.
    pub start_from: Option<PathBuf>,
    /// Whether to write the trained model in torch's format.
    pub save_model: bool,
    /// Whether to record the model as an HPU graph or CUDA graph, and replay it.
    pub graphs: bool,
    /// Whether to end by timing steps with and without the other ranks.
    #[serde(default)]
    pub measure_communication: bool,
    /// Whether to begin by writing a [`crate::trace::Trace`].
    #[serde(default)]
    pub trace: bool,
}
