//! The [`Engine`]: a store of tensors, a way to learn, and the gradient exchange between the two halves of a step.

use std::path::Path;

use hpurun_core::engine::{Assignment, LIBTORCH_VERSION};
use hpurun_core::{Device, Error, Model, Result, TrainOptions};
use hpurun_engine_runtime::Ranks;
use hpurun_train::model::{self, Role, TensorSpec};
use hpurun_train::{Batch, Engine, EngineInfo, State, TorchFile};
use tch::{TchError, Tensor};

use crate::autograd::Autograd;
use crate::exchange::Exchange;
use crate::fused::{self, FusedCnn, Level};
use crate::store::{self, Layout, Store};
use crate::{Torch, cuda, torch_file};

/// A model's arithmetic.
pub trait Learner {
    fn device_name(&self, store: &Store) -> String;

    /// Overwrites the store's gradients, and returns the loss.
    fn backward(&mut self, store: &mut Store, batch: &Batch, dropout_seed: u64) -> Torch<Tensor>;

    fn update(&mut self, store: &mut Store, learning_rate: f64) -> Torch<()>;

    fn predict(&mut self, store: &mut Store, batch: &Batch) -> Torch<Vec<f32>>;
}

pub struct TchEngine {
    model: Model,
    store: Store,
    learner: Box<dyn Learner>,
    exchange: Option<Exchange>,
    /// False while `bench` times steps without the other ranks.
    exchanging: bool,
    loss: Tensor,
}

impl TchEngine {
    pub fn start(job: &Assignment, ranks: &Ranks) -> Result<Self> {
        let TrainOptions { model, precision, dropout, .. } = job.options;
        let device = match job.device {
            Device::Cpu => tch::Device::Cpu,
            Device::Cuda => cuda::device(job.topology.local_rank)?,
            Device::Hpu => {
                return Err(Error::usage("libtorch does not support the HPU").fix("use --engine torch"));
            }
        };
        let (store, learner): (_, Box<dyn Learner>) = if (model, job.device) == (Model::Cnn, Device::Cpu) {
            let threads = tch::get_num_threads() as usize;
            // What is left to libtorch is too small to share, and its idle threads would spin beside ours.
            tch::set_num_threads(1);
            let learner = FusedCnn::new(Level::best(), threads, precision, dropout)?;
            (Store::new(model, device, fused::layout), Box::new(learner))
        } else {
            (
                Store::new(model, device, Layout::channels_last),
                Box::new(Autograd { model, precision, dropout }),
            )
        };
        let exchange = ranks.world().map(Exchange::new);
        Ok(Self {
            model,
            store: store.map_err(explain)?,
            learner,
            exchange,
            exchanging: true,
            loss: Tensor::new(),
        })
    }

    /// MPI need not know of CUDA, so a GPU's gradients go by way of the host.
    fn average_gradients(&mut self) -> Torch<()> {
        let Some(exchange) = self.exchange.as_mut().filter(|_| self.exchanging) else { return Ok(()) };
        let mut on_host = self.store.gradients.f_to_device(tch::Device::Cpu)?;
        exchange.average(store::in_place(&mut on_host));
        if self.store.device.is_cuda() {
            self.store.gradients.f_copy_(&on_host)?;
        }
        Ok(())
    }
}

/// libtorch follows its message with a C++ backtrace.
fn explain(error: TchError) -> Error {
    let message = error.to_string();
    let error = Error::failed(message.lines().next().unwrap_or_default());
    if ["out of memory", "can't allocate memory"].iter().any(|sign| message.contains(sign)) {
        return error.fix("lower --batch-size or --test-batch-size");
    }
    error
}

impl Engine for TchEngine {
    fn info(&mut self) -> Result<EngineInfo> {
        let device_name = self.learner.device_name(&self.store);
        Ok(EngineInfo { device_name, torch_version: LIBTORCH_VERSION.to_owned() })
    }

    fn load(&mut self, state: &State) -> Result<()> {
        self.store.load(state).map_err(explain)
    }

    fn export(&mut self, tensors: &[TensorSpec]) -> Result<State> {
        self.store.export(tensors).map_err(explain)
    }

    fn step(&mut self, batch: &Batch, learning_rate: f64, dropout_seed: u64) -> Result<()> {
        self.loss = self.learner.backward(&mut self.store, batch, dropout_seed).map_err(explain)?;
        self.average_gradients().map_err(explain)?;
        self.learner.update(&mut self.store, learning_rate).map_err(explain)
    }

    fn gradients(&mut self, batch: &Batch) -> Result<State> {
        self.loss = self.learner.backward(&mut self.store, batch, 0).map_err(explain)?;
        self.average_gradients().map_err(explain)?;
        let mut specs = model::tensors(self.model);
        specs.retain(|spec| spec.role == Role::Parameter);
        let gradients = self.store.parameters.iter().map(|parameter| &parameter.gradient);
        store::state(specs.iter().zip(gradients)).map_err(explain)
    }

    fn exchange_gradients(&mut self, exchange: bool) -> Result<()> {
        self.exchanging = exchange;
        Ok(())
    }

    fn last_loss(&mut self) -> Result<f64> {
        self.loss.f_double_value(&[]).map_err(explain)
    }

    /// Reading a value waits for the device's one stream, and reports a fault where `Cuda::synchronize` panics.
    fn synchronize(&mut self) -> Result<()> {
        self.store.weights.f_double_value(&[0]).map(drop).map_err(explain)
    }

    fn predict(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        self.learner.predict(&mut self.store, batch).map_err(explain)
    }

    /// tch does not expose the CUDA allocator's counters.
    fn device_peak_bytes(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn read_torch_file(&mut self, path: &Path) -> Result<TorchFile> {
        torch_file::read(self.model, path)
    }

    fn write_torch_file(&mut self, file: &TorchFile, steps: u64, learning_rate: f64) -> Result<Vec<u8>> {
        Ok(torch_file::write(self.model, file, steps, learning_rate)?)
    }
}
