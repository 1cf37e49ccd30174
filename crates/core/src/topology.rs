use std::fmt;

use serde::{Deserialize, Serialize};

/// Far above the cards of any cluster that hpurun is for, and low enough that a typo starts no fork bomb.
pub const MAX_RANKS: u32 = 4096;

/// One process's place in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    /// Its number in the job, from 0.
    pub rank: u32,
    /// How many processes the job has.
    pub world_size: u32,
    /// Its number on its node, from 0.
    pub local_rank: u32,
    /// How many of the processes are on its node.
    pub local_size: u32,
}

impl Topology {
    /// A job of one process.
    pub const ALONE: Self = Self::on_one_node(0, 1);

    /// A rank of a job that fits one node.
    pub const fn on_one_node(rank: u32, world_size: u32) -> Self {
        Self { rank, world_size, local_rank: rank, local_size: world_size }
    }

    /// The names under which torchrun, and so the Gaudi bridge, gives these numbers.
    pub fn variables(&self) -> [(&'static str, u32); 4] {
        [
            ("RANK", self.rank),
            ("WORLD_SIZE", self.world_size),
            ("LOCAL_RANK", self.local_rank),
            ("LOCAL_WORLD_SIZE", self.local_size),
        ]
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world_size, local_rank, local_size } = self;
        write!(formatter, "rank {rank} of {world_size} (local rank {local_rank} of {local_size})")
    }
}

/// A count for each node, as Slurm writes it: 8, 8 and 4 are `8(x2),4`.
pub fn slurm_counts(counts: &[u32]) -> String {
    let runs = counts.chunk_by(u32::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        nodes => format!("{}(x{nodes})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}
