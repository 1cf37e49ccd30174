//! What was meant to be filled in: a template's variable, or a placeholder for the user's name.

use crate::report::{Report, rules};
use crate::workload::Workload;
use crate::yaml::Node;

rules! {
    PLACEHOLDER: Error "placeholder" "A placeholder such as `yourusername` is left in the namespace, the service account or a host path, or a template's `${NAME}` in any field";
    UNEXPANDED: Warning "unexpanded-variable" "A `${NAME}` is in an argument or an `env` value, where no shell expands it";
}

/// Fields in which `${` may be meant for a shell, or for some other program.
const FREE_TEXT: [&str; 5] = ["annotations", "args", "command", "value", "managedFields"];

/// What may follow `your`, with a dash, an underscore or nothing between them.
const YOURS: &str =
    "username user-name user_name user namespace name account project folder directory dir path home";
/// Compared in lower case, longer forms first.
const PLACEHOLDERS: [&str; 10] = [
    "myusername",
    "<username>",
    "<user>",
    "${username}",
    "${user}",
    "$(user)",
    "$user",
    "username",
    "changeme",
    "change-me",
];

/// The placeholder in a name or path, as it is written.
pub fn in_field(text: &str) -> Option<&str> {
    let lower = text.to_ascii_lowercase();
    let yours = YOURS.split(' ').flat_map(|noun| ["", "-", "_"].map(|gap| format!("your{gap}{noun}")));
    yours.chain(PLACEHOLDERS.map(String::from)).find_map(|placeholder| {
        let start = lower.find(&placeholder)?;
        let end = start + placeholder.len();
        let joined =
            text[..start].ends_with(char::is_alphanumeric) || text[end..].starts_with(char::is_alphanumeric);
        (!joined).then(|| &text[start..end])
    })
}

/// The first `${NAME}`, `$NAME` or `{{ name }}` in a text.
fn template(text: &str) -> Option<&str> {
    let bare = text.find('$').map(|start| {
        let is_name = |c: char| c.is_ascii_uppercase() || c == '_';
        &text[start..text.len() - text[start + 1..].trim_start_matches(is_name).len()]
    });
    [("${", "}"), ("{{", "}}")]
        .into_iter()
        .find_map(|(open, close)| {
            let start = text.find(open)?;
            Some(&text[start..start + text[start..].find(close)? + close.len()])
        })
        .or(bare.filter(|name| name.len() > 2))
}

pub fn check(workload: &Workload, report: &mut Report) {
    let told = check_user_name(workload, report);
    let fix = "write its value, or fill the template in before you check it, for example with `envsubst`";
    let mut pending = vec![workload.root];
    while let Some(node) = pending.pop() {
        let fields = node.entries().iter().filter(|(key, _)| !FREE_TEXT.contains(&key.as_str()));
        pending.extend(fields.map(|(_, value)| value).chain(node.items()));
        if let Some(variable) = template(node.text()).filter(|_| Some(node.line) != told) {
            report.supersede(
                PLACEHOLDER,
                node.line,
                format!("`{variable}` is part of a template, and is not filled in"),
                fix,
            );
        }
    }
    for container in workload.containers() {
        let has_shell = container.program.is_none_or(|it| it.shell.is_some() || !it.nested.is_empty());
        let arguments =
            ["command", "args"].iter().flat_map(|key| container.node.items_at(key)).filter(|_| !has_shell);
        // A script can expand a value a second time.
        let expands_again = container.program.is_some_and(|program| !program.nested.is_empty());
        let values =
            container.node.items_at("env").iter().filter_map(|it| it.get("value")).filter(|_| !expands_again);
        for node in arguments.chain(values) {
            // Programs such as Hydra expand lower-case names themselves.
            let is_variable = |name: &&str| {
                !name.is_empty()
                    && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
            };
            let name = template(node.text()).and_then(|found| found.strip_prefix("${")?.strip_suffix('}'));
            if let Some(name) = name.filter(is_variable).filter(|_| !node.text().contains("$${")) {
                let message = format!("`${{{name}}}` reaches the program as it is written");
                let fix =
                    format!("write its value, or `$({name})` for a variable that is set earlier under `env`");
                report.add(UNEXPANDED, node.line, message, fix);
            }
        }
    }
}

/// Returns the line of its finding.
fn check_user_name(workload: &Workload, report: &mut Report) -> Option<usize> {
    let mut fields = Vec::from_iter(workload.root.at("metadata.namespace"));
    for pod in &workload.pods {
        fields.extend(pod.spec.get("serviceAccountName"));
        fields.extend(pod.spec.items_at("volumes").iter().filter_map(|volume| volume.at("hostPath.path")));
    }
    // The job would run under such a name, unless the name is invalid.
    let is_invalid = |name: &&Node| name.text().contains(|c: char| "<$_".contains(c) || c.is_uppercase());
    fields.extend(workload.root.at("metadata.name").filter(is_invalid));
    let first = fields.into_iter().filter_map(|field| Some((field.line, in_field(field.text())?))).min();
    if let Some((line, placeholder)) = first {
        let places =
            workload.root.scalars().into_iter().map(Node::text).map(|text| text.matches(placeholder).count());
        let message = format!(
            "`{placeholder}` is a placeholder, and appears in {}",
            hpurun_core::counted(places.sum::<usize>(), "place")
        );
        let fix =
            "replace it everywhere with your own value; `whoami` on the login node prints your user name";
        report.add(PLACEHOLDER, line, message, fix);
    }
    first.map(|(line, _)| line)
}
