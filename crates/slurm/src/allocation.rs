//! Nodes, tasks and GPUs, and the cards, CPUs and memory that they become.

use hpurun_core::{Result, counted};
use hpurun_job::{Bytes, Cpus, Job, Site};

use crate::header::{Directive, Header};
use crate::notes::Notes;
use crate::values;

/// What the script believes it has, and what it gets.
pub struct Allocation {
    pub nodes: u32,
    pub tasks: u32,
    pub cards: u32,
    /// The Pods that the cards are in. More than one makes an MPIJob.
    pub pods: u32,
    /// Whether `--cards` has replaced the header's GPUs.
    pub resized: bool,
    /// Whether the header gives a number of tasks, directly or through its GPUs.
    pub states_tasks: bool,
    pub gpus_per_task: Option<u32>,
    cpus_per_task: Option<(u32, usize)>,
}

const GPU_OPTIONS: [&str; 6] =
    ["gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task"];

/// The GPUs in one of [`GPU_OPTIONS`], each with its type.
fn gpus(directive: &Directive) -> Option<Vec<(Option<String>, u32)>> {
    let mut found = Vec::new();
    for entry in directive.value.split(',') {
        let named =
            if directive.name.starts_with("gpus") { format!("gpu:{entry}") } else { entry.to_owned() };
        let resource = values::resource(&named)?;
        if ["gpu", "hpu", "gaudi", "shard", "mps"].contains(&resource.name) {
            let kind =
                if ["shard", "mps"].contains(&resource.name) { Some(resource.name) } else { resource.kind };
            found.push((kind.map(str::to_owned), Some(resource.count).filter(|count| *count < 1 << 16)?));
        }
    }
    Some(found)
}

/// The GPU types that the header names, with their lines.
pub fn gpu_types(header: &Header) -> Vec<(String, usize)> {
    let options = header.directives.iter().filter(|directive| GPU_OPTIONS.contains(&directive.name));
    let last_of_each =
        GPU_OPTIONS.iter().filter_map(|name| options.clone().rfind(|directive| directive.name == *name));
    let types = |directive: &Directive| {
        let line = directive.line;
        gpus(directive).unwrap_or_default().into_iter().filter_map(move |(kind, _)| Some((kind?, line)))
    };
    last_of_each.flat_map(types).collect()
}

/// Whether a GPU type is part of a card, such as `1g.10gb`, `a100_3g.20gb` or `mig`.
pub fn is_slice(kind: &str) -> bool {
    let kind = kind.to_lowercase();
    let profile = kind.split_once("g.").is_some_and(|(before, after)| {
        before.ends_with(|c: char| c.is_ascii_digit()) && after.contains("gb")
    });
    profile
        || kind.split(['_', '-', '.']).any(|word| word.trim_end_matches(char::is_numeric) == "mig")
        || ["shard", "mps"].contains(&kind.as_str())
}

impl Allocation {
    pub fn read(
        header: &mut Header,
        chosen_cards: Option<u32>,
        site: &Site,
        notes: &mut Notes,
    ) -> Result<Self> {
        for (kind, line) in
            gpu_types(header).into_iter().filter(|(kind, _)| is_slice(kind) && chosen_cards.is_none())
        {
            let message = format!(
                "`{kind}` is a slice of a GPU (MIG or shared), and cards on this cluster cannot be shared"
            );
            let fix = "request whole GPUs, for example --gres=gpu:1, or pass --cards 1";
            notes.error("gpu-slice", line, message, fix);
        }
        let nodes = header.parse("nodes", values::nodes, "2", notes).map(|(nodes, _)| nodes);
        let cpus_per_task = header.parse("cpus-per-task", values::count, "8", notes);
        let [tasks, per_node, per_gpu, sockets] =
            ["ntasks", "ntasks-per-node", "ntasks-per-gpu", "sockets-per-node"]
                .map(|name| header.parse(name, values::count, "4", notes).map(|(count, _)| count));
        let mut line = 1;
        let [gres, total, gpus_per_node, per_task, per_socket, tres] = GPU_OPTIONS.map(|name| {
            let directive = header.take(name)?;
            let example = if name.starts_with("gpus") { "4" } else { "gpu:4" };
            let (found, _) = directive.parse(|_| gpus(&directive), example, notes)?;
            if found.len() < directive.value.split(',').count() && directive.value != "none" {
                let message = format!("only the GPUs in --{name}={} are converted", directive.value);
                let fix =
                    "for another kind of accelerator, pass --cards; for a local disk, use $SLURM_TMPDIR";
                notes.warning("not-translated", directive.line, message, fix);
            }
            line = directive.line;
            (!found.is_empty())
                .then(|| found.iter().fold(0, |sum: u32, (_, count)| sum.saturating_add(*count)))
        });

        let nodes =
            nodes.or(tasks.zip(per_node).map(|(tasks, per_node)| tasks.div_ceil(per_node))).unwrap_or(1);
        let (per_task, on_each) =
            (per_task.or(tres), per_socket.map(|gpus| gpus.saturating_mul(sockets.unwrap_or(1))));
        let stated = total.or(gpus_per_node.or(gres).or(on_each).map(|gpus| gpus.saturating_mul(nodes)));
        let from_gpus = stated
            .and_then(|gpus| Some(gpus.saturating_mul(per_gpu?)))
            .or(stated.and_then(|gpus| gpus.checked_div(per_task?)));
        let tasks = tasks.or(per_node.map(|per_node| per_node * nodes)).or(from_gpus);
        let (states_tasks, tasks) = (tasks.is_some(), tasks.unwrap_or(nodes).max(1));
        let gpus = stated
            .or(per_task.map(|gpus| gpus.saturating_mul(tasks)))
            .or(per_gpu.map(|per_gpu| tasks.div_ceil(per_gpu)))
            .unwrap_or(0);

        let cards = chosen_cards.unwrap_or(gpus);
        let pods = cards.div_ceil(site.node()?.cards).max(1);
        let resized = cards != gpus;
        let gpus_per_task = per_task.filter(|_| !resized);
        let mut allocation =
            Self { nodes, tasks, cards, pods, resized, states_tasks, gpus_per_task, cpus_per_task };
        if allocation.resized {
            let was_one_each = tasks == gpus || gpus == 0 && tasks > nodes;
            (allocation.nodes, allocation.tasks) =
                (pods, if was_one_each && tasks > 1 { cards.max(1) } else { pods });
            let message = format!(
                "the job gets {cards} cards instead of {gpus} GPUs; its number of ranks and SLURM_* variables change to match"
            );
            let fix = "the global batch size changes with the number of ranks, so check the learning rate";
            notes.note("resized", line, message, fix);
        } else if cards == 0 && chosen_cards.is_none() {
            let message = "the header requests no GPUs, so the job gets one Pod with no cards";
            let fix = "pass --cards N if the old partition provided GPUs by default";
            notes.warning("no-cards", line, message, fix);
        } else if pods != nodes {
            let message = format!(
                "the {gpus} GPUs on {} become {cards} cards on {}; the SLURM_* variables still describe the header's nodes, but LOCAL_RANK and /scratch belong to the real ones",
                counted(nodes, "node"),
                counted(pods, "node")
            );
            let fix =
                "check any count of nodes, or of devices per node, that the program gets in another way";
            notes.warning("regrouped", line, message, fix);
        }
        Ok(allocation)
    }

