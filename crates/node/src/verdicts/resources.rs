//! The container's limits and folders.

use std::path::Path;

use crate::gaudi::{PUBLISHED_HUGE_PAGES_MIB, TOO_FEW_HUGE_PAGES_MIB};
use crate::{MIB, Node, is_writable};
use hpurun_core::counted;

use super::{Line, Rule};

const GIB: u64 = 1024 * MIB;
/// A few batches of images in flight from DataLoader workers.
const ENOUGH_SHARED_MEMORY: u64 = GIB;
/// PyTorch alone takes a good part of this.
const MIN_MEMORY_PER_RANK: u64 = GIB;

fn size(bytes: u64) -> String {
    if bytes < 2 * GIB {
        format!("{} MiB", bytes / MIB)
    } else {
        format!("{:.0} GiB", bytes as f64 / GIB as f64)
    }
}

/// Judges by the container's own limit, whatever the host has free. Only Gaudi cards need huge pages.
pub fn huge_pages(node: &Node, needed: bool) -> Line {
    let rule = Rule("huge-pages");
    let pages = &node.memory.huge_pages;
    let request =
        format!("put `hugepages-2Mi: {PUBLISHED_HUGE_PAGES_MIB}Mi` under the container's resources.limits");
    let host =
        pages.host_free.map_or(String::new(), |free| format!("; the host has {} MiB free", free / MIB));
    match (pages.limit.map(|bytes| bytes / MIB), pages.host_total) {
        (Some(limit), _) if !needed => rule.pass(format!("this Pod's limit is {limit} MiB, and only cards need any")),
        (None, _) if !needed => rule.pass("this container has no limit, and only cards need any"),
        (Some(0), _) => rule.fail(format!("this Pod has no huge pages{host}"), request),
        (Some(limit), _) if limit <= TOO_FEW_HUGE_PAGES_MIB => rule.warn(
            format!("this Pod's limit is {limit} MiB, and eight ranks have aborted with {TOO_FEW_HUGE_PAGES_MIB}{host}"),
            request,
        ),
        (Some(limit), _) => rule.pass(format!("this Pod's limit is {limit} MiB{host}")),
        (None, Some(0)) => rule.warn("the host has reserved no huge pages", "ask its administrator to set vm.nr_hugepages"),
        (None, Some(_)) => rule.pass(format!("this container has no limit{host}")),
        (None, None) => rule.skip("the kernel shows no huge pages", request),
    }
}

pub fn shared_memory(node: &Node) -> Line {
    let rule = Rule("shared-memory");
    let fix = "mount `emptyDir: {medium: Memory}` at /dev/shm, or pass --shm-size to docker or podman";
    match node.memory.shared {
        None => rule.skip("/dev/shm is not in the mount table", fix),
        Some(bytes) if bytes < ENOUGH_SHARED_MEMORY => rule.warn(
            format!("/dev/shm is {}, so DataLoader workers may die with a bus error", size(bytes)),
            fix,
        ),
        Some(bytes) => rule.pass(format!("/dev/shm is {}", size(bytes))),
    }
}

pub fn cpu_limit(node: &Node, ranks: usize) -> Line {
    let rule = Rule("cpu-limit");
    let usable = node.cpus.usable();
    let message = format!("{} for {}", counted(usable, "CPU"), counted(ranks, "rank"));
    if usable < ranks as f64 {
        return rule.warn(message, format!("raise resources.limits.cpu to at least {ranks}"));
    }
    rule.pass(message)
}

pub fn memory_limit(node: &Node, ranks: usize) -> Line {
    let rule = Rule("memory-limit");
    let Some(bytes) = node.memory.limit.into_iter().chain(node.memory.host).min() else {
        return rule
            .skip("the kernel shows no memory size", "look at the container's resources.limits.memory");
    };
    let message = format!("{} for {}", size(bytes), counted(ranks, "rank"));
    if bytes < MIN_MEMORY_PER_RANK * ranks as u64 {
        return rule.warn(message, format!("raise resources.limits.memory to at least {ranks}Gi"));
    }
    rule.pass(message)
}

pub fn folder(out: &Path) -> Line {
    let rule = Rule("output-folder");
    if is_writable(out) {
        return rule.pass(format!("{} is writable", out.display()));
    }
    let fix = "pass --out with a folder in your home or on Ceph";
    rule.fail(format!("{} is not writable", out.display()), fix)
}
