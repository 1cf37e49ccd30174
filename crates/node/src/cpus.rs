//! The CPUs that this process may use, grouped into physical cores.

use std::collections::BTreeMap;

use crate::{Root, cgroup};

/// Above any kernel's CPU numbers, so that a damaged list cannot fill memory.
const MAX_CPUS: usize = 1 << 16;

/// The allowed hardware threads of one physical core.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Core {
    pub cpus: Vec<usize>,
    pub numa_node: u32,
}

/// What affinity and the CPU quota allow.
#[derive(Clone, Debug, Default)]
pub struct Cpus {
    /// By NUMA node, then by number.
    pub cores: Vec<Core>,
    /// The container's limit, in CPUs.
    pub quota: Option<f64>,
    /// How many CPUs of the host the container could be given.
    pub in_container: usize,
}

impl Cpus {
    pub(crate) fn probe(root: &Root) -> Self {
        let list = |text: Option<String>| text.and_then(|text| parse_cpu_list(&text));
        let online = list(root.text("sys/devices/system/cpu/online"));
        let mut allowed = (list(root.field("proc/self/status", "Cpus_allowed_list:")).or(online.clone()))
            .unwrap_or_else(|| (0..std::thread::available_parallelism().map_or(1, usize::from)).collect());
        allowed.retain(|cpu| online.as_ref().is_none_or(|online| online.contains(cpu)));

        let mut numa_nodes = BTreeMap::new();
        for node in root.numbered("sys/devices/system/node", "node") {
            let cpus = list(root.text(format!("sys/devices/system/node/node{node}/cpulist")));
            numa_nodes.extend(cpus.into_iter().flatten().map(|cpu| (cpu, node)));
        }
        let mut cores = BTreeMap::<_, Vec<usize>>::new();
        for &cpu in &allowed {
            let siblings =
                list(root.text(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")));
            let first = siblings.and_then(|siblings| siblings.first().copied()).unwrap_or(cpu);
            cores.entry((numa_nodes.get(&cpu).copied().unwrap_or(0), first)).or_default().push(cpu);
        }
        let cpuset = cgroup::folders(root, "cpuset").iter().find_map(|folder| {
            list(
                root.text(folder.join("cpuset.cpus.effective"))
                    .or_else(|| root.text(folder.join("cpuset.cpus"))),
            )
        });
        Self {
            cores: cores.into_iter().map(|((numa_node, _), cpus)| Core { cpus, numa_node }).collect(),
            quota: cgroup::cpu_quota(root),
            in_container: cpuset.or(online).map_or(allowed.len(), |cpus| cpus.len()),
        }
    }

    pub fn allowed(&self) -> usize {
        self.cores.iter().map(|core| core.cpus.len()).sum()
    }

    /// The CPU time on offer, in CPUs: the lesser of affinity and quota.
    pub fn usable(&self) -> f64 {
        (self.allowed() as f64).min(self.quota.unwrap_or(f64::INFINITY))
    }
}

/// Reads the kernel's form, such as `0-3,8`.
fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        cpus.extend(first.parse().ok()?..=last.parse().ok().filter(|&last: &usize| last < MAX_CPUS)?);
    }
    Some(cpus)
}

/// Writes CPU numbers in the kernel's form.
pub fn format_cpu_list(cpus: &[usize]) -> String {
    let mut cpus = cpus.to_vec();
    cpus.sort_unstable();
    let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_written_list_reads_back(cpus in prop::collection::btree_set(0..200usize, 1..80)) {
            let cpus: Vec<_> = cpus.into_iter().collect();
            prop_assert_eq!(parse_cpu_list(&format_cpu_list(&cpus)), Some(cpus));
        }

        #[test]
        fn any_text_is_read_or_refused(text in "[0-9,-]{0,24}") {
            prop_assert!(parse_cpu_list(&text).into_iter().flatten().all(|cpu| cpu < MAX_CPUS));
        }
    }

    #[test]
    fn runs_become_ranges() {
        assert_eq!(format_cpu_list(&[48, 0, 1, 2, 49, 7]), "0-2,7,48-49");
    }
}
