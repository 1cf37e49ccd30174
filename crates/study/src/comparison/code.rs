//! A side's code, cut from the very files that its engine is built from.

use hpurun_core::{Device, EngineKind};
use serde::{Deserialize, Serialize};

use super::Target;

struct Source {
    path: &'static str,
    text: &'static str,
}

macro_rules! source {
    ($path:literal) => {
        Source { path: $path, text: include_str!(concat!("../../../../", $path)) }
    };
}

const TRAINER: Source = source!("python/hpurun_bridge/trainer.py");
const BASE: Source = source!("python/hpurun_bridge/devices/base.py");
const CPU: Source = source!("python/hpurun_bridge/devices/cpu.py");
const CUDA: Source = source!("python/hpurun_bridge/devices/cuda.py");
const HPU: Source = source!("python/hpurun_bridge/devices/hpu.py");
const TCH_ENGINE: Source = source!("crates/engine-tch/src/engine.rs");
const TCH_CUDA: Source = source!("crates/engine-tch/src/cuda.rs");
const TCH_AUTOGRAD: Source = source!("crates/engine-tch/src/autograd.rs");
const TCH_FUSED: Source = source!("crates/engine-tch/src/fused.rs");

/// The topics, in order.
pub const TOPICS: [&str; 4] = ["Set-up", "Process group", "Step", "Autocast"];

/// Lines of one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    /// One of [`TOPICS`].
    pub topic: String,
    /// In hpurun's source.
    pub file: String,
    /// Its definitions, moved to the left margin.
    pub text: String,
}

/// A variable that a path depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// What it decides.
    pub purpose: String,
}

/// One path through hpurun.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code {
    /// By topic.
    pub excerpts: Vec<Excerpt>,
    /// What must be in the environment before it starts.
    pub variables: Vec<Variable>,
}

/// The topic's index, the file, and how each wanted definition begins.
type Piece = (usize, Source, &'static [&'static str]);

impl Code {
    /// The code of this build.
    pub fn of(target: Target) -> Self {
        let excerpt = |(topic, source, starts): Piece| Excerpt {
            topic: TOPICS[topic].to_owned(),
            file: source.path.to_owned(),
            text: starts.iter().map(|start| definitions(source.text, start)).collect::<Vec<_>>().join("\n\n"),
        };
        let variable =
            |(name, purpose): (&str, &str)| Variable { name: name.into(), purpose: purpose.into() };
        Self {
            excerpts: pieces(target).into_iter().map(excerpt).collect(),
            variables: variables(target).into_iter().map(variable).collect(),
        }
    }
}

fn pieces(target: Target) -> Vec<Piece> {
    if target.engine == EngineKind::Tch {
        let mut pieces: Vec<Piece> = vec![
            (0, TCH_ENGINE, &["pub fn start("]),
            (1, TCH_ENGINE, &["fn average_gradients("]),
            (2, TCH_ENGINE, &["fn step("]),
            (3, TCH_AUTOGRAD, &["fn cast("]),
        ];
        match target.device {
            Device::Cuda => pieces.push((0, TCH_CUDA, &["pub fn device("])),
            // `start` shows which of the two runs.
            _ => pieces.push((2, TCH_FUSED, &["fn backward("])),
        }
        pieces.push((2, TCH_AUTOGRAD, &["pub fn backward_with("]));
        return pieces;
    }
    let (adapter, set_up, end_graph): (fn() -> Source, &[&str], _) = match target.device {
        Device::Cpu => (|| CPU, &["device =", "def model("], BASE),
        Device::Cuda => (|| CUDA, &["def __init__(", "def model("], BASE),
        Device::Hpu => (
            || HPU,
            &["import habana", "from habana_frameworks.torch import", "def __init__(", "def model("],
            HPU,
        ),
    };
    vec![
        (0, adapter(), set_up),
        (1, TRAINER, &["dist.init_process_group("]),
        (1, adapter(), &["backend =", "def distribute("]),
        (2, TRAINER, &["def step(", "def backward("]),
        (2, adapter(), &["def upload(", "def synchronize("]),
        (2, end_graph, &["def end_graph("]),
        (3, adapter(), &["def autocast("]),
    ]
}

fn variables(target: Target) -> Vec<(&'static str, &'static str)> {
    let mut variables = match target.device {
        Device::Cpu => vec![("OMP_NUM_THREADS", "the threads of a rank")],
        Device::Cuda => vec![
            ("CUDA_VISIBLE_DEVICES", "the GPUs to use; all, if unset"),
            ("NVIDIA_TF32_OVERRIDE", "0 in a comparison, so that fp32 is fp32"),
        ],
        Device::Hpu => vec![
            ("PT_HPU_LAZY_MODE", "1 for lazy mode, 0 for eager; read at import"),
            ("HABANA_VISIBLE_MODULES", "the container's cards"),
            ("HLS_MODULE_ID", "this rank's card, on several ranks"),
            ("PT_HPU_RECIPE_CACHE_CONFIG", "where compiled graphs are shared"),
        ],
    };
    if target.engine == EngineKind::Torch {
        variables.extend([
            ("RANK", "this rank's number, on several ranks"),
            ("WORLD_SIZE", "the number of ranks"),
            ("LOCAL_RANK", "its number on its node"),
            ("MASTER_ADDR", "rank 0's host"),
            ("MASTER_PORT", "a free port there"),
        ]);
    }
    variables
}

/// Each line that begins with `start`, with the block below it. Both languages are formatted by indentation.
fn definitions(source: &str, start: &str) -> String {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let (mut found, mut margin) = (Vec::new(), None);
    for line in source.lines() {
        let continues = |&margin: &usize| {
            line.is_empty()
                || indent(line) > margin
                || (indent(line) == margin && line.trim_start().starts_with([')', '}']))
        };
        margin = margin.filter(continues).or(line.trim_start().starts_with(start).then(|| indent(line)));
        found.extend(margin.map(|margin| line.get(margin..).unwrap_or_default()));
    }
    found.join("\n").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rename in an engine must not leave a gap in the comparison.
    #[test]
    fn every_path_has_every_topic_and_every_definition_is_found() {
        for target in ["cpu", "cuda", "hpu", "cpu:tch", "cuda:tch"] {
            let pieces = pieces(target.parse().unwrap());
            assert!((0..TOPICS.len()).all(|topic| pieces.iter().any(|piece| piece.0 == topic)), "{target}");
            for (_, source, starts) in pieces {
                for start in starts {
                    assert_ne!(definitions(source.text, start), "", "{start} in {}", source.path);
                }
            }
        }
    }

    #[test]
    fn a_definition_ends_with_its_block() {
        let source = "impl A {\n    fn a(\n        b: B,\n    ) {\n        c\n\n        d\n    }\n\n    fn e() {}\n}\n";
        assert_eq!(definitions(source, "fn a("), "fn a(\n    b: B,\n) {\n    c\n\n    d\n}");
        assert_eq!(definitions(source, "fn e("), "fn e() {}");
    }
}
