//! A side's code, as its engine reports it.

pub use hpurun_core::engine::{Code, Excerpt, TOPICS, Variable};
use hpurun_node::Environment;

use super::Target;

/// The code of the installed engine.
pub fn of(target: Target) -> Code {
    hpurun_launch::engine::code(target.engine, target.device, None, &Environment::current())
}
