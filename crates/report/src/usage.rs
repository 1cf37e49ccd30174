//! What a run used of what it had, and what to ask for next time.

use std::collections::BTreeMap;

use hpurun_core::record::{RankRecord, RunRecord, Status};
use hpurun_core::{Device, counted};
use hpurun_study::percent;
use serde::Serialize;

use crate::units::GIB;

/// The next run will not be quite the same, and a Pod that is killed at its limit costs more than the room.
const HEADROOM: f64 = 1.5;
/// For pulling the image, which counts against the time limit of a job on one node.
const START_UP_MINUTES: f64 = 10.0;
/// Above this share of its CPUs, memory or time, a run may have wanted more.
const BUSY: f64 = 0.85;
const IDLE_CARD: f64 = 0.5;

/// One node's ranks together. In a cluster that is one Pod.
#[derive(Debug, PartialEq, Serialize)]
pub struct NodeUse {
    pub node: String,
    pub ranks: usize,
    /// CPU time over wall time.
    pub cpus_used: f64,
    pub cpus_available: f64,
    /// The sum of the ranks' peaks.
    pub memory_bytes: u64,
    pub memory_limit_bytes: Option<u64>,
}

/// Flags for `hpurun submit`. CPUs and memory are for each Pod.
#[derive(Debug, PartialEq, Serialize)]
pub struct Request {
    pub cards: u32,
    pub cpus: u64,
    pub memory_gib: u64,
    pub minutes: u64,
}

#[derive(Debug, Serialize)]
pub struct Usage {
    /// Of all attempts. `None` without real cards.
    pub card_hours: Option<f64>,
    /// The wall time's share of the job's time limit. `None` if the run was not told one.
    pub time_share: Option<f64>,
    /// The mean utilisation of the ranks' cards. `None` unless hl-smi sampled real ones.
    pub cards_busy_share: Option<f64>,
    pub nodes: Vec<NodeUse>,
    /// `None` unless this run shows what the whole job needs.
    pub next_request: Option<Request>,
    pub remarks: Vec<String>,
}

impl Usage {
    pub fn of(record: &RunRecord, earlier: &[RunRecord]) -> Self {
        let mut by_node = BTreeMap::<&str, Vec<&RankRecord>>::new();
        for rank in &record.ranks {
            by_node.entry(&rank.node).or_default().push(rank);
        }
        let nodes: Vec<_> = by_node.into_iter().map(|(node, ranks)| NodeUse::of(node, &ranks)).collect();
        let cards = real_cards(record).unwrap_or(0);
        let obstacle = match record.status {
            _ if record.emulated => Some("A rehearsal does not show what real cards need."),
            Status::Unfinished | Status::Failed | Status::Interrupted => {
                Some("The run did not finish, so it needs at least what it used.")
            }
            _ if record.progress.as_ref().is_some_and(|progress| progress.stopped_at_step_limit) => {
                Some("--steps ended the script early, so a whole run needs more.")
            }
            _ if record.attempt > 1 => {
                Some("The run was resumed, and these numbers are for its last attempt only.")
            }
            _ if nodes.is_empty() => Some("No rank reported its resource usage."),
            Status::Succeeded => None,
        };
        let most = |figure: fn(&NodeUse) -> f64| nodes.iter().map(figure).fold(0.0, f64::max);
        let next_request = obstacle.is_none().then(|| Request {
            cards,
            cpus: most(|node| (HEADROOM * node.cpus_used).min(node.cpus_available).max(node.ranks as f64))
                .ceil() as u64,
            memory_gib: (HEADROOM * most(|node| node.memory_bytes as f64) / GIB).ceil().max(1.0) as u64,
            minutes: (HEADROOM * record.wall_seconds / 60.0 + START_UP_MINUTES).ceil() as u64,
        });
        let remarks = obstacle.map(str::to_owned).into_iter().chain(remarks(record, &nodes)).collect();
        let card_hours =
            earlier.iter().chain([record]).filter_map(card_hours).reduce(|sum, hours| sum + hours);
        let (time_share, cards_busy_share) = (time_share(record), cards_busy_share(record));
        Self { card_hours, time_share, cards_busy_share, nodes, next_request, remarks }
    }

