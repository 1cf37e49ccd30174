//! The [`Engine`] whose every call is a method of `hpurun_bridge.trainer.Trainer`.

use std::collections::BTreeMap;
use std::path::Path;

use hpurun_core::engine::Assignment;
use hpurun_core::{Precision, Result, Topology};
use hpurun_train::model::TensorSpec;
use hpurun_train::{Batch, Engine, EngineInfo, State, Tensor, TorchFile};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};

use crate::interpreter::explain;

/// Tensors cross as shape and raw float32 bytes.
type RawState<'py> = BTreeMap<String, (Vec<usize>, Bound<'py, PyByteArray>)>;

pub struct TorchEngine<'py> {
    trainer: Bound<'py, PyAny>,
}

impl<'py> TorchEngine<'py> {
    pub fn start(py: Python<'py>, job: &Assignment, topology: Topology) -> Result<Self> {
        let options = &job.options;
        let start = || {
            let settings = PyDict::new(py);
            settings.set_item("model", options.model.to_string())?;
            settings.set_item("device", job.device.to_string())?;
            settings.set_item("mode", job.mode.to_string())?;
            settings.set_item("autocast", options.precision == Precision::Bf16)?;
            settings.set_item("dropout", options.dropout)?;
            settings.set_item("graphs", options.graphs)?;
            settings.set_item("batch_size", options.batch_size)?;
            settings.set_item("rank", topology.rank)?;
            settings.set_item("world_size", topology.world_size)?;
            settings.set_item("local_rank", topology.local_rank)?;
            let settings =
                py.import("hpurun_bridge.settings")?.call_method("Settings", (), Some(&settings))?;
            py.import("hpurun_bridge.trainer")?.call_method1("Trainer", (settings,))
        };
        Ok(Self { trainer: start().map_err(|error| explain(py, &error))? })
    }

    pub fn close(self) -> Result<()> {
        self.with(|trainer| trainer.call_method0("close").map(drop))
    }

    fn with<T>(&self, call: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>) -> Result<T> {
        call(&self.trainer).map_err(|error| explain(self.trainer.py(), &error))
    }

    fn bytes<T: bytemuck::Pod>(&self, values: &[T]) -> Bound<'py, PyByteArray> {
        PyByteArray::new(self.trainer.py(), bytemuck::cast_slice(values))
    }

    fn raw(&self, state: &State) -> RawState<'py> {
        let raw = |tensor: &Tensor| (tensor.shape.clone(), self.bytes(&tensor.values));
        state.0.iter().map(|(name, tensor)| (name.clone(), raw(tensor))).collect()
    }
}

fn floats(bytes: &Bound<'_, PyByteArray>) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&bytes.to_vec())
}

fn state_of(raw: RawState<'_>) -> State {
    let tensors =
        raw.into_iter().map(|(name, (shape, bytes))| (name, Tensor { shape, values: floats(&bytes) }));
    State(tensors.collect())
}

impl Engine for TorchEngine<'_> {
    fn info(&mut self) -> Result<EngineInfo> {
        let (device_name, torch_version) = self.with(|trainer| trainer.call_method0("info")?.extract())?;
        Ok(EngineInfo { device_name, torch_version })
    }

    fn load(&mut self, state: &State) -> Result<()> {
        self.with(|trainer| trainer.call_method1("load", (self.raw(state),)).map(drop))
    }

    fn export(&mut self, tensors: &[TensorSpec]) -> Result<State> {
        let names: Vec<_> = tensors.iter().map(|tensor| &tensor.name).collect();
        self.with(|trainer| trainer.call_method1("export", (names,))?.extract()).map(state_of)
    }

    fn step(&mut self, batch: &Batch, learning_rate: f64, dropout_seed: u64) -> Result<()> {
        let (images, labels, weights) =
            (self.bytes(&batch.images), self.bytes(&batch.labels), self.bytes(&batch.weights));
        self.with(|trainer| {
            trainer.call_method1("step", (images, labels, weights, learning_rate, dropout_seed)).map(drop)
        })
    }

    fn gradients(&mut self, batch: &Batch) -> Result<State> {
        let arguments = (self.bytes(&batch.images), self.bytes(&batch.labels), self.bytes(&batch.weights));
        self.with(|trainer| trainer.call_method1("gradients", arguments)?.extract()).map(state_of)
    }

    fn exchange_gradients(&mut self, exchange: bool) -> Result<()> {
        self.with(|trainer| trainer.call_method1("exchange_gradients", (exchange,)).map(drop))
    }

    fn last_loss(&mut self) -> Result<f64> {
        self.with(|trainer| trainer.call_method0("last_loss")?.extract())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.with(|trainer| trainer.call_method0("synchronize").map(drop))
    }

    fn predict(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        self.with(|trainer| {
            Ok(floats(trainer.call_method1("predict", (self.bytes(&batch.images),))?.cast()?))
        })
    }

    fn device_peak_bytes(&mut self) -> Result<Option<u64>> {
        self.with(|trainer| trainer.call_method0("peak_bytes")?.extract())
    }

    fn read_torch_file(&mut self, path: &Path) -> Result<TorchFile> {
        let (raw, epoch) =
            self.with(|trainer| trainer.call_method1("read_torch_file", (path.as_os_str(),))?.extract())?;
        Ok(TorchFile { state: state_of(raw), epoch })
    }

    fn write_torch_file(&mut self, file: &TorchFile, steps: u64, learning_rate: f64) -> Result<Vec<u8>> {
        let arguments = (self.raw(&file.state), file.epoch, steps, learning_rate);
        self.with(|trainer| trainer.call_method1("write_torch_file", arguments)?.extract())
    }
}
