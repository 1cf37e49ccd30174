//! What the node and the container offer, and whether that is enough to train. Files are read under a replaceable root, and nothing is changed.

mod cards;
mod cgroup;
pub mod command;
mod cpus;
mod environment;
pub mod gaudi;
pub mod hl_smi;
mod memory;
pub mod python;
mod root;
pub mod verdicts;

use std::net::IpAddr;
use std::path::Path;

use nix::unistd::{AccessFlags, access};

pub use cards::Card;
pub use cpus::{Core, Cpus, format_cpu_list};
pub use environment::Environment;
pub use memory::{HugePages, MIB, Memory, oom_kills};
pub use root::Root;

/// The facts that planning a rank and checking a node start from.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// The host name, which in Kubernetes is the Pod's.
    pub name: String,
    /// The Gaudi cards whose device files the container has, by module ID.
    pub cards: Vec<Card>,
    /// How many Gaudi cards sysfs shows, which is all of the host's.
    pub host_cards: usize,
    /// How many NVIDIA GPUs have device files in the container.
    pub gpus: usize,
    pub cpus: Cpus,
    pub memory: Memory,
}

impl Node {
    /// Reads a few dozen small files, and runs nothing.
    pub fn probe(root: &Root) -> Self {
        let (cards, host_cards) = cards::probe(root);
        Self {
            name: host_name(),
            cards,
            host_cards,
            gpus: root.numbered("dev", "nvidia").len(),
            cpus: Cpus::probe(root),
            memory: Memory::probe(root),
        }
    }

    pub fn generation(&self) -> Option<gaudi::Generation> {
        self.cards.iter().find_map(|card| card.generation)
    }

    /// The version of the host's Gaudi driver, such as "1.21.4-3baabaa".
    pub fn driver(&self) -> Option<&str> {
        self.cards.iter().find_map(|card| card.driver.as_deref())
    }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The name of the network interface that has this address, such as "eth0".
pub fn interface_with(address: IpAddr) -> Option<String> {
    let found = nix::ifaddrs::getifaddrs().ok()?.find(|interface| {
        let Some(own) = interface.address else { return false };
        let own =
            own.as_sockaddr_in().map(|it| it.ip().into()).or(own.as_sockaddr_in6().map(|it| it.ip().into()));
        own == Some(address)
    });
    found.map(|interface| interface.interface_name)
}

/// Whether files can be made in a folder, which need not exist yet.
pub fn is_writable(folder: &Path) -> bool {
    let folder = std::path::absolute(folder).unwrap_or_default();
    (folder.ancestors().find(|path| path.exists()))
        .is_some_and(|path| path.is_dir() && access(path, AccessFlags::W_OK | AccessFlags::X_OK).is_ok())
}
