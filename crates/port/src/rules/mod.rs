//! The rules. Each file holds one rule or a small family, with its before and after cases.

mod autocast;
mod availability;
pub(crate) mod blockers;
mod checkpoints;
mod cuda_api;
mod data_types;
mod device_names;
mod distributed;
mod hugging_face;
mod imports;
mod keywords;
mod leftovers;
mod lightning;
mod mark_step;
mod modes;
mod optimizer_order;
pub mod pins;
mod placement;
mod reductions;
mod sentence_transformers;
mod shields;
mod tensor_types;
mod timm;
mod tuning;

use hpurun_core::Finding;

pub use self::availability::tests_to_widen;
pub use self::blockers::kernel_file;
pub use self::imports::cuda_names_in_use;
use crate::changes::Changes;
use crate::report::{Generation, Mode, Remark, Report};
use crate::script::Script;

pub struct Rule {
    /// Stable: findings and rewrites carry it.
    pub name: &'static str,
    /// For the manual.
    pub summary: &'static str,
    /// Code before and after, for the manual. A rule that only reports has the code that it reports twice.
    pub example: [&'static str; 2],
    /// Proposes changes, pass after pass. It must propose none for its own output.
    pub rewrite: for<'s, 'a> fn(&'s Script<'a>, &mut Changes<'s, 'a>),
    /// Looks at the final text.
    pub report: for<'s, 'a> fn(&'s Script<'a>, &mut Report<'s, 'a>),
}

const DOES_NOTHING: Rule =
    Rule { name: "", summary: "", example: ["", ""], rewrite: |_, _| {}, report: |_, _| {} };

/// `leftovers` comes last, to report whatever the others have not.
pub const RULES: &[Rule] = &[
    device_names::RULE,
    placement::CUDA_CALL,
    placement::GPU_NUMBER,
    tensor_types::RULE,
    availability::RULE,
    cuda_api::RULE,
    mark_step::RULE,
    optimizer_order::RULE,
    distributed::BACKEND,
    distributed::DEVICE_IDS,
    autocast::AUTOCAST,
    autocast::GRAD_SCALER,
    modes::COMPILE,
    modes::EXECUTION_MODE,
    tuning::PIN_MEMORY,
    tuning::FUSED_OPTIMIZER,
    tuning::CUDNN,
    checkpoints::RULE,
    imports::RULE,
    blockers::CUDA_LIBRARY,
    blockers::CUDA_KERNEL,
    blockers::DATA_PARALLEL,
    reductions::RULE,
    hugging_face::RULE,
    sentence_transformers::RULE,
    lightning::RULE,
    timm::RULE,
    blockers::FRAMEWORK,
    autocast::FLOAT16,
    data_types::COMPLEX,
    data_types::UNSIGNED,
    leftovers::RULE,
];

/// Adds what can only be said of a project as a whole, and names the mode and the card that it needs.
pub fn conclude(remarks: Vec<Remark>) -> (Mode, Generation, Vec<Finding>) {
    let generation = remarks.iter().map(|remark| remark.need.generation).max().unwrap_or_default();
    let (mode, mut findings) = modes::settle(remarks);
    findings.extend(leftovers::toolkit_advice(&findings));
    (mode, generation, findings)
}

/// The rules as a Markdown table.
pub fn table() -> String {
    let code = |text: &str| {
        let line =
            |line: &str| format!("{}`{}`", "&emsp;".repeat(usize::from(line.starts_with(' '))), line.trim());
        text.lines().map(line).collect::<Vec<_>>().join("<br>")
    };
    let row = |rule: &Rule| {
        let [before, after] = rule.example;
        let after = if before == after { "reported".to_owned() } else { code(after) };
        format!("| `{}` | {} | {} | {after} |\n", rule.name, rule.summary, code(before))
    };
    "| Rule | What it covers | Example | Result |\n|---|---|---|---|\n".to_owned()
        + &RULES.iter().map(row).collect::<String>()
}

#[cfg(test)]
mod tests {
    use super::RULES;
    use crate::testing::{ported, rewrites};

    #[test]
    fn each_example_shows_its_own_rule() {
        for rule in RULES {
            let [before, after] = rule.example;
            rewrites(before, after);
            let ported = ported(&format!("import torch\nimport torch.distributed as dist\n{before}\n"));
            let fired = if before == after {
                ported.remarks.iter().any(|remark| remark.finding.rule == rule.name)
            } else {
                ported.made.iter().any(|(name, _)| *name == rule.name)
            };
            assert!(fired, "{}", rule.name);
        }
    }
}
