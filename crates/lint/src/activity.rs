//! What a command is for, judged by its program and the names of its scripts.

use hpurun_shell::{Arg, Call, Script, Tool, Variables, without_wrappers};

/// Ordered by how likely the command is to be the job's main work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Utility,
    Install,
    /// A shell script whose name says nothing.
    Script,
    /// A Python program, or a script named `run...`.
    Compute,
    /// Such a program on several ranks.
    Parallel,
    /// `hpurun train`, `hpurun run`, or a program named for training.
    Training,
}

const PACKAGE_MANAGERS: [&str; 10] =
    ["pip", "pip3", "uv", "apt", "apt-get", "dnf", "yum", "conda", "mamba", "micromamba"];
const TOOL_MODULES: [&str; 10] =
    ["pip", "venv", "ensurepip", "http", "json", "jupyter", "jupyterlab", "notebook", "tensorboard", "site"];
const PREPARATION: [&str; 7] = ["data", "download", "prep", "convert", "create", "tokeniz", "config"];
/// Programs that start another after options of their own, and those that do so under `run`.
const WRAPPERS: [&str; 3] = ["numactl", "taskset", "sudo"];
const RUNNERS: [&str; 6] = ["uv", "conda", "mamba", "micromamba", "poetry", "pixi"];
/// How many launchers in a row are followed, as in `mpirun bash -c 'torchrun ...'`.
const MAX_LAUNCHERS: usize = 6;
const MAX_WRAPPER_WORDS: usize = 12;

impl Activity {
    pub fn of(args: &[Arg]) -> Self {
        Self::within(args, MAX_LAUNCHERS)
    }

    fn within(args: &[Arg], launchers: usize) -> Self {
        let args = without_wrappers(args);
        let Some((program, launchers)) = args.first().zip(launchers.checked_sub(1)) else {
            return Self::Utility;
        };
        let mentions = |word: &str| args.iter().any(|arg| arg.text == word);
        let Some(call) = Call::of(args) else {
            let starts_another = WRAPPERS.contains(&program.file_name())
                || RUNNERS.contains(&program.file_name()) && args.get(1).is_some_and(|arg| arg.text == "run");
            return match program.file_name() {
                _ if starts_another => (1..args.len().min(MAX_WRAPPER_WORDS))
                    .find(|&at| {
                        let name = args[at].file_name();
                        Call::of(&args[at..]).is_some()
                            || PACKAGE_MANAGERS.contains(&name)
                            || [".py", ".sh"].iter().any(|ending| name.ends_with(ending))
                    })
                    .map_or(Self::Utility, |at| Self::within(&args[at..], launchers)),
                name if PACKAGE_MANAGERS.contains(&name) && mentions("install") => Self::Install,
                "git" if mentions("clone") => Self::Install,
                name if name.ends_with(".sh") || name.ends_with(".py") => Self::by_name(name),
                _ => Self::Utility,
            };
        };
        if let Some(inline) = call.inline_script() {
            let script = Script::parse(&inline.text).unwrap_or_default();
            let steps = script.steps(Variables::default(), &[]);
            let activities = steps.iter().map(|step| Self::within(&step.args, launchers));
            return activities.max().unwrap_or(Self::Script);
        }
        let target = call.module().or(call.rest.first().map(Arg::file_name));
        match (call.tool, target) {
            (_, None) | (Tool::Python, Some("-")) => Self::Utility,
            (Tool::Hpurun, Some("train" | "run" | "bench" | "compare")) => Self::Training,
            (Tool::Hpurun, Some("check")) => Self::Compute,
            (Tool::Hpurun, _) => Self::Utility,
            (Tool::Mpirun | Tool::Srun, _) => match Self::within(call.rest, launchers) {
                Self::Compute
                    if ranks_per_node(&call) != Some(1)
                        && !call.rest.iter().take(2).any(|arg| prepares(arg.file_name())) =>
                {
                    Self::Parallel
                }
                inner => inner,
            },
            (Tool::Python, Some("pip")) if mentions("install") => Self::Install,
            (Tool::Python, Some(name))
                if call.has(&["c"]) || TOOL_MODULES.contains(&name.split('.').next().unwrap_or(name)) =>
            {
                Self::Utility
            }
            (Tool::Python, Some(name)) => match Self::by_name(name) {
                Self::Script => Self::Compute,
                named => named,
            },
            (Tool::Shell, Some(name)) => Self::by_name(name),
            (_, Some(name)) => Self::by_name(name).max(Self::Parallel),
        }
    }

    fn by_name(name: &str) -> Self {
        let name = name.to_lowercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if has(&["setup", "install"]) {
            Self::Install
        } else if has(&["train", "finetun", "fine_tun"])
            && !has(&["constrain", "trained", "plot"])
            && !prepares(&name)
        {
            Self::Training
        } else if name.ends_with(".py") || name.starts_with("run") {
            Self::Compute
        } else {
            Self::Script
        }
    }
}

fn prepares(name: &str) -> bool {
    PREPARATION.iter().any(|part| name.contains(part))
}

/// The ranks that mpirun is told to start on each node.
pub fn ranks_per_node(mpirun: &Call) -> Option<u32> {
    let counted = || mpirun.value(&["npernode", "N", "ppn", "perhost"])?.count();
    mpirun.has(&["pernode"]).then_some(1).or_else(counted).or_else(|| mpirun.mapped_per_node())
}
