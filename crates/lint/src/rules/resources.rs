//! Requests against limits, and against the site's nodes.

use hpurun_job::{Bytes, parse_quantity};

use crate::report::{Report, nearest, rules};
use crate::workload::{Container, GAUDI, Pod, Workload};
use crate::yaml::Node;

rules! {
    REQUEST: Error "request-limit" "A request exceeds its limit, or cards or huge pages are fractional or differ between the two";
    UNKNOWN: Error "unknown-resource" "A resource's name is misspelled";
    FOREIGN: Warning "foreign-resource" "The Pod requests a type of card that the site profile does not have";
    TOO_LARGE: Error "exceeds-node" "The Pod requests more cards, CPUs or memory than any node of the site has";
    SHARE: Warning "card-share" "A Gaudi Pod has 3, 5, 6 or 7 cards, or a multi-node job uses only part of each node";
}

const STANDARD: [&str; 5] = ["cpu", "memory", "ephemeral-storage", "hugepages-2Mi", "hugepages-1Gi"];
const TWO_MIB: f64 = (2 << 20) as f64;

pub fn check(workload: &Workload, report: &mut Report) {
    for pod in &workload.pods {
        for container in &pod.containers {
            check_names(workload, container, report);
            check_pairs(container, report);
        }
        check_fit(workload, pod, report);
    }
}

fn section<'a>(container: &Container<'a>, name: &str) -> &'a [(String, Node)] {
    container.node.get("resources").and_then(|resources| resources.get(name)).map_or(&[], Node::entries)
}

fn check_names(workload: &Workload, container: &Container, report: &mut Report) {
    let cards = workload.site.cards.resource.as_str();
    let limits = section(container, "limits");
    for (name, node) in limits.iter().chain(section(container, "requests")) {
        let page_size = name.strip_prefix("hugepages-").and_then(parse_quantity);
        if name == cards
            || STANDARD.contains(&name.as_str())
            || page_size.is_some_and(|size| (size as u64).is_power_of_two())
        {
            continue;
        }
        if [GAUDI, "habana.ai/goya", "nvidia.com/gpu", "amd.com/gpu"].contains(&name.as_str()) {
            let message = format!(
                "the cards of {} are `{cards}`, so a Pod that requests `{name}` may stay Pending",
                workload.site.name
            );
            let line = container.resource(name).unwrap_or(node).line;
            let fix = format!("request `{cards}`, or choose the right site profile with --site");
            report.add(FOREIGN, line, message, fix);
            continue;
        }
        let meant = nearest(name, STANDARD.into_iter().chain([cards]));
        // Any vendor can add a resource, under its own domain.
        if !name.contains('/') || meant == Some(GAUDI) {
            let fix = match meant {
                Some(meant) => format!("write `{meant}`"),
                None => format!("the resources are cpu, memory, hugepages-2Mi and {cards}"),
            };
            report.add(UNKNOWN, node.line, format!("there is no resource `{name}`"), fix);
        }
    }
}

fn check_pairs(container: &Container, report: &mut Report) {
    let limits: std::collections::HashMap<_, _> =
        section(container, "limits").iter().map(|(name, node)| (name, node)).collect();
    let exact = |name: &str| name.contains('/') || name.starts_with("hugepages-");
    for (name, request) in section(container, "requests") {
        let Some(wanted) = parse_quantity(request.text()) else { continue };
        let problem = match limits.get(name).map(|limit| (limit.text(), parse_quantity(limit.text()))) {
            None if exact(name) => "needs a limit as well".to_owned(),
            Some((limit, Some(most))) if wanted > most => format!("exceeds its limit of {limit}"),
            Some((limit, Some(most))) if wanted < most && exact(name) => {
                format!("must equal its limit of {limit}")
            }
            _ => continue,
        };
        let message = format!("the request `{name}: {}` {problem}", request.text());
        report.add(REQUEST, request.line, message, "set the same amount under `requests` and `limits`");
    }
    for (name, limit) in section(container, "limits") {
        let (text, amount) = (limit.text(), parse_quantity(limit.text()).unwrap_or(0.0));
        if name.contains('/') && amount.fract() != 0.0 {
            let fix = "request a whole number of cards";
            report.add(REQUEST, limit.line, format!("`{name}: {text}` is not a whole number"), fix);
        } else if name == "hugepages-2Mi" && amount % TWO_MIB != 0.0 {
            let fix = format!("write {}Mi", (amount / TWO_MIB).ceil() * 2.0);
            report.add(REQUEST, limit.line, format!("{text} is not a whole number of 2 MiB pages"), fix);
        } else if name.starts_with("hugepages-")
            && container.resource("cpu").or(container.resource("memory")).is_none()
        {
            let message = "huge pages can be requested only together with `cpu` or `memory`";
            report.add(REQUEST, limit.line, message, "add a `memory` limit");
        }
    }
}

