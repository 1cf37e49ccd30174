//! Which examples each rank sees at each step, and at what learning rate.
//!
//! An epoch is one shuffled order, cut into global batches, and each of those is cut among the ranks. So
//! what a step learns from depends on the global batch size and not on the number of ranks.

use std::ops::Range;

use hpurun_core::{Device, Mode, Model, Topology, TrainOptions};

use crate::model;
use crate::random::{Purpose, Random};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShortBatch {
    /// It runs at its own size.
    Run,
    /// It is filled with rows of weight 0, since a new shape would be compiled or tuned again.
    Pad,
    /// It is left out, since padding would change batch norm.
    Drop,
}

impl ShortBatch {
    pub fn suited_to(device: Device, mode: Mode, graphs: bool, model: Model) -> Self {
        let needs_fixed_shapes = device == Device::Hpu || mode == Mode::Compile || graphs;
        match (model::has_batch_norm(model), needs_fixed_shapes) {
            (true, true) => Self::Drop,
            // cuDNN times its algorithms for each new shape, which takes as long as hundreds of steps.
            (false, _) if needs_fixed_shapes || device == Device::Cuda => Self::Pad,
            _ => Self::Run,
        }
    }
}

/// One rank's part of one pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    /// Positions in the epoch's order, or in the test set. It may be empty.
    pub positions: Range<usize>,
    /// Rows to give the model, padding included.
    pub rows: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub examples: usize,
    /// Examples per step on each rank.
    pub batch_size: usize,
    pub ranks: usize,
    pub short_batch: ShortBatch,
}

impl Schedule {
    /// Examples per full step, on all ranks.
    pub fn global_batch(&self) -> usize {
        self.batch_size * self.ranks
    }

    /// Examples that each epoch leaves out.
    pub fn dropped(&self) -> usize {
        if self.short_batch == ShortBatch::Drop { self.examples % self.global_batch() } else { 0 }
    }

    pub fn steps(&self) -> u64 {
        (self.examples - self.dropped()).div_ceil(self.global_batch()) as u64
    }

    /// The positions that all ranks together take in a step, counted from 0.
    pub fn positions(&self, step: u64) -> Range<usize> {
        let start = step as usize * self.global_batch();
        start..self.examples.min(start + self.global_batch())
    }

    /// One rank's part of a step. It has a row even with no example, since every rank must exchange gradients.
    pub fn shard(&self, step: u64, rank: u32) -> Shard {
        let positions = share(self.positions(step), rank as usize, self.ranks);
        let rows = if self.short_batch == ShortBatch::Run { positions.len().max(1) } else { self.batch_size };
        Shard { positions, rows }
    }

    /// The weight of each example's loss that makes the average over ranks the mean over the step's examples.
    pub fn weight(&self, step: u64) -> f32 {
        self.ranks as f32 / self.positions(step).len() as f32
    }

    /// The order of the examples in an epoch, counted from 0.
    pub fn order(&self, seed: u64, epoch: u32) -> Vec<usize> {
        Random::new(seed, Purpose::Shuffle, [epoch.into(), 0]).permutation(self.examples)
    }
}

/// One rank's passes over the test set. Every rank gets the same number, so that they can stop together.
pub fn test_shards(examples: usize, batch_size: usize, topology: Topology, pad: bool) -> Vec<Shard> {
    let ranks = topology.world_size as usize;
    let own = share(0..examples, topology.rank as usize, ranks);
    let largest_share = examples.div_ceil(ranks);
    let full = batch_size.min(largest_share);
    let pass = |index: usize| {
        let positions = own.end.min(own.start + index * full)..own.end.min(own.start + (index + 1) * full);
        Shard { rows: if pad { full } else { positions.len() }, positions }
    };
    (0..largest_share.div_ceil(full)).map(pass).collect()
}

/// The learning rate of an epoch, counted from 0.
pub fn learning_rate(options: &TrainOptions, epoch: u32) -> f64 {
    options.learning_rate * options.gamma.powf(epoch.into())
}

/// Cuts a range into parts that differ by at most one. The first are the larger, so rank 0's is never empty.
fn share(whole: Range<usize>, part: usize, parts: usize) -> Range<usize> {
    let boundary = |part: usize| whole.start + whole.len() / parts * part + part.min(whole.len() % parts);
    boundary(part)..boundary(part + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_gpu_pads_a_short_batch_only_where_that_changes_no_result() {
        let eager = |device, model| ShortBatch::suited_to(device, Mode::Eager, false, model);
        assert_eq!(eager(Device::Cuda, Model::Cnn), ShortBatch::Pad);
        assert_eq!(eager(Device::Cuda, Model::WideResnet), ShortBatch::Run);
        assert_eq!(eager(Device::Hpu, Model::WideResnet), ShortBatch::Drop);
        assert_eq!(eager(Device::Cpu, Model::Cnn), ShortBatch::Run);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_epoch_takes_each_example_once_but_for_those_dropped(
            examples in 1..400usize, batch_size in 1..40usize, ranks in 1..17usize, seed: u64,
            short_batch in prop::sample::select(&[ShortBatch::Run, ShortBatch::Pad, ShortBatch::Drop][..]),
        ) {
            let schedule = Schedule { examples, batch_size, ranks, short_batch };
            let order = schedule.order(seed, 0);
            let mut seen = vec![0; examples];
            for step in 0..schedule.steps() {
                let mut total_weight = 0.0;
                for rank in 0..ranks as u32 {
                    let Shard { positions, rows } = schedule.shard(step, rank);
                    match short_batch {
                        ShortBatch::Run => prop_assert_eq!(rows, positions.len().max(1)),
                        ShortBatch::Pad => prop_assert!(rows == batch_size && positions.len() <= rows),
                        ShortBatch::Drop => prop_assert!(rows == batch_size && positions.len() == rows),
                    }
                    total_weight += positions.len() as f32 * schedule.weight(step);
                    order[positions].iter().for_each(|&index| seen[index] += 1);
                }
                prop_assert!((total_weight / ranks as f32 - 1.0).abs() < 1e-5);
            }
            prop_assert!(seen.iter().all(|&times| times <= 1));
            prop_assert_eq!(seen.iter().sum::<usize>(), examples - schedule.dropped());
        }

        #[test]
        fn every_test_example_counts_once(examples in 1..400usize, batch_size in 1..60usize, ranks in 1..33u32, pad: bool) {
            let shards: Vec<_> =
                (0..ranks).map(|rank| test_shards(examples, batch_size, Topology::on_one_node(rank, ranks), pad)).collect();
            prop_assert!(shards.iter().all(|own| own.len() == shards[0].len()));
            let all: Vec<_> = shards.concat();
            prop_assert!(all.iter().all(|shard| shard.positions.len() <= shard.rows && shard.rows <= batch_size));
            prop_assert!(!pad || all.iter().all(|shard| shard.rows == all[0].rows));
            prop_assert!(all.into_iter().flat_map(|shard| shard.positions).eq(0..examples));
        }
    }

    #[test]
    fn each_epoch_and_seed_has_its_own_order() {
        let schedule = Schedule { examples: 50, batch_size: 1, ranks: 1, short_batch: ShortBatch::Run };
        assert_ne!(schedule.order(1, 0), schedule.order(1, 1));
        assert_ne!(schedule.order(1, 0), schedule.order(2, 0));
    }
}
