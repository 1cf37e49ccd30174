//! The command lines of launchers and interpreters: where their own options end and the program begins.

use crate::arg::Arg;
use crate::wrappers::without_wrappers;

/// A program that starts another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Srun,
    /// `mpirun` or `mpiexec`.
    Mpirun,
    /// `torchrun` or `python -m torch.distributed.run`.
    Torchrun,
    /// `python -m torch.distributed.launch`, which also passes `--local-rank` to the script.
    TorchLaunch,
    /// `accelerate launch`.
    Accelerate,
    Deepspeed,
    /// optimum-habana's `gaudi_spawn.py`.
    GaudiSpawn,
    /// `hpurun`, with its command as the first of the rest.
    Hpurun,
    /// `python`, with `-m` or `-c` as its last flag if it has one.
    Python,
    /// `sh`, `bash` and similar shells.
    Shell,
}

#[derive(Debug)]
pub struct Flag {
    /// Without leading dashes, and with `-` for `_`.
    pub name: String,
    pub values: Vec<Arg>,
}

#[derive(Debug)]
pub struct Call<'a> {
    pub tool: Tool,
    pub flags: Vec<Flag>,
    pub rest: &'a [Arg],
}

/// Options are listed by what is rarer for the tool: those that take a value, or those that take none.
const SRUN_SWITCHES: &str = "E H I K O Q V W X Z h k l s u v contiguous disable-status exact exclusive \
    external-launcher hold immediate kill-on-bad-exit label multi-prog nice no-allocate no-kill overcommit overlap \
    oversubscribe preserve-env propagate pty quiet quit-on-interrupt spread-job test-only unbuffered use-min-nodes \
    verbose wait-for-children whole x11";
const MPIRUN_VALUED: &str = "H N bind-to bootstrap c cpu-list cpu-set cpus-per-proc cpus-per-rank default-hostfile \
    display f host hostfile hosts iface launcher machinefile map-by n np npernode npersocket output \
    output-filename path perhost ppn prefix rank-by rankfile rf stdin timeout tune wd wdir x";
const MPIRUN_PAIRED: &str = "env genv gmca mca pmixmca prtemca";
const TORCHRUN_SWITCHES: &str = "m module no-python run-path standalone use-env";
const ACCELERATE_SWITCHES: &str = "cpu debug downcast-bf16 dynamo-use-dynamic dynamo-use-fullgraph enable-cpu-affinity m \
    module multi-gpu no-python q quiet same-network tpu use-deepspeed use-fsdp use-megatron-lm use-xpu";
const DEEPSPEED_SWITCHES: &str = "bind-cores-to-rank force-multi module no-local-rank no-python no-ssh no-ssh-check \
    save-pid use-hpu";

/// Modules that do no work on a card.
const TOOL_MODULES: &str = "compileall ensurepip http ipykernel json jupyter jupyterlab notebook pip site spacy \
    tensorboard torch.utils.collect_env venv virtualenv";

/// Whether a name is one of these, which are separated by spaces.
pub fn listed(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

impl Tool {
    /// Whether it starts ranks.
    pub fn is_launcher(self) -> bool {
        !matches!(self, Self::Python | Self::Shell)
    }

    /// What users call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Srun => "srun",
            Self::Mpirun => "mpirun",
            Self::Torchrun | Self::TorchLaunch => "torchrun",
            Self::Accelerate => "accelerate",
            Self::Deepspeed => "deepspeed",
            Self::GaudiSpawn => "gaudi_spawn.py",
            Self::Hpurun => "hpurun",
            Self::Python => "python",
            Self::Shell => "bash",
        }
    }

    fn values_taken(self, name: &str) -> usize {
        match self {
            Self::Srun => usize::from(name == "W" || !listed(SRUN_SWITCHES, name)),
            Self::Mpirun if listed(MPIRUN_PAIRED, name) => 2,
            Self::Mpirun => usize::from(listed(MPIRUN_VALUED, name)),
            Self::Torchrun | Self::TorchLaunch => usize::from(!listed(TORCHRUN_SWITCHES, name)),
            Self::Accelerate => usize::from(!listed(ACCELERATE_SWITCHES, name)),
            Self::Deepspeed => usize::from(!listed(DEEPSPEED_SWITCHES, name)),
            Self::GaudiSpawn => usize::from(!name.starts_with("use-")),
            Self::Hpurun => usize::from(name == "log-format"),
            Self::Python => usize::from(listed("c m W X", name)),
            Self::Shell => usize::from(listed("o O rcfile init-file", name)),
        }
    }
}

impl<'a> Call<'a> {
    /// Reads a command line, if its program is a [`Tool`].
    pub fn of(args: &'a [Arg]) -> Option<Self> {
        let (program, rest) = without_wrappers(args).split_first()?;
        let name = program.file_name();
        let (tool, rest) = match name {
            "srun" => (Tool::Srun, rest),
            "mpirun" | "mpiexec" | "orterun" | "mpiexec.hydra" => (Tool::Mpirun, rest),
            "torchrun" => (Tool::Torchrun, rest),
            "accelerate" if rest.first()?.text == "launch" => (Tool::Accelerate, &rest[1..]),
            "accelerate-launch" => (Tool::Accelerate, rest),
            "deepspeed" => (Tool::Deepspeed, rest),
            "gaudi_spawn.py" => (Tool::GaudiSpawn, rest),
            "hpurun" => (Tool::Hpurun, rest),
            "sh" | "bash" | "dash" | "ash" | "zsh" => (Tool::Shell, rest),
            // Intel's examples call Python by this variable.
            "${PYTHON}" => (Tool::Python, rest),
            _ if name.strip_prefix("python")?.chars().all(|c| c.is_ascii_digit() || c == '.') => {
                (Tool::Python, rest)
            }
            _ => return None,
        };
        let call = Self::read(tool, rest);
        let is_launcher = |script: &Arg| listed("gaudi_spawn.py torchrun deepspeed", script.file_name());
        Some(match call.module() {
            Some("torch.distributed.run") => Self::read(Tool::Torchrun, call.rest),
            Some("torch.distributed.launch") => Self::read(Tool::TorchLaunch, call.rest),
            Some("accelerate.commands.launch") => Self::read(Tool::Accelerate, call.rest),
            Some("deepspeed.launcher.runner") => Self::read(Tool::Deepspeed, call.rest),
            // Some launchers are Python scripts.
            None if tool == Tool::Python
                && !call.has(&["c"])
                && call.rest.first().is_some_and(is_launcher) =>
            {
                Self::of(call.rest)?
            }
            _ => call,
        })
    }