fn check_fit(workload: &Workload, pod: &Pod, report: &mut Report) {
    let site = workload.site;
    let running = || pod.containers.iter().filter(|container| !container.init);
    let line_of = |name: &str| running().find_map(|container| container.resource(name)).map(|node| node.line);
    let cards_line = line_of(&site.cards.resource).filter(|_| pod.cards > 0);
    // The profile describes the nodes that have its cards, and may describe those that have none.
    let has_devices = running().flat_map(|it| section(it, "limits")).any(|(name, _)| name.contains('/'));
    let plain_nodes = site.cpu_nodes.as_ref().filter(|_| !has_devices);
    if cards_line.is_none() && plain_nodes.is_none() {
        return;
    }
    let Some(largest) = site.nodes.values().max_by_key(|node| (node.cards, node.cpus, node.memory)) else {
        return;
    };
    let per_node = largest.cards;
    let pages = largest.huge_pages.unwrap_or(Bytes(0));
    let cpus = plain_nodes.map_or(largest.cpus, |nodes| nodes.cpus.max(largest.cpus));
    let memory = plain_nodes.map_or(largest.memory, |nodes| nodes.memory.max(largest.memory));
    let sizes = [
        // The profile leaves the node's own CPUs and its huge pages out, and a Pod may be able to get them.
        ("cpu", cpus.millis as f64 / 1000.0 + 2.0, cpus.to_string()),
        ("memory", (memory.0 + pages.0) as f64, memory.to_string()),
        ("hugepages-2Mi", (memory.0 + pages.0) as f64, pages.to_string()),
    ];
    for (name, most, advised) in sizes {
        if running().filter_map(|container| container.amount(name)).sum::<f64>() > most {
            let message =
                format!("no node of {} has this much `{name}`, so the Pod would stay Pending", site.name);
            let fix = format!("request at most {advised}");
            report.add(TOO_LARGE, line_of(name).unwrap_or(pod.spec.line), message, fix);
        }
    }
    let Some(cards_line) = cards_line else { return };
    let smallest = site.nodes.values().map(|node| node.cards).min().unwrap_or(per_node);
    let shares: Vec<String> = site.cards.shares.iter().map(u32::to_string).collect();
    if pod.cards > per_node {
        let message =
            format!("one Pod requests {} cards, but a node of {} has {per_node}", pod.cards, site.name);
        let fix = format!(
            "use an MPIJob with {per_node} cards on each worker; `hpurun manifest --cards N` generates one"
        );
        report.add(TOO_LARGE, cards_line, message, fix);
    } else if pod.has_gaudi && pod.replicas > 1 && pod.cards < smallest {
        let message = format!(
            "each worker uses {} of a node's {per_node} cards, but multi-node training needs whole nodes",
            pod.cards
        );
        report.add(SHARE, cards_line, message, format!("give each worker {per_node} cards, or use one Pod"));
    } else if pod.cards < smallest && !shares.is_empty() && !site.cards.shares.contains(&pod.cards) {
        let message = format!("{} does not support {} cards in one Pod", site.name, pod.cards);
        report.add(SHARE, cards_line, message, format!("request one of {}", shares.join(", ")));
    }
}
