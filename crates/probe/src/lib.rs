//! The probe as hpurun sees it: a folder for `PYTHONPATH`, messages, stacks, and the files that it has kept.
//!
//! The probe itself is in `python/probe`, which this crate embeds.

mod install;
pub mod kept;
mod message;
mod stack;

pub use install::{Settings, unpack};
pub use message::{Logged, Message};
pub use stack::Stack;
