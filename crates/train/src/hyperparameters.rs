//! The options that decide a run's weights, which a resumed run must share.

use hpurun_core::{Dataset, Error, Model, Precision, Result, TrainOptions};
use serde::{Deserialize, Serialize};

/// Device, engine and rank count are not here: they change only rounding and which masks dropout draws.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hyperparameters {
    model: Model,
    dataset: Dataset,
    data_sha256: String,
    global_batch_size: usize,
    learning_rate: f64,
    gamma: f64,
    seed: u64,
    dropout: bool,
    precision: Precision,
    max_steps: Option<u64>,
}

impl Hyperparameters {
    pub fn new(options: &TrainOptions, data_sha256: &str, global_batch_size: usize) -> Self {
        Self {
            model: options.model,
            dataset: options.data.dataset,
            data_sha256: data_sha256.to_owned(),
            global_batch_size,
            learning_rate: options.learning_rate,
            gamma: options.gamma,
            seed: options.seed,
            dropout: options.dropout,
            precision: options.precision,
            max_steps: options.max_steps,
        }
    }

    pub fn model(&self) -> Model {
        self.model
    }

    fn described(&self) -> [(&'static str, String); 10] {
        let given = |flag| if flag { "given" } else { "not given" }.to_owned();
        [
            ("--model", self.model.to_string()),
            ("--dataset", self.dataset.to_string()),
            ("the data's SHA-256 (--dataset, --data-path)", self.data_sha256.chars().take(12).collect()),
            (
                "the global batch (--batch-size times -n, or --global-batch-size)",
                self.global_batch_size.to_string(),
            ),
            ("--lr", self.learning_rate.to_string()),
            ("--gamma", self.gamma.to_string()),
            ("--seed", self.seed.to_string()),
            ("--no-dropout", given(!self.dropout)),
            ("--autocast", given(self.precision == Precision::Bf16)),
            ("--max-training-step", self.max_steps.map_or(given(false), |steps| steps.to_string())),
        ]
    }

    pub fn check_matches(&self, saved: &Self) -> Result<()> {
        let differences: Vec<_> = (saved.described().into_iter().zip(self.described()))
            .filter(|(was, is)| was != is)
            .map(|((name, was), (_, is))| format!("\n  {name} was {was}, and is now {is}"))
            .collect();
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::usage(format!(
            "cannot resume, because these options differ from the checkpoint's:{}",
            differences.concat()
        ))
        .fix("use the earlier options, or start a new run with another --out"))
    }
}
