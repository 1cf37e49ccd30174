//! `train`. The flags of Intel's `mnist.py` and of Voyager's scripts keep their names and meanings.

use std::path::PathBuf;

use clap::value_parser;
use hpurun_core::{
    DataSource, Dataset, Device, EngineKind, Error, Mode, Model, Precision, Result, TrainOptions, variables,
};
use hpurun_node::Environment;
use macro_rules_attribute::apply;

use crate::flags::flags;
use crate::{DeviceFlags, RankFlags, RunFlags};

/// A batch of this many is the whole of MNIST, many times over.
const LARGEST_BATCH: i64 = 1 << 20;

/// `hpurun train`.
#[apply(flags)]
#[command(
    after_help = "Examples:\n  hpurun train --dataset sample\n  hpurun train -n 8 --hpu --autocast --epochs 3\n  \
    hpurun train -n 2 --emulate-hpu --dataset sample --dry-run"
)]
pub struct Train {
    #[command(flatten)]
    pub training: TrainingFlags,

    /// Run one training step and one test, as a quick check
    #[arg(long)]
    pub dry_run: bool,

    /// Steps between checkpoints [default: one per minute]; each epoch also ends with one
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub checkpoint_every: Option<u64>,

    /// Save mnist_cnn.pt with torch.save, in the run folder and the working folder
    #[arg(long)]
    pub save_model: bool,

    /// Start from a file of --save-model, or from a state dict
    #[arg(long, value_name = "FILE")]
    pub checkpoint: Option<PathBuf>,

    /// After training, time a few steps with and without the gradient all-reduce
    #[arg(long)]
    pub measure_communication: bool,

    /// For `hpurun compare`: first write the first steps' gradients and weights to trace.json
    #[arg(long, hide = true, requires = "no_dropout")]
    pub trace: bool,

    #[command(flatten)]
    pub ranks: RankFlags,
    #[command(flatten)]
    pub device: DeviceFlags,

    /// The same as --device hpu
    #[arg(long)]
    pub hpu: bool,

    /// Do not let --device auto choose CUDA
    #[arg(long)]
    pub no_cuda: bool,

    /// The same as --mode compile
    #[arg(long)]
    pub use_torch_compile: bool,

    #[command(flatten)]
    pub run: RunFlags,
}

/// What `train` and `bench` share.
#[apply(flags)]
#[command(next_help_heading = "Training")]
pub struct TrainingFlags {
    #[command(flatten)]
    pub hyperparameters: Hyperparameters,
    #[command(flatten)]
    pub local: LocalTrainingFlags,

    /// The library that runs the model [default: torch]
    #[arg(long, ignore_case = true)]
    pub engine: Option<EngineKind>,

    /// The batch size summed over all ranks
    #[arg(long, value_name = "N", conflicts_with = "batch_size", value_parser = value_parser!(u32).range(1..=LARGEST_BATCH))]
    pub global_batch_size: Option<u32>,

    /// Turn dropout off
    #[arg(long)]
    pub no_dropout: bool,

    /// Replay the model as an HPU graph or CUDA graph (not yet run on real hardware)
    #[arg(long)]
    pub graphs: bool,

    /// Stop when test accuracy, from 0 to 1, reaches this
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    pub target_accuracy: Option<f64>,

    /// How many epochs in a row must reach it [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub patience: Option<u32>,
}

/// What both sides of a comparison must share, and so what a recording keeps.
#[apply(flags)]
#[command(next_help_heading = "Training")]
pub struct Hyperparameters {
    /// The model [default: cnn]
    #[arg(long, ignore_case = true)]
    pub model: Option<Model>,

    /// The dataset [default: mnist]
    #[arg(long, ignore_case = true)]
    pub dataset: Option<Dataset>,

    /// The batch size of each rank [default: 64, or 32 for wide-resnet]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_BATCH))]
    pub batch_size: Option<u32>,

    /// Train until this many epochs are done; 0 only tests [default: 1]
    #[arg(long, value_name = "N")]
    pub epochs: Option<u32>,

    /// The learning rate [default: 1.0, or 0.01 for wide-resnet]
    #[arg(long, visible_alias = "base-lr", value_name = "RATE", allow_negative_numbers = true, value_parser = not_negative)]
    pub lr: Option<f64>,

    /// Multiplies the learning rate after each epoch [default: 0.7, or 1 for wide-resnet]
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true, value_parser = not_negative)]
    pub gamma: Option<f64>,

    /// The random seed for initial weights, shuffling and dropout [default: 1]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,

    /// Run the forward pass in bfloat16
    #[arg(long)]
    pub autocast: bool,

    /// The maximum number of steps per epoch; 0 means no limit
    #[arg(long, value_name = "N")]
    pub max_training_step: Option<u64>,
}

/// What may differ between two machines without changing the weights.
#[apply(flags)]
#[command(next_help_heading = "Training")]
pub struct LocalTrainingFlags {
    /// A folder of IDX files, or where to download them [default: the cache]
    #[arg(long, value_name = "DIR")]
    pub data_path: Option<PathBuf>,

    /// Download from this URL; repeat the flag to give fallbacks
    #[arg(long, value_name = "URL", env = variables::MIRRORS, value_delimiter = ',')]
    pub mirror: Vec<String>,

    /// The test batch size of each rank [default: 1000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_BATCH))]
    pub test_batch_size: Option<u32>,

    /// Log the loss every N steps [default: 10]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub log_interval: Option<u64>,
}

