//! The parts of an MPIJob, as the MPI Operator requires them.

use crate::report::{Report, nearest, rules};
use crate::workload::{Kind, Role, Workload};

rules! {
    ROLE: Error "unknown-role" "An MPIJob has a role other than `Launcher` and `Worker`, or no launcher";
    REPLICAS: Error "bad-replicas" "An MPIJob has no workers under `Worker`, or not exactly one launcher";
    KEPT: Warning "workers-kept" "Workers keep their cards after the job has ended";
    LAUNCHER_CARDS: Warning "launcher-cards" "The launcher holds cards that no rank uses";
    NEWER: Note "newer-operator" "A field needs an MPI Operator newer than 0.3";
}

const NEWER_FIELDS: [(&str, &str); 4] = [
    ("spec.runPolicy.suspend", "0.4"),
    ("spec.launcherCreationPolicy", "0.5"),
    ("spec.runLauncherAsWorker", "0.5"),
    ("spec.runPolicy.managedBy", "0.6"),
];

pub fn check(workload: &Workload, report: &mut Report) {
    let root = workload.root;
    let Some(roles) = root.at("spec.mpiReplicaSpecs").filter(|_| workload.kind == Kind::MpiJob) else {
        return;
    };
    let mut has_launcher = false;
    for (name, role) in roles.entries() {
        let meant = nearest(name, ["Launcher", "Worker"]);
        has_launcher |= meant == Some("Launcher");
        let line = role.line_at("replicas");
        match (name.as_str(), role.count_at("replicas")) {
            ("Launcher", Some(0 | 2..)) => {
                report.add(REPLICAS, line, "an MPIJob must have exactly one launcher", "write `replicas: 1`")
            }
            ("Worker", _) if matches!(role.text_at("replicas"), "" | "0") => {
                let fix = "set `replicas` to the number of nodes";
                report.add(REPLICAS, line, "`Worker` has no replicas", fix);
            }
            ("Launcher" | "Worker", _) => {}
            _ => {
                let fix = format!("write `{}`", meant.unwrap_or("Launcher` or `Worker"));
                report.add(ROLE, role.line, format!("an MPIJob has no role `{name}`"), fix)
            }
        }
    }
    if !has_launcher {
        let fix = "add one, whose command starts the ranks";
        report.add(ROLE, roles.line, "the MPIJob has no `Launcher`", fix);
    }
    if let Some(worker) = workload.pod(Role::Worker) {
        if matches!(root.text_at("spec.runPolicy.cleanPodPolicy"), "" | "None") {
            let held = if worker.cards > 0 { "and keep their cards " } else { "" };
            let message = format!("the workers keep running {held}after the job has ended");
            let fix = "put `cleanPodPolicy: Running` under `spec.runPolicy`";
            report.add(KEPT, root.line_at("spec.runPolicy.cleanPodPolicy"), message, fix);
        }
        let holders = workload.pod(Role::Launcher).into_iter().flat_map(|launcher| &launcher.containers);
        for container in
            holders.filter(|container| container.cards > 0 && !root.is_true("spec.runLauncherAsWorker"))
        {
            let message = format!(
                "the launcher holds {}, but the ranks run on the workers",
                hpurun_core::counted(container.cards, "card")
            );
            let fix = "remove the cards from the launcher's resources";
            report.add(LAUNCHER_CARDS, container.node.line_at("resources"), message, fix);
        }
    }
    for (path, release) in NEWER_FIELDS {
        if let Some(field) = root.at(path) {
            let message =
                format!("`{path}` needs MPI Operator {release}; older versions reject or ignore it");
            let fix = "`kubectl explain mpijob.spec` shows what the cluster accepts";
            report.add(NEWER, field.line, message, fix);
        }
    }
}
