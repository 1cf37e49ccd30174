//! `hpurun check`.

mod exercise;

use std::path::{Path, PathBuf};
use std::time::Duration;

use hpurun_check::{Line, Rule, Verdict};
use hpurun_core::{Device, Findings, Result, counted, parse_duration, variables};
use hpurun_launch::{DEFAULT_PARENT, Job, Mpirun, Placement, RankCount, Signals, Work, choose_device};
use hpurun_node::python::{self, Interpreter};
use hpurun_node::{Environment, Node, hl_smi};
use serde_json::json;

pub use self::exercise::{RANK_COMMAND, RankArgs, run_as_rank};
use crate::launching::{DeviceFlags, RankFlags};
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "With -n, the ranks also make a verified all-reduce.\n\n\
    Examples:\n  hpurun check --cards 8\n  hpurun check -n 8\n  hpurun check --emulate-hpu -n 2")]
pub struct Args {
    /// The number of Gaudi cards that there should be
    #[arg(long, value_name = "N")]
    cards: Option<usize>,

    /// The folder that runs will be written to [default: hpurun-runs]
    #[arg(long, value_name = "DIR", env = variables::OUT)]
    out: Option<PathBuf>,

    /// How long the matrix product and the all-reduce may take, start-up included
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = parse_duration)]
    timeout: Duration,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    ranks: RankFlags,

    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(args: &Args) -> Result<u8> {
    let signals = Signals::install()?;
    let environment = Environment::current();
    let mut job = args.device.job("check", Work::Program(Vec::new()))?;
    job.time_limit = Some(args.timeout);
    let node = job.probe_node();
    job.python = python::candidates(args.ranks.python.as_deref(), &environment)?.into_iter().next();
    let interpreter = describe(job.python.as_ref().map(|python| python.path.as_path()));
    job.interpreter = interpreter.clone().ok();
    let expected = args.cards.filter(|&cards| cards > 0);
    if let (Some(emulation), Some(cards)) = (&mut job.emulation, expected) {
        emulation.cards.get_or_insert(cards as u32);
    }

    let asked = args.ranks.count();
    let placement = args.ranks.placement(asked, &environment);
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
    let wanted_ranks = match count {
        RankCount::Total(ranks) | RankCount::PerNode(ranks) => ranks as usize,
        RankCount::Unstated => 1,
    };
    let mpirun =
        Mpirun::find(&environment).map(|mpirun| format!("{} ({})", mpirun.version, mpirun.path.display()));
    let has_mpi = mpirun.is_ok();
    lines.push(hpurun_check::mpi(mpirun, wanted_ranks));
    lines.push(hpurun_check::folder(args.out.as_deref().unwrap_or(Path::new(DEFAULT_PARENT))));
    let placement = match placement {
        Err(error) if has_mpi || wanted_ranks == 1 => return Err(error),
        other => other.ok(),
    };

    let is_first = placement.as_ref().is_none_or(Placement::is_first);
    let emulated = job.emulation.is_some();
    let request = exercise::Request {
        all_reduce: placement.as_ref().is_some_and(|placement| placement.world_size() > 1)
            || (!has_mpi && args.ranks.ranks > Some(1)),
        out: args.out.as_deref(),
        node: &node,
        environment: &environment,
        signals: &signals,
    };
    if let Some(workers) = placement.filter(|_| on_workers) {
        lines.splice(..0, request.check_workers(&job, workers, expected));
    }
    let blocker = lines.iter().find(|line| line.verdict == Verdict::Fail && line.rule != "output-folder");
    let exercised = match (blocker, &interpreter) {
        (Some(line), _) => request.skipped(&format!("{} failed", line.rule), "mend that first"),
        (None, Err(_)) if !on_workers => {
            request.skipped("there is no Python", "activate an environment with PyTorch")
        }
        _ => request.run(&job, args.ranks.placement(count, &environment)?),
    };
    lines.extend(exercised);

    let findings = Findings { findings: lines.iter().filter_map(Line::finding).collect() };
    if is_first || findings.exit_code() != 0 {
        if args.json {
            output::json(
                &json!({"findings": findings.findings, "checks": lines, "node": node.name, "emulated": emulated}),
            )?;
        } else {
            output::text(&screen(&lines, emulated))?;
        }
    }
    Ok(findings.exit_code())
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
        Ok((Device::Hpu, _)) => hpurun_check::card_count(node, expected),
        Ok((device, why)) if job.device.is_some() => {
            rule.pass(format!("none needed: the device is {device}, {why}"))
        }
        Ok((Device::Cuda, why)) if expected.is_none_or(|cards| cards <= node.gpus) => rule.pass(why),
        Ok((_, why)) if expected.is_none() => rule.warn(
            format!("{why}, so training would use the CPU"),
            "in a Pod, request habana.ai/gaudi; elsewhere, --emulate-hpu rehearses without a card",
        ),
        Ok(_) => hpurun_check::card_count(node, expected),
        Err(error) => rule.failed_with(error),
    }];
    let wants_cards = job.emulation.is_none() && job.device.is_none_or(|device| device == Device::Hpu);
    if wants_cards && !node.cards.is_empty() {
        // Cards that the list leaves out may be someone else's, and busy.
        let mut own = node.clone();
        if let Some(listed) = listed_modules(environment) {
            own.cards.retain(|card| card.module_id.is_none_or(|module| listed.contains(&module)));
        }
        lines.push(hpurun_check::hl_smi(&own, hl_smi::query()));
        lines.extend(hpurun_check::before_training(node, python.as_ref().ok()));
        lines.push(hpurun_check::log_folder(environment));
    } else {
        // With no card in sight, what hl-smi says may be why.
        let answer = if wants_cards { hl_smi::query() } else { Err(hl_smi::Trouble::Absent) };
        lines.extend((answer != Err(hl_smi::Trouble::Absent)).then(|| hpurun_check::hl_smi(node, answer)));
        lines.push(hpurun_check::huge_pages(node, false));
        lines.push(Rule("driver").skip(
            "the Gaudi driver and bridge, with no real card in use",
            "check again in a Pod with cards",
        ));
    }
    let ranks = ranks.max(node.cards.len());
    lines.extend([
        hpurun_check::torch(python),
        hpurun_check::shared_memory(node),
        hpurun_check::cpu_limit(node, ranks),
        hpurun_check::memory_limit(node, ranks),
    ]);
    lines
}

fn screen(lines: &[Line], emulated: bool) -> String {
    let mut text = String::new();
    for Line { rule, verdict, message, fix } in lines {
        let word = match verdict {
            Verdict::Pass => "pass",
            Verdict::Skip => "skip",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        text += &format!("{word}  {rule:15} {}\n", message.replace('\n', "\n                      "));
        if let Some(fix) = fix.as_ref().filter(|_| *verdict >= Verdict::Warn) {
            text += &format!("{:22}fix: {fix}\n", "");
        }
    }
    let count = |verdict| lines.iter().filter(|line| line.verdict == verdict).count();
    let label = if emulated { " The HPU was EMULATED: this says nothing of real cards." } else { "" };
    let (failures, warnings) =
        (counted(count(Verdict::Fail), "failure"), counted(count(Verdict::Warn), "warning"));
    text + &format!("\n{failures}, {warnings}, {} not checked.{label}\n", count(Verdict::Skip))
}
