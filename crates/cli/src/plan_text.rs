//! `--plan`.

use std::fmt::Write;

use hpurun_core::{Result, secrets};
use hpurun_launch::{Placement, Plan, RankPlan, Variable};
use hpurun_node::Environment;
use serde_json::json;

use crate::output;

pub fn print_plan(plan: &Plan, as_json: bool, environment: &Environment) -> Result<u8> {
    let command: Vec<_> =
        plan.job.command_line().iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let command = secrets::mask_command(&command);
    let mpirun = plan.mpirun_line(environment);
    if as_json {
        let document = json!({
            "command": command,
            "train": plan.job.training(),
            "python": plan.job.python,
            "device": plan.ranks.first().map(|rank| rank.device).or(plan.job.device),
            "emulated": plan.job.emulation.is_some(),
            "world_size": plan.placement.world_size(),
            "mpirun": mpirun,
            "grace_seconds": plan.job.grace.as_secs_f64(),
            "ranks": plan.ranks,
        });
        return output::text(&secrets::mask(&format!("{document:#}\n"))).map(|()| 0);
    }
    let quoted = |words: &[String]| shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    let mut rows = vec![("command", quoted(&command))];
    rows.extend(plan.job.training().map(|options| {
        let (model, dataset, batch) = (options.model, options.data.dataset, options.batch_size);
        let (epochs, rate, precision) = (options.epochs, options.learning_rate, options.precision);
        (
            "train",
            format!(
                "{model} on {dataset} in {precision}; epochs {epochs}, batch size {batch} per rank, learning rate {rate}"
            ),
        )
    }));
    rows.extend(
        plan.job
            .python
            .as_ref()
            .map(|python| ("python", format!("{} ({})", python.path.display(), python.origin))),
    );
    rows.push(("ranks", plan.placement.describe()));
    rows.extend(mpirun.map(|line| ("mpirun", quoted(&line))));
    if let Some(first) = plan.ranks.first() {
        rows.push(("device", format!("{} ({})", first.device, first.device_reason)));
        rows.extend(first.mode.map(|mode| ("mode", format!("{mode} ({})", first.mode_reason))));
        rows.extend(first.warnings.iter().map(|warning| ("warning", warning.message.clone())));
    }
    if matches!(plan.placement, Placement::Workers(..)) {
        rows.push((
            "device",
            "each worker chooses its ranks' cards, CPUs and variables from what it has".to_owned(),
        ));
    }
    let mut text: String = rows.iter().map(|(name, value)| format!("{name:8} {value}\n")).collect();
    text += &variables(&plan.ranks);
    output::text(&secrets::mask(&text)).map(|()| 0)
}

/// What all ranks share comes once, and then what is each rank's own.
fn variables(ranks: &[RankPlan]) -> String {
    let is_shared =
        |variable: &&Variable| ranks.len() > 1 && ranks.iter().all(|rank| rank.variables.contains(variable));
    let line = |variable: &Variable| format!("  {variable:44} # {}\n", variable.why);
    let mut text = String::new();
    if let [first, _, ..] = ranks {
        text += "\nevery rank\n";
        text.extend(first.variables.iter().filter(is_shared).map(line));
    }
    for rank in ranks {
        let _ = writeln!(text, "\nrank {}: {}", rank.topology.rank, rank.resources());
        text.extend(rank.variables.iter().filter(|variable| !is_shared(variable)).map(line));
    }
    text
}
