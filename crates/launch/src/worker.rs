//! The worker's side of an MPIJob: sshd for the launcher, under a proper first process.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::signals::STOPPING;
use hpurun_core::{Error, Result};
use hpurun_node::{Environment, command};
use hpurun_request::{Request, SuperviseRank};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, User, geteuid};
use signal_hook::consts::SIGTERM;

use crate::process::{self, Detached};
use crate::signals;

const POLL: Duration = Duration::from_millis(100);
/// How long mpirun's daemon has to say goodbye once its ranks have ended.
const SESSION_TIMEOUT: Duration = Duration::from_secs(3);
/// Variables, or the starts of their names, that a login needs of this Pod: sshd would clear them. The job's own
/// come from the launcher.
const FOR_LOGINS: [&str; 9] = [
    "PATH",
    "LD_LIBRARY_PATH",
    "MPI_ROOT",
    "OPAL_PREFIX",
    "HABANA_VISIBLE_",
    "HABANA_RUNTIME_ERROR",
    "HL_VISIBLE_",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
];

/// Serves logins with the keys in `ssh_dir`, or else in `~/.ssh`, until a signal comes. Returns the exit code.
pub fn serve_as_worker(port: u16, ssh_dir: Option<PathBuf>) -> Result<u8> {
    process::adopt_orphans();
    let (notify, signalled) = mpsc::channel();
    signals::on_signal(move |signal| _ = notify.send(signal))?;

    let environment = Environment::current();
    let uid = geteuid();
    let account = User::from_uid(uid).ok().flatten().ok_or_else(|| {
        Error::usage(format!("user {uid} has no account in this image, and ssh works only with one"))
            .fix(format!("build the image with --build-arg USER_ID={uid}, or run as root"))
    })?;
    let keys = std::path::absolute(ssh_dir.unwrap_or(account.dir.join(".ssh")).join("authorized_keys"))?;
    if !keys.is_file() {
        return Err(Error::usage(format!("{} is missing, so no launcher could log in", keys.display()))
            .fix("run this as an MPIJob's worker, with --ssh-dir equal to its sshAuthMountPath"));
    }
    // Intel's images have no host key from release 1.18 on, and one that came with an image would be everybody's.
    let folder = tempfile::Builder::new().prefix("hpurun-sshd-").tempdir()?;
    let (host_key, config) = (folder.path().join("host_key"), folder.path().join("sshd_config"));
    make_key(&host_key)?;
    fs_err::write(&config, settings(port, &host_key, &keys, &environment))?;
    if uid.is_root() {
        fs_err::create_dir_all("/run/sshd")?;
    }
    // sshd insists on an absolute path.
    let mut sshd = Command::new(which::which("sshd").unwrap_or("/usr/sbin/sshd".into()));
    let detached = Detached { on_parent_death: Some(Signal::SIGTERM), ..Detached::default() };
    let sshd = detached
        .spawn(sshd.args(["-D", "-e", "-f"]).arg(&config))
        .map_err(|error| lacking("sshd", &error))?;
    let sshd = process::pid_of(&sshd);
    tracing::info!(
        "worker {}: waiting for the launcher; the ranks' output is in its log",
        hpurun_node::host_name()
    );

    let outcome = loop {
        if has_ended(sshd) {
            break Err(
                Error::failed("sshd has ended").fix("its own message is above; ports below 1024 need root")
            );
        }
        match signalled.recv_timeout(POLL) {
            Ok(signal) if !STOPPING.contains(&signal) => tell_ranks(signal),
            Ok(signal) => {
                let _ = kill(sshd, Signal::SIGTERM);
                let_ranks_stop();
                break Ok(128 + signal as u8);
            }
            Err(_) => {}
        }
    };
    process::kill_descendants(&[]);
    outcome
}

fn lacking(program: &str, error: &std::io::Error) -> Error {
    Error::usage(format!("cannot run {program}: {error}"))
        .fix("use an image with openssh-server and openssh-client")
}

fn make_key(path: &Path) -> Result<()> {
    let mut keygen = Command::new("ssh-keygen");
    keygen.args(["-q", "-t", "ecdsa", "-N", "", "-f"]).arg(path);
    let answer =
        command::ask(&mut keygen, Duration::from_secs(60)).map_err(|error| lacking("ssh-keygen", &error))?;
    if path.exists() {
        Ok(())
    } else {
        Err(Error::failed(format!("ssh-keygen failed: {}", answer.last_line())))
    }
}

fn settings(port: u16, host_key: &Path, keys: &Path, environment: &Environment) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let (host_key, keys) =
        (quoted(&host_key.to_string_lossy()), quoted(&keys.to_string_lossy().replace('%', "%%")));
    // A mounted Secret's folder is writable by all, which StrictModes would refuse.
    let mut settings = format!(
        "Port {port}\nHostKey {host_key}\nAuthorizedKeysFile {keys}\nAuthenticationMethods publickey\n\
         StrictModes no\nPidFile none\n"
    );
    let variables = environment.iter().filter_map(|(name, value)| Some((name.to_str()?, value.to_str()?)));
    let kept: Vec<_> = variables
        .filter(|(name, value)| {
            FOR_LOGINS.iter().any(|start| name.starts_with(start)) && !value.contains('\n')
        })
        .map(|(name, value)| quoted(&format!("{name}={value}")))
        .collect();
    if !kept.is_empty() {
        let _ = writeln!(settings, "SetEnv {}", kept.join(" "));
    }
    settings
}

/// Reaps every child that has ended, and says whether `wanted` was among them.
fn has_ended(wanted: Pid) -> bool {
    let ended = std::iter::from_fn(|| {
        waitpid(None, Some(WaitPidFlag::WNOHANG)).ok().as_ref().and_then(WaitStatus::pid)
    });
    ended.collect::<Vec<_>>().contains(&wanted)
}

fn supervisors() -> impl Iterator<Item = Pid> {
    let supervises = |arguments: Vec<String>| {
        arguments.get(1).is_some_and(|command| command == Request::from(SuperviseRank {}).name())
    };
    process::descendants(&[])
        .into_iter()
        .filter(move |process| supervises(process.arguments()))
        .map(|process| process.pid)
}

fn tell_ranks(signal: i32) {
    for supervisor in supervisors() {
        process::send_signal(supervisor.as_raw(), signal);
    }
}

/// The container ends with this process, so it stays until the ranks have saved. The launcher keeps the time.
fn let_ranks_stop() {
    process::continue_descendants();
    tell_ranks(SIGTERM);
    while process::reap() && supervisors().next().is_some() {
        thread::sleep(POLL);
    }
    let deadline = Instant::now() + SESSION_TIMEOUT;
    while process::reap() && Instant::now() < deadline {
        thread::sleep(POLL);
    }
}
