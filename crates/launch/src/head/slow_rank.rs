//! Finding a rank that the others always wait for.
//!
//! Ranks that exchange gradients all take the same time for a step. So they are compared by the parts of it in which
//! each works alone.

use std::collections::BTreeMap;

use hpurun_core::progress::SlowRank;
use hpurun_probe::Logged;

/// The steps before this one compile and allocate.
const FIRST_STEP: u64 = 5;
const MIN_INTERVALS: u32 = 8;
/// It must be the slowest in this share of the intervals between logging steps, and by this share of their time.
const ALWAYS: f64 = 0.9;
const NOTICEABLE: f64 = 0.1;

#[derive(Default)]
pub struct SlowRanks {
    last: (u64, BTreeMap<u32, Logged>),
    intervals: u32,
    /// For each rank: the intervals in which it was the slowest, and the sum of its extra time per step in them.
    slowest: BTreeMap<u32, (u32, f64)>,
}

impl SlowRanks {
    pub fn add(&mut self, step: u64, ranks: BTreeMap<u32, Logged>) {
        let (last_step, last) = std::mem::replace(&mut self.last, (step, ranks));
        let now = &self.last.1;
        if last_step < FIRST_STEP || now.len() < 2 || !now.keys().eq(last.keys()) {
            return;
        }
        let pairs = || now.iter().zip(last.values());
        let extra = |part: usize| {
            let own = |((&rank, now), last): ((&u32, &Logged), &Logged)| {
                (now.own_seconds[part] - last.own_seconds[part], rank)
            };
            let mut times: Vec<_> = pairs().map(own).collect();
            times.sort_by(|a, b| a.0.total_cmp(&b.0));
            let ((longest, rank), (median, _)) = (times[times.len() - 1], times[(times.len() - 1) / 2]);
            (longest - median, rank)
        };
        let (extra, rank) = if extra(0).0 > extra(1).0 { extra(0) } else { extra(1) };
        let seconds = pairs().map(|((_, now), last)| now.seconds - last.seconds).fold(0.0, f64::max);
        self.intervals += 1;
        if extra > NOTICEABLE * seconds {
            let (count, sum) = self.slowest.entry(rank).or_default();
            (*count, *sum) = (*count + 1, *sum + extra / (step - last_step) as f64);
        }
    }

    pub fn slowest(&self, node_of: impl Fn(u32) -> Option<String>) -> Option<SlowRank> {
        let is_always =
            |count: u32| count >= MIN_INTERVALS && f64::from(count) >= ALWAYS * f64::from(self.intervals);
        let (&rank, &(count, sum)) = self.slowest.iter().find(|(_, (count, _))| is_always(*count))?;
        Some(SlowRank { rank, node: node_of(rank)?, extra_seconds: sum / f64::from(count) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four ranks with steps of 1 s, of which `late(step)` spends half a second more in its loader.
    fn slowest(late: impl Fn(u64) -> u32) -> Option<(u32, f64)> {
        let (mut found, mut waited) = (SlowRanks::default(), [0.0; 4]);
        for step in 1..=20 {
            waited[late(step) as usize] += 0.5;
            let logged =
                |data| Logged { seconds: step as f64, own_seconds: [data, 0.0], ..Logged::default() };
            found.add(step, (0..).zip(waited.map(logged)).collect());
        }
        found.slowest(|_| Some(String::new())).map(|slow| (slow.rank, slow.extra_seconds))
    }

    #[test]
    fn only_a_rank_that_is_always_late_is_named() {
        assert_eq!(slowest(|_| 2), Some((2, 0.5)));
        assert_eq!(slowest(|step| step as u32 % 4), None);
    }
}
