//! The file as a whole, and which of its objects are checked.

use crate::report::{Report, nearest, rules};
use crate::workload::Kind;
use crate::yaml::{Node, Stream};

rules! {
    SYNTAX: Error "yaml-syntax" "The file is not YAML or JSON";
    DUPLICATE: Error "duplicate-key" "A key appears twice, so one value is ignored";
    KIND: Error "unknown-kind" "`apiVersion` or `kind` is missing or misspelled, or the file contains no object";
    NOT_CHECKED: Note "not-checked" "The object is not a Pod, a Job or a `v2beta1` MPIJob";
    OLD_MPIJOB: Warning "old-mpijob" "An MPIJob has an `apiVersion` from before `v2beta1`, and is not checked";
    UNKNOWN_RULE: Warning "unknown-rule" "A `# hpurun: allow` comment names an unknown rule";
}

const KINDS: [(Kind, &str, &str); 3] = [
    (Kind::Pod, "Pod", "v1"),
    (Kind::Job, "Job", "batch/v1"),
    (Kind::MpiJob, "MPIJob", "kubeflow.org/v2beta1"),
];

type Comments = [(usize, String)];

/// Each object to check, with the comments up to the next one.
pub fn workloads<'a>(
    stream: &'a Stream,
    file: &str,
    report: &mut Report,
) -> Vec<(Kind, &'a Node, &'a Comments)> {
    check_file(stream, file, report);
    let mut objects = Vec::new();
    let mut pending: Vec<&Node> = stream.documents.iter().rev().collect();
    while let Some(node) = pending.pop() {
        match node.get("items") {
            Some(items) if node.text_at("kind").ends_with("List") => {
                pending.extend(items.items().iter().rev())
            }
            _ => objects.push(node),
        }
    }
    let before = |node: &&Node| stream.comments.partition_point(|(line, _)| *line < node.line);
    let workload = |(index, node): (usize, &&'a Node)| {
        let end = objects.get(index + 1).map_or(stream.comments.len(), before);
        Some((kind(node, report)?, *node, stream.comments.get(before(node)..end).unwrap_or_default()))
    };
    objects.iter().enumerate().filter_map(workload).collect()
}

fn check_file(stream: &Stream, file: &str, report: &mut Report) {
    if let Some((line, cause)) = &stream.syntax_error {
        let usual =
            "indent with spaces, align the keys of one level, and quote text that contains `: ` or ` #`";
        // The parser often notices these only a line or two later.
        let mut nearby = (1..).zip(file.lines()).take(*line).skip(line.saturating_sub(3));
        let pasted = nearby.find_map(|(number, text)| Some((number, paste_mistake(text)?)));
        let (line, fix) = pasted.unwrap_or((*line, usual));
        report.add(SYNTAX, line, format!("this is not valid YAML: {cause}"), fix);
    } else if stream.documents.is_empty() {
        let fix = "`hpurun manifest` generates one that you can edit";
        report.add(KIND, 1, "the file contains no Kubernetes object", fix);
    }
    for (key, first, later) in &stream.duplicates {
        let fix = "merge the two, or remove one";
        report.add(DUPLICATE, *later, format!("`{key}` is already defined on line {first}"), fix);
    }
    for (line, comment) in &stream.comments {
        let Some(names) = comment.trim().strip_prefix("hpurun: allow ") else { continue };
        for name in names.split([',', ' ']).filter(|name| !name.is_empty()) {
            match crate::rule(name) {
                Ok(rule) => report.allow(rule),
                Err(error) => report.add(UNKNOWN_RULE, *line, error.message, error.fix.unwrap_or_default()),
            }
        }
    }
}

/// The fix for what a web page or a chat leaves in a line.
fn paste_mistake(line: &str) -> Option<&'static str> {
    let text = line.trim_start_matches(' ');
    if text.starts_with('\u{a0}') || text.contains(":\u{a0}") {
        Some(
            "this line has no-break spaces (U+00A0), often copied from a web page; replace them with normal spaces",
        )
    } else if line.starts_with("```") {
        Some("remove the lines of backticks around the manifest")
    } else if text.starts_with("//") {
        Some("remove this comment; JSON has no comments, and YAML comments start with `#`")
    } else {
        None
    }
}

fn kind(node: &Node, report: &mut Report) -> Option<Kind> {
    let (written, version) = (node.text_at("kind"), node.text_at("apiVersion"));
    let meant = nearest(written, KINDS.map(|(_, name, _)| name));
    let is_old = ["kubeflow.org/v1", "kubeflow.org/v1alpha1", "kubeflow.org/v1alpha2"].contains(&version);
    if is_old && written == "MPIJob" {
        let message = format!(
            "the MPI Operator's current releases, and Voyager's examples, do not use `{version}`, so this MPIJob is not checked"
        );
        let fix = "write `apiVersion: kubeflow.org/v2beta1`, move `cleanPodPolicy` and `backoffLimit` under `spec.runPolicy`, and let the workers run sshd";
        report.add(OLD_MPIJOB, node.line_at("apiVersion"), message, fix);
        return None;
    }
    // Other projects have kinds of these names in groups of their own.
    let foreign = version.contains('.') && !version.starts_with("kubeflow.org/") || is_old;
    let other =
        written.ends_with("Job") && !KINDS.iter().any(|(_, name, _)| name.eq_ignore_ascii_case(written));
    match KINDS.into_iter().find(|(_, name, _)| Some(*name) == meant && !foreign && !other) {
        Some((kind, name, expected)) => {
            if written != name {
                let fix = format!("write `kind: {name}`");
                report.add(KIND, node.line_at("kind"), format!("there is no kind `{written}`"), fix);
            }
            if version != expected {
                let message =
                    format!("a {name} needs the apiVersion `{expected}`, but this one has `{version}`");
                let fix = format!("write `apiVersion: {expected}`");
                report.add(KIND, node.line_at("apiVersion"), message, fix);
            }
            return Some(kind);
        }
        None if written.is_empty() || version.is_empty() && written != "Kustomization" => {
            let message = "this is not a Kubernetes object, because `apiVersion` or `kind` is missing";
            let fix = "add both, for example `apiVersion: batch/v1` and `kind: Job`";
            report.add(KIND, node.line, message, fix);
        }
        None => {
            let fix = "check it on the cluster with `kubectl create --dry-run=server -f FILE`";
            let message = format!("`{written}` of `{version}` is not checked");
            report.add(NOT_CHECKED, node.line_at("kind"), message, fix);
        }
    }
    None
}
