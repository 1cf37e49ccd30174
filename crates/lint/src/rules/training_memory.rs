//! Huge pages and shared memory, without which training fails with no clear error.

use hpurun_node::gaudi::TOO_FEW_HUGE_PAGES_MIB;
use hpurun_shell::{is_inert, listed};

use crate::report::{Report, rules};
use crate::workload::{Container, GAUDI, Pod, Role, Workload};

rules! {
    NONE: Error "no-huge-pages" "A Pod runs a program on several Gaudi cards without huge pages, at a site that needs them";
    FEW: Warning "few-huge-pages" "A Pod that trains on Gaudi has so few huge pages that it may abort";
    SHM: Warning "small-shm" "A Pod that trains keeps the default `/dev/shm` of 64 MiB";
}

pub fn check(workload: &Workload, report: &mut Report) {
    let Some(pod) = workload.host() else { return };
    let trains = workload.trains();
    for container in pod.containers.iter().filter(|it| it.cards > 0 && (trains || may_train(pod, it))) {
        if trains && !pod.spec.is_true("hostIPC") && !container.mount_paths().any(|path| path == "/dev/shm") {
            let message = "/dev/shm has only 64 MiB, so data loader workers can die with a bus error";
            let fix = "mount a volume with `emptyDir: {medium: Memory}` at /dev/shm";
            report.add(SHM, container.node.line, message, fix);
        }
        let nodes = workload.site.nodes.values();
        let site_mib = nodes.map(|node| node.huge_pages.map_or(0, |pages| pages.0 >> 20)).min().unwrap_or(0);
        let Some(cards) = container.resource(GAUDI).filter(|_| site_mib > 0) else { continue };
        let pages = container.resource("hugepages-2Mi");
        let Some(bytes) = pages.map_or(Some(0.0), |_| container.amount("hugepages-2Mi")) else { continue };
        let mib = bytes as u64 >> 20;
        let fix = format!(
            "put `hugepages-2Mi: {site_mib}Mi` under `limits`, and the same under `requests` if it is there"
        );
        let line = pages.unwrap_or(cards).line;
        if !trains {
            if mib == 0 && container.cards > 1 {
                report.add(FEW, line, "the Pod has no huge pages, so it aborts if its program trains", fix);
            }
        } else if mib == 0 && container.cards > 1 {
            let message = "the Pod has no huge pages, so training aborts without a clear error";
            report.add(NONE, line, message, fix);
        } else if mib < site_mib && mib * 8 <= TOO_FEW_HUGE_PAGES_MIB * u64::from(container.cards) {
            let message = format!(
                "{mib}Mi of huge pages may be too few: eight ranks have aborted with {TOO_FEW_HUGE_PAGES_MIB}Mi"
            );
            report.add(FEW, line, message, fix);
        }
    }
}

/// Whether it runs the image's own entrypoint, or only a program that is not known.
fn may_train(pod: &Pod, container: &Container) -> bool {
    let is_unknown = |name: &str| !is_inert(name) && !listed("bash sh sshd hl-smi hpurun", name);
    pod.role == Role::Only
        && container.program.is_none_or(|program| {
            program.shell.is_none() && program.steps().iter().all(|step| is_unknown(step.name()))
        })
}
