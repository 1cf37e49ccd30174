//! Tokens and passwords in plain text. No finding repeats one.

use hpurun_core::secrets;

use crate::program::Program;
use crate::report::{Report, rules};
use crate::workload::Workload;
use crate::yaml::Node;

rules! {
    PLAIN: Warning "plain-secret" "A token or password is in the manifest, where anyone who can list the namespace's Pods can read it";
}

/// Each is searched for in the whole command.
const MAX_PER_COMMAND: usize = 100;
const FIX: &str = "keep it in a Secret (`kubectl create secret generic`), and set a variable from that with \
    `valueFrom.secretKeyRef` or `hpurun submit --secret`";

pub fn check(workload: &Workload, report: &mut Report) {
    for container in workload.containers() {
        for variable in container.node.items_at("env") {
            let (name, Some(value)) = (variable.text_at("name"), variable.get("value")) else { continue };
            if !found(&[value.text().into()], [(name.into(), value.text().into())]).is_empty() {
                report.add(
                    PLAIN,
                    value.line,
                    format!("the value of {name} looks like a token or password"),
                    FIX,
                );
            }
        }
        let message = "this line seems to hold a token or password";
        match container.program.filter(|program| program.shell.is_some()) {
            Some(program) => {
                in_script(program).into_iter().for_each(|line| report.add(PLAIN, line, message, FIX))
            }
            None => {
                let items: Vec<&Node> =
                    ["command", "args"].iter().flat_map(|key| container.node.items_at(key)).collect();
                for secret in found(&Vec::from_iter(items.iter().map(|item| item.text().into())), []) {
                    let holders = items.iter().filter(|item| item.text().contains(&secret));
                    holders.for_each(|item| report.add(PLAIN, item.line, message, FIX));
                }
            }
        }
    }
}

/// The lines on which a secret is written, and not those that get it from a variable.
fn in_script(program: &Program) -> Vec<usize> {
    let mut lines = Vec::new();
    for step in program.steps() {
        let words = Vec::from_iter(step.args.iter().map(|arg| arg.text.clone()));
        let assigned = step.assigned.iter().map(|(name, value)| format!("{name}={}", value.text));
        let span = &step.statement.span;
        let source = program.text.get(span.clone()).unwrap_or_default();
        for secret in found(&words, []).into_iter().chain(found(&Vec::from_iter(assigned), [])) {
            lines.extend(source.match_indices(&secret).map(|(offset, _)| program.line(span.start + offset)));
        }
    }
    lines
}

/// Without what only says where the secret is, or where to put it.
fn found(words: &[String], variables: impl IntoIterator<Item = (String, String)>) -> Vec<String> {
    let mut values = secrets::find(words, variables);
    values.retain(|value| !value.starts_with('/') && !value.contains(['$', '<', '`']));
    values.dedup();
    values.truncate(MAX_PER_COMMAND);
    values
}
