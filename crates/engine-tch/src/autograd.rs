//! Both models and their optimizers in plain libtorch, on any device. The fused `cnn` is tested against this.

use std::collections::HashMap;

use hpurun_core::{Model, Precision};
use hpurun_train::Batch;
use tch::{Device, Kind, Reduction, Tensor};

use crate::Torch;
use crate::engine::Learner;
use crate::store::{self, EPSILON, RHO, Store};

/// On a CPU, the activations of more images than this fall out of the cache, and would set the run's peak memory.
const IMAGES_AT_ONCE: i64 = 64;

pub struct Autograd {
    pub model: Model,
    pub precision: Precision,
    pub dropout: bool,
}

/// Zeroes a share of the values, and scales the others up.
pub type Dropout<'a> = &'a dyn Fn(Tensor, f64) -> Torch<Tensor>;

impl Autograd {
    /// Fills the store's gradients, and returns the loss.
    pub fn backward_with(&self, store: &Store, batch: &Batch, dropout: Dropout<'_>) -> Torch<Tensor> {
        let mut tensors: HashMap<_, _> =
            store.named.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let leaves =
            store.parameters.iter().map(|parameter| leaf(&parameter.value)).collect::<Torch<Vec<_>>>()?;
        tensors.extend(store.parameters.iter().map(|parameter| parameter.name.as_str()).zip(&leaves));
        let pass = Pass { tensors, precision: self.precision, training: true, dropout };
        let loss = weighted_loss(&pass.logits(self.model, &images(batch, store.device)?)?, batch)?;
        let gradients = Tensor::f_run_backward(&[&loss], &leaves, false, false)?;
        for (parameter, gradient) in store.parameters.iter().zip(gradients) {
            parameter.gradient.shallow_clone().f_copy_(&gradient)?;
        }
        loss.f_detach()
    }
}

impl Learner for Autograd {
    fn device_name(&self, store: &Store) -> String {
        match store.device {
            Device::Cuda(index) => format!("CUDA device {index}"),
            _ => format!("CPU (threads: {})", tch::get_num_threads()),
        }
    }

    fn backward(&mut self, store: &mut Store, batch: &Batch, dropout_seed: u64) -> Torch<Tensor> {
        tch::manual_seed(dropout_seed.cast_signed());
        self.backward_with(store, batch, &|values, share| values.f_dropout(share, self.dropout))
    }

    /// tch has no Adadelta. This one uses the gradients up.
    fn update(&mut self, store: &mut Store, learning_rate: f64) -> Torch<()> {
        let change = &mut store.gradients;
        if let Some([square_avg, acc_delta]) = &mut store.memory {
            let _ = square_avg.f_lerp_(&change.f_square()?, 1.0 - RHO)?;
            let scale =
                acc_delta.f_add_scalar(EPSILON)?.f_div_(&square_avg.f_add_scalar(EPSILON)?)?.f_sqrt_()?;
            let _ = acc_delta.f_lerp_(&change.f_mul_(&scale)?.f_square()?, 1.0 - RHO)?;
        }
        store.weights.f_sub_(&change.f_mul_scalar_(learning_rate)?).map(drop)
    }

    fn predict(&mut self, store: &mut Store, batch: &Batch) -> Torch<Vec<f32>> {
        let tensors = store.named.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let pass =
            Pass { tensors, precision: self.precision, training: false, dropout: &|values, _| Ok(values) };
        let at_once = if store.device == Device::Cpu { IMAGES_AT_ONCE } else { batch.labels.len() as i64 };
        let mut logits = Vec::new();
        for part in images(batch, store.device)?.f_split(at_once, 0)? {
            logits.extend(store::values(&pass.logits(self.model, &part)?)?);
        }
        Ok(logits)
    }
}

/// The same values, as something to take a gradient for.
pub fn leaf(tensor: &Tensor) -> Torch<Tensor> {
    tensor.f_detach()?.f_set_requires_grad(true)
}

/// What autocast does to each operand of a convolution or a linear layer. tch's own is for fp16 on CUDA alone.
fn cast(operand: &Tensor, precision: Precision) -> Torch<Tensor> {
    operand.f_to_kind(if precision == Precision::Bf16 { Kind::BFloat16 } else { Kind::Float })
}

