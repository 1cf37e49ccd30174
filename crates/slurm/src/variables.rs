//! What Slurm tells a batch script about its job, as far as that is known in advance.

use crate::allocation::Allocation;
use crate::header::Directive;
use crate::values;

/// Slurm sets each of these only if the header has the option, and programs rely on that.
const FROM_OPTIONS: [(&str, &str); 6] = [
    ("account", "SLURM_JOB_ACCOUNT"),
    ("partition", "SLURM_JOB_PARTITION"),
    ("qos", "SLURM_JOB_QOS"),
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"),
];
const MEMORY: [(&str, &str); 3] = [
    ("mem", "SLURM_MEM_PER_NODE"),
    ("mem-per-cpu", "SLURM_MEM_PER_CPU"),
    ("mem-per-gpu", "SLURM_MEM_PER_GPU"),
];
/// Open MPI would take the job's variables for a real Slurm, and look for srun.
const WITHOUT_SLURM: [&str; 4] = ["OMPI_MCA_plm", "OMPI_MCA_ras", "PRTE_MCA_plm", "PRTE_MCA_ras"];

/// These differ between the tasks of one `srun`.
pub const OF_A_TASK: &str = "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_GTIDS SLURMD_NODENAME";
/// `hpurun run` sets these, or those of the task, when it stands for `srun`.
pub const OF_A_STEP: &str = "SLURM_NTASKS SLURM_NPROCS SLURM_STEP_ID SLURM_STEPID SLURM_STEP_GPUS SLURM_STEP_NODELIST \
    SLURM_STEP_NUM_NODES SLURM_STEP_NUM_TASKS SLURM_STEP_TASKS_PER_NODE SLURM_SRUN_COMM_HOST";

pub fn of_job(header: &[Directive], allocation: &Allocation) -> Vec<(&'static str, String)> {
    let stated =
        |name: &str| header.iter().rfind(|option| option.name == name).map(|option| option.value.clone());
    let &Allocation { nodes, tasks, cards, resized, .. } = allocation;
    let tasks_on = |node| tasks / nodes + u32::from(node < tasks % nodes);
    let cpus_on = |node| match stated("cpus-per-gpu").and_then(|cpus| values::count(&cpus)) {
        Some(cpus) => cpus.saturating_mul(allocation.cards_per_node()),
        None => allocation.cpus_per_task().saturating_mul(tasks_on(node).max(1)),
    };
    let mut counts = vec![
        ("SLURM_JOB_NUM_NODES", nodes),
        ("SLURM_NNODES", nodes),
        ("SLURM_CPUS_ON_NODE", cpus_on(0)),
        ("SLURM_PROCID", 0),
        ("SLURM_LOCALID", 0),
        ("SLURM_NODEID", 0),
        ("SLURM_GTIDS", 0),
    ];
    counts.extend((cards > 0).then_some(("SLURM_GPUS_ON_NODE", allocation.cards_per_node())));
    if allocation.states_tasks {
        counts.extend([("SLURM_NTASKS", tasks), ("SLURM_NPROCS", tasks)]);
    }
    counts.extend(stated("ntasks-per-node").map(|_| match resized {
        true => ("SLURM_NTASKS_PER_NODE", tasks_on(0)),
        false => (
            "SLURM_NTASKS_PER_NODE",
            stated("ntasks-per-node").and_then(|it| values::count(&it)).unwrap_or(1),
        ),
    }));
    let mut variables: Vec<_> = counts.into_iter().map(|(name, count)| (name, count.to_string())).collect();
    for (option, name, now) in [
        ("gpus", "SLURM_GPUS", cards),
        ("gpus-per-node", "SLURM_GPUS_PER_NODE", allocation.cards_per_node()),
        ("gpus-per-task", "SLURM_GPUS_PER_TASK", cards / tasks),
    ] {
        // `--cards` stands for whichever of these options sbatch was given.
        variables
            .extend(if resized { Some(now.to_string()) } else { stated(option) }.map(|value| (name, value)));
    }
    variables.extend((cards > 0).then(|| ("SLURM_JOB_GPUS", allocation.gpu_list())));
    variables.push(("SLURM_TASKS_PER_NODE", per_node(nodes, tasks_on)));
    variables.push(("SLURM_JOB_CPUS_PER_NODE", per_node(nodes, cpus_on)));
    for (option, name) in FROM_OPTIONS {
        variables.extend(stated(option).and_then(|list| Some((name, list.split(',').next()?.to_owned()))));
    }
    for (option, name) in MEMORY {
        let amount = stated(option).and_then(|amount| values::memory(&amount));
        variables
            .extend(amount.filter(|amount| amount.0 > 0).map(|amount| (name, (amount.0 >> 20).to_string())));
    }
    // Many sites add this one.
    variables.push(("SLURM_TMPDIR", "/scratch".into()));
    variables.extend(WITHOUT_SLURM.map(|name| (name, "^slurm".into())));
    variables
}

/// A count for each node, such as `8(x2),4`.
fn per_node(nodes: u32, count: impl Fn(u32) -> u32) -> String {
    let counts: Vec<u32> = (0..nodes).map(count).collect();
    hpurun_core::slurm_counts(&counts)
}
