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
                report.add(
                    REPLICAS,
                    line,
                    "`Worker` has no replicas",
                    "set `replicas` to the number of nodes",
                );
            }
            ("Launcher" | "Worker", _) => {}
            _ => report.add(
                ROLE,
                role.line,
                format!("an MPIJob has no role `{name}`"),
                format!("write `{}`", meant.unwrap_or("Launcher` or `Worker")),
            ),
        }
    }
    if !has_launcher {
        report.add(
            ROLE,
            roles.line,
            "the MPIJob has no `Launcher`",
            "add one, whose command starts the ranks",
        );
    }
    if let Some(worker) = workload.pod(Role::Worker) {
        if matches!(root.text_at("spec.runPolicy.cleanPodPolicy"), "" | "None") {
            let held = if worker.cards > 0 { "and keep their cards " } else { "" };
            let message = format!("the workers keep running {held}after the job has ended");
            report.add(
                KEPT,
                root.line_at("spec.runPolicy.cleanPodPolicy"),
                message,
                "put `cleanPodPolicy: Running` under `spec.runPolicy`",
            );
        }
        let holders = workload.pod(Role::Launcher).into_iter().flat_map(|launcher| &launcher.containers);
        for container in
            holders.filter(|container| container.cards > 0 && !root.is_true("spec.runLauncherAsWorker"))
        {
            let message = format!(
                "the launcher holds {}, but the ranks run on the workers",
                hpurun_core::counted(container.cards, "card")
            );
            report.add(
                LAUNCHER_CARDS,
                container.node.line_at("resources"),
                message,
                "remove the cards from the launcher's resources",
            );
        }
    }
    for (path, release) in NEWER_FIELDS {
        if let Some(field) = root.at(path) {
            let message =
                format!("`{path}` needs MPI Operator {release}; older versions reject or ignore it");
            report.add(
                NEWER,
                field.line,
                message,
                "`kubectl explain mpijob.spec` shows what the cluster accepts",
            );
        }
    }
}
