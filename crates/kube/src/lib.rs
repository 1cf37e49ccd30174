//! Jobs as Kubernetes objects. A [`Manifest`] is made from a job and a site, and kubectl submits and watches it.

pub mod cards;
mod kubectl;
mod layout;
mod manifest;
mod names;
mod pod;
mod pod_log;
mod pod_variables;
pub mod quota;
pub mod status;
pub mod submit;
mod yaml;

pub use kubectl::Kubectl;
pub use layout::{Kind, Layout};
pub use manifest::Manifest;
pub use pod_log::PodLog;

fn is_card(resource: &str) -> bool {
    resource.starts_with("habana.ai/") || resource.ends_with("/gpu")
}

fn cards_of(spec: Option<&k8s_openapi::api::core::v1::PodSpec>) -> u32 {
    let containers = spec.into_iter().flat_map(|spec| &spec.containers);
    let limits = containers.filter_map(|container| container.resources.as_ref()?.limits.as_ref()).flatten();
    let counts = limits.filter(|(name, _)| is_card(name)).filter_map(|(_, count)| count.0.parse().ok());
    counts.fold(0, u32::saturating_add)
}
