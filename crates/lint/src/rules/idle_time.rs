//! Time for which cards are held and nothing uses them.

use hpurun_core::counted;
use hpurun_shell::Tool;

use crate::activity::Activity;
use crate::command::Command;
use crate::report::{Report, rules};
use crate::workload::{Container, Role, Workload};

rules! {
    FINAL: Warning "final-sleep" "The script ends in a `sleep`, so its cards stay reserved";
    WAIT: Warning "sleep-for-workers" "A fixed `sleep` is used to wait for the workers";
    INSTALL: Warning "install-with-cards" "Packages are installed or code is cloned while cards are reserved";
}

pub fn check(workload: &Workload, report: &mut Report) {
    let cards = workload.cards();
    for pod in &workload.pods {
        for container in &pod.containers {
            if pod.role == Role::Launcher {
                check_wait(container, report);
            }
            if cards == 0 {
                continue;
            }
            if pod.role != Role::Worker && !container.init {
                check_end(workload, container, report);
            }
            let mut installs = container
                .commands
                .iter()
                .filter(|command| matches!(command.activity, Activity::Install | Activity::Setup));
            if let Some(first) = installs.next() {
                let others = match installs.count() {
                    0 => String::new(),
                    more => format!(" ({} like this below)", counted(more, "more command")),
                };
                let message = format!(
                    "this downloads or installs software on every run, while the job holds {}{others}",
                    counted(cards, "card")
                );
                let fix =
                    "install it once into a mounted folder from a job without cards, or add it to the image";
                report.add(INSTALL, first.line, message, fix);
            }
        }
    }
}

fn check_wait(launcher: &Container, report: &mut Report) {
    let reaches_workers =
        |command: &Command| command.call(Tool::Mpirun).is_some() || command.activity >= Activity::Script;
    let Some(launch) = launcher.commands.iter().position(reaches_workers) else { return };
    // A sleep in a loop is the pause between two attempts.
    if let Some(sleep) = launcher.commands[..launch]
        .iter()
        .find(|command| command.step.name() == "sleep" && !command.step.context.repeated)
    {
        let message = "a fixed sleep is too short when a worker starts late, and wastes time otherwise";
        let fix = "launch with `hpurun run`, which waits until every worker is ready";
        report.add(WAIT, sleep.line, message, fix);
    }
}

fn check_end(workload: &Workload, container: &Container, report: &mut Report) {
    let runs = |command: &&Command| {
        !command.step.context.substituted && !matches!(command.step.name(), "" | "echo" | "exit" | "wait")
    };
    let Some(last) = container.commands.iter().rfind(runs) else { return };
    let mentions = |word: &str| last.step.args.iter().any(|arg| arg.text == word);
    let idles =
        last.step.name() == "sleep" || last.step.name() == "tail" && mentions("-f") && mentions("/dev/null");
    // A Pod that does nothing else and has a time limit is there to be logged into.
    let limited = workload.root.at("spec.activeDeadlineSeconds").is_some();
    let worked = container.commands.iter().any(|command| command.activity >= Activity::Script);
    let polls = last.step.context.repeated
        && !container.commands.iter().any(|command| matches!(command.step.name(), "true" | ":"));
    if idles && !polls && (worked || !limited) {
        let message = format!(
            "the script ends with an idle wait, while the job holds {}",
            counted(workload.cards(), "card")
        );
        let fix = "remove it; `kubectl logs` still works on a Pod that has ended";
        report.add(FINAL, last.line, message, fix);
    }
}
