//! Volumes and their mounts, within a Pod and between launcher and workers.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use hpurun_shell::{Call, Tool};

use crate::report::{Report, nearest, rules};
use crate::workload::{Pod, Role, Workload};
use crate::yaml::Node;

rules! {
    BAD: Error "bad-mount" "A mount names an unknown volume or repeats a path, or a host path is not absolute";
    UNUSED: Warning "unused-volume" "A volume is not mounted by any container";
    MISMATCH: Warning "volume-mismatch" "One volume name has different host paths on launcher and worker";
    WORKER: Error "missing-worker-mount" "The ranks' program is on a volume that only the launcher mounts";
}

pub fn check(workload: &Workload, report: &mut Report) {
    workload.pods.iter().for_each(|pod| check_pod(pod, report));
    if let Some((launcher, worker)) = workload.pod(Role::Launcher).zip(workload.pod(Role::Worker)) {
        compare_host_paths(launcher, worker, report);
        find_program(launcher, worker, report);
    }
}

fn volumes<'a>(pod: &Pod<'a>) -> HashMap<&'a str, &'a Node> {
    pod.spec.items_at("volumes").iter().map(|volume| (volume.text_at("name"), volume)).collect()
}

fn check_pod(pod: &Pod, report: &mut Report) {
    let volumes = volumes(pod);
    let mut used = HashSet::from([""]);
    for container in &pod.containers {
        let mut paths = HashSet::new();
        used.extend(container.node.items_at("volumeDevices").iter().map(|device| device.text_at("name")));
        for mount in container.node.items_at("volumeMounts") {
            let (name, path) = (mount.text_at("name"), mount.text_at("mountPath"));
            used.insert(name);
            if !name.is_empty() && !volumes.contains_key(name) {
                let meant = nearest(
                    name,
                    pod.spec.items_at("volumes").iter().take(50).map(|volume| volume.text_at("name")),
                );
                used.extend(meant);
                let fix = meant
                    .map_or("add it under the Pod's `volumes`".into(), |meant| format!("write `{meant}`"));
                report.add(BAD, mount.line_at("name"), format!("the Pod has no volume named `{name}`"), fix);
            }
            if !path.is_empty() && !paths.insert(path) {
                let message = format!("two volumes are mounted at {path}");
                report.add(BAD, mount.line_at("mountPath"), message, "give each its own `mountPath`");
            }
        }
    }
    for volume in pod.spec.items_at("volumes") {
        let (name, path) = (volume.text_at("name"), volume.text_at("hostPath.path"));
        if !used.contains(name) {
            let fix = "add it to a container's `volumeMounts`, or remove it";
            report.add(UNUSED, volume.line, format!("the volume `{name}` is not mounted"), fix);
        }
        if !path.is_empty() && !path.starts_with('/') {
            let fix = "start it with `/`; Kubernetes does not expand `~` or variables here";
            let message = format!("the host path {path} is not absolute");
            report.add(BAD, volume.line_at("hostPath.path"), message, fix);
        }
    }
}

fn compare_host_paths(launcher: &Pod, worker: &Pod, report: &mut Report) {
    let launchers = volumes(launcher);
    for volume in worker.spec.items_at("volumes") {
        let name = volume.text_at("name");
        if let Some(here) = volume.at("hostPath.path")
            && let Some(there) = launchers.get(name).and_then(|volume| volume.at("hostPath.path"))
            && Path::new(here.text()) != Path::new(there.text())
        {
            let message = format!(
                "`{name}` is {} on the workers and {} on the launcher (line {})",
                here.text(),
                there.text(),
                there.line
            );
            let fix = "use one path for both, so that they see the same files";
            report.add(MISMATCH, here.line, message, fix);
        }
    }
}

fn find_program(launcher: &Pod, worker: &Pod, report: &mut Report) {
    let Some((from, to)) = launcher.first().zip(worker.first()) else { return };
    let [launchers, workers] = [from, to].map(|container| container.mount_paths().collect::<HashSet<_>>());
    for command in &from.commands {
        let Some(mpirun) = command.call(Tool::Mpirun) else { continue };
        let interpreted = Call::of(mpirun.rest).filter(|call| call.module().is_none()).map(|call| call.rest);
        let Some(program) =
            interpreted.unwrap_or(mpirun.rest).first().filter(|program| program.text.starts_with('/'))
        else {
            continue;
        };
        let folders = || Path::new(&program.text).ancestors().filter_map(Path::to_str);
        if let Some(mount) = folders().find(|folder| launchers.contains(*folder))
            && !folders().any(|folder| workers.contains(folder))
        {
            let message = format!("{} runs on the workers, which do not mount {mount}", program.text);
            let fix = "give the Worker the same volume and mount as the Launcher";
            report.add(WORKER, command.line, message, fix);
        }
    }
}
