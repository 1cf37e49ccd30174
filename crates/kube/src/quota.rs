//! The namespace's resource quotas, and whether they can ever hold a job.

use hpurun_core::{Error, Result};
use hpurun_job::parse_quantity;
use k8s_openapi::api::core::v1::{ResourceQuota, ScopedResourceSelectorRequirement};
use serde::Serialize;
use serde_json::Value;

use crate::{Kind, Kubectl, Manifest};

const RESOURCE: &str = "resourcequota";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct CardQuota {
    /// Of the ResourceQuota.
    pub name: String,
    pub limit: u64,
    pub used: u64,
}

/// `None` if the user may not list quotas.
pub fn of_cards(kubectl: &Kubectl, resource: &str) -> Result<Option<Vec<CardQuota>>> {
    let key = format!("requests.{resource}");
    let of_cards = |quota: ResourceQuota| {
        let limit = parse_quantity(&quota.spec.as_ref()?.hard.as_ref()?.get(&key)?.0)? as u64;
        Some(CardQuota { used: used(&quota, &key) as u64, name: quota.metadata.name?, limit })
    };
    Ok(kubectl
        .list_if_allowed(RESOURCE, &[])?
        .map(|quotas| quotas.into_iter().filter_map(of_cards).collect()))
}

/// Refuses a job that is larger than a quota, and warns of one that must wait for other jobs.
pub fn check(kubectl: &Kubectl, manifest: &Manifest) -> Result<()> {
    let quotas = kubectl.list_if_allowed(RESOURCE, &[])?.unwrap_or_default();
    if let Some(short) = shortage(&quotas, manifest)? {
        let fix = (manifest.layout.kind == Kind::MpiJob).then_some(
            "submit it when your other jobs have ended: a worker that starts alone gives up after wait_for_workers",
        );
        tracing::warn!(fix, "the job will stay pending until your resource quota allows it: {short}");
    }
    Ok(())
}

/// What other jobs have left too little of.
pub fn shortage(quotas: &[ResourceQuota], manifest: &Manifest) -> Result<Option<String>> {
    let mut short = None;
    for quota in quotas {
        let name = quota.metadata.name.as_deref().unwrap_or_default();
        let pods: Vec<_> = manifest.pods().into_iter().filter(|(pod, _)| applies(quota, pod)).collect();
        for (key, hard) in quota.spec.iter().flat_map(|spec| spec.hard.iter().flatten()) {
            let need: f64 = pods.iter().map(|(pod, count)| amount(pod, key) * f64::from(*count)).sum();
            // Sums of thousandths are not exact.
            let limit = parse_quantity(&hard.0).unwrap_or(f64::MAX) + 1e-6;
            if need > limit {
                return Err(beyond(name, key, &shown(need), &hard.0));
            }
            if need > 0.0 && need + used(quota, key) > limit {
                let used = shown(used(quota, key));
                short =
                    Some(format!("it needs {} of {key}, and {used} of {} are in use", shown(need), hard.0));
            }
        }
    }
    Ok(short)
}

pub(crate) fn beyond(quota: &str, key: &str, need: &str, limit: &str) -> Error {
    let flag = [("memory", "--memory"), ("cpu", "--cpus")].into_iter().find(|(word, _)| key.contains(word));
    Error::usage(format!(
        "the job could never start: it needs {need} of {key}, and the quota {quota} allows {limit}"
    ))
    .fix(format!("lower {}, or ask the administrators for more", flag.map_or("--cards", |(_, flag)| flag)))
}

/// The quota's name, its key for cards and its limit, from the message with which it refused a Pod.
pub(crate) fn card_limit(refusal: &str) -> Option<(&str, &str, u32)> {
    let (name, rest) = refusal.split_once("exceeded quota: ")?.1.split_once(',')?;
    let limits = rest.split_once("limited: ")?.1.split([',', ' ', '\n']);
    let (key, limit) = limits
        .filter_map(|limit| limit.split_once('='))
        .find(|(key, _)| crate::is_card(key.trim_start_matches("requests.")))?;
    Some((name, key, limit.parse().ok()?))
}

fn used(quota: &ResourceQuota, key: &str) -> f64 {
    let used = quota.status.as_ref().and_then(|status| status.used.as_ref()?.get(key));
    used.and_then(|used| parse_quantity(&used.0)).unwrap_or(0.0)
}

/// hpurun's Pods have one container, whose requests are its limits.
fn amount(pod: &Value, key: &str) -> f64 {
    if ["pods", "count/pods"].contains(&key) {
        return 1.0;
    }
    let resource = key.trim_start_matches("requests.");
    // Kubernetes ignores a quota on the limits of cards and huge pages.
    let resource = ["cpu", "memory"].into_iter().find(|it| key == format!("limits.{it}")).unwrap_or(resource);
    pod["containers"][0]["resources"]["limits"][resource].as_str().and_then(parse_quantity).unwrap_or(0.0)
}

fn shown(amount: f64) -> String {
    if amount >= 1e6 {
        hpurun_core::units::bytes(amount as u64)
    } else {
        format!("{}", (amount * 1e3).round() / 1e3)
    }
}

fn applies(quota: &ResourceQuota, pod: &Value) -> bool {
    let Some(spec) = &quota.spec else { return false };
    let plain = spec.scopes.iter().flatten().map(|scope| ScopedResourceSelectorRequirement {
        scope_name: scope.clone(),
        operator: "Exists".into(),
        values: None,
    });
    let selected = spec.scope_selector.iter().flat_map(|it| it.match_expressions.iter().flatten()).cloned();
    let (ends, class) = (!pod["activeDeadlineSeconds"].is_null(), pod["priorityClassName"].as_str());
    plain.chain(selected).all(|scope| {
        let is_listed = scope.values.iter().flatten().any(|value| Some(value.as_str()) == class);
        match (scope.scope_name.as_str(), scope.operator.as_str()) {
            ("Terminating", _) => ends,
            ("NotTerminating", _) => !ends,
            ("NotBestEffort", _) => true,
            ("PriorityClass", "In") => is_listed,
            ("PriorityClass", "NotIn") => !is_listed,
            ("PriorityClass", operator) => class.is_some() == (operator == "Exists"),
            _ => false,
        }
    })
}
