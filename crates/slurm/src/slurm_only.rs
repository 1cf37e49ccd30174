//! What a script does only because it runs under Slurm, on a cluster with modules and NVIDIA cards.

use std::collections::{HashMap, HashSet};

use hpurun_shell::{Call, Script, Span, Step, Tool, in_spans, names_in};

use crate::allocation::Allocation;

/// hpurun gives each rank these.
const RENDEZVOUS: [&str; 7] =
    ["MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK", "NODE_RANK", "GLOO_SOCKET_IFNAME"];
const SLURM_COMMANDS: [&str; 9] =
    ["scontrol", "squeue", "sinfo", "sacct", "sstat", "seff", "scancel", "sbatch", "sbcast"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Environment,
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
    let activates = ["activate", "conda.sh", "mamba.sh", ".bashrc", ".bash_profile", ".profile"]
        .contains(&first.rsplit('/').next()?)
        || ["/etc/profile", "lmod/", "/init/", "setup-env.sh"].iter().any(|part| first.contains(part));
    match name {
        "module" | "ml" | "workon" | "deactivate" | "virtualenv" => Some(Reason::Environment),
        "conda" | "mamba" | "micromamba" | "spack" | "pyenv" | "uv" | "poetry" | "pixi" if first != "run" => {
            Some(Reason::Environment)
        }
        "source" | "." if activates => Some(Reason::Environment),
        "eval"
            if ["conda", "mamba", "spack", "pyenv"]
                .iter()
                .any(|tool| first.starts_with("$(") && first.contains(tool)) =>
        {
            Some(Reason::Environment)
        }
        "clear" => Some(Reason::Terminal),
        "nvidia-smi" | "nvcc" | "dcgmi" => Some(Reason::Nvidia),
        "scancel" | "sbatch" | "sbcast" => Some(Reason::Control),
        "scontrol" if first != "show" => Some(Reason::Control),
        _ => SLURM_COMMANDS.contains(&name).then_some(Reason::Query),
    }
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
/// `replaced` are the spans that are rewritten anyway, in order, and `added` is other text that reads variables.
/// An assignment stays if anything that stays reads it.
pub fn rendezvous(
    script: &Script,
    steps: &[Step],
    for_gaudi: bool,
    replaced: &[Span],
    added: &str,
) -> Vec<usize> {
    let provided = |name: &str| {
        RENDEZVOUS.contains(&name)
            || for_gaudi && (name.starts_with("NCCL_") || name.starts_with("TORCH_NCCL_"))
    };
    let mut tainted: HashSet<&str> =
        HashSet::from(["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_LAUNCH_NODE_IPADDR"]);
    let mut candidates: Vec<usize> = Vec::new();
    let mut setters: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, step) in steps.iter().enumerate().filter(|(_, step)| !step.context.substituted) {
        let span = &step.statement.span;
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
        let private = !step.command.declares || step.name() == "local" || holds_launcher;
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

/// Whether a variable would mislead hpurun or its ranks if the job had it.
pub fn is_per_rank(name: &str) -> bool {
    ["MASTER_ADDR", "WORLD_SIZE", "RANK", "LOCAL_RANK"].contains(&name)
}
