//! What a script does only because it runs under Slurm, on a cluster with modules and NVIDIA cards.

use std::collections::{BTreeSet, HashMap, HashSet};

use hpurun_shell::{Arg, Call, Script, Span, Step, Tool, activates_environment, in_spans, listed, names_in};

use crate::allocation::Allocation;
use crate::launch::starts_ranks;

/// hpurun gives each rank these.
const RENDEZVOUS: [&str; 6] = ["MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK", "NODE_RANK"];
/// The starts of the names of modules that bring no Python. The last ones are commands of `ml`.
const SYSTEM_MODULES: &str = "cuda cudnn nccl nvhpc rocm gcc cmake openmpi mpi ucx slurm stdenv apptainer singularity git purge list reset";
const SLURM_COMMANDS: [&str; 9] =
    ["scontrol", "squeue", "sinfo", "sacct", "sstat", "seff", "scancel", "sbatch", "sbcast"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// It may choose the Python and its packages.
    Environment,
    /// It chooses system software, or only looks at environments.
    System,
    Nvidia,
    /// It fails without a terminal.
    Terminal,
    Query,
    Control,
    Rendezvous,
}

pub fn reason(step: &Step) -> Option<Reason> {
    let launched = Call::of(&step.args).filter(|call| call.tool == Tool::Srun).map(|call| call.rest);
    let args = launched.unwrap_or(step.program());
    let (name, first) = (args.first()?.file_name(), args.get(1).map_or("", |arg| arg.text.as_str()));
    let is_system = |module: &Arg| {
        let name = module.text.to_lowercase();
        name.starts_with('-') || SYSTEM_MODULES.split(' ').any(|start| name.starts_with(start))
    };
    match name {
        "module" | "ml" => {
            let verb = usize::from(name == "module" || listed("load add", first));
            let loads = verb == 0 || listed("load add restore swap switch", first);
            let only_system = args.iter().skip(1 + verb).all(is_system) && first != "restore";
            Some(if loads && !only_system { Reason::Environment } else { Reason::System })
        }
        "deactivate" => Some(Reason::System),
        "workon" | "virtualenv" => Some(Reason::Environment),
        "conda" | "mamba" | "micromamba" | "spack" | "pyenv" | "uv" | "poetry" | "pixi" if first != "run" => {
            let looks = listed("deactivate info init list --version", first)
                || args.iter().any(|arg| arg.text == "list");
            Some(if looks { Reason::System } else { Reason::Environment })
        }
        _ if activates_environment(name, first) => Some(Reason::Environment),
        "clear" => Some(Reason::Terminal),
        "nvidia-smi" | "nvcc" | "dcgmi" => Some(Reason::Nvidia),
        "scancel" | "sbatch" | "sbcast" => Some(Reason::Control),
        "scontrol" if first != "show" => Some(Reason::Control),
        _ => SLURM_COMMANDS.contains(&name).then_some(Reason::Query),
    }
}

pub fn lists_hosts(step: &Step) -> bool {
    step.name() == "scontrol" && step.args.iter().any(|arg| arg.text.starts_with("hostname"))
}

/// The signal of `scancel --signal=USR1 $SLURM_JOB_ID`, with which a script passes a warning on to its program.
pub fn signal_to_own_steps<'a>(step: &'a Step) -> Option<&'a str> {
    let words = Vec::from_iter(step.program().iter().map(|arg| arg.text.as_str()));
    let (signal, job) = match words[..] {
        ["scancel", "-s" | "--signal", signal, job] | ["scancel", job, "-s" | "--signal", signal] => {
            (signal, job)
        }
        ["scancel", option, job] | ["scancel", job, option] if option.starts_with('-') => {
            (option.strip_prefix("--signal=").or(option.strip_prefix("-s"))?, job)
        }
        _ => return None,
    };
    let is_plain = !signal.is_empty() && signal.chars().all(|c| c.is_ascii_alphanumeric());
    (is_plain && listed("${SLURM_JOB_ID} ${SLURM_JOBID}", job)).then_some(signal)
}

pub fn mentions_slurm(script: &str) -> bool {
    script.split([' ', ';']).any(|word| SLURM_COMMANDS.contains(&word))
}

/// What a command prints that counts a node's GPUs, or the job's nodes.
pub fn count(command: &str, allocation: &Allocation) -> Option<u32> {
    let mentions = |parts: &[&str]| parts.iter().any(|part| command.contains(part));
    let counts = mentions(&["wc -l", "grep -c", "query-gpu=count"]);
    if mentions(&["nvidia-smi"]) && counts || mentions(&["cuda.device_count"]) {
        Some(allocation.cards_per_node())
    } else {
        (mentions(&["scontrol show hostname"]) && counts).then_some(allocation.nodes)
    }
}

