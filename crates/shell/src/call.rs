//! The command lines of launchers and interpreters: where their own options end and the program begins.

use crate::expand::Arg;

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

fn listed(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

impl Tool {
    fn values_taken(self, name: &str) -> usize {
        match self {
            Self::Srun => usize::from(name == "W" || !listed(SRUN_SWITCHES, name)),
            Self::Mpirun if listed(MPIRUN_PAIRED, name) => 2,
            Self::Mpirun => usize::from(listed(MPIRUN_VALUED, name)),
            Self::Torchrun | Self::TorchLaunch => usize::from(!listed(TORCHRUN_SWITCHES, name)),
            Self::Accelerate => usize::from(!listed(ACCELERATE_SWITCHES, name)),
            Self::Deepspeed => usize::from(!listed(DEEPSPEED_SWITCHES, name)),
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
            "deepspeed" => (Tool::Deepspeed, rest),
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
        Some(match call.module() {
            Some("torch.distributed.run") => Self::read(Tool::Torchrun, call.rest),
            Some("torch.distributed.launch") => Self::read(Tool::TorchLaunch, call.rest),
            Some("accelerate.commands.launch") => Self::read(Tool::Accelerate, call.rest),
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

    /// The ranks on each node that mpirun's `--map-by ppr:N:node` asks for.
    pub fn mapped_per_node(&self) -> Option<u32> {
        self.value(&["map-by"])?.text.strip_prefix("ppr:")?.split_once(":node")?.0.parse().ok()
    }

    /// The script of `sh -c`.
    pub fn inline_script(&self) -> Option<&'a Arg> {
        self.rest.first().filter(|_| self.tool == Tool::Shell && self.has(&["c"]))
    }
}

/// Skips programs that only start the next one and pass its status on.
pub fn without_wrappers(mut args: &[Arg]) -> &[Arg] {
    while let [program, rest @ ..] = args {
        let (valued, operands) = match program.file_name() {
            "exec" | "nohup" | "tini" | "dumb-init" => ("", 0),
            "time" => ("-f -o", 0),
            "env" => ("-u -C", 0),
            "nice" => ("-n", 0),
            "stdbuf" => ("-i -o -e", 0),
            "timeout" => ("-k -s --kill-after --signal", 1),
            _ => break,
        };
        let mut skipped = 0;
        while let Some(arg) = rest.get(skipped)
            && (arg.text.starts_with('-') || program.file_name() == "env" && arg.text.contains('='))
        {
            skipped += 1 + usize::from(listed(valued, &arg.text));
        }
        match rest.get(skipped + operands..) {
            Some(inner) if !inner.is_empty() => args = inner,
            _ => break,
        }
    }
    args
}
