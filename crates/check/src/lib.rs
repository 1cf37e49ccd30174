//! `hpurun check`: whether this container, or each worker of an MPIJob, can train.

mod exercise;

use std::fmt;
use std::path::Path;

use hpurun_core::{Device, Finding, Result, counted};
use hpurun_launch::{DEFAULT_PARENT, Job, Mpirun, Placement, Signals, Work, choose_device};
use hpurun_node::python::{self, Interpreter};
use hpurun_node::verdicts::{self, Line, Rule, Verdict};
use hpurun_node::{Environment, Node, hl_smi};
use hpurun_request::{Check, RankCount};
use serde::{Deserialize, Serialize};

pub use self::exercise::run_as_rank;

/// The result of a check, and its JSON document.
#[derive(Debug, Serialize, Deserialize)]
pub struct Checked {
    /// The lines that did not pass.
    pub findings: Vec<Finding>,
    pub checks: Vec<Line>,
    pub node: String,
    pub emulated: bool,
    /// Whether this process speaks for the job. Under another launcher, only rank 0 does.
    #[serde(skip)]
    pub is_first: bool,
}

impl Checked {
    pub fn count(&self, verdict: Verdict) -> usize {
        self.checks.iter().filter(|line| line.verdict == verdict).count()
    }
}

/// Looks at the node, and then tries each card.
pub fn check(args: &Check) -> Result<Checked> {
    let signals = Signals::install()?;
    let environment = Environment::current();
    let mut job = Job::on_device("check", Work::Program(Vec::new()), &args.device)?;
    job.time_limit = Some(args.time_limit());
    let node = job.probe_node();
    job.python =
        python::candidates(args.ranks.hosts.python.path.as_deref(), &environment)?.into_iter().next();
    let interpreter = describe(job.python.as_ref().map(|python| python.path.as_path()));
    job.interpreter = interpreter.clone().ok();
    let expected = args.cards.filter(|&cards| cards > 0);
    if let (Some(emulation), Some(cards)) = (&mut job.emulation, expected) {
        emulation.cards.get_or_insert(cards as u32);
    }

    let asked = args.ranks.count();
    let placement = Placement::resolve(asked, &args.ranks.hosts, &environment);
    let on_workers = matches!(placement, Ok(Placement::Workers(..)));
    let mut lines = Vec::new();
    let mut count = asked;
    if !on_workers {
        let local_ranks =
            placement.as_ref().ok().and_then(|placement| Some(placement.own_ranks().first()?.local_size));
        lines =
            node_lines(&job, expected, local_ranks.unwrap_or(1) as usize, &node, &interpreter, &environment);
        // A process has one card, so trying each takes a rank for each.
        let cards =
            job.emulation.as_ref().map_or(node.cards.len() as u32, |emulation| emulation.cards.unwrap_or(1));
        let cards = listed_modules(&environment).map_or(cards, |listed| listed.len() as u32);
        if matches!(placement, Ok(Placement::Alone { as_rank: false }))
            && cards > 1
            && job.device != Some(Device::Cpu)
        {
            count = RankCount::Total(cards);
        }
    }
    let wanted_ranks = count.total(1).unwrap_or(1) as usize;
    let mpirun =
        Mpirun::find(&environment).map(|mpirun| format!("{} ({})", mpirun.version, mpirun.path.display()));
    let has_mpi = mpirun.is_ok();
    lines.push(verdicts::mpi(mpirun, wanted_ranks));
    lines.push(verdicts::folder(args.out.as_deref().unwrap_or(Path::new(DEFAULT_PARENT))));
    let placement = match placement {
        Err(error) if has_mpi || wanted_ranks == 1 => return Err(error),
        other => other.ok(),
    };

    let is_first = placement.as_ref().is_none_or(Placement::is_first);
    let emulated = job.emulation.is_some();
    let exercise = exercise::Exercise {
        all_reduce: placement.as_ref().is_some_and(|placement| placement.world_size() > 1)
            || (!has_mpi && args.ranks.ranks > Some(1)),
        out: args.out.as_deref(),
        node: &node,
        environment: &environment,
        signals: &signals,
    };
    if let Some(workers) = placement.filter(|_| on_workers) {
        lines.splice(..0, exercise.check_workers(&job, workers, expected));
    }
    let blocker = lines.iter().find(|line| line.verdict == Verdict::Fail && line.rule != "output-folder");
    let exercised = match (blocker, &interpreter) {
        (Some(line), _) => exercise.skipped(&format!("{} failed", line.rule), "fix that first"),
        (None, Err(_)) if !on_workers => {
            exercise.skipped("there is no Python", "activate an environment with PyTorch")
        }
        _ => exercise.run(&job, Placement::resolve(count, &args.ranks.hosts, &environment)?),
    };
    lines.extend(exercised);

    let findings = lines.iter().filter_map(Line::finding).collect();
    Ok(Checked { findings, checks: lines, node: node.name, emulated, is_first })
}

