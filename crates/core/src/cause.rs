//! Why a run failed, as one word for programs to match. docs/reference/run-folder.md lists them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Exception,
    /// A rank exited with a code other than 0, and showed no exception.
    ExitCode,
    Signal,
    /// On the host or on the card.
    OutOfMemory,
    SharedMemory,
    HugePages,
    NoCard,
    CardBusy,
    CardFault,
    /// A rehearsal trained on the CPU.
    CardUnused,
    NoBridge,
    WrongMode,
    Stalled,
    /// A rank vanished, or its connection broke.
    LostRank,
    MpiAbort,
    /// hpurun or mpirun could not start or serve the ranks.
    Launch,
    Usage,
    /// This and the next four end a cluster job, and not one run.
    Deadline,
    /// The cluster took a worker away.
    Evicted,
    /// A worker crashed or vanished, and did not come back.
    WorkerLost,
    /// Some workers held cards, and the others did not come.
    WorkersMissing,
    /// A worker held cards, and no launcher came.
    LauncherMissing,
    /// The record is from before causes were recorded, or has a cause that was added later.
    #[default]
    #[serde(other)]
    Unknown,
}

impl std::fmt::Display for Cause {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}
