//! Every Gaudi fact that depends on the software release or the card generation.
//!
//! Sources: the support matrix, release notes and runtime flags at <https://docs.habana.ai>, and the
//! Dockerfiles of <https://github.com/HabanaAI/Setup_and_Install>.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use hpurun_core::Mode;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Generation {
    /// First-generation Gaudi (HL-205, 32 GB)
    #[value(alias = "1", alias = "gaudi1")]
    Gaudi = 1,
    /// Gaudi2 (HL-225, 96 GB)
    #[value(alias = "2")]
    Gaudi2 = 2,
    /// Gaudi3 (HL-325L, 128 GB)
    #[value(alias = "3")]
    Gaudi3 = 3,
}

impl Generation {
    /// From its name in flags and site profiles.
    pub fn named(name: &str) -> Option<Self> {
        Self::from_str(name, true).ok()
    }

    /// Its name in flags and site profiles.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gaudi => "gaudi",
            Self::Gaudi2 => "gaudi2",
            Self::Gaudi3 => "gaudi3",
        }
    }

    pub fn memory_bytes(self) -> u64 {
        [32, 96, 128][self as usize - 1] << 30
    }

    /// From sysfs's `device_type`, which has variants such as "GAUDI2C" and "GAUDI SEC".
    pub fn of_device_type(device_type: &str) -> Option<Self> {
        match device_type.strip_prefix("GAUDI")?.chars().next() {
            None | Some(' ') => Some(Self::Gaudi),
            Some('2') => Some(Self::Gaudi2),
            Some('3') => Some(Self::Gaudi3),
            Some(_) => None,
        }
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Gaudi => "first-generation Gaudi",
            Self::Gaudi2 => "Gaudi2",
            Self::Gaudi3 => "Gaudi3",
        })
    }
}

/// A release of the Gaudi software, without its patch level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Release(pub u32, pub u32);

/// In Intel's servers of every generation.
pub const CARDS_PER_NODE: u32 = 8;
/// The first release whose default mode is eager.
pub const EAGER_BY_DEFAULT: Release = Release(1, 21);
/// The last release that lists first-generation cards.
pub const LAST_FOR_FIRST_GENERATION: Release = Release(1, 21);
/// The first release in which `import torch` can load the bridge, and with it the GPU Migration Toolkit.
pub const FIRST_WITH_AUTOLOAD: Release = Release(1, 18);
/// The first release whose images have no SSH host keys.
pub const FIRST_WITHOUT_HOST_KEYS: Release = Release(1, 18);
/// The first release that lets image and driver be one release apart, from Gaudi2 on.
pub const FIRST_WITH_DRIVER_TOLERANCE: Release = Release(1, 17);
/// The huge-page limit in Intel's and Voyager's published Pods. The true minimum is unknown.
pub const PUBLISHED_HUGE_PAGES_MIB: u64 = 95_000;
/// A huge-page limit with which eight ranks aborted on Voyager.
pub const TOO_FEW_HUGE_PAGES_MIB: u64 = 12_000;
/// The most memory that hl-smi shows in use on an idle card of any generation.
pub const IDLE_CARD_MIB: u64 = 768;

/// What a release's PyTorch image holds.
#[derive(Clone, Copy, Debug)]
pub struct ReleaseFacts {
    pub release: Release,
    /// The patch level that the image name uses.
    pub version: &'static str,
    pub torch: &'static str,
    /// The major version of its Open MPI.
    pub open_mpi: u32,
}

const fn row(minor: u32, version: &'static str, torch: &'static str, open_mpi: u32) -> ReleaseFacts {
    ReleaseFacts { release: Release(1, minor), version, torch, open_mpi }
}

/// The releases that hpurun knows, oldest first.
pub const RELEASES: [ReleaseFacts; 10] = [
    row(15, "1.15.1", "2.2.0", 4),
    row(16, "1.16.2", "2.2.2", 4),
    row(17, "1.17.1", "2.3.1", 4),
    row(18, "1.18.0", "2.4.0", 4),
    row(19, "1.19.2", "2.5.1", 4),
    row(20, "1.20.0", "2.6.0", 4),
    row(21, "1.21.4", "2.6.0", 4),
    row(22, "1.22.0", "2.7.1", 4),
    row(23, "1.23.0", "2.9.0", 5),
    row(24, "1.24.0", "2.10.0", 5),
];

impl ReleaseFacts {
    /// Intel's Ubuntu 22.04 image of this release.
    pub fn image(&self) -> String {
        let Self { version, torch, .. } = self;
        format!(
            "vault.habana.ai/gaudi-docker/{version}/ubuntu22.04/habanalabs/pytorch-installer-{torch}:latest"
        )
    }
}

impl Release {
    /// From the name of Intel's image, or of one that is tagged after it.
    pub fn of_image(image: &str) -> Option<Self> {
        let (_, version) = (image.split_once("gaudi-docker/"))
            .or(image.rsplit_once("gaudi-"))
            .or(image.rsplit_once("gaudi"))?;
        version.split('/').next()?.parse().ok().filter(|release: &Self| release.0 == 1)
    }

    pub fn facts(self) -> Option<&'static ReleaseFacts> {
        RELEASES.iter().find(|facts| facts.release == self)
    }
}

impl FromStr for Release {
    type Err = String;

    /// Reads the start of "1.21", "1.21.4.3" or "1.21.4-3baabaa".
    fn from_str(text: &str) -> Result<Self, String> {
        let mut numbers = text.split(['.', '-', '+']).map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self(major, minor)),
            _ => Err(format!("{text:?} is not a release such as 1.21")),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

/// What `--mode auto` picks, and why.
pub fn automatic_mode(generation: Option<Generation>, release: Option<Release>) -> (Mode, String) {
    match (generation, release) {
        (Some(Generation::Gaudi), _) => (Mode::Lazy, "first-generation cards are used in lazy mode".into()),
        (_, Some(release)) if release < EAGER_BY_DEFAULT => {
            (Mode::Lazy, format!("lazy is the default of release {release}"))
        }
        _ => (Mode::Eager, format!("eager is the default from release {EAGER_BY_DEFAULT} on")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_types_are_matched_by_prefix() {
        let of = Generation::of_device_type;
        assert_eq!([of("GAUDI"), of("GAUDI SEC"), of("GAUDI HL2000M")], [Some(Generation::Gaudi); 3]);
        assert_eq!([of("GAUDI2"), of("GAUDI2C")], [Some(Generation::Gaudi2); 2]);
        assert_eq!(of("GAUDI3 HL-338"), Some(Generation::Gaudi3));
        assert_eq!([of("GOYA"), of("GAUDI4"), of("")], [None; 3]);
    }

    #[test]
    fn releases_compare_as_numbers() {
        let read = |text: &str| text.parse::<Release>();
        assert!(read("1.4.1-abc").unwrap() < read("1.10").unwrap());
        assert_eq!(read("1.21.4.3"), Ok(Release(1, 21)));
        assert!(read("latest").is_err());
    }

    #[test]
    fn auto_is_lazy_on_old_cards_and_old_releases() {
        let mode = |generation, minor| automatic_mode(Some(generation), Some(Release(1, minor))).0;
        assert_eq!(mode(Generation::Gaudi, 21), Mode::Lazy);
        assert_eq!(mode(Generation::Gaudi2, 20), Mode::Lazy);
        assert_eq!(mode(Generation::Gaudi2, 21), Mode::Eager);
    }
}
