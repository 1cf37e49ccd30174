//! The tensors of each built-in model. Rust names and initialises them, so every engine starts from the same.

use hpurun_core::Model;

use crate::random::{Purpose, Random};
use crate::{State, Tensor};

/// What begins the name of each of the optimizer's tensors.
pub const OPTIMIZER_PREFIX: &str = "optimizer.";
/// The widths of `wide-resnet`'s first unit and three stages.
pub const RESNET_WIDTHS: [usize; 4] = [16, 160, 320, 640];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Learned from gradients.
    Parameter,
    /// A running statistic of batch norm.
    Statistic,
    Optimizer,
}

#[derive(Clone, Copy, Debug)]
enum Initial {
    /// PyTorch's default for convolutions and linear layers: uniform within one over the root of the fan-in.
    Uniform {
        fan_in: usize,
    },
    Constant(f32),
}

#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// As in a PyTorch state dict, or `optimizer.<slot>.<parameter>`.
    pub name: String,
    /// As in PyTorch.
    pub shape: Vec<usize>,
    pub role: Role,
    initial: Initial,
}

#[derive(Default)]
struct Specs(Vec<TensorSpec>);

impl Specs {
    fn add(&mut self, name: String, shape: &[usize], role: Role, initial: Initial) {
        self.0.push(TensorSpec { name, shape: shape.to_vec(), role, initial });
    }

    fn weight(&mut self, layer: &str, shape: &[usize]) -> Initial {
        let initial = Initial::Uniform { fan_in: shape[1..].iter().product() };
        self.add(format!("{layer}.weight"), shape, Role::Parameter, initial);
        initial
    }

    fn weight_and_bias(&mut self, layer: &str, shape: &[usize]) {
        let initial = self.weight(layer, shape);
        self.add(format!("{layer}.bias"), &shape[..1], Role::Parameter, initial);
    }

    fn unit(&mut self, unit: &str, inputs: usize, outputs: usize) {
        self.weight(&format!("{unit}.conv"), &[outputs, inputs, 3, 3]);
        for (name, role, value) in [
            ("weight", Role::Parameter, 1.0),
            ("bias", Role::Parameter, 0.0),
            ("running_mean", Role::Statistic, 0.0),
            ("running_var", Role::Statistic, 1.0),
        ] {
            self.add(format!("{unit}.norm.{name}"), &[outputs], role, Initial::Constant(value));
        }
    }
}

/// Every tensor that a checkpoint of the model holds, layer by layer, then the optimizer's.
pub fn tensors(model: Model) -> Vec<TensorSpec> {
    let mut specs = Specs::default();
    match model {
        Model::Cnn => {
            specs.weight_and_bias("conv1", &[32, 1, 3, 3]);
            specs.weight_and_bias("conv2", &[64, 32, 3, 3]);
            specs.weight_and_bias("fc1", &[128, 7744]);
            specs.weight_and_bias("fc2", &[10, 128]);
            for TensorSpec { name, shape, .. } in specs.0.clone() {
                for slot in ["square_avg", "acc_delta"] {
                    let name = format!("{OPTIMIZER_PREFIX}{slot}.{name}");
                    specs.add(name, &shape, Role::Optimizer, Initial::Constant(0.0));
                }
            }
        }
        Model::WideResnet => {
            specs.unit("stem", 1, RESNET_WIDTHS[0]);
            for block in 0..6 {
                let outputs = RESNET_WIDTHS[block / 2 + 1];
                let inputs = RESNET_WIDTHS[block.div_ceil(2)];
                specs.unit(&format!("blocks.{block}.first"), inputs, outputs);
                specs.unit(&format!("blocks.{block}.second"), outputs, outputs);
                if inputs != outputs {
                    specs.weight_and_bias(&format!("blocks.{block}.shortcut"), &[outputs, inputs, 1, 1]);
                }
            }
            specs.weight_and_bias("fc", &[10, RESNET_WIDTHS[3]]);
        }
    }
    specs.0
}

pub fn initial_state(model: Model, seed: u64) -> State {
    let initialise = |(spec, index): (TensorSpec, u64)| {
        let length = spec.shape.iter().product();
        let values = match spec.initial {
            Initial::Constant(value) => vec![value; length],
            Initial::Uniform { fan_in } => {
                let mut random = Random::new(seed, Purpose::Weights, [index, 0]);
                let bound = (fan_in as f32).sqrt().recip();
                (0..length).map(|_| random.within(bound)).collect()
            }
        };
        (spec.name, Tensor { shape: spec.shape, values })
    };
    State(tensors(model).into_iter().zip(0..).map(initialise).collect())
}

/// Whether an example's output depends on the others in its training batch.
pub fn has_batch_norm(model: Model) -> bool {
    model == Model::WideResnet
}

/// What the model is given for a pixel.
pub fn input_value(model: Model, pixel: u8) -> f32 {
    let scaled = f32::from(pixel) / 255.0;
    match model {
        Model::Cnn => (scaled - 0.1307) / 0.3081,
        Model::WideResnet => scaled,
    }
}

/// The seed of one rank's dropout masks in one step, counted from 0.
pub fn dropout_seed(seed: u64, step: u64, rank: u32) -> u64 {
    // Some generators take only a signed number.
    Random::new(seed, Purpose::Dropout, [step, rank.into()]).word() >> 1
}
