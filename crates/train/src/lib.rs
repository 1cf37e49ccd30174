//! The one training loop, written against an [`Engine`] that does the arithmetic and a [`Group`] of ranks.

mod batch;
mod checkpoint;
mod clock;
mod engine;
mod group;
mod hyperparameters;
pub mod model;
mod random;
pub mod schedule;
mod state;
mod trainer;

pub use batch::Batch;
pub use engine::{Engine, EngineInfo, TorchFile};
pub use group::{Alone, Group};
pub use state::{State, Tensor};
pub use trainer::{Requests, SAVED_MODEL_FILE, Session};
