//! Reading what `torch.save` wrote.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use hpurun_core::{Error, Model};
use hpurun_train::model::{self, Role, TensorSpec};
use hpurun_train::{State, Tensor, TorchFile};
use tch::Kind;
use zip::ZipArchive;

use super::pickle::{Id, Pickle, Value};
use super::{COUNTER, REBUILD_TENSOR};
use crate::store::{self, SLOTS};

/// `wide-resnet` needs 20 KiB.
const PICKLE_LIMIT: u64 = 4 << 20;
/// All of `wide-resnet` is 70 MiB.
const STORAGE_LIMIT: u64 = 256 << 20;

/// The error is the reason why the file cannot be read.
type Reading<T> = Result<T, Box<dyn std::error::Error>>;

/// Also takes a bare state dict, and names with the prefixes that DDP and torch.compile add.
pub fn read(model: Model, path: &Path) -> hpurun_core::Result<TorchFile> {
    Saved::open(path).and_then(|mut saved| saved.content(&model::tensors(model))).map_err(|reason| {
        let reason = reason.to_string();
        let reason = reason.lines().next().unwrap_or_default();
        Error::usage(format!("{} cannot be read as a saved model: {reason}", path.display())).fix(
            "pass a file written by --save-model, or by torch.save of state dicts; \
             --engine torch also reads the format of PyTorch before 1.6",
        )
    })
}

struct Saved {
    archive: ZipArchive<fs_err::File>,
    /// The one folder in the archive.
    folder: String,
    pickle: Pickle,
    outermost: Id,
}

impl Saved {
    fn open(path: &Path) -> Reading<Self> {
        let archive = ZipArchive::new(fs_err::File::open(path)?)?;
        let folder = archive.file_names().find_map(|name| name.strip_suffix("/data.pkl"));
        let folder = folder.ok_or("it has no data.pkl")?.to_owned();
        let mut saved = Self { archive, folder, pickle: Pickle::default(), outermost: 0 };
        if saved.entry("byteorder", 16).is_ok_and(|order| order != b"little") {
            return Err("it is from a big-endian machine".into());
        }
        (saved.pickle, saved.outermost) = Pickle::parse(&saved.entry("data.pkl", PICKLE_LIMIT)?)
            .ok_or("its pickle is damaged, or contains objects other than state dicts")?;
        Ok(saved)
    }