pub fn linear(input: &Tensor, weight: &Tensor, bias: &Tensor, precision: Precision) -> Torch<Tensor> {
    cast(input, precision)?.f_linear(&cast(weight, precision)?, Some(cast(bias, precision)?))
}

pub fn weighted_loss(logits: &Tensor, batch: &Batch) -> Torch<Tensor> {
    let labels = upload(&batch.labels, logits.device())?;
    let losses = logits.f_to_kind(Kind::Float)?.f_cross_entropy_loss(
        &labels,
        None::<Tensor>,
        Reduction::None,
        -100,
        0.0,
    )?;
    losses.f_mul(&upload(&batch.weights, logits.device())?)?.f_sum(Kind::Float)
}

fn upload<T: tch::kind::Element>(values: &[T], device: Device) -> Torch<Tensor> {
    Tensor::f_from_slice(values)?.f_to_device_(device, T::KIND, true, false)
}

fn images(batch: &Batch, device: Device) -> Torch<Tensor> {
    upload(&batch.images, device)?.f_view([-1, 28, 28, 1])?.f_permute([0, 3, 1, 2])
}

fn max_pool(features: &Tensor, size: i64) -> Torch<Tensor> {
    features.f_max_pool2d([size; 2], [2; 2], [0; 2], [1; 2], false)
}

/// One forward pass.
struct Pass<'a> {
    tensors: HashMap<&'a str, &'a Tensor>,
    precision: Precision,
    training: bool,
    dropout: Dropout<'a>,
}

impl Pass<'_> {
    fn logits(&self, model: Model, images: &Tensor) -> Torch<Tensor> {
        match model {
            Model::Cnn => self.cnn(images),
            Model::WideResnet => self.wide_resnet(images),
        }
    }

    fn cnn(&self, images: &Tensor) -> Torch<Tensor> {
        let features = self.convolve("conv2", &self.convolve("conv1", images, 0)?.f_relu_()?, 0)?;
        // ReLU keeps order, so it can come after the pooling, where it sees a fifth of the values.
        let features = max_pool(&features, 3)?.f_flatten(1, -1)?.f_relu()?;
        let hidden = self.linear("fc1", &(self.dropout)(features, 0.25)?)?.f_relu()?;
        self.linear("fc2", &(self.dropout)(hidden, 0.5)?)
    }

    fn wide_resnet(&self, images: &Tensor) -> Torch<Tensor> {
        let mut features = self.unit("stem", images)?;
        for index in 0..6 {
            if matches!(index, 2 | 4) {
                features = max_pool(&features, 2)?;
            }
            let block = format!("blocks.{index}");
            let first = (self.dropout)(self.unit(&format!("{block}.first"), &features)?, 0.01)?;
            let second = self.unit(&format!("{block}.second"), &first)?;
            if second.size() != features.size() {
                features = self.convolve(&format!("{block}.shortcut"), &features, 0)?;
            }
            features = second.f_add(&features)?;
        }
        self.linear(
            "fc",
            &features.f_avg_pool2d([7; 2], [7; 2], [0; 2], false, true, None)?.f_flatten(1, -1)?,
        )
    }

    fn unit(&self, unit: &str, input: &Tensor) -> Torch<Tensor> {
        let [weight, bias, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|part| Some(self.tensor(&format!("{unit}.norm"), part)));
        let features = self.convolve(&format!("{unit}.conv"), input, 1)?;
        features.f_batch_norm(weight, bias, mean, variance, self.training, 0.1, 1e-5, true)?.f_relu_()
    }

    fn convolve(&self, layer: &str, input: &Tensor, padding: i64) -> Torch<Tensor> {
        let weight = cast(self.tensor(layer, "weight"), self.precision)?;
        let bias = self.tensors.get(format!("{layer}.bias").as_str());
        let bias = bias.map(|bias| cast(bias, self.precision)).transpose()?;
        cast(input, self.precision)?.f_conv2d(&weight, bias, [1; 2], [padding; 2], [1; 2], 1)
    }

    fn linear(&self, layer: &str, input: &Tensor) -> Torch<Tensor> {
        linear(input, self.tensor(layer, "weight"), self.tensor(layer, "bias"), self.precision)
    }

    fn tensor(&self, layer: &str, part: &str) -> &Tensor {
        self.tensors[format!("{layer}.{part}").as_str()]
    }
}