    /// Gives each Pod its part of the CPUs and memory in the header, as far as a node has them.
    pub fn size(&self, header: &mut Header, job: &mut Job, site: &Site, notes: &mut Notes) -> Result<()> {
        let (max_cpus, max_memory) = match site.cpu_nodes.as_ref().filter(|_| self.cards == 0) {
            Some(nodes) => (nodes.cpus, nodes.memory),
            None => site.node().map(|node| (node.cpus, node.memory))?,
        };
        let (tasks, cards, pods) = (u64::from(self.tasks), u64::from(self.cards), u64::from(self.pods));
        let per_gpu = header.parse("cpus-per-gpu", values::count, "8", notes).filter(|_| cards > 0);
        let cpus = (self.cpus_per_task.map(|(count, line)| (u64::from(count) * tasks, line)))
            .or(per_gpu.map(|(count, line)| (u64::from(count) * cards, line)))
            .or((cards == 0 && tasks > 1).then_some((tasks, 1)));
        let memory = header.take_last(&["mem", "mem-per-cpu", "mem-per-gpu"]).and_then(|directive| {
            let (Bytes(each), line) = directive.parse(values::memory, "64G", notes)?;
            let times = match directive.name {
                "mem" => u64::from(self.nodes),
                "mem-per-cpu" => cpus.map_or(tasks, |(cpus, _)| cpus),
                _ => cards.max(1),
            };
            Some((each.saturating_mul(times), line))
        });
        if self.resized && cards > 0 {
            for (_, line) in cpus.into_iter().chain(memory) {
                let message =
                    "this amount was for a different number of GPUs, so the default for the cards is used";
                notes.note("resized", line, message, "pass --cpus and --memory to set other amounts");
            }
            return Ok(());
        }
        let mut too_much = |line, wanted: String, most: String| {
            let message =
                format!("each Pod would need {wanted}, but a node has only {most}, so it gets that much");
            let fix = "check that the job fits, and use fewer data loader workers if necessary";
            notes.warning("reduced", line, message, fix);
        };
        if let Some((total, line)) = cpus {
            let wanted = Cpus::whole(total.div_ceil(pods));
            if wanted > max_cpus {
                too_much(line, format!("{wanted} CPUs"), max_cpus.to_string());
            }
            job.cpus = Some(wanted.min(max_cpus));
        }
        if let Some((total, line)) = memory {
            // Zero means all of the node's.
            let wanted = if total == 0 { max_memory } else { Bytes::mib(((total / pods) >> 20).max(1)) };
            if wanted > max_memory {
                too_much(line, format!("{wanted} of memory"), max_memory.to_string());
            }
            job.memory = Some(wanted.min(max_memory));
        }
        Ok(())
    }

    pub fn cards_per_node(&self) -> u32 {
        self.cards.div_ceil(self.nodes)
    }

    pub fn cpus_per_task(&self) -> u32 {
        self.cpus_per_task.map_or(1, |(count, _)| count)
    }

    /// A node's GPUs, such as `0,1`.
    pub fn gpu_list(&self) -> String {
        Vec::from_iter((0..self.cards_per_node().min(1024)).map(|gpu| gpu.to_string())).join(",")
    }
}
