//! Excerpts of an engine's own source, which `hpurun compare` shows side by side.

use hpurun_core::Device;
use hpurun_core::engine::{Code, Excerpt, TOPICS, Variable};

/// One of [`TOPICS`], in that order.
#[derive(Clone, Copy)]
pub enum Topic {
    /// Choosing the device and moving the model to it.
    SetUp,
    ProcessGroup,
    Step,
    Autocast,
}

/// A source file that is built into the engine.
#[derive(Clone, Copy)]
pub struct Source {
    /// From the root of the repository.
    pub path: &'static str,
    pub text: &'static str,
}

/// The [`Source`] at a path from the root of the repository.
#[macro_export]
macro_rules! source {
    ($path:literal) => {
        $crate::code::Source {
            path: $path,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../", $path)),
        }
    };
}

pub struct Listing {
    pub device: Device,
    /// For each excerpt: its topic, its file, and how each of its definitions begins.
    pub pieces: Vec<(Topic, Source, &'static [&'static str])>,
    /// The name and purpose of each environment variable that the engine needs, besides the device's.
    pub variables: &'static [(&'static str, &'static str)],
}

impl Listing {
    pub(crate) fn code(&self) -> Code {
        let excerpts = self.pieces.iter().map(|&(topic, source, starts)| Excerpt {
            topic: TOPICS[topic as usize].to_owned(),
            file: source.path.to_owned(),
            text: starts.iter().map(|start| definitions(source.text, start)).collect::<Vec<_>>().join("\n\n"),
        });
        let variables = (device_variables(self.device).iter().chain(self.variables))
            .map(|&(name, purpose)| Variable { name: name.into(), purpose: purpose.into() });
        Code { excerpts: excerpts.collect(), variables: variables.collect() }
    }

    /// The topics with no excerpt and the definitions that are not found, as after a rename.
    pub fn missing(&self) -> Vec<&'static str> {
        let is_shown = |index| self.pieces.iter().any(|&(topic, ..)| topic as usize == index);
        let topics = (0..TOPICS.len()).filter(|&index| !is_shown(index)).map(|index| TOPICS[index]);
        let not_found = self.pieces.iter().flat_map(|(_, source, starts)| {
            starts.iter().copied().filter(|start| definitions(source.text, start).is_empty())
        });
        topics.chain(not_found).collect()
    }
}

fn device_variables(device: Device) -> &'static [(&'static str, &'static str)] {
    match device {
        Device::Cpu => &[("OMP_NUM_THREADS", "the threads of a rank")],
        Device::Cuda => &[
            ("CUDA_VISIBLE_DEVICES", "the GPUs to use; all, if unset"),
            ("NVIDIA_TF32_OVERRIDE", "0 in a comparison, so that fp32 is fp32"),
        ],
        Device::Hpu => &[
            ("PT_HPU_LAZY_MODE", "1 for lazy mode, 0 for eager; read at import"),
            ("HABANA_VISIBLE_MODULES", "the container's cards"),
            ("HLS_MODULE_ID", "this rank's card, on several ranks"),
            ("PT_HPU_RECIPE_CACHE_CONFIG", "where compiled graphs are shared"),
        ],
    }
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

    #[test]
    fn a_definition_ends_with_its_block() {
        let source = "impl A {\n    fn a(\n        b: B,\n    ) {\n        c\n\n        d\n    }\n\n    fn e() {}\n}\n";
        assert_eq!(definitions(source, "fn a("), "fn a(\n    b: B,\n) {\n    c\n\n    d\n}");
        assert_eq!(definitions(source, "fn e("), "fn e() {}");
    }
}