    /// Of all nodes together, if each has one.
    pub fn memory_limit_bytes(&self) -> Option<u64> {
        let limits = self.nodes.iter().map(|node| node.memory_limit_bytes);
        limits.reduce(|sum, limit| sum?.checked_add(limit?))?
    }
}

impl NodeUse {
    fn of(node: &str, ranks: &[&RankRecord]) -> Self {
        let sum = |figure: fn(&RankRecord) -> f64| ranks.iter().map(|rank| figure(rank)).sum::<f64>();
        let wall_seconds = ranks.iter().map(|rank| rank.wall_seconds).fold(1e-3, f64::max);
        Self {
            node: node.to_owned(),
            ranks: ranks.len(),
            cpus_used: sum(|rank| rank.cpu_seconds) / wall_seconds,
            cpus_available: sum(|rank| rank.cpus_available),
            memory_bytes: sum(|rank| rank.peak_memory_bytes as f64 + rank.supervisor_peak_memory_bytes as f64)
                as u64,
            memory_limit_bytes: ranks[0].memory_limit_bytes,
        }
    }

    pub fn memory_share(&self) -> Option<f64> {
        Some(self.memory_bytes as f64 / self.memory_limit_bytes? as f64)
    }
}

fn real_cards(record: &RunRecord) -> Option<u32> {
    (!record.emulated && matches!(record.device, Some(Device::Hpu | Device::Cuda)))
        .then_some(record.world_size)
}

/// Of one attempt.
pub fn card_hours(record: &RunRecord) -> Option<f64> {
    Some(f64::from(real_cards(record)?) * record.wall_seconds / 3600.0)
}

fn time_share(record: &RunRecord) -> Option<f64> {
    record.time_limit_seconds.filter(|limit| *limit > 0).map(|limit| record.wall_seconds / limit as f64)
}

/// hl-smi may also show cards that no rank had, so only the busiest count.
fn cards_busy_share(record: &RunRecord) -> Option<f64> {
    let mut shares: Vec<_> = record.cards.iter().map(|card| card.mean_utilization_percent / 100.0).collect();
    shares.sort_by(|a, b| b.total_cmp(a));
    shares.truncate(record.world_size as usize);
    (!shares.is_empty() && !record.emulated).then(|| shares.iter().sum::<f64>() / shares.len() as f64)
}

fn remarks(record: &RunRecord, nodes: &[NodeUse]) -> Vec<String> {
    let mut remarks = Vec::new();
    if time_share(record) > Some(BUSY) {
        remarks.push("The run took most of its job's time limit: raise --time.".to_owned());
    }
    if nodes.iter().any(|node| node.cpus_used > BUSY * node.cpus_available) {
        remarks.push("The CPUs were nearly all busy, so more CPUs may make it faster.".to_owned());
    }
    if nodes.iter().any(|node| node.memory_share() > Some(BUSY)) {
        remarks.push("Memory came close to the limit, at which the Pod is killed.".to_owned());
    }
    if record.training.is_none() && !nodes.is_empty() {
        remarks.push(
            "Memory is that of each rank's largest process: add that of any loader workers.".to_owned(),
        );
    }
    if let Some(busy) = cards_busy_share(record).filter(|busy| *busy < IDLE_CARD) {
        remarks.push(format!(
            "The cards were {} busy. Try a larger batch, or fewer cards; `hpurun bench` finds the best number of cards.",
            percent(busy)
        ));
    }
    if record.cards.len() > record.world_size as usize && !record.emulated {
        remarks.push(format!(
            "hl-smi showed {} cards for {}. Card-hours and the request count one card per rank, however many the \
             job held.",
            record.cards.len(),
            counted(record.world_size, "rank")
        ));
    }
    remarks
}