fn listed_modules(environment: &Environment) -> Option<Vec<u32>> {
    environment.get("HABANA_VISIBLE_MODULES")?.split(',').map(|module| module.trim().parse().ok()).collect()
}

fn describe(python: Option<&Path>) -> Result<Interpreter> {
    python::describe(python.ok_or_else(python::not_found)?)
}

/// Everything about one node that needs no ranks.
fn node_lines(
    job: &Job,
    expected: Option<usize>,
    ranks: usize,
    node: &Node,
    python: &Result<Interpreter>,
    environment: &Environment,
) -> Vec<Line> {
    let rule = Rule("cards");
    let chosen = choose_device(job.device, true, job.emulation.as_ref(), node, environment);
    let mut lines = vec![match chosen {
        Ok((_, why)) if job.emulation.is_some() => rule.pass(why),
        Ok((Device::Hpu, _)) => verdicts::card_count(node, expected),
        Ok((device, why)) if job.device.is_some() => {
            rule.pass(format!("none needed: the device is {device}, {why}"))
        }
        Ok((Device::Cuda, why)) if expected.is_none_or(|cards| cards <= node.gpus) => rule.pass(why),
        Ok((_, why)) if expected.is_none() => rule.warn(
            format!("{why}, so training would use the CPU"),
            "in a Pod, request habana.ai/gaudi; elsewhere, --emulate-hpu rehearses without a card",
        ),
        Ok(_) => verdicts::card_count(node, expected),
        Err(error) => rule.failed_with(error),
    }];
    let wants_cards = job.emulation.is_none() && job.device.is_none_or(|device| device == Device::Hpu);
    if wants_cards && !node.cards.is_empty() {
        // Cards that the list leaves out may be someone else's, and busy.
        let mut own = node.clone();
        if let Some(listed) = listed_modules(environment) {
            own.cards.retain(|card| card.module_id.is_none_or(|module| listed.contains(&module)));
        }
        lines.push(verdicts::hl_smi(&own, hl_smi::query()));
        lines.extend(verdicts::before_training(node, python.as_ref().ok()));
        lines.push(verdicts::log_folder(environment));
    } else {
        // With no card in sight, what hl-smi says may be why.
        let answer = if wants_cards { hl_smi::query() } else { Err(hl_smi::Trouble::Absent) };
        lines.extend((answer != Err(hl_smi::Trouble::Absent)).then(|| verdicts::hl_smi(node, answer)));
        lines.push(verdicts::huge_pages(node, false));
        lines.push(Rule("driver").skip(
            "the Gaudi driver and bridge, with no real card in use",
            "check again in a Pod with cards",
        ));
    }
    let ranks = ranks.max(node.cards.len());
    lines.extend([
        verdicts::torch(python),
        verdicts::shared_memory(node),
        verdicts::cpu_limit(node, ranks),
        verdicts::memory_limit(node, ranks),
    ]);
    lines
}

impl fmt::Display for Checked {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Line { rule, verdict, message, fix } in &self.checks {
            let word = match verdict {
                Verdict::Pass => "pass",
                Verdict::Skip => "skip",
                Verdict::Warn => "warn",
                Verdict::Fail => "FAIL",
            };
            writeln!(formatter, "{word}  {rule:15} {}", message.replace('\n', "\n                      "))?;
            if let Some(fix) = fix.as_ref().filter(|_| *verdict >= Verdict::Warn) {
                writeln!(formatter, "{:22}fix: {fix}", "")?;
            }
        }
        let label =
            if self.emulated { " The HPU was EMULATED: this says nothing of real cards." } else { "" };
        let (failures, warnings) =
            (counted(self.count(Verdict::Fail), "failure"), counted(self.count(Verdict::Warn), "warning"));
        writeln!(formatter, "\n{failures}, {warnings}, {} not checked.{label}", self.count(Verdict::Skip))
    }
}
