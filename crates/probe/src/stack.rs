//! A Python thread's stack, and what it says about a rank that does not move.

use std::path::Path;

use hpurun_core::{Finding, text};
use serde::{Deserialize, Serialize};

const LIBRARIES: [&str; 6] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/hpurun_probe/",
    "/hpurun_emulator/",
    "/habana_frameworks/",
];
/// Loader workers, launchers and other processes whose waiting says nothing about the training.
const HELPERS: [(&str, &str); 6] = [
    ("/torch/utils/data/_utils/worker.py", "_worker_loop"),
    ("/torch/distributed/launcher/api.py", "launch_agent"),
    ("/torch/multiprocessing/spawn.py", "join"),
    ("/multiprocessing/resource_tracker.py", "main"),
    ("/compile_worker/__main__.py", "main"),
    ("/accelerate/commands/launch.py", "launch_command"),
];
/// mpi4py's calls have no Python frame, so they are known by the line that makes them.
const MPI_CALLS: [&str; 8] =
    ["allreduce", "allgather", "alltoall", "barrier", "bcast", "gather", "reduce", "recv"];
const LARGEST_SOURCE: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Frame {
    file: String,
    line: usize,
    #[serde(default)]
    function: String,
}

/// From the innermost frame.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack(Vec<Frame>);

impl Stack {
    /// Reads what faulthandler writes: lines such as `File "train.py", line 88 in main`.
    pub fn parse(dump: &str) -> Self {
        let frame = |line: &str| {
            let (file, rest) = line.trim().strip_prefix("File \"")?.rsplit_once("\", line ")?;
            let (line, function) = rest.split_once(" in ")?;
            Some(Frame {
                file: unescaped(file),
                line: line.parse().unwrap_or(0),
                function: function.to_owned(),
            })
        };
        Self(dump.lines().filter_map(frame).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_of_helper(&self) -> bool {
        HELPERS.iter().any(|(file, function)| self.has(file, function))
    }

    fn has(&self, file: &str, function: &str) -> bool {
        self.0.iter().any(|frame| frame.file.ends_with(file) && frame.function == function)
    }

    /// The innermost line of the user's own code, or failing that of any code. Files are named from the working folder.
    pub fn place(&self) -> Option<(String, usize)> {
        let is_own =
            |it: &&Frame| !it.file.starts_with('<') && !LIBRARIES.iter().any(|part| it.file.contains(part));
        let is_not_probe = |frame: &&Frame| !frame.file.contains("/hpurun_probe/");
        let frame = self.0.iter().find(is_own).or(self.0.iter().find(is_not_probe))?;
        let (file, folder) = (Path::new(&frame.file), std::env::current_dir().unwrap_or_default());
        Some((file.strip_prefix(folder).unwrap_or(file).display().to_string(), frame.line))
    }

    pub fn locate(&self, finding: Finding) -> Finding {
        match self.place() {
            Some((file, line)) => finding.at(file, line),
            None => finding,
        }
    }

    /// The call in which it waits for other ranks, such as `all_reduce`.
    pub fn collective(&self) -> Option<String> {
        let is_collective = |it: &&Frame| it.file.ends_with("/torch/distributed/distributed_c10d.py");
        if let Some(frame) = self.0.iter().rfind(is_collective) {
            return Some(frame.function.clone());
        }
        let innermost = self.0.first()?;
        let source =
            text::read(innermost.file.as_ref(), LARGEST_SOURCE).ok().filter(|it| it.contains("mpi4py"))?;
        let line = source.lines().nth(innermost.line.checked_sub(1)?)?.to_lowercase();
        MPI_CALLS.into_iter().find(|name| line.contains(&format!(".{name}("))).map(str::to_owned)
    }

    /// What it does outside a collective, where that is more than its line says.
    pub fn activity(&self) -> Option<&'static str> {
        let known = [
            ("/torch/utils/data/dataloader.py", "__next__", "the loader"),
            ("/torch/utils/data/dataloader.py", "__iter__", "the loader"),
            ("/torch/autograd/__init__.py", "backward", "backward"),
            ("/torch/serialization.py", "save", "torch.save"),
            ("/torch/serialization.py", "load", "torch.load"),
        ];
        known.into_iter().find(|(file, function, _)| self.has(file, function)).map(|(.., name)| name)
    }
}

/// As Python prints a traceback: the innermost frame last.
impl std::fmt::Display for Stack {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut frames = self.0.iter().rev().filter(|frame| !frame.file.contains("/hpurun_probe/"));
        frames.try_for_each(|it| {
            writeln!(formatter, "  File \"{}\", line {}, in {}", it.file, it.line, it.function)
        })
    }
}

/// faulthandler writes each character outside ASCII as `\xe9`, `\u4e2d` or `\U0001f600`.
fn unescaped(text: &str) -> String {
    let mut pieces = text.split('\\');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |done, piece| {
        let digits = [('x', 2), ('u', 4), ('U', 8)].into_iter().find(|(mark, _)| piece.starts_with(*mark));
        let decoded = digits.and_then(|(_, digits)| {
            let letter = char::from_u32(u32::from_str_radix(piece.get(1..=digits)?, 16).ok()?)?;
            Some(format!("{letter}{}", piece.get(digits + 1..)?))
        });
        done + &decoded.unwrap_or_else(|| format!("\\{piece}"))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_wait_is_named_by_the_outermost_collective_and_the_users_line() {
        let stack = Stack::parse(
            r#"Stack (most recent call first):
  File "/v/site-packages/torch/distributed/distributed_c10d.py", line 2 in all_gather
  File "/v/site-packages/torch/distributed/distributed_c10d.py", line 3 in all_gather_object
  File "/v/site-packages/accelerate/utils.py", line 4 in gather
  File "/home/ren\xe9/train.py", line 88 in <module>"#,
        );
        assert_eq!(stack.collective().as_deref(), Some("all_gather_object"));
        assert_eq!(stack.place(), Some(("/home/rené/train.py".into(), 88)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_file_name_is_read_back(name in r#"/[a-z ",é中😀]{1,20}"#, line in 1..99_999usize, damage in ".{0,40}") {
            let escape = |letter: char| match u32::from(letter) {
                ..0x80 => letter.to_string(),
                code @ ..0x100 => format!("\\x{code:02x}"),
                code @ ..0x10000 => format!("\\u{code:04x}"),
                code => format!("\\U{code:08x}"),
            };
            let written: String = name.chars().map(escape).collect();
            let dump = format!("  File \"{written}\", line {line} in f\n  File \"\\{damage}\", line 1 in g");
            prop_assert_eq!(Stack::parse(&dump).place(), Some((name, line)));
        }
    }
}
