//! What to run on a cluster, as its owner thinks of it. A [`Job`] says what to run, and a [`Site`] says what the
//! cluster is like.

mod job;
pub mod names;
mod quantity;
pub mod site;

pub use job::{Array, Job, Script, Secret, Task};
pub use names::{is_object_name, name_from};
pub use quantity::{Bytes, Cpus};
pub use site::Site;
