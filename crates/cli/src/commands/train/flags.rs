//! What to train. The flags of Intel's `mnist.py` and of Voyager's scripts keep their names and meanings.

use std::path::PathBuf;

use clap::value_parser;
use hpurun_core::{
    DataSource, Dataset, EngineKind, Error, Model, Precision, Result, TrainOptions, variables,
};
use hpurun_node::Environment;

/// A batch of this many is the whole of MNIST, many times over.
const LARGEST_BATCH: i64 = 1 << 20;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Training")]
pub struct TrainFlags {
    /// The model
    #[arg(long, default_value = "cnn", ignore_case = true)]
    model: Model,

    /// The data set
    #[arg(long, default_value = "mnist", ignore_case = true)]
    dataset: Dataset,

    /// A folder of IDX files, or where to download them [default: the cache]
    #[arg(long, value_name = "DIR")]
    data_path: Option<PathBuf>,

    /// Download from this address; repeat it for more to try in turn
    #[arg(long, value_name = "URL", env = variables::MIRRORS, value_delimiter = ',')]
    mirror: Vec<String>,

    /// What runs the model
    #[arg(long, default_value = "torch", ignore_case = true)]
    engine: EngineKind,

    /// Examples a step on each rank [default: 64, or 32 for wide-resnet]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_BATCH))]
    batch_size: Option<u32>,

    /// Examples a step on all ranks together
    #[arg(long, value_name = "N", conflicts_with = "batch_size", value_parser = value_parser!(u32).range(1..=LARGEST_BATCH))]
    global_batch_size: Option<u32>,

    /// Test examples a pass on each rank
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=LARGEST_BATCH))]
    test_batch_size: u32,

    /// The epoch to end with; 0 only tests
    #[arg(long, value_name = "N", default_value_t = 1)]
    epochs: u32,

    /// The learning rate [default: 1.0, or 0.01 for wide-resnet]
    #[arg(long, visible_alias = "base-lr", value_name = "RATE", allow_negative_numbers = true, value_parser = not_negative)]
    lr: Option<f64>,

    /// Multiplies the rate after each epoch [default: 0.7, or 1 for wide-resnet]
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true, value_parser = not_negative)]
    gamma: Option<f64>,

    /// Decides initial weights, shuffling and dropout
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,

    /// Run the forward pass in bfloat16
    #[arg(long)]
    autocast: bool,

    /// Turn dropout off
    #[arg(long)]
    no_dropout: bool,

    /// Replay the model as an HPU graph or CUDA graph (not yet run on real hardware)
    #[arg(long)]
    graphs: bool,

    /// Steps between readings of the loss
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    log_interval: u64,

    /// The most steps an epoch; 0 means all
    #[arg(long, value_name = "N")]
    max_training_step: Option<u64>,

    /// Make one quick pass: a single step, and a test
    #[arg(long)]
    dry_run: bool,

    /// Stop once test accuracy, from 0 to 1, has reached this
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    target_accuracy: Option<f64>,

    /// Epochs in a row that must reach it [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    patience: Option<u32>,

    /// Steps between checkpoints [default: one a minute]; each epoch also ends with one
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    checkpoint_every: Option<u64>,

    /// Write mnist_cnn.pt, in torch's format, to the run folder and the working folder
    #[arg(long)]
    save_model: bool,

    /// Start from such a file
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,

    /// After training, time a few steps with and without the other ranks
    #[arg(long)]
    measure_communication: bool,

    /// For `hpurun compare`: first write the first steps' gradients and weights to trace.json
    #[arg(long, hide = true, requires = "no_dropout")]
    trace: bool,
}

impl TrainFlags {
    pub fn resolve(&self, ranks: u32, resume: bool, environment: &Environment) -> Result<TrainOptions> {
        let (batch_size, learning_rate, gamma) = match self.model {
            Model::Cnn => (64, 1.0, 0.7),
            Model::WideResnet => (32, 0.01, 1.0),
        };
        let batch_size = match self.global_batch_size {
            Some(global) if !global.is_multiple_of(ranks) => {
                return Err(Error::usage(format!(
                    "--global-batch-size {global} does not divide among {ranks} ranks"
                ))
                .fix(format!("use a multiple of {ranks}, such as {}", global.next_multiple_of(ranks))));
            }
            Some(global) => global / ranks,
            None => self.batch_size.unwrap_or(batch_size),
        } as usize;
        if let Some(path) = self.checkpoint.as_ref().filter(|path| !path.is_file()) {
            return Err(Error::usage(format!("--checkpoint {} is not a file", path.display()))
                .fix("pass a file of --save-model; to carry on in a run folder, use --resume --out DIR"));
        }
        Ok(TrainOptions {
            engine: self.engine,
            model: self.model,
            data: self.data_source(environment)?,
            precision: if self.autocast { Precision::Bf16 } else { Precision::Fp32 },
            batch_size,
            test_batch_size: self.test_batch_size as usize,
            epochs: if self.dry_run { self.epochs.min(1) } else { self.epochs },
            learning_rate: self.lr.unwrap_or(learning_rate),
            gamma: self.gamma.unwrap_or(gamma),
            seed: self.seed,
            dropout: !self.no_dropout,
            log_interval: self.log_interval,
            max_steps: self.dry_run.then_some(1).or(self.max_training_step.filter(|&steps| steps > 0)),
            // Its whole test set takes minutes on a CPU.
            max_test_examples: (self.dry_run && self.model == Model::WideResnet)
                .then_some(batch_size * ranks as usize),
            target_accuracy: self.target_accuracy,
            patience: self.patience.unwrap_or(2),
            checkpoint_every: self.checkpoint_every,
            resume,
            start_from: self.checkpoint.as_deref().map(std::path::absolute).transpose()?,
            save_model: self.save_model,
            graphs: self.graphs,
            measure_communication: self.measure_communication,
            trace: self.trace,
        })
    }

    /// Says which flags can have no effect. Scripts written for Intel's examples pass them, so they are not refused.
    pub fn warn_of_unused(&self) {
        let unused = [
            (
                "--patience",
                "without --target-accuracy",
                self.patience.is_some() && self.target_accuracy.is_none(),
            ),
            ("--epochs", "with --dry-run", self.dry_run && self.epochs > 1),
            ("--max-training-step", "with --dry-run", self.dry_run && self.max_training_step > Some(1)),
        ];
        for (flag, when, _) in unused.into_iter().filter(|(.., applies)| *applies) {
            tracing::warn!("{flag} has no effect {when}");
        }
    }

    fn data_source(&self, environment: &Environment) -> Result<DataSource> {
        let folder = match (self.dataset, &self.data_path) {
            (Dataset::Sample, Some(_)) => {
                return Err(Error::usage(
                    "--dataset sample is inside the program, so it takes no --data-path",
                )
                .fix("leave one of them out"));
            }
            (Dataset::Sample, None) => None,
            (_, Some(path)) => Some(std::path::absolute(path)?),
            (dataset, None) => Some(environment.cache_folder().join("data").join(dataset.to_string())),
        };
        let mirrors =
            self.mirror.iter().map(|mirror| mirror.trim().to_owned()).filter(|mirror| !mirror.is_empty());
        Ok(DataSource { dataset: self.dataset, folder, mirrors: mirrors.collect() })
    }
}

pub fn not_negative(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("give a number of 0 or more")
}

pub fn fraction(text: &str) -> std::result::Result<f64, &'static str> {
    not_negative(text)
        .ok()
        .filter(|&number| number <= 1.0)
        .ok_or("give a fraction from 0 to 1, such as 0.85 for 85%")
}