impl Train {
    /// The training options for this many ranks, with every default filled in.
    pub fn options(&self, ranks: u32, environment: &Environment) -> Result<TrainOptions> {
        let TrainingFlags { hyperparameters: given, local, .. } = &self.training;
        let model = given.model.unwrap_or(Model::Cnn);
        let (batch_size, learning_rate, gamma) = match model {
            Model::Cnn => (64, 1.0, 0.7),
            Model::WideResnet => (32, 0.01, 1.0),
        };
        let batch_size = match self.training.global_batch_size {
            Some(global) if !global.is_multiple_of(ranks) => {
                return Err(Error::usage(format!(
                    "--global-batch-size {global} is not divisible by {ranks} ranks"
                ))
                .fix(format!("use a multiple of {ranks}, such as {}", global.next_multiple_of(ranks))));
            }
            Some(global) => global / ranks,
            None => given.batch_size.unwrap_or(batch_size),
        } as usize;
        if let Some(path) = self.checkpoint.as_ref().filter(|path| !path.is_file()) {
            return Err(Error::usage(format!("--checkpoint {} is not a file", path.display())).fix(
                "pass a file that --save-model wrote; to continue in a run folder, use --resume --out DIR",
            ));
        }
        let epochs = given.epochs.unwrap_or(1);
        Ok(TrainOptions {
            engine: self.training.engine.unwrap_or(EngineKind::Torch),
            model,
            data: local.data_source(given.dataset.unwrap_or(Dataset::Mnist), environment)?,
            precision: if given.autocast { Precision::Bf16 } else { Precision::Fp32 },
            batch_size,
            test_batch_size: local.test_batch_size.unwrap_or(1000) as usize,
            epochs: if self.dry_run { epochs.min(1) } else { epochs },
            learning_rate: given.lr.unwrap_or(learning_rate),
            gamma: given.gamma.unwrap_or(gamma),
            seed: given.seed.unwrap_or(1),
            dropout: !self.training.no_dropout,
            log_interval: local.log_interval.unwrap_or(10),
            max_steps: self.dry_run.then_some(1).or(given.max_training_step.filter(|&steps| steps > 0)),
            // Its whole test set takes minutes on a CPU.
            max_test_examples: (self.dry_run && model == Model::WideResnet)
                .then_some(batch_size * ranks as usize),
            target_accuracy: self.training.target_accuracy,
            patience: self.training.patience.unwrap_or(2),
            checkpoint_every: self.checkpoint_every,
            resume: self.run.folder.resume,
            start_from: self.checkpoint.as_deref().map(std::path::absolute).transpose()?,
            save_model: self.save_model,
            graphs: self.training.graphs,
            measure_communication: self.measure_communication,
            trace: self.trace,
        })
    }

    /// The device and the mode, from hpurun's flags and from their aliases in Intel's example.
    pub fn device_and_mode(&self) -> Result<(Option<Device>, Option<Mode>)> {
        let conflict = |flag: &str, other: String| {
            Err(Error::usage(format!("{flag} conflicts with {other}")).fix("remove one of them"))
        };
        match (self.device.device(), self.device.card.mode()) {
            (Some(Device::Cuda), _) if self.no_cuda => conflict("--no-cuda", "--device cuda".into()),
            (Some(device), _) if self.hpu && device != Device::Hpu => {
                conflict("--hpu", format!("--device {device}"))
            }
            (_, Some(mode)) if self.use_torch_compile && mode != Mode::Compile => {
                conflict("--use-torch-compile", format!("--mode {mode}"))
            }
            (device, mode) => Ok((
                device.or(self.hpu.then_some(Device::Hpu)),
                mode.or(self.use_torch_compile.then_some(Mode::Compile)),
            )),
        }
    }

    /// Says which flags can have no effect. Scripts written for Intel's examples pass them, so they are not refused.
    pub fn unused_flags(&self) -> impl Iterator<Item = &'static str> {
        let TrainingFlags { hyperparameters: given, patience, target_accuracy, .. } = &self.training;
        let unused = [
            (
                patience.is_some() && target_accuracy.is_none(),
                "--patience has no effect without --target-accuracy",
            ),
            (self.dry_run && given.epochs > Some(1), "--epochs has no effect with --dry-run"),
            (
                self.dry_run && given.max_training_step > Some(1),
                "--max-training-step has no effect with --dry-run",
            ),
        ];
        unused.into_iter().filter_map(|(applies, message)| applies.then_some(message))
    }
}

impl LocalTrainingFlags {
    fn data_source(&self, dataset: Dataset, environment: &Environment) -> Result<DataSource> {
        let folder = match (dataset, &self.data_path) {
            (Dataset::Sample, Some(_)) => {
                return Err(Error::usage(
                    "--dataset sample is built into hpurun, so it takes no --data-path",
                )
                .fix("remove one of them"));
            }
            (Dataset::Sample, None) => None,
            (_, Some(path)) => Some(std::path::absolute(path)?),
            (dataset, None) => Some(environment.cache_folder().join("data").join(dataset.to_string())),
        };
        let mirrors =
            self.mirror.iter().map(|mirror| mirror.trim().to_owned()).filter(|mirror| !mirror.is_empty());
        Ok(DataSource { dataset, folder, mirrors: mirrors.collect() })
    }
}

pub(crate) fn not_negative(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("give a number of 0 or more")
}

pub(crate) fn fraction(text: &str) -> std::result::Result<f64, &'static str> {
    not_negative(text)
        .ok()
        .filter(|&number| number <= 1.0)
        .ok_or("give a fraction from 0 to 1, such as 0.85 for 85%")
}
