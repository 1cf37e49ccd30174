//! Names, including those that Kubernetes and the MPI Operator derive from the job's.

use std::collections::HashSet;

use hpurun_job::{MAX_LABEL_LENGTH as LABEL, is_dns_label};

use crate::report::{Report, rules};
use crate::workload::{Kind, Role, Workload};
use crate::yaml::Node;

rules! {
    BAD: Error "bad-name" "A name is missing or invalid, or too long for the names derived from it";
    REPEATED: Error "duplicate-name" "Two containers or two volumes of a Pod have the same name";
}

const SUBDOMAIN: usize = 253;

pub fn check(workload: &Workload, report: &mut Report) {
    let root = workload.root;
    match root.at("metadata.name") {
        Some(name) => check_job_name(workload, name, report),
        None if root.at("metadata.generateName").is_some() || root.get("metadata").is_none() => {}
        None => {
            report.add(BAD, root.line_at("metadata"), "the object has no name", "add `name` under `metadata`")
        }
    }
    check_name(root.at("metadata.namespace"), LABEL, report);
    for (key, value) in root.at("metadata.labels").map_or(&[][..], Node::entries) {
        if !value.text().is_empty() && !is_label_value(value.text()) {
            let fix = "use at most 63 letters, digits, `-`, `_` and `.`, or make it an annotation";
            let message = format!("the label `{key}` has the invalid value `{}`", value.text());
            report.add(BAD, value.line, message, fix);
        }
    }
    for pod in &workload.pods {
        check_name(pod.spec.get("serviceAccountName"), SUBDOMAIN, report);
        pod.containers.iter().filter_map(|it| it.node.get("image")).for_each(|it| check_image(it, report));
        let containers = pod.containers.iter().map(|container| container.node).collect();
        for (what, nodes) in
            [("container", containers), ("volume", Vec::from_iter(pod.spec.items_at("volumes")))]
        {
            let mut seen = HashSet::new();
            for name in nodes.into_iter().filter_map(|node: &Node| node.get("name")) {
                check_name(Some(name), LABEL, report);
                if !seen.insert(name.text()) {
                    let message = format!("another {what} is named `{}`", name.text());
                    report.add(REPEATED, name.line, message, "rename one of them");
                }
            }
        }
    }
}

/// Only the registry's host and the tag may have capitals.
fn check_image(image: &Node, report: &mut Report) {
    let name = image.text().split('@').next().unwrap_or_default();
    let path = name.split_once('/').map_or(name, |(_, path)| path).split(':').next().unwrap_or_default();
    // A template's variable has a finding of its own.
    if path.contains(char::is_uppercase) && !name.contains(['$', '{']) {
        let message = format!("the image name `{name}` has capitals, so no node can pull it");
        report.add(BAD, image.line, message, "fill in its placeholders, or write it in lower case");
    }
}

fn check_job_name(workload: &Workload, name: &Node, report: &mut Report) {
    let last = |count: u32| count.saturating_sub(1);
    let suffix = match (workload.kind, workload.root.count_at("spec.completions")) {
        (Kind::Pod, _) => return check_name(Some(name), SUBDOMAIN, report),
        (Kind::MpiJob, _) => {
            format!("-worker-{}", last(workload.pod(Role::Worker).map_or(1, |pod| pod.replicas)))
        }
        (Kind::Job, Some(count)) if workload.root.text_at("spec.completionMode") == "Indexed" => {
            format!("-{}", last(count))
        }
        (Kind::Job, _) => String::new(),
    };
    let (text, max_length) = (name.text(), LABEL - suffix.len());
    if text.len() > max_length {
        let message =
            format!("`{text}{suffix}` is derived from the name, and is longer than {LABEL} characters");
        report.add(BAD, name.line, message, format!("shorten the name to {max_length} characters"));
    } else if workload.kind == Kind::MpiJob && text.starts_with(|c: char| c.is_ascii_digit()) {
        let fix = format!("write `job-{text}`");
        report.add(BAD, name.line, "an MPIJob's name must start with a letter", fix);
    } else {
        check_name(Some(name), if suffix.is_empty() { SUBDOMAIN } else { LABEL }, report);
    }
}

fn check_name(name: Option<&Node>, max_length: usize, report: &mut Report) {
    let Some(name) = name.filter(|name| !name.text().is_empty()) else { return };
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let text = name.text();
    let parts = if max_length == SUBDOMAIN { text.split('.').collect() } else { vec![text] };
    let is_valid = |part: &&str| {
        part.starts_with(plain) && part.ends_with(plain) && part.chars().all(|c| plain(c) || c == '-')
    };
    // A placeholder has a finding of its own.
    if (text.len() > max_length || !parts.iter().all(is_valid))
        && super::placeholder::in_field(text).is_none()
    {
        let tidy: String = text.to_lowercase().replace(|c| !plain(c), "-").chars().take(max_length).collect();
        let fix = format!(
            "use at most {max_length} lowercase letters, digits and `-` (not first or last), for example `{}`",
            tidy.trim_matches('-')
        );
        report.add(BAD, name.line, format!("`{text}` is not a valid name"), fix);
    }
}

fn is_label_value(text: &str) -> bool {
    is_dns_label(&text.to_ascii_lowercase().replace(['_', '.'], "-"))
}
