//! Planning a run, starting its ranks and supervising them.
//!
//! The hpurun that the user started is the *head*: it owns the terminal and the run folder. It starts one
//! *supervisor* a rank, through mpirun if there are several, and each supervisor runs the engine or the
//! user's script as its child. Output, signals and exit statuses go over a connection between the two and
//! never through mpirun. Either side cleans up when the other vanishes.

mod children;
mod diagnosis;
pub mod engine;
mod entrypoint;
mod folder;
mod head;
mod job;
mod launcher;
mod mpijob;
mod mpirun;
mod plan;
mod process;
mod rank;
mod script;
mod session;
mod signals;
mod supervisor;
mod wire;
mod worker;

pub use crate::mpijob::operators_hostfile;
pub use crate::mpirun::Mpirun;
pub use children::Children;
pub use entrypoint::{is_first_process, run_as_first_process};
pub use folder::{DEFAULT_PARENT, StudyFolder, check_resume, new_folders};
pub use head::{Observer, Outcome, launch};
pub use job::{Emulation, Job, ScriptOptions, Work};
pub use plan::{Placement, Plan};
pub use rank::{RankPlan, Variable, choose_device};
pub use session::serve_session;
pub use signals::Signals;
pub use supervisor::supervise;
pub use wire::Stream;
pub use worker::serve_as_worker;
