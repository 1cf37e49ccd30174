//! The part of the check that starts ranks: a matrix product on each card, and an all-reduce among them.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hpurun_core::engine::Event;
use hpurun_core::record::{RunRecord, Status};
use hpurun_core::{Error, Result, counted};
use hpurun_launch::{Job, Observer, Placement, Plan, RankPlan, Signals, Stream, Work, choose_device};
use hpurun_node::verdicts::{Line, Rule, Verdict};
use hpurun_node::{Environment, Node, Root, format_cpu_list};
use hpurun_request::{CheckRank, FolderFlags, Request};
use serde::{Deserialize, Serialize};

const SCRIPT: &str = include_str!("../../../python/exercise_device.py");
/// Begins each line in which a rank reports.
const MARK: &str = "@hpurun-check ";
const PRODUCT: Rule = Rule("matrix-product");
const ALL_REDUCE: Rule = Rule("all-reduce");

/// What a rank has got through.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "stage", rename_all = "snake_case")]
enum Stage {
    Node { node: String, lines: Vec<Line> },
    Product { rank: u32, device: String, correct: bool, error: String },
    Joining { rank: u32 },
    Joined { rank: u32 },
    Reduced { rank: u32, correct: bool, bytes: u64, seconds: f64 },
}

pub struct Exercise<'a> {
    pub all_reduce: bool,
    pub out: Option<&'a Path>,
    pub node: &'a Node,
    pub environment: &'a Environment,
    pub signals: &'a Signals,
}

#[derive(Serialize, Deserialize)]
enum Task {
    /// The first rank of each worker checks its node. This has a launch to itself, or the cards would be busy.
    Node {
        cards: Option<usize>,
    },
    Device {
        all_reduce: bool,
    },
}

