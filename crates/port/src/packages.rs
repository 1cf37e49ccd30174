//! One requirements file, sorted into what a Gaudi job can install and what it cannot.

use std::path::Path;

use hpurun_core::{Device, Error, Result, text};

use crate::index::Index;
use crate::inputs::{Modules, shown};
use crate::parser::Parser;
use crate::project::MAX_SCRIPT_BYTES;
use crate::requirements::{Requirement, Requirements};
use crate::rules::blockers;
use crate::syntax::{Node, Tree};

/// The lines of a file and of the files that it includes.
pub struct Packages {
    /// Also those that name no package, such as `--index-url`.
    pub kept: Vec<Requirement>,
    pub for_cuda: Vec<Requirement>,
}

impl Packages {
    /// Nothing is left out for `Device::Cuda`.
    pub fn read(file: &Path, device: Device) -> Result<Self> {
        let Requirements { list, others, unreadable } = Requirements::of_files(vec![file.to_owned()]);
        if let Some((file, reason)) = unreadable.first() {
            return Err(Error::usage(format!("cannot read the requirements in {file}: {reason}"))
                .fix("--requirements takes a file for `pip install -r`, or a pyproject.toml"));
        }
        let is_for_cuda = |line: &Requirement| {
            device != Device::Cuda && line.installs && blockers::instead_of_package(&line.name).is_some()
        };
        let (for_cuda, mut kept): (Vec<_>, Vec<_>) = list.into_iter().partition(is_for_cuda);
        kept.extend(others);
        kept.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        Ok(Self { kept, for_cuda })
    }

    /// Refuses a script that imports a CUDA package as soon as it starts, directly or through the project's modules.
    pub fn check_imports(&self, script: &Path) -> Result<()> {
        let (mut modules, mut open) = (Modules::of(script), vec![script.to_owned()]);
        while let Some(file) = open.pop().filter(|_| !self.for_cuda.is_empty()) {
            for (path, line) in unconditional_imports(&file) {
                let own = modules.imported(&file, &path);
                if let Some((package, instead)) = self.missing(&path).filter(|_| own.is_empty()) {
                    let place = format!("{}:{line}", shown(&file));
                    return Err(Error::usage(format!(
                        "{place} imports {path}, but {package} is built for NVIDIA GPUs and cannot be installed"
                    ))
                    .fix(format!("remove the import, or put it under `try`; {instead}")));
                }
                open.extend(own.into_iter().map(|(file, _)| file));
            }
        }
        Ok(())
    }

    /// The CUDA package that an import needs, and what to use in its place.
    fn missing(&self, import: &str) -> Option<(&str, &'static str)> {
        let module = import.split('.').next()?.to_lowercase();
        let provides = |line: &&Requirement| {
            let named = blockers::module_of_package(&line.name);
            named == module || (blockers::is_cuda_library(import) && named.starts_with(&format!("{module}_")))
        };
        let line =
            self.for_cuda.iter().find(provides).filter(|_| !self.kept.iter().any(|it| provides(&it)))?;
        Some((&line.name, blockers::instead_of_package(&line.name)?))
    }
}

/// Those outside any function, `if` or `try`, with their lines. Python itself reports a file that cannot be read.
fn unconditional_imports(file: &Path) -> Vec<(String, usize)> {
    let source = text::read(file, MAX_SCRIPT_BYTES).unwrap_or_default();
    let Ok(tree) = Parser::default().parse(&source).and_then(|entries| Tree::new(&source, entries)) else {
        return Vec::new();
    };
    let is_in_block = |node: Node| node.lineage().any(|above| above.is("block"));
    let imports = Index::new(&tree).imports.into_iter().filter(|import| !is_in_block(import.node));
    imports.map(|import| (import.path, import.node.line())).collect()
}
