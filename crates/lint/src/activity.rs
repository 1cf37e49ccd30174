//! What a command is for, judged by its program. A script's name only ranks it among the other scripts of its Pod.

use hpurun_shell::{
    Arg, Call, PACKAGE_MANAGERS, Script, Tool, Variables, behind_unknown, listed, starts_elsewhere,
    without_wrappers,
};

/// Ordered by how likely the command is to be the job's main work. From `Setup` on, it is a program of the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Utility,
    Install,
    /// A script named for installation.
    Setup,
    /// A shell script, or another program of the user's.
    Script,
    /// A Python program.
    Compute,
    /// Any of these on several ranks.
    Parallel,
    /// `hpurun train`, `hpurun run`, or a program named for training.
    Training,
}

const PREPARATION: [&str; 7] = ["data", "download", "prep", "convert", "create", "tokeniz", "config"];
/// How many launchers in a row are followed, as in `mpirun bash -c 'torchrun ...'`.
const MAX_LAUNCHERS: usize = 6;

/// The command that runs in this Pod, past wrappers that are known and those that are not.
pub fn started(args: &[Arg]) -> &[Arg] {
    let args = without_wrappers(args);
    let is_here = args.first().is_some_and(|program| !starts_elsewhere(program.file_name()));
    behind_unknown(args).filter(|_| is_here).unwrap_or(args)
}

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
        let Some(call) = Call::of(behind_unknown(args).unwrap_or(args)) else {
            return match program.file_name() {
                "eval" => Self::of_script(
                    &Vec::from_iter(args[1..].iter().map(Arg::as_script)).join(" "),
                    launchers,
                ),
                name if listed(PACKAGE_MANAGERS, name) && mentions("install") => Self::Install,
                "git" if mentions("clone") => Self::Install,
                name if name.ends_with(".py") => Self::Compute.named(name),
                name if name.ends_with(".sh") || program.text.starts_with("./") => Self::Script.named(name),
                _ => Self::Utility,
            };
        };
        if let Some(inline) = call.inline_script() {
            return Self::of_script(&inline.text, launchers);
        }
        let target = call.module().or(call.rest.first().map(Arg::file_name));
        match (call.tool, target) {
            (Tool::Python, Some("pip" | "setup.py")) if mentions("install") || mentions("develop") => {
                Self::Install
            }
            _ if call.is_python_utility() => Self::Utility,
            (_, None) => Self::Utility,
            (Tool::Hpurun, Some("train" | "run" | "bench" | "compare")) => Self::Training,
            (Tool::Hpurun, Some("check")) => Self::Compute,
            (Tool::Hpurun, _) => Self::Utility,
            (Tool::Mpirun | Tool::Srun, _) => match Self::within(call.rest, launchers) {
                Self::Script | Self::Compute
                    if call.per_node().is_none_or(|ranks| ranks.count() != Some(1))
                        && !call.rest.iter().take(2).any(|arg| prepares(arg.file_name())) =>
                {
                    Self::Parallel
                }
                inner => inner,
            },
            (Tool::Python, Some(name)) => Self::Compute.named(name),
            (Tool::Shell, Some(name)) => Self::Script.named(name),
            (_, Some(name)) => Self::Parallel.named(name).max(Self::Parallel),
        }
    }

    fn of_script(text: &str, launchers: usize) -> Self {
        let Ok(script) = Script::parse(text) else { return Self::Script };
        let steps = script.steps(Variables::default(), &[]);
        let activity = |args: &[Arg]| match args.first() {
            Some(program) if program.is_anything() => Self::Script,
            _ => Self::within(args, launchers),
        };
        steps
            .iter()
            .filter(|step| !step.context.substituted)
            .map(|step| activity(&step.args))
            .max()
            .unwrap_or(Self::Utility)
    }

    fn named(self, name: &str) -> Self {
        let name = name.to_lowercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if has(&["train", "finetun", "fine_tun"])
            && !has(&["constrain", "trained", "plot", "setup", "install"])
            && !prepares(&name)
        {
            Self::Training
        } else if has(&["setup", "install"]) {
            Self::Setup
        } else {
            self
        }
    }
}

fn prepares(name: &str) -> bool {
    PREPARATION.iter().any(|part| name.contains(part))
}
