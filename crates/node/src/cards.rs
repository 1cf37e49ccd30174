//! Gaudi cards, from sysfs and the device files.

use std::path::PathBuf;

use nix::unistd::{AccessFlags, access};

use crate::Root;
use crate::gaudi::Generation;

const HABANA_PCI_VENDOR: &str = "0x1da3";

/// The sysfs class, the folder of device files and the name's prefix, for current and older drivers.
const LAYOUTS: [(&str, &str, &str); 2] =
    [("sys/class/accel", "dev/accel", "accel"), ("sys/class/habanalabs", "dev", "hl")];

/// A card that the container was given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    /// Its device file, such as `/dev/accel/accel5`. The number is not the module ID.
    pub device_file: PathBuf,
    pub accessible: bool,
    /// Its physical slot. Drivers from before November 2023 do not say.
    pub module_id: Option<u32>,
    /// What the driver calls it, such as "GAUDI2".
    pub device_type: Option<String>,
    /// `None` for a Goya, or a type that is not known.
    pub generation: Option<Generation>,
    /// "Operational", or what is wrong.
    pub status: Option<String>,
    pub driver: Option<String>,
    pub numa_node: Option<u32>,
}

/// The container's cards, and the number on the host.
pub(crate) fn probe(root: &Root) -> (Vec<Card>, usize) {
    let mut cards = Vec::new();
    let mut host_cards = 0;
    for (class, devices, prefix) in LAYOUTS {
        for index in root.numbered(class, prefix) {
            let name = format!("{prefix}{index}");
            // Older drivers keep their own files one level above the PCI device's.
            let read = |file: &str| {
                (root.text(format!("{class}/{name}/device/{file}")))
                    .or_else(|| root.text(format!("{class}/{name}/{file}")))
            };
            // Other vendors' accelerators are in /dev/accel too.
            if read("vendor").is_some_and(|vendor| vendor != HABANA_PCI_VENDOR) {
                continue;
            }
            host_cards += 1;
            let device_file = root.join(devices).join(&name);
            if device_file.exists() {
                let device_type = read("device_type");
                cards.push(Card {
                    device_file: PathBuf::from(format!("/{devices}/{name}")),
                    accessible: access(&device_file, AccessFlags::R_OK | AccessFlags::W_OK).is_ok(),
                    module_id: read("module_id").and_then(|id| id.parse().ok()),
                    generation: device_type.as_deref().and_then(Generation::of_device_type),
                    device_type,
                    status: read("status"),
                    driver: read("driver_ver"),
                    numa_node: read("numa_node").and_then(|node| node.parse().ok()),
                });
            }
        }
        if host_cards > 0 {
            break;
        }
    }
    cards.sort_by_key(|card| card.module_id);
    (cards, host_cards)
}
