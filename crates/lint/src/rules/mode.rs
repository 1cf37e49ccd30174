//! The execution mode, whose default changed between releases.

use hpurun_node::gaudi::EAGER_BY_DEFAULT;
use hpurun_shell::Tool;

use crate::activity::Activity;
use crate::command::Command;
use crate::report::{Report, rules};
use crate::workload::{Role, Workload};

rules! {
    MODE: Warning "execution-mode" "`PT_HPU_LAZY_MODE` is not set (its default changed in 1.21), or does not reach the ranks";
}

const VARIABLE: &str = "PT_HPU_LAZY_MODE";

pub fn check(workload: &Workload, report: &mut Report) {
    let Some(driver) = workload.driver().filter(|_| workload.host().is_some_and(|host| host.has_gaudi))
    else {
        return;
    };
    for container in
        driver.containers.iter().filter(|container| container.cards > 0 || driver.role == Role::Launcher)
    {
        // hpurun sets the mode itself. A script that is given $HPURUN launches with it.
        let by_hpurun = |command: &Command| command.step.args.iter().any(|arg| arg.file_name() == "hpurun");
        let computing = container.commands.iter().filter(|command| command.activity >= Activity::Script);
        let Some(work) = computing.max_by_key(|command| command.activity) else { continue };
        if by_hpurun(work)
            || container.sets("HPURUN")
            || container.has_hidden_variables()
            || container.node.text_at("image").contains("tensorflow")
        {
            continue;
        }
        let over_ssh = work.call(Tool::Mpirun).is_some() && workload.pod(Role::Worker).is_some();
        let forwarded = work.step.args.iter().any(|arg| arg.text.contains(VARIABLE));
        let worker = workload.pod(Role::Worker).and_then(|pod| pod.first());
        let set_on_workers = worker.is_some_and(|worker| worker.sets(VARIABLE));
        if over_ssh && !forwarded && (container.sets(VARIABLE) || set_on_workers) {
            let message =
                format!("{VARIABLE} is set, but ranks that are started through ssh do not inherit it");
            let fix = format!(
                "set it on the launcher and add `-x {VARIABLE}` to mpirun, or launch with `hpurun run`"
            );
            report.add(MODE, work.line, message, fix);
        } else if !container.sets(VARIABLE) {
            let message = format!(
                "{VARIABLE} is not set, so the image's default applies: lazy mode before release {EAGER_BY_DEFAULT}, eager mode since then"
            );
            let how = if over_ssh {
                format!("add `-x {VARIABLE}=1` (lazy) or `=0` (eager) to mpirun")
            } else {
                format!("set {VARIABLE} to \"1\" (lazy) or \"0\" (eager) under `env`")
            };
            report.add(MODE, work.line, message, format!("{how}, or launch with `hpurun run`"));
        }
    }
}
