//! Jobs as Kubernetes objects. A [`Manifest`] is made from a job and a site, and kubectl submits and watches it.

mod kubectl;
mod layout;
mod manifest;
mod names;
mod pod;
pub mod status;
pub mod submit;
mod yaml;

pub use kubectl::Kubectl;
pub use layout::{Kind, Layout};
pub use manifest::Manifest;
