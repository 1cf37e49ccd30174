//! Saying where the ranks of a run that does not move are, and which one differs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use hpurun_core::files;
use serde::{Deserialize, Serialize};

use crate::wire::{Activity, Wait};

/// Under another launcher, each rank's hpurun leaves its state here for the others.
pub const SHARED_FOLDER: &str = ".activity";
/// Up to this many ranks of a group are named.
const NAMED_RANKS: usize = 4;

/// Ranks that are in the same state.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    /// For one, and for several.
    nouns: [&'static str; 2],
    verbs: [&'static str; 2],
    state: String,
}

const RANKS: [&str; 2] = ["rank", "ranks"];

impl Group {
    fn clause(&self, members: &[u32], is_largest: bool) -> String {
        let Self { nouns, verbs, state } = self;
        let names = members.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
        match members.len() {
            1 => format!("{} {names} {} {state}", nouns[0], verbs[0]),
            count if is_largest || count > NAMED_RANKS => {
                format!("{count} {} {} {state}", nouns[1], verbs[1])
            }
            _ => format!("{} {names} {} {state}", nouns[1], verbs[1]),
        }
    }
}

/// The last report of each supervisor. `None` for one whose rank has exited.
#[derive(Default, Serialize, Deserialize)]
pub struct Ranks(pub BTreeMap<u32, Option<Activity>>);

impl Ranks {
    /// How long no rank has moved.
    pub fn still_for(&self, world_size: u32) -> Duration {
        let least = self.0.values().flatten().map(|activity| activity.still_for).min();
        least.filter(|_| self.0.len() >= world_size as usize).unwrap_or_default()
    }

    /// Publishes these, of which `rank` is the only one.
    pub fn share(&self, run: &Path, attempt: u32, rank: u32) {
        let folder = run.join(SHARED_FOLDER).join(attempt.to_string());
        let _ = std::fs::create_dir_all(&folder);
        let _ = files::write_json(&folder.join(format!("{rank}.json")), self);
    }

    /// All that have been published. Without a shared run folder, some are missing and no stall is ever seen.
    pub fn shared(run: &Path, attempt: u32) -> Self {
        let files = std::fs::read_dir(run.join(SHARED_FOLDER).join(attempt.to_string()))
            .into_iter()
            .flatten()
            .flatten();
        let read =
            files.filter_map(|file| serde_json::from_slice::<Self>(&std::fs::read(file.path()).ok()?).ok());
        Self(read.flat_map(|ranks| ranks.0).collect())
    }

    fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.0.values().flatten().flat_map(|activity| &activity.waits)
    }

    /// Such as "7 ranks wait in all_reduce at train.py:88; rank 3 is in the loader at data.py:41", with that rank.
    pub fn describe(&self) -> (String, Option<u32>) {
        let mut groups = BTreeMap::<Group, Vec<u32>>::new();
        for Wait { rank, pid, collective, stack } in self.waits() {
            let inside = collective.as_deref().or(stack.activity()).map(|it| format!("in {it} "));
            let place = stack.place().map(|(file, line)| format!("at {file}:{line}"));
            let group = Group {
                nouns: if rank.is_some() { RANKS } else { ["process", "processes"] },
                verbs: if collective.is_some() { ["waits", "wait"] } else { ["is", "are"] },
                state: inside.into_iter().chain(place).collect(),
            };
            groups.entry(group).or_default().push(rank.unwrap_or(pid.cast_unsigned()));
        }
        for (&rank, activity) in &self.0 {
            let (verbs, state) = match activity {
                None => (["has", "have"], "exited"),
                Some(activity) if activity.waits.is_empty() => (["shows", "show"], "no Python stack"),
                Some(_) => continue,
            };
            groups.entry(Group { nouns: RANKS, verbs, state: state.into() }).or_default().push(rank);
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        // Of two groups of one size, the one that waits for the other comes first.
        let order = |(group, members): &(Group, Vec<u32>)| {
            (
                std::cmp::Reverse(members.len()),
                group.verbs[1] != "wait",
                !group.state.starts_with("in backward"),
            )
        };
        groups.sort_by_key(order);
        let odd_one = match &groups[..] {
            [.., before, last] if order(before) == order(last) => None,
            [.., (group, members)] if group.nouns == RANKS && members.len() == 1 => Some(members[0]),
            _ => None,
        };
        let clauses =
            groups.iter().enumerate().map(|(index, (group, members))| group.clause(members, index == 0));
        (clauses.collect::<Vec<_>>().join("; "), odd_one)
    }

    /// Each whole stack.
    pub fn stacks(&self) -> String {
        let rank = |wait: &Wait| wait.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        self.waits()
            .map(|it| format!("{}process {} (most recent call last):\n{}", rank(it), it.pid, it.stack))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use hpurun_probe::Stack;

    use super::*;

    fn ranks(state: impl Fn(u32) -> Option<&'static str>) -> Ranks {
        let activity = |rank, dump| {
            let stack = Stack::parse(dump);
            let waits = vec![Wait { rank: Some(rank), pid: 1, collective: stack.collective(), stack }];
            Activity { still_for: Duration::from_secs(u64::from(rank) + 1), waits }
        };
        Ranks((0..8).map(|rank| (rank, state(rank).map(|dump| activity(rank, dump)))).collect())
    }

    #[test]
    fn the_rank_that_differs_is_named() {
        let waiting = r#"File "/site-packages/torch/distributed/distributed_c10d.py", line 1 in all_reduce
            File "train.py", line 88 in main"#;
        let loading = r#"File "data.py", line 41 in __getitem__
            File "/site-packages/torch/utils/data/dataloader.py", line 1 in __next__"#;
        let stuck = ranks(|rank| Some(if rank == 3 { loading } else { waiting }));
        let text = "7 ranks wait in all_reduce at train.py:88; rank 3 is in the loader at data.py:41";
        assert_eq!(stuck.describe(), (text.into(), Some(3)));
        assert_eq!([8, 9].map(|size| stuck.still_for(size).as_secs()), [1, 0]);

        let text = "6 ranks wait in all_reduce at train.py:88; ranks 0, 1 have exited";
        assert_eq!(ranks(|rank| (rank > 1).then_some(waiting)).describe(), (text.into(), None));
    }
}