    fn read(tool: Tool, mut rest: &'a [Arg]) -> Self {
        let mut flags: Vec<Flag> = Vec::new();
        while let [arg, following @ ..] = rest
            && arg.text.len() > 1
            && arg.text.starts_with('-')
        {
            rest = following;
            if arg.text == "--" {
                break;
            }
            let body = arg.text.trim_start_matches('-');
            let dashes = arg.text.len() - body.len();
            let mut attached = None;
            if dashes == 1 && matches!(tool, Tool::Srun | Tool::Python | Tool::Shell) {
                // Letters can share a dash, and the value can follow at once: `-ln4`.
                for (offset, letter) in body.char_indices() {
                    flags.push(Flag { name: letter.into(), values: Vec::new() });
                    let end = offset + letter.len_utf8();
                    let optional = tool == Tool::Srun && "IKk".contains(letter);
                    if (optional || tool.values_taken(&body[offset..end]) > 0) && end < body.len() {
                        attached = Some(arg.after(dashes + end));
                        break;
                    }
                }
            } else {
                let name = body.split('=').next().unwrap_or(body);
                attached = (name.len() < body.len()).then(|| arg.after(dashes + name.len() + 1));
                flags.push(Flag { name: name.replace('_', "-"), values: Vec::new() });
            }
            let Some(flag) = flags.last_mut() else { break };
            let wanted = tool.values_taken(&flag.name).saturating_sub(usize::from(attached.is_some()));
            let values;
            (values, rest) = rest.split_at(wanted.min(rest.len()));
            flag.values = attached.into_iter().chain(values.iter().cloned()).collect();
            if tool == Tool::Python && listed("c m", &flag.name) {
                break;
            }
        }
        Self { tool, flags, rest }
    }

    pub fn has(&self, names: &[&str]) -> bool {
        self.flags.iter().any(|flag| names.contains(&flag.name.as_str()))
    }

    /// The value of the last of these options that is given.
    pub fn value(&self, names: &[&str]) -> Option<&Arg> {
        self.flags.iter().rfind(|flag| names.contains(&flag.name.as_str()))?.values.first()
    }

    /// The values of all its options.
    pub fn values(&self) -> impl Iterator<Item = &Arg> {
        self.flags.iter().flat_map(|flag| &flag.values)
    }

    pub fn module(&self) -> Option<&str> {
        self.value(&["m"]).filter(|_| self.tool == Tool::Python).map(|module| module.text.as_str())
    }

    /// Whether this is Python with no program of the user's.
    pub fn is_python_utility(&self) -> bool {
        let is_tool = |module: &str| {
            listed(TOOL_MODULES, module) || listed(TOOL_MODULES, module.split('.').next().unwrap_or(module))
        };
        let has_no_script = || self.rest.first().is_none_or(|script| script.text == "-");
        self.tool == Tool::Python
            && (self.has(&["c", "V", "version"]) || self.module().map_or_else(has_no_script, is_tool))
    }

    /// The number of processes that it is told to start in all.
    pub fn total(&self) -> Option<&Arg> {
        self.value(match self.tool {
            Tool::Srun => &["n", "ntasks"],
            Tool::Mpirun => &["n", "np", "c"],
            Tool::Accelerate => &["num-processes"],
            _ => &[],
        })
    }

    /// The number that it is told to start on each node.
    pub fn per_node(&self) -> Option<Arg> {
        let names: &[&str] = match self.tool {
            Tool::Srun => &["ntasks-per-node", "tasks-per-node", "tasks"],
            Tool::Mpirun if self.has(&["pernode"]) => return Some(Arg::literal("1")),
            Tool::Mpirun => &["N", "npernode", "ppn", "perhost"],
            Tool::Torchrun | Tool::TorchLaunch => &["nproc-per-node", "nproc"],
            Tool::Deepspeed => &["num-gpus", "num-accelerators"],
            Tool::GaudiSpawn => &["world-size"],
            _ => &[],
        };
        self.value(names).cloned().or_else(|| {
            let mapping = self.value(&["map-by"])?;
            let end = mapping.text.find(":node").filter(|_| mapping.text.starts_with("ppr:"))?;
            Some(mapping.spliced(&[(0.."ppr:".len(), ""), (end..mapping.text.len(), "")]))
        })
    }

    /// The number of nodes that it is told to use.
    pub fn nodes(&self) -> Option<&Arg> {
        self.value(match self.tool {
            Tool::Srun => &["N", "nodes"],
            Tool::Mpirun => &[],
            _ => &["nnodes", "num-machines", "num-nodes"],
        })
    }

    /// The script of `sh -c`.
    pub fn inline_script(&self) -> Option<&'a Arg> {
        self.rest.first().filter(|_| self.tool == Tool::Shell && self.has(&["c"]))
    }
}
