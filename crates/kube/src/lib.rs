//! Jobs as Kubernetes objects. A [`Job`] says what to run, a [`Site`] says what the cluster is like, and a
//! [`Manifest`] is made from the two.

mod job;
mod kubectl;
mod layout;
mod manifest;
mod names;
mod pod;
mod quantity;
pub mod site;
pub mod status;
pub mod submit;
mod yaml;

pub use job::{Array, Job, Script, Secret, Task};
pub use kubectl::Kubectl;
pub use layout::{Kind, Layout};
pub use manifest::Manifest;
pub use names::{is_object_name, name_from};
pub use quantity::{Bytes, Cpus};
pub use site::Site;
