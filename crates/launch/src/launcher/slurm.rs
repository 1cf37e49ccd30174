//! Slurm's steps, and its compressed notations.

use hpurun_core::variables;
use hpurun_node::Environment;

/// Slurm numbers the batch script, salloc's shell and its other housekeeping steps from here.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// What a launch stands for in a job that was converted from an sbatch file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replaced {
    /// Set if srun started it.
    pub step: Option<Step>,
    /// Whether torchrun, or a launcher like it, started the ranks.
    pub torchrun: bool,
    /// `srun --label`.
    pub labels_lines: bool,
    /// Whether the batch script sends the output somewhere else than the job's log.
    pub is_redirected: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub id: u32,
    /// `None` is one for each rank.
    pub tasks: Option<u32>,
    /// `None` is all of the job's.
    pub nodes: Option<u32>,
}

impl Replaced {
    pub fn of(environment: &Environment) -> Option<Self> {
        let words: Vec<_> = environment.get(variables::REPLACES)?.split(',').collect();
        let number = |key: &str| words.iter().find_map(|word| word.strip_prefix(key)?.parse().ok());
        let step =
            Step { id: number("step=").unwrap_or(0), tasks: number("tasks="), nodes: number("nodes=") };
        Some(Self {
            step: words.contains(&"srun").then_some(step),
            torchrun: words.contains(&"torchrun"),
            labels_lines: words.contains(&"label"),
            is_redirected: words.contains(&"redirected"),
        })
    }
}

/// A batch script has a task number too, but only srun's tasks have an ordinary step. With `--pty`, the task is
/// someone's shell.
pub(super) fn is_step(environment: &Environment) -> bool {
    let step = environment.get("SLURM_STEP_ID").or(environment.get("SLURM_STEPID"));
    environment.get("SLURM_PTY_PORT").is_none()
        && step.and_then(|step| step.parse::<u32>().ok()).is_some_and(|step| step < FIRST_SPECIAL_STEP)
}

/// One node's entry in counts such as `8(x2),4`.
pub(super) fn tasks_on_node(counts: &str, mut node: u32) -> Option<u32> {
    for run in counts.split(',') {
        let (tasks, nodes) = match run.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (run, 1),
        };
        if node < nodes {
            return tasks.parse().ok();
        }
        node -= nodes;
    }
    None
}

/// The first name in a list such as `rack[1-2]n[08-10,12],login`.
pub(super) fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some((before, after)) = rest.split_once('[').filter(|(before, _)| !before.contains(',')) {
        let (ranges, after) = after.split_once(']').unwrap_or((after, ""));
        host.extend([before, ranges.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn compressed_counts_read_back(counts in prop::collection::vec(1..4u32, 1..12)) {
            let text = hpurun_core::slurm_counts(&counts);
            for node in 0..=counts.len() {
                prop_assert_eq!(tasks_on_node(&text, node as u32), counts.get(node).copied());
            }
        }

        #[test]
        fn any_list_gives_one_name(list in "[a1,\\[\\]-]{0,16}") {
            prop_assert!(!first_host(&list).contains(','));
        }
    }

    #[test]
    fn the_first_host_keeps_its_zeros() {
        assert_eq!(first_host("rack[1-2]n[08-10,12],login"), "rack1n08");
        assert_eq!(first_host("exp-1-57,exp-2-[01-04]"), "exp-1-57");
        assert_eq!(first_host("node7"), "node7");
    }
}
