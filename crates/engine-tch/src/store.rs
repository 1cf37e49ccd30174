//! A model's tensors on their device. Weights, gradients and each of Adadelta's slots are one flat tensor, all in
//! one order, so that the optimizer and the gradient exchange need not know of layers.

use std::collections::HashMap;

use hpurun_core::Model;
use hpurun_train::State;
use hpurun_train::model::{self, OPTIMIZER_PREFIX, Role, TensorSpec};
use tch::{Device, Kind, Tensor};

use crate::Torch;

/// Adadelta's state, by PyTorch's names.
pub const SLOTS: [&str; 2] = ["square_avg", "acc_delta"];
/// Adadelta's decay.
pub const RHO: f64 = 0.9;
/// What Adadelta adds under its roots.
pub const EPSILON: f64 = 1e-6;

/// How a parameter lies in memory.
pub struct Layout {
    /// Its dimensions in PyTorch's order. One of PyTorch's may be split into several.
    pub dimensions: Vec<i64>,
    /// Their indices, from the outermost in memory to the innermost.
    pub order: Vec<usize>,
}

impl Layout {
    /// What libtorch's convolutions are fastest with.
    pub fn channels_last(spec: &TensorSpec) -> Self {
        let order = if spec.shape.len() == 4 { vec![0, 2, 3, 1] } else { (0..spec.shape.len()).collect() };
        Self { dimensions: spec.shape.iter().map(|&size| size as i64).collect(), order }
    }

    fn view(&self, flat: &Tensor, offset: i64) -> Torch<Tensor> {
        let mut strides = vec![0; self.order.len()];
        let mut stride = 1;
        for &dimension in self.order.iter().rev() {
            strides[dimension] = stride;
            stride *= self.dimensions[dimension];
        }
        flat.f_as_strided(&self.dimensions, &strides, offset)
    }
}

/// Views of one parameter and its gradient.
pub struct Parameter {
    pub name: String,
    pub value: Tensor,
    pub gradient: Tensor,
}

pub struct Store {
    pub device: Device,
    pub weights: Tensor,
    pub gradients: Tensor,
    /// The optimizer state, in the order of [`SLOTS`]. Plain SGD has none.
    pub memory: Option<[Tensor; 2]>,
    pub parameters: Vec<Parameter>,
    /// Every tensor of a checkpoint.
    pub named: HashMap<String, Tensor>,
}

impl Store {
    pub fn new(model: Model, device: Device, layout: fn(&TensorSpec) -> Layout) -> Torch<Self> {
        let specs = model::tensors(model);
        let with_role = |role| specs.iter().filter(move |spec| spec.role == role);
        let length = |spec: &TensorSpec| spec.shape.iter().product::<usize>() as i64;
        let zeros = |length| Tensor::f_zeros([length], (Kind::Float, device));
        let total = with_role(Role::Parameter).map(length).sum();
        let (weights, gradients) = (zeros(total)?, zeros(total)?);
        let has_memory = with_role(Role::Optimizer).next().is_some();
        let memory = if has_memory { Some([zeros(total)?, zeros(total)?]) } else { None };

        let (mut parameters, mut named, mut offset) = (Vec::new(), HashMap::new(), 0);
        for spec in with_role(Role::Parameter) {
            let (name, layout) = (spec.name.clone(), layout(spec));
            for (slot, flat) in SLOTS.iter().zip(memory.iter().flatten()) {
                named.insert(slot_name(slot, &name), layout.view(flat, offset)?);
            }
            let (value, gradient) = (layout.view(&weights, offset)?, layout.view(&gradients, offset)?);
            named.insert(name.clone(), value.shallow_clone());
            parameters.push(Parameter { name, value, gradient });
            offset += length(spec);
        }
        for spec in with_role(Role::Statistic) {
            named.insert(spec.name.clone(), zeros(length(spec))?);
        }
        Ok(Self { device, weights, gradients, memory, parameters, named })
    }

    pub fn load(&mut self, state: &State) -> Torch<()> {
        for (name, tensor) in &state.0 {
            let mut view = self.named[name].shallow_clone();
            view.f_copy_(&Tensor::f_from_slice(&tensor.values)?.f_reshape(view.size())?)?;
        }
        Ok(())
    }

    pub fn export(&self, tensors: &[TensorSpec]) -> Torch<State> {
        state(tensors.iter().map(|spec| (spec, &self.named[&spec.name])))
    }
}

/// Copies on the host, under their specs' names and shapes.
pub fn state<'a>(tensors: impl Iterator<Item = (&'a TensorSpec, &'a Tensor)>) -> Torch<State> {
    let copy = |(spec, tensor): (&TensorSpec, &Tensor)| {
        Ok((spec.name.clone(), hpurun_train::Tensor { shape: spec.shape.clone(), values: values(tensor)? }))
    };
    tensors.map(copy).collect::<Torch<_>>().map(State)
}

/// The name in a checkpoint of one of Adadelta's tensors.
pub fn slot_name(slot: &str, parameter: &str) -> String {
    format!("{OPTIMIZER_PREFIX}{slot}.{parameter}")
}

/// A copy on the host, in row-major order.
pub fn values(tensor: &Tensor) -> Torch<Vec<f32>> {
    Vec::try_from(tensor.f_to_kind(Kind::Float)?.f_flatten(0, -1)?)
}

/// The memory of a flat tensor on the host. No view of it may be used while the slice lives.
#[expect(unsafe_code)]
pub fn in_place(flat: &mut Tensor) -> &mut [f32] {
    assert!(flat.device() == Device::Cpu && flat.kind() == Kind::Float && flat.is_contiguous());
    // SAFETY: the tensor owns that many floats in a row. Its views are fields of the same `Store`, and no function
    // that borrows it like this touches them.
    unsafe { std::slice::from_raw_parts_mut(flat.data_ptr().cast(), flat.numel()) }
}
