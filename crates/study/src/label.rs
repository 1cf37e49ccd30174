use std::collections::BTreeSet;
use std::fmt;

use hpurun_core::Device;
use hpurun_core::record::RunRecord;
use serde::{Deserialize, Serialize};

/// Why a speed is not that of real cards. It goes wherever the speed goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Label {
    /// The device was the emulator.
    Emulated,
    /// The device was the CPU.
    Cpu,
    /// Some rank had less than one CPU.
    SharedCores,
    /// The runs of a study were not all on one kind of device.
    MixedHardware,
    /// The runs of a study were not all of one version of the script.
    ChangedScript,
}

impl Label {
    /// Those that apply to a run.
    pub fn of(record: &RunRecord) -> Vec<Self> {
        let tests = [
            (Self::Emulated, record.emulated),
            (Self::Cpu, record.device == Some(Device::Cpu)),
            (Self::SharedCores, record.ranks.iter().any(|rank| rank.cpus_available < 1.0)),
        ];
        tests.into_iter().filter_map(|(label, applies)| applies.then_some(label)).collect()
    }

    /// Each of them once, in order.
    pub fn distinct<'a>(labels: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        labels.into_iter().copied().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// A sentence for the reader.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Emulated => "The HPU was EMULATED on the CPU, so no speed here is a Gaudi's.",
            Self::Cpu => "This ran on a CPU, and does not predict the speed of cards.",
            Self::SharedCores => "Ranks shared too few cores, so their speed is limited by the CPUs.",
            Self::MixedHardware => {
                "The runs were on different hardware, so their speed-ups do not show scaling. Run all sizes in \
                 one job, or choose the cards with --generation."
            }
            Self::ChangedScript => {
                "The script changed between the runs, so their speed-ups do not show scaling. Start a new study \
                 with another --out."
            }
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Emulated => "emulated",
            Self::Cpu => "cpu",
            Self::SharedCores => "shared-cores",
            Self::MixedHardware => "mixed-hardware",
            Self::ChangedScript => "changed-script",
        })
    }
}