impl Exercise<'_> {
    pub fn skipped(&self, why: &str, fix: &str) -> Vec<Line> {
        let rules = [PRODUCT, ALL_REDUCE].into_iter().take(1 + usize::from(self.all_reduce));
        rules.map(|rule| rule.skip(why, fix)).collect()
    }

    /// `cards` is the number expected on all workers together.
    pub fn check_workers(&self, job: &Job, placement: Placement, cards: Option<usize>) -> Vec<Line> {
        let Placement::Workers(_, workers) = &placement else { return Vec::new() };
        let task = Task::Node { cards: cards.map(|cards| cards.div_ceil(workers.hosts.len())) };
        let rule = Rule("workers");
        match self.launch(job, placement, &task) {
            Ok((stages, record)) => {
                let failure = record.failure.map(|failure| rule.failed_with(failure.error));
                failure.into_iter().chain(worst_of_nodes(&stages)).collect()
            }
            Err(error) => vec![rule.failed_with(error)],
        }
    }

    pub fn run(&self, job: &Job, placement: Placement) -> Vec<Line> {
        let ranks: Vec<u32> = match placement.own_ranks()[..] {
            [only] => vec![only.rank],
            _ => (0..placement.world_size()).collect(),
        };
        tracing::info!("trying {}", placement.describe());
        match self.launch(job, placement, &Task::Device { all_reduce: self.all_reduce }) {
            Ok((stages, record)) => self.judge(&stages, &ranks, &record),
            Err(error) => vec![PRODUCT.failed_with(error)],
        }
    }

    fn launch(&self, job: &Job, placement: Placement, task: &Task) -> Result<(Vec<Stage>, RunRecord)> {
        let task = serde_json::to_string(&(job, task)).map_err(io::Error::from)?;
        let work = Work::Program(
            [vec![std::env::current_exe()?.into()], Request::from(CheckRank { task }).to_args()].concat(),
        );
        let job = Job { work, check: false, grace: Duration::from_secs(2), ..job.clone() };

        let scratch = tempfile::tempdir()?;
        // Another launcher's ranks on several nodes find rank 0 through a folder that they share.
        let request = if matches!(&placement, Placement::Rank(launcher) if launcher.topology.local_size < launcher.topology.world_size)
        {
            FolderFlags { out: self.out.map(|out| out.join("check")), resume: self.out.is_some() }
        } else {
            FolderFlags { out: Some(scratch.path().into()), resume: false }
        };
        let listener = Arc::new(Listener::default());
        let plan = Plan::new(job, placement, None, self.node, self.environment)?;
        let outcome = hpurun_launch::launch(&plan, &request, self.signals, listener.clone())?;
        if outcome.record.status == Status::Interrupted {
            drop(scratch);
            std::process::exit(outcome.exit_code().into());
        }
        Ok((listener.stages(), outcome.record))
    }

    fn judge(&self, stages: &[Stage], ranks: &[u32], record: &RunRecord) -> Vec<Line> {
        let missing = |reached: fn(&Stage) -> Option<u32>| {
            let absent =
                ranks.iter().filter(|rank| stages.iter().all(|stage| reached(stage) != Some(**rank)));
            let absent: Vec<_> = absent.map(|&rank| rank as usize).collect();
            let noun = if absent.len() == 1 { "rank" } else { "ranks" };
            (!absent.is_empty()).then(|| format!("{noun} {}", format_cpu_list(&absent)))
        };
        let failed = |rule: Rule, what: String| {
            let failure = record.failure.as_ref();
            let last_line =
                failure.and_then(|failure| failure.log_tail.lines().rfind(|line| !line.contains(MARK)));
            let cause = failure.map_or(String::new(), |failure| format!(": {}", failure.error));
            let fix = failure.and_then(|failure| failure.error.fix.clone());
            rule.fail(
                format!("{what}{cause}{}", last_line.map_or(String::new(), |line| format!("\n{line}"))),
                fix.unwrap_or_else(|| {
                    "check again; if the same rank fails, tell the site's support about its node and card"
                        .into()
                }),
            )
        };
        let label = if record.emulated { ", emulated" } else { "" };
        let mut lines = Vec::new();

        let products = stages.iter().filter_map(|stage| match stage {
            Stage::Product { rank, device, correct, error } => Some((rank, device, *correct, error)),
            _ => None,
        });
        let unfinished =
            missing(|stage| if let Stage::Product { rank, .. } = stage { Some(*rank) } else { None });
        lines.push(
            match (products.clone().find(|product| !product.2), unfinished, products.clone().next()) {
                (Some((rank, _, _, error)), ..) => {
                    failed(PRODUCT, format!("rank {rank} got a wrong product (off by {error})"))
                }
                (None, None, Some((_, device, ..))) => {
                    PRODUCT.pass(format!("correct on {} x {device}{label}", ranks.len()))
                }
                (None, ranks, _) => failed(PRODUCT, format!("{} gave no product", ranks.unwrap_or_default())),
            },
        );
        if !self.all_reduce {
            return lines;
        }

        let late = (missing(|stage| if let Stage::Joining { rank } = stage { Some(*rank) } else { None }))
            .or_else(|| missing(|stage| if let Stage::Joined { rank } = stage { Some(*rank) } else { None }));
        let sums = stages.iter().filter_map(|stage| match *stage {
            Stage::Reduced { rank, correct, bytes, seconds } => Some((rank, correct, bytes, seconds)),
            _ => None,
        });
        let stuck = missing(|stage| if let Stage::Reduced { rank, .. } = stage { Some(*rank) } else { None });
        let slowest = sums.clone().max_by(|a, b| a.3.total_cmp(&b.3));
        lines.push(match (late, sums.clone().find(|sum| !sum.1), stuck, slowest) {
            (Some(late), ..) => failed(ALL_REDUCE, format!("{late} never joined the all-reduce")),
            (None, Some((rank, ..)), ..) => failed(ALL_REDUCE, format!("rank {rank} got a wrong sum")),
            (None, None, None, Some((_, _, bytes, seconds))) => {
                let size = f64::from(record.world_size);
                // Each rank of a ring sends and receives this much of the buffer, whatever the number of ranks.
                let bandwidth = bytes as f64 / seconds * 2.0 * (size - 1.0) / size / 1e9;
                let (ranks, device) =
                    (counted(record.world_size, "rank"), record.device.map(|device| device.to_string()));
                ALL_REDUCE.pass(format!(
                    "correct on {ranks}; {} MiB at a bus bandwidth of {bandwidth:.2} GB/s ({}{label})",
                    bytes >> 20,
                    device.unwrap_or_default()
                ))
            }
            (None, None, stuck, _) => {
                failed(ALL_REDUCE, format!("{} joined, but never got the sum", stuck.unwrap_or_default()))
            }
        });
        lines
    }
}

