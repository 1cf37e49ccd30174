//! Dividing the CPUs that the container may use among its ranks.

use hpurun_core::counted;
use hpurun_node::{Core, Cpus};

pub struct Share {
    /// `None` leaves it unbound.
    pub cpus: Option<Vec<usize>>,
    pub threads: usize,
    pub why: String,
    /// Why it is less than it should be.
    pub trouble: Option<String>,
}

/// `numa_nodes` has the node of each rank's card, or is empty. Shares are equal within a NUMA node, since
/// every step waits for the slowest rank.
pub fn share(cpus: &Cpus, numa_nodes: &[Option<u32>], rank: usize, ranks: usize) -> Share {
    let usable = cpus.usable();
    let mut trouble = (usable < ranks as f64)
        .then(|| format!("{ranks} ranks share {} on this node", counted(usable, "CPU")));
    let bound = |cores: &[&Core], index: usize, parts: usize, why: String, trouble| {
        let own = &cores[cores.len() / parts * index..][..cores.len() / parts];
        let threads = within_quota(cpus, own.len(), ranks);
        Share { cpus: Some(own.iter().flat_map(|core| core.cpus.clone()).collect()), threads, why, trouble }
    };
    let cores_on = |node: u32| cpus.cores.iter().filter(|core| core.numa_node == node).collect::<Vec<_>>();

    let nodes: Option<Vec<u32>> = numa_nodes.iter().copied().collect();
    if let Some(nodes) = nodes.filter(|nodes| nodes.len() == ranks) {
        let ranks_on = |node: u32, among: &[u32]| among.iter().filter(|&&other| other == node).count();
        match nodes.iter().find(|&&node| cores_on(node).len() < ranks_on(node, &nodes)) {
            None => {
                let node = nodes[rank];
                let why = format!("its share of NUMA node {node}, where its card is");
                return bound(
                    &cores_on(node),
                    ranks_on(node, &nodes[..rank]),
                    ranks_on(node, &nodes),
                    why,
                    trouble,
                );
            }
            Some(node) => {
                trouble.get_or_insert(format!(
                    "the container has too few cores on NUMA node {node} for the cards there"
                ));
            }
        }
    }
    if cpus.cores.len() >= ranks {
        let why = "its share of the container's cores".to_owned();
        return bound(&cpus.cores.iter().collect::<Vec<_>>(), rank, ranks, why, trouble);
    }
    Share { cpus: None, threads: 1, why: "there are more ranks than cores".to_owned(), trouble }
}

/// Threads for a rank that hpurun does not bind. Its launcher may have, to a core or to a socket that it shares.
pub fn unbound_threads(cpus: &Cpus, ranks: usize, may_be_bound: bool) -> usize {
    let own = cpus.cores.len();
    let on_node = if may_be_bound { own * cpus.in_container / cpus.allowed().max(1) } else { own };
    within_quota(cpus, own.min(on_node / ranks), ranks)
}

fn within_quota(cpus: &Cpus, cores: usize, ranks: usize) -> usize {
    cores.min(cpus.quota.map_or(usize::MAX, |quota| (quota / ranks as f64) as usize)).max(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn shares_are_allowed_apart_and_within_the_quota(
            allowed in prop::collection::btree_set(0..48usize, 1..48),
            cards in prop::collection::vec(prop::option::weighted(0.95, 0..2u32), 1..9),
            quota in prop::option::of(0.5..60.0),
        ) {
            let cores = allowed.iter().map(|&core| Core { cpus: vec![core, core + 48], numa_node: core as u32 / 24 });
            let cpus = Cpus { cores: cores.collect(), quota, in_container: 96 };
            let shares: Vec<_> = (0..cards.len()).map(|rank| share(&cpus, &cards, rank, cards.len())).collect();

            let mut taken = std::collections::BTreeSet::new();
            for (share, card) in shares.iter().zip(&cards) {
                prop_assert_eq!(share.cpus.is_some(), allowed.len() >= cards.len());
                for &cpu in share.cpus.iter().flatten() {
                    prop_assert!(allowed.contains(&(cpu % 48)) && taken.insert(cpu));
                    let is_near = cards.contains(&None) || *card == Some(cpu as u32 % 48 / 24);
                    prop_assert!(is_near || share.trouble.is_some());
                }
            }
            let threads: usize = shares.iter().map(|share| share.threads).sum();
            prop_assert!(threads as f64 <= cpus.usable().max(cards.len() as f64));
        }
    }
}
