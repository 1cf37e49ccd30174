//! What the probe learns of a script's training. What it cannot know is `None`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExampleSource {
    Loader,
    /// The first input of the outermost module in training mode.
    ModelInput,
}

/// One rank's totals. The timed steps leave out the warm-up, and steps with an evaluation or a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankProgress {
    pub rank: u32,
    /// The size of its process group, if it has one.
    pub group_size: Option<u32>,
    pub steps: u64,
    /// Of its last step.
    pub loss: Option<f64>,
    pub examples_per_step: Option<u64>,
    pub examples_from: Option<ExampleSource>,
    pub warmup_seconds: f64,
    pub timed_steps: u64,
    pub timed_seconds: f64,
    pub timed_examples: Option<u64>,
    /// The part of `timed_seconds` spent waiting for a loader.
    pub data_seconds: Option<f64>,
    pub device_peak_bytes: Option<u64>,
}

impl RankProgress {
    fn per_second(&self, amount: Option<f64>) -> Option<f64> {
        amount.filter(|_| self.timed_seconds > 0.0).map(|amount| amount / self.timed_seconds)
    }
}

/// The fields that `run` adds to `result.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub steps: Option<u64>,
    pub steps_per_second: Option<f64>,
    /// Over all ranks.
    pub examples_per_second: Option<f64>,
    /// Over all ranks.
    pub examples_per_step: Option<u64>,
    pub examples_from: Option<ExampleSource>,
    /// The mean over the ranks, at the last step.
    pub loss: Option<f64>,
    pub data_share: Option<f64>,
    /// On the card that used most.
    pub device_peak_bytes: Option<u64>,
    /// Whether `--steps` ended the script.
    pub stopped_at_step_limit: bool,
    pub slowest_rank: Option<SlowRank>,
    pub profile: Option<Profile>,
    pub rank_progress: Vec<RankProgress>,
}

impl Progress {
    /// Sums the ranks up. A figure over all ranks is unknown unless each of the `world_size` has its part.
    pub fn of(ranks: Vec<RankProgress>, world_size: u32) -> Self {
        let world_size = ranks.iter().filter_map(|rank| rank.group_size).fold(world_size, u32::max);
        let sum = |figure: &dyn Fn(&RankProgress) -> Option<f64>| {
            let sum = ranks.iter().map(figure).sum::<Option<f64>>();
            sum.filter(|_| ranks.len() >= world_size as usize)
        };
        let mean = |figure: &dyn Fn(&RankProgress) -> Option<f64>| Some(sum(figure)? / ranks.len() as f64);
        let steps = ranks.iter().map(|rank| rank.steps).max();
        // Where one rank loads the batches of all, the others would count their shares again.
        let source = ranks.first().and_then(|rank| rank.examples_from);
        let examples = |rank: &RankProgress, count: Option<u64>| {
            count.filter(|_| rank.examples_from == source).map(|count| count as f64)
        };
        let examples_per_step = sum(&|rank| examples(rank, rank.examples_per_step)).map(|sum| sum as u64);
        Self {
            steps,
            steps_per_second: ranks.first().and_then(|rank| rank.per_second(Some(rank.timed_steps as f64))),
            examples_per_second: sum(&|rank| rank.per_second(examples(rank, rank.timed_examples))),
            examples_per_step,
            examples_from: examples_per_step.and(source),
            loss: mean(&|rank| rank.loss.filter(|_| Some(rank.steps) == steps)),
            data_share: mean(&|rank| rank.per_second(rank.data_seconds)),
            device_peak_bytes: ranks.iter().filter_map(|rank| rank.device_peak_bytes).max(),
            rank_progress: ranks,
            ..Self::default()
        }
    }

    /// With the ranks that another hpurun of the same job has watched. Where both have a rank, `newer` counts.
    #[must_use]
    pub fn merged(self, newer: Self, world_size: u32) -> Self {
        let ranks = self.rank_progress.into_iter().chain(newer.rank_progress);
        let ranks: BTreeMap<_, _> = ranks.map(|rank| (rank.rank, rank)).collect();
        Self {
            stopped_at_step_limit: self.stopped_at_step_limit || newer.stopped_at_step_limit,
            slowest_rank: newer.slowest_rank.or(self.slowest_rank),
            profile: newer.profile.or(self.profile),
            ..Self::of(ranks.into_values().collect(), world_size)
        }
    }
}

/// A rank that the others wait for in nearly every step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowRank {
    pub rank: u32,
    pub node: String,
    /// How much longer than the others it takes in a step, before they meet.
    pub extra_seconds: f64,
}

/// Of rank 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The trace's name in the run folder.
    pub file: String,
    pub steps: u64,
    /// Those that took longest.
    pub operators: Vec<Operator>,
    /// Only on real Gaudi cards.
    pub bridge: Option<BridgeCounts>,
}

/// Its times leave out the operators that it calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operator {
    pub name: String,
    pub calls: u64,
    pub cpu_seconds: f64,
    pub device_seconds: f64,
}

/// What Intel's bridge counted in the whole run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BridgeCounts {
    pub compilations: u64,
    pub cpu_fallbacks: u64,
    pub cpu_fallback_operators: BTreeMap<String, u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(rank: u32, loss: f64) -> RankProgress {
        RankProgress {
            rank,
            steps: 30,
            loss: Some(loss),
            examples_per_step: Some(8),
            examples_from: Some(ExampleSource::Loader),
            timed_steps: 20,
            timed_seconds: 2.0,
            timed_examples: Some(160),
            ..RankProgress::default()
        }
    }

    #[test]
    fn a_figure_over_all_ranks_needs_every_rank() {
        let figures = |it: &Progress| (it.steps, it.examples_per_step, it.examples_per_second, it.loss);
        let [first, second] = [rank(0, 1.0), rank(1, 2.0)].map(|rank| Progress::of(vec![rank], 2));
        assert_eq!(figures(&first), (Some(30), None, None, None));
        assert_eq!(figures(&first.merged(second, 2)), (Some(30), Some(16), Some(160.0), Some(1.5)));

        let other =
            RankProgress { steps: 29, examples_from: Some(ExampleSource::ModelInput), ..rank(1, 2.0) };
        assert_eq!(figures(&Progress::of(vec![rank(0, 1.0), other], 2)), (Some(30), None, None, None));
        assert_eq!(Progress::of(Vec::new(), 1), Progress::default());
    }
}
