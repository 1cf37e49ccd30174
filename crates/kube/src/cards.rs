//! The cluster's cards, by generation.

use std::collections::BTreeMap;

use hpurun_core::Result;
use hpurun_job::{Site, parse_quantity};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde::Serialize;

use crate::Kubectl;
use crate::quota::{self, CardQuota};

#[derive(Debug, PartialEq, Serialize)]
pub struct Cards {
    /// `None` if the user may not list nodes.
    pub generations: Option<Vec<Generation>>,
    /// `None` if the user may not list quotas.
    pub quotas: Option<Vec<CardQuota>>,
}

/// What is used or free is `None` if the user may not list other users' Pods.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Generation {
    /// As the site profile names it.
    pub generation: String,
    /// Whether that was told from the nodes' memory, since the profile has no label for it.
    pub inferred: bool,
    pub nodes: u32,
    pub cards: u32,
    /// On nodes that are down, cordoned or tainted.
    pub unavailable: u32,
    pub used: Option<u32>,
    pub free: Option<u32>,
    /// A job of several nodes needs these.
    pub free_nodes: Option<u32>,
}

impl Cards {
    pub fn ask(kubectl: &Kubectl, site: &Site) -> Result<Self> {
        let quotas = quota::of_cards(kubectl, &site.cards.resource)?;
        let Some(nodes) = kubectl.list_if_allowed("nodes", &[])? else {
            return Ok(Self { generations: None, quotas });
        };
        let unfinished = "--field-selector=status.phase!=Succeeded,status.phase!=Failed";
        let pods: Option<Vec<Pod>> = kubectl.list_if_allowed("pods", &["--all-namespaces", unfinished])?;
        Ok(Self { generations: Some(count(&nodes, pods.as_deref(), site)), quotas })
    }
}

pub fn count(nodes: &[Node], pods: Option<&[Pod]>, site: &Site) -> Vec<Generation> {
    let mut used_on = BTreeMap::<&str, u32>::new();
    for spec in pods.into_iter().flatten().filter_map(|pod| pod.spec.as_ref()) {
        *used_on.entry(spec.node_name.as_deref().unwrap_or_default()).or_default() +=
            crate::cards_of(Some(spec));
    }
    let mut generations = BTreeMap::<String, Generation>::new();
    for node in nodes {
        let [cards, usable] = [true, false].map(|all| amount(node, &site.cards.resource, all) as u32);
        if cards == 0 {
            continue;
        }
        let (name, inferred) = generation_of(node, site);
        let sum = generations
            .entry(name.clone())
            .or_insert(Generation { generation: name, ..Generation::default() });
        let used =
            used_on.get(node.metadata.name.as_deref().unwrap_or_default()).map_or(0, |it| cards.min(*it));
        let free = if takes_jobs(node, site) { usable.saturating_sub(used) } else { 0 };
        sum.inferred |= inferred;
        (sum.nodes, sum.cards) = (sum.nodes + 1, sum.cards + cards);
        sum.unavailable += cards.saturating_sub(used + free);
        for (total, own) in
            [(&mut sum.used, used), (&mut sum.free, free), (&mut sum.free_nodes, (free == cards).into())]
        {
            *total = pods.map(|_| total.unwrap_or(0) + own);
        }
    }
    generations.into_values().collect()
}

/// A card that has failed counts in the node's capacity, but is not allocatable.
fn amount(node: &Node, resource: &str, with_failed: bool) -> f64 {
    let amounts =
        node.status.as_ref().and_then(|it| if with_failed { &it.capacity } else { &it.allocatable }.as_ref());
    amounts.and_then(|amounts| parse_quantity(&amounts.get(resource)?.0)).unwrap_or(0.0)
}

fn generation_of(node: &Node, site: &Site) -> (String, bool) {
    let has = |(key, value): (&String, &String)| {
        node.metadata.labels.as_ref().and_then(|it| it.get(key)) == Some(value)
    };
    let mut fitting: Vec<_> = site.nodes.iter().filter(|(_, kind)| kind.selector.iter().all(has)).collect();
    if fitting.iter().any(|(_, kind)| !kind.selector.is_empty()) {
        fitting.retain(|(_, kind)| !kind.selector.is_empty());
    }
    let distance = |memory: u64| (amount(node, "memory", false) / memory as f64).ln().abs();
    let nearest =
        fitting.iter().min_by(|(_, a), (_, b)| distance(a.memory.0).total_cmp(&distance(b.memory.0)));
    (nearest.map_or("other", |(name, _)| name).to_owned(), fitting.len() > 1)
}

fn takes_jobs(node: &Node, site: &Site) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        && node.spec.as_ref().is_none_or(|spec| spec.unschedulable != Some(true))
        // Kubernetes may give a Pod that asks for cards a toleration of their name.
        && taints.all(|it| it.effect == "PreferNoSchedule" || it.key == site.cards.resource || site.tolerations.contains(&it.key))
}
