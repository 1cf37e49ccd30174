//! What a probe sends to its supervisor, one JSON object a line.

use hpurun_core::progress::{Profile, RankProgress};
use serde::{Deserialize, Serialize};

use crate::Stack;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Message {
    /// Comes before the first step. The answer is the number of steps that earlier processes of this rank have made,
    /// or a word if another process still reports for it.
    Hello {
        rank: Option<u32>,
        group_size: Option<u32>,
        stack: Stack,
    },
    Step {
        totals: RankProgress,
        is_on_card: bool,
        logged: Option<Logged>,
    },
    /// The first loss that was seen not to be finite.
    NotFinite {
        step: u64,
        stack: Stack,
    },
    /// The process waits. It ends if the answer is `exit`, and otherwise goes on.
    LastStep,
    Profile(Profile),
    /// A retry is about to replace a file. It `starts_over` if that is a checkpoint, and it has read none of an
    /// earlier attempt.
    Kept {
        file: String,
        copy: String,
        starts_over: bool,
    },
    /// The probe has turned itself off.
    Fault {
        message: String,
    },
}

/// What is known only at a logging step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Logged {
    pub loss: Option<f64>,
    pub learning_rate: Option<f64>,
    /// Since the training began.
    pub seconds: f64,
    /// Of those: in the loader, and before each step's backward pass. Ranks seldom wait for each other in either.
    pub own_seconds: [f64; 2],
}
