//! Weights and optimizer state on the host, free of any device or engine.

use std::collections::BTreeMap;

use hpurun_core::Model;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use sha2::{Digest, Sha256};

use crate::model::{self, OPTIMIZER_PREFIX};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "safetensors are little-endian, and floats are copied as they are"
);

/// Floats in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Tensors by the names of [`model::tensors`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State(pub BTreeMap<String, Tensor>);

pub(crate) fn is_weight(name: &str) -> bool {
    !name.starts_with(OPTIMIZER_PREFIX)
}

impl State {
    /// The SHA-256 of the model's tensors: each name and then its bytes, in order of name.
    pub fn weights_sha256(&self) -> String {
        let mut digest = Sha256::new();
        for (name, tensor) in self.0.iter().filter(|(name, _)| is_weight(name)) {
            digest.update(name);
            digest.update(bytemuck::cast_slice(&tensor.values));
        }
        hex::encode(digest.finalize())
    }

    /// The tensors that `wanted` picks by name, in the safetensors format.
    pub fn to_safetensors(&self, wanted: impl Fn(&str) -> bool) -> Vec<u8> {
        let views = self.0.iter().filter(|(name, _)| wanted(name)).map(|(name, tensor)| {
            let view =
                TensorView::new(Dtype::F32, tensor.shape.clone(), bytemuck::cast_slice(&tensor.values));
            (name, view.expect("a tensor has as many values as its shape says"))
        });
        safetensors::serialize(views, None).expect("a few hundred names fit a header")
    }

    pub fn from_safetensors(bytes: &[u8]) -> Result<Self, String> {
        let file = SafeTensors::deserialize(bytes).map_err(|error: SafeTensorError| error.to_string())?;
        let read = |(name, view): (&str, TensorView<'_>)| match view.dtype() {
            Dtype::F32 => {
                let values = bytemuck::pod_collect_to_vec(view.data());
                Ok((name.to_owned(), Tensor { shape: view.shape().to_vec(), values }))
            }
            other => Err(format!("{name} has dtype {other}, not F32")),
        };
        file.iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    /// Says how these tensors differ from the model's, in names or shapes.
    pub(crate) fn check_against(&self, model: Model) -> Result<(), String> {
        let specs = model::tensors(model);
        for spec in &specs {
            let found = &self.0.get(&spec.name).ok_or_else(|| format!("it has no {}", spec.name))?.shape;
            if *found != spec.shape {
                return Err(format!("{} has shape {found:?}, not {:?}", spec.name, spec.shape));
            }
        }
        match self.0.keys().find(|name| specs.iter().all(|spec| spec.name != **name)) {
            Some(name) => Err(format!("the model has no {name}")),
            None => Ok(()),
        }
    }
}
