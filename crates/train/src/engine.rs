use std::path::Path;

use hpurun_core::{Error, Result};

use crate::model::TensorSpec;
use crate::{Batch, State};

#[derive(Clone, Debug)]
pub struct EngineInfo {
    /// The device, as it names itself.
    pub device_name: String,
    pub torch_version: String,
}

/// The content of a file of `--save-model` or `--checkpoint`.
#[derive(Clone, Debug)]
pub struct TorchFile {
    /// The weights, and the optimizer state where the file has it.
    pub state: State,
    pub epoch: u32,
}

/// A model, its optimizer and its gradient exchange, on one device.
pub trait Engine {
    fn info(&mut self) -> Result<EngineInfo>;

    /// Overwrites the tensors that `state` names.
    fn load(&mut self, state: &State) -> Result<()>;

    /// Copies tensors to the host.
    fn export(&mut self, tensors: &[TensorSpec]) -> Result<State>;

    /// Runs a training step, with gradients averaged over the ranks in an order that never changes.
    /// It must not wait for the device.
    fn step(&mut self, batch: &Batch, learning_rate: f64, dropout_seed: u64) -> Result<()>;

    /// Each parameter's gradient for a batch, by the parameter's name, with no parameter changed. For `compare`.
    fn gradients(&mut self, _batch: &Batch) -> Result<State> {
        Err(Error::usage("this engine cannot export its gradients").fix("use --engine torch"))
    }

    /// Whether later steps average their gradients over the ranks, as they do at first. For `bench`.
    fn exchange_gradients(&mut self, _exchange: bool) -> Result<()> {
        Err(Error::usage("this engine cannot measure its communication time").fix("use --engine torch"))
    }

    /// The last step's losses, summed with the batch's weights. Waits for the device.
    fn last_loss(&mut self) -> Result<f64>;

    /// Waits for the device.
    fn synchronize(&mut self) -> Result<()>;

    /// Ten logits per example, without dropout or learning. It involves no other rank.
    fn predict(&mut self, batch: &Batch) -> Result<Vec<f32>>;

    /// The most memory that tensors have taken on a card.
    fn device_peak_bytes(&mut self) -> Result<Option<u64>>;

    fn read_torch_file(&mut self, path: &Path) -> Result<TorchFile>;

    /// The bytes of a file in torch's format, for a run that has done `steps` and would go on at `learning_rate`.
    fn write_torch_file(&mut self, file: &TorchFile, steps: u64, learning_rate: f64) -> Result<Vec<u8>>;
}