/// The steps that only compute or print the rendezvous address, by index.
///
/// Unless `connected` says that hpurun connects the ranks of every launch, a program needs the script's own address.
/// `replaced` are the spans that are rewritten anyway, in order, and `added` is other text that reads variables.
/// An assignment stays if anything that stays reads it.
pub fn rendezvous(
    script: &Script,
    steps: &[Step],
    for_gaudi: bool,
    connected: bool,
    replaced: &[Span],
    added: &str,
) -> Vec<usize> {
    let provided = |name: &str| {
        connected && RENDEZVOUS.contains(&name)
            || name == "GLOO_SOCKET_IFNAME"
            || for_gaudi && (name.starts_with("NCCL_") || name.starts_with("TORCH_NCCL_"))
    };
    let mut tainted: HashSet<&str> =
        HashSet::from(["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_LAUNCH_NODE_IPADDR"]);
    let declarations = steps.iter().filter(|step| step.command.declares);
    let mut exported: HashSet<&str> =
        declarations.flat_map(|step| &step.args).map(|arg| arg.text.as_str()).collect();
    exported.retain(|name| !provided(name));
    // A line that runs a program of the user's does more than compute an address.
    let is_work = |step: &&Step| {
        let is_own = |arg: &Arg| {
            [".py", ".sh"].iter().any(|end| arg.text.ends_with(end)) || arg.text.starts_with("./")
        };
        let asks_address = step
            .args
            .iter()
            .any(|arg| arg.text.contains("hostname") || listed("ip ifconfig getent", &arg.text));
        step.context.substituted && (step.args.iter().any(is_own) || starts_ranks(step) && !asks_address)
    };
    let work: BTreeSet<usize> = steps.iter().filter(is_work).map(|step| step.statement.span.start).collect();
    let mut candidates: Vec<usize> = Vec::new();
    let mut setters: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, step) in steps.iter().enumerate().filter(|(_, step)| !step.context.substituted) {
        let span = &step.statement.span;
        if work.range(span.clone()).next().is_some() {
            continue;
        }
        let text = &script.text[span.clone()];
        let reads_tainted = script
            .uses_in(span)
            .iter()
            .any(|used| tainted.contains(used.name.as_str()) || provided(&used.name));
        let asks_slurm =
            ["scontrol show hostname", "$(srun ", "`srun "].iter().any(|call| text.contains(call));
        let mut names = step.command.defines();
        let declared =
            step.args.iter().skip(1).filter(|arg| step.command.declares && !arg.text.starts_with('-'));
        names.extend(declared.map(|arg| arg.text.as_str()));
        let holds_launcher = ["torchrun", "torch.distributed.", "accelerate launch"]
            .iter()
            .any(|launcher| text.contains(launcher));
        // The program may read an exported variable, unless it is one that hpurun sets.
        let is_plain = !step.command.declares && names.iter().all(|name| !exported.contains(name));
        let private = is_plain || step.name() == "local" || holds_launcher;
        if names.is_empty() {
            if reads_tainted && matches!(step.name(), "echo" | "printf") && *span == step.command.span {
                candidates.push(index);
            }
        } else if names.iter().all(|name| provided(name))
            || (reads_tainted || asks_slurm) && private && step.name() != "read"
        {
            candidates.push(index);
            tainted.extend(&names);
            names.into_iter().for_each(|name| setters.entry(name).or_default().push(index));
        }
    }
    let candidate_spans: Vec<Span> =
        candidates.iter().map(|index| steps[*index].statement.span.clone()).collect();
    let staying = script
        .uses
        .iter()
        .filter(|used| !in_spans(replaced, used.span.start) && !in_spans(&candidate_spans, used.span.start));
    let mut needed: Vec<&str> = staying.map(|used| used.name.as_str()).collect();
    needed.extend(names_in(added));
    let mut kept = HashSet::new();
    while let Some(name) = needed.pop() {
        for index in setters.remove(name).unwrap_or_default() {
            kept.insert(index);
            // Its value is replaced, so its inputs are not needed.
            if name != "MASTER_ADDR" {
                needed.extend(
                    script.uses_in(&steps[index].statement.span).iter().map(|used| used.name.as_str()),
                );
            }
        }
    }
    candidates.retain(|index| !kept.contains(index));
    candidates
}