/// One line a question, so that many workers still fit a screen: the worst, with its node's name.
fn worst_of_nodes(stages: &[Stage]) -> Vec<Line> {
    let mut worst: Vec<Line> = Vec::new();
    let nodes: BTreeMap<_, _> = (stages.iter())
        .filter_map(|stage| if let Stage::Node { node, lines } = stage { Some((node, lines)) } else { None })
        .collect();
    for (node, line) in nodes.iter().flat_map(|(node, lines)| lines.iter().map(move |line| (node, line))) {
        let place = if line.verdict <= Verdict::Skip {
            format!("on {}", counted(nodes.len(), "worker"))
        } else {
            format!("on {node}")
        };
        let line = Line { message: format!("{} ({place})", line.message), ..line.clone() };
        match worst.iter_mut().find(|known| known.rule == line.rule) {
            Some(known) if known.verdict < line.verdict => *known = line,
            Some(_) => {}
            None => worst.push(line),
        }
    }
    worst
}

#[derive(Default)]
struct Listener(Mutex<Vec<u8>>);

impl Listener {
    fn stages(&self) -> Vec<Stage> {
        let printed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (String::from_utf8_lossy(&printed).lines())
            .filter_map(|line| serde_json::from_str(line.split_once(MARK)?.1).ok())
            .collect()
    }
}

impl Observer for Listener {
    fn starting(&self, _: &[&RankPlan], _: &Path) {}

    fn event(&self, _: &Event) {}

    fn output(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if stream == Stream::Stdout {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(bytes);
        }
        Ok(())
    }
}

/// Returns what to print about the node, or becomes the Python that tries the device.
pub fn run_as_rank(args: &CheckRank) -> Result<String> {
    let (job, task): (Job, Task) = serde_json::from_str(&args.task)
        .map_err(|_| Error::usage("this command is internal to hpurun").fix("use `hpurun check`"))?;
    let environment = Environment::current();
    let node = Node::probe(&Root::from_environment());
    let python = job.python.as_ref().map(|python| python.path.as_path());
    match task {
        Task::Node { .. } if environment.get("LOCAL_RANK") != Some("0") => Ok(String::new()),
        Task::Node { cards } => {
            let ranks = environment.get("LOCAL_WORLD_SIZE").and_then(|ranks| ranks.parse().ok()).unwrap_or(1);
            let lines = super::node_lines(&job, cards, ranks, &node, &super::describe(python), &environment);
            let stage =
                serde_json::to_string(&Stage::Node { node: node.name, lines }).map_err(io::Error::from)?;
            Ok(format!("{MARK}{stage}\n"))
        }
        Task::Device { all_reduce } => {
            let (device, _) = choose_device(job.device, true, job.emulation.as_ref(), &node, &environment)?;
            let python = python.ok_or_else(hpurun_node::python::not_found)?;
            let arguments = ["-c", SCRIPT, MARK, &device.to_string(), &all_reduce.to_string()];
            let error = Command::new(python).args(arguments).exec();
            Err(Error::failed(format!("cannot start {}: {error}", python.display())))
        }
    }
}