    fn entry(&mut self, name: &str, limit: u64) -> Reading<Vec<u8>> {
        let mut bytes = Vec::new();
        self.archive.by_name(&format!("{}/{name}", self.folder))?.take(limit + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit {
            return Err(format!("its {name} is over the limit of {} MiB", limit >> 20).into());
        }
        Ok(bytes)
    }

    fn content(&mut self, specs: &[TensorSpec]) -> Reading<TorchFile> {
        let field = |dict, name: &str| self.get(dict, &Value::Text(name.into()));
        let Value::Dict(weights) = &self.pickle[field(self.outermost, "model").unwrap_or(self.outermost)]
        else {
            return Err("it contains no state dict".into());
        };
        let mut found = BTreeMap::new();
        for &[name, tensor] in weights.as_chunks().0 {
            let Value::Text(name) = &self.pickle[name] else { return Err("a tensor has no name".into()) };
            let name = name.trim_start_matches("_orig_mod.").trim_start_matches("module.");
            if !name.ends_with(COUNTER) {
                found.insert(format!("{name:.200}"), tensor);
            }
        }
        let optimizer_state =
            field(self.outermost, "optimizer").and_then(|optimizer| field(optimizer, "state"));
        for (spec, index) in specs.iter().filter(|spec| spec.role == Role::Parameter).zip(0..) {
            let slots =
                optimizer_state.and_then(|optimizer_state| self.get(optimizer_state, &Value::Int(index)));
            for slot in SLOTS {
                let name = store::slot_name(slot, &spec.name);
                let wanted = specs.iter().any(|spec| spec.name == name);
                found.extend(
                    slots.and_then(|slots| field(slots, slot)).filter(|_| wanted).map(|id| (name, id)),
                );
            }
        }
        let epoch = match field(self.outermost, "epoch").map(|epoch| &self.pickle[epoch]) {
            None => 0,
            Some(&Value::Int(epoch @ 0..0x8000_0000)) => epoch as u32,
            Some(_) => return Err("its epoch is not a valid integer".into()),
        };

        let mut state = State::default();
        for (name, id) in found {
            let view = self.view(id).ok_or_else(|| format!("{name} is not a dense tensor of floats"))?;
            let shape: Vec<_> = view.shape.iter().map(|&size| size as usize).collect();
            // The caller refuses any other by its name or shape, so a file cannot ask for more memory than the model's.
            let belongs = specs.iter().any(|spec| spec.name == name && spec.shape == shape);
            let values = if belongs { self.values(&view)? } else { Vec::new() };
            state.0.insert(name, Tensor { shape, values });
        }
        Ok(TorchFile { state, epoch })
    }

    fn get(&self, dict: Id, key: &Value) -> Option<Id> {
        let Value::Dict(items) = &self.pickle[dict] else { return None };
        items.as_chunks().0.iter().rfind(|[found, _]| self.pickle[*found] == *key).map(|[_, value]| *value)
    }

    fn tuple(&self, id: Id) -> Option<&[Id]> {
        if let Value::Tuple(items) = &self.pickle[id] { Some(items) } else { None }
    }

    fn arguments(&self, call: Id, function: &str) -> Option<&[Id]> {
        let Value::Call(called, arguments) = self.pickle[call] else { return None };
        self.tuple(arguments).filter(|_| self.pickle[called] == Value::Global(function.into()))
    }

    fn view(&self, id: Id) -> Option<View> {
        let parameter = self.arguments(id, "torch._utils\n_rebuild_parameter").and_then(<[Id]>::first);
        let &[storage, offset, shape, strides] =
            self.arguments(*parameter.unwrap_or(&id), REBUILD_TENSOR)?.first_chunk()?;
        let Value::Persistent(storage) = self.pickle[storage] else { return None };
        let &[_, kind, key] = self.tuple(storage)?.first_chunk()?;
        let (Value::Global(kind), Value::Text(key)) = (&self.pickle[kind], &self.pickle[key]) else {
            return None;
        };
        let kind = match kind.strip_prefix("torch\n")? {
            "FloatStorage" => Kind::Float,
            "DoubleStorage" => Kind::Double,
            "HalfStorage" => Kind::Half,
            "BFloat16Storage" => Kind::BFloat16,
            _ => return None,
        };
        let size = |&id: &Id| {
            if let Value::Int(size @ 0..0x8000_0000) = self.pickle[id] { Some(size) } else { None }
        };
        let sizes =
            |id| self.tuple(id).filter(|sizes| sizes.len() <= 8)?.iter().map(size).collect::<Option<_>>();
        let entry = format!("data/{key:.200}");
        Some(View { entry, kind, offset: size(&offset)?, shape: sizes(shape)?, strides: sizes(strides)? })
    }

    /// libtorch checks that the view lies within the storage.
    fn values(&mut self, view: &View) -> Reading<Vec<f32>> {
        let bytes = self.entry(&view.entry, STORAGE_LIMIT)?;
        let length = (bytes.len() / view.kind.elt_size_in_bytes()) as i64;
        let storage = tch::Tensor::f_from_data_size(&bytes, &[length], view.kind)?;
        Ok(store::values(&storage.f_as_strided(&view.shape, &view.strides, view.offset)?)?)
    }
}

/// Where a tensor's values are in the archive.
struct View {
    entry: String,
    kind: Kind,
    offset: i64,
    shape: Vec<i64>,
    strides: Vec<i64>,
}
