//! The launcher reaches its workers by ssh, so each must run a server that has host keys.

use hpurun_node::gaudi::FIRST_WITHOUT_HOST_KEYS;

use crate::activity::Activity;
use crate::command::Command;
use crate::report::{Report, rules};
use crate::workload::{Role, Workload};

rules! {
    NO_SERVER: Error "worker-without-sshd" "A worker's command replaces the SSH server that the launcher needs";
    NO_KEYS: Error "no-host-keys" "A worker's SSH server cannot start, because Intel's images have no host keys since 1.18";
}

/// Commands that are known to start no server.
const NOT_SERVERS: [&str; 20] = [
    "",
    "sleep",
    "tail",
    "echo",
    "printf",
    "cat",
    "cd",
    "ls",
    "mkdir",
    "cp",
    "export",
    "declare",
    "set",
    "true",
    ":",
    "wait",
    "hl-smi",
    "date",
    "hostname",
    "ssh-keygen",
];

const FIX: &str =
    "make the worker's command `hpurun worker`, or `[sh, -c, 'ssh-keygen -A && exec /usr/sbin/sshd -De']`";

pub fn check(workload: &Workload, report: &mut Report) {
    let Some(pod) = workload.pod(Role::Worker) else { return };
    let Some(worker) = pod.first() else { return };
    let serves = |command: &Command| match command.step.name() {
        "service" => command.step.args.iter().any(|arg| arg.text.starts_with("ssh")),
        // The second is /etc/init.d/ssh.
        name => name == "sshd" || name == "ssh",
    };
    let starts_no_server = |command: &Command| {
        NOT_SERVERS.contains(&command.step.name())
            || matches!(command.step.name(), "pip" | "pip3" | "git")
            || command.activity >= Activity::Parallel
                && !command.step.args.iter().any(|arg| arg.text.ends_with(".sh"))
    };
    // A hook, a mounted folder or another container can supply either the server or its keys.
    let may_be_provided = worker.node.get("lifecycle").is_some()
        || pod.containers.len() > 1
        || worker.mount_paths().any(|path| path.starts_with("/etc/ssh"));
    let default_command =
        worker.node.items_at("command").is_empty() && worker.node.items_at("args").is_empty();
    let understood = !worker.commands.is_empty()
        && worker.commands.iter().all(|command| serves(command) || starts_no_server(command));
    if may_be_provided || !default_command && !understood {
        return;
    }
    if !default_command && !worker.commands.iter().any(serves) {
        let message = "the worker's command starts no SSH server, so the launcher cannot reach it";
        return report.add(NO_SERVER, worker.commands[0].line, message, FIX);
    }
    let makes_keys = worker.program.is_some_and(|program| {
        ["ssh-keygen", "ssh_host", "HostKey"].iter().any(|sign| program.text.contains(sign))
    });
    let mut options =
        worker.commands.iter().filter(|command| serves(command)).flat_map(|command| &command.step.args);
    // Another configuration, or a key of its own.
    let brings_keys =
        makes_keys || options.any(|arg| arg.text.starts_with('-') && arg.text.contains(['f', 'h']));
    if let Some(release) = worker.release().filter(|release| *release >= FIRST_WITHOUT_HOST_KEYS)
        && worker.is_stock_image()
        && !brings_keys
    {
        let message =
            format!("Intel's {release} image has no SSH host keys, so the worker's sshd exits immediately");
        report.add(NO_KEYS, worker.node.line_at("image"), message, FIX);
    }
}
