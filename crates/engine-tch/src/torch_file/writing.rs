//! Writing what `torch.load` reads, and a standard model and optimizer take as their state.

use std::io::{self, Cursor, Write};

use hpurun_core::Model;
use hpurun_train::model::{self, Role};
use hpurun_train::{Tensor, TorchFile};
use zip::write::FileOptions;
use zip::{CompressionMethod, DateTime, ZipWriter};

use super::pickle::{Id, Pickle, Value};
use super::{COUNTER, ORDERED_DICT, REBUILD_TENSOR};
use crate::store::{self, EPSILON, RHO, SLOTS};

/// For a run that has done `steps`, and would go on at `learning_rate`.
pub fn write(model: Model, file: &TorchFile, steps: u64, learning_rate: f64) -> io::Result<Vec<u8>> {
    let (counter, step) =
        ((steps as i64).to_le_bytes(), Tensor { shape: Vec::new(), values: vec![steps as f32] });
    let mut saved = Saved::default();
    let (mut weights, mut optimizer_state, mut indices) = (Vec::new(), Vec::new(), Vec::new());
    for spec in model::tensors(model).iter().filter(|spec| spec.role != Role::Optimizer) {
        weights.extend([saved.text(&spec.name), saved.floats(&file.state.0[&spec.name])]);
        if let Some(layer) = spec.name.strip_suffix("running_var") {
            weights.extend([saved.text(&format!("{layer}{COUNTER}")), saved.tensor("Long", &[], &counter)]);
        }
        if spec.role == Role::Parameter {
            let index = saved.int(indices.len());
            indices.push(index);
            if model == Model::Cnn {
                let [first, second] = SLOTS
                    .map(|slot| (slot, saved.floats(&file.state.0[&store::slot_name(slot, &spec.name)])));
                let slots = [("step", saved.floats(&step)), first, second];
                optimizer_state.extend([index, saved.dict(slots)]);
            }
        }
    }

    let mut settings = vec![("lr", Value::Float(learning_rate)), ("params", Value::List(indices))];
    settings.extend(default_settings(model));
    let settings: Vec<_> =
        settings.into_iter().map(|(name, value)| (name, saved.pickle.add(value))).collect();
    let group = saved.dict(settings);
    let optimizer = [("state", Value::Dict(optimizer_state)), ("param_groups", Value::List(vec![group]))]
        .map(|(name, value)| (name, saved.pickle.add(value)));
    let content = [
        ("model", saved.pickle.add(Value::Dict(weights))),
        ("optimizer", saved.dict(optimizer)),
        ("epoch", saved.int(file.epoch as usize)),
    ];
    let outermost = saved.dict(content);
    saved.zip(outermost)
}

/// The rest of a parameter group of `torch.optim`'s Adadelta or SGD.
fn default_settings(model: Model) -> impl Iterator<Item = (&'static str, Value)> {
    let own = match model {
        Model::Cnn => {
            vec![
                ("rho", Value::Float(RHO)),
                ("eps", Value::Float(EPSILON)),
                ("capturable", Value::Bool(false)),
            ]
        }
        Model::WideResnet => vec![
            ("momentum", Value::Int(0)),
            ("dampening", Value::Int(0)),
            ("nesterov", Value::Bool(false)),
            ("fused", Value::None),
        ],
    };
    own.into_iter().chain([
        ("weight_decay", Value::Int(0)),
        ("maximize", Value::Bool(false)),
        ("foreach", Value::None),
        ("differentiable", Value::Bool(false)),
    ])
}

#[derive(Default)]
struct Saved<'a> {
    pickle: Pickle,
    storages: Vec<&'a [u8]>,
}

impl<'a> Saved<'a> {
    fn text(&mut self, text: &str) -> Id {
        self.pickle.add(Value::Text(text.into()))
    }

    fn int(&mut self, value: usize) -> Id {
        self.pickle.add(Value::Int(value as i64))
    }

    fn ints(&mut self, values: impl Iterator<Item = usize>) -> Id {
        let items = values.map(|value| self.int(value)).collect();
        self.pickle.add(Value::Tuple(items))
    }

    fn dict(&mut self, fields: impl IntoIterator<Item = (&'static str, Id)>) -> Id {
        let items = fields.into_iter().flat_map(|(name, value)| [self.text(name), value]).collect();
        self.pickle.add(Value::Dict(items))
    }

    fn call(&mut self, function: &str, arguments: Vec<Id>) -> Id {
        let function = self.pickle.add(Value::Global(function.into()));
        let arguments = self.pickle.add(Value::Tuple(arguments));
        self.pickle.add(Value::Call(function, arguments))
    }

    fn floats(&mut self, tensor: &'a Tensor) -> Id {
        self.tensor("Float", &tensor.shape, bytemuck::cast_slice(&tensor.values))
    }

    fn tensor(&mut self, kind: &str, shape: &[usize], bytes: &'a [u8]) -> Id {
        let storage = vec![
            self.text("storage"),
            self.pickle.add(Value::Global(format!("torch\n{kind}Storage"))),
            self.text(&self.storages.len().to_string()),
            self.text("cpu"),
            self.int(shape.iter().product()),
        ];
        self.storages.push(bytes);
        let storage = self.pickle.add(Value::Tuple(storage));
        // The storage, offset, shape, strides, requires_grad and hooks.
        let arguments = vec![
            self.pickle.add(Value::Persistent(storage)),
            self.int(0),
            self.ints(shape.iter().copied()),
            self.ints((1..=shape.len()).map(|inner| shape[inner..].iter().product())),
            self.pickle.add(Value::Bool(false)),
            self.call(ORDERED_DICT, Vec::new()),
        ];
        self.call(REBUILD_TENSOR, arguments)
    }

    fn zip(&self, outermost: Id) -> io::Result<Vec<u8>> {
        let pickle = self.pickle.to_bytes(outermost);
        let records = [("data.pkl", &pickle[..]), ("byteorder", b"little"), ("version", b"3\n")];
        let records = records.map(|(name, bytes)| (name.to_owned(), bytes));
        let storages = self.storages.iter().enumerate().map(|(key, &bytes)| (format!("data/{key}"), bytes));
        let options = FileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .last_modified_time(DateTime::default());
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, bytes) in records.into_iter().chain(storages) {
            // As torch aligns them, for `mmap=True`.
            archive.start_file_aligned(format!("archive/{name}"), options, 64)?;
            archive.write_all(bytes)?;
        }
        Ok(archive.finish()?.into_inner())
    }
}
