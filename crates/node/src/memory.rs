//! Memory, shared memory and huge pages.

use crate::{Root, cgroup};

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// The container's limit in bytes.
    pub limit: Option<u64>,
    /// The host's memory in bytes.
    pub host: Option<u64>,
    /// The size of `/dev/shm` in bytes.
    pub shared: Option<u64>,
    /// 2 MiB pages.
    pub huge_pages: HugePages,
}

/// The host can have free huge pages while the Pod may touch none, so both sides are kept.
#[derive(Clone, Debug, Default)]
pub struct HugePages {
    /// The container's limit in bytes. A Pod that requests none gets 0.
    pub limit: Option<u64>,
    /// The host's pool in bytes.
    pub host_total: Option<u64>,
    pub host_free: Option<u64>,
}

impl Memory {
    pub(crate) fn probe(root: &Root) -> Self {
        let meminfo = |key| root.field::<u64>("proc/meminfo", key);
        let pages = |key| Some(meminfo(key)?.saturating_mul(meminfo("Hugepagesize:")?).saturating_mul(1024));
        let host = meminfo("MemTotal:").map(|kib| kib.saturating_mul(1024));
        Self {
            limit: cgroup::byte_limit(root, "memory", ["memory.max", "memory.limit_in_bytes"]),
            host,
            shared: shared_memory(root, host),
            huge_pages: HugePages {
                limit: cgroup::byte_limit(root, "hugetlb", ["hugetlb.2MB.max", "hugetlb.2MB.limit_in_bytes"]),
                host_total: pages("HugePages_Total:"),
                host_free: pages("HugePages_Free:"),
            },
        }
    }
}

/// From the mount table, which a recorded tree can hold. A tmpfs with no size has half the memory.
fn shared_memory(root: &Root, host: Option<u64>) -> Option<u64> {
    let mounts = root.text("proc/self/mounts")?;
    let mount = mounts.lines().rfind(|line| line.split(' ').nth(1) == Some("/dev/shm"))?;
    match mount.split([' ', ',']).find_map(|option| option.strip_prefix("size=")?.strip_suffix('k')) {
        Some(kib) => Some(kib.parse::<u64>().ok()?.saturating_mul(1024)),
        None => Some(host? / 2),
    }
}

/// How many processes of this control group the kernel has killed for memory.
pub fn oom_kills(root: &Root) -> Option<u64> {
    cgroup::folders(root, "memory").iter().find_map(|folder| {
        ["memory.events", "memory.oom_control"]
            .iter()
            .find_map(|file| root.field(folder.join(file), "oom_kill"))
    })
}
