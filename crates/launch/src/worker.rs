//! The worker's side of an MPIJob: sshd for the launcher, under a proper first process.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::job_record::Ending;
use hpurun_core::signals::STOPPING;
use hpurun_core::{Cause, Error, Result, files, variables};
use hpurun_node::{Environment, command};
use hpurun_request::{Request, SuperviseRank, Worker, WorkerSession};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, User, geteuid};
use sha2::{Digest, Sha256};
use signal_hook::consts::SIGTERM;
use tempfile::TempDir;

use crate::process::{self, Detached};
use crate::{session, signals};

const POLL: Duration = Duration::from_millis(100);
const CLAIM_POLL: Duration = Duration::from_millis(500);
const TOOL_TIMEOUT: Duration = Duration::from_secs(60);
const HOST_KEY: &str = "host_key";
/// A kubelet that evicts a Pod kills it after 2 s, and the operator never replaces that Pod. A Pod that is deleted
/// gets its grace period, and is replaced. This is the only difference that a worker can see.
const LONGER_THAN_AN_EVICTION: Duration = Duration::from_secs(4);
/// How long mpirun's daemon has to say goodbye once its ranks have ended.
const SESSION_TIMEOUT: Duration = Duration::from_secs(3);
/// A launcher that has only lost its session opens another long before this.
const ORPHAN_LIMIT: Duration = Duration::from_secs(120);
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

/// Serves logins until the launcher releases it, a signal comes, or it gives up. Returns the exit code.
pub fn serve_as_worker(request: &Worker) -> Result<u8> {
    process::adopt_orphans();
    let (notify, signalled) = mpsc::channel();
    signals::on_signal(move |signal| _ = notify.send(signal))?;
    let environment = Environment::current();
    let outcome = Sshd::start(request, &environment).and_then(|sshd| sshd.serve(request, &signalled));
    process::kill_descendants(&[]);
    let ending = match outcome {
        Ok(Over::Exit(code)) => return Ok(code),
        Ok(Over::Unclaimed(limit)) => {
            let (name, limit) = (hpurun_node::host_name(), humantime::format_duration(limit));
            let error = Error::failed(format!(
                "{name} gave up its cards, since no launcher reached it for {limit}"
            ))
            .fix(
                "the quota may have refused another Pod, or the launcher could not start; see `hpurun cards`",
            );
            Ending::failed(Cause::LauncherMissing, error)
        }
        Err(error) if request.wait_for_workers.is_some() => Ending::failed(Cause::Launch, error),
        Err(error) => return Err(error),
    };
    tracing::error!(fix = ending.fix, "{}", ending.message.as_deref().unwrap_or_default());
    ending.tell_kubernetes();
    if let Some(note) = note_file(request.ssh_dir.clone(), &environment) {
        let _ = note.parent().map(std::fs::create_dir_all);
        let _ = files::write_json(&note, &ending);
    }
    // After any other code, Kubernetes would start it again, and it would keep its cards.
    Ok(0)
}

/// Where a worker that gives up tells a launcher that may come later. Only the Pods of one MPIJob share their key.
pub(crate) fn note_file(ssh_dir: Option<PathBuf>, environment: &Environment) -> Option<PathBuf> {
    let key = std::fs::read(authorized_keys(ssh_dir).ok()?).ok()?;
    Some(Path::new(environment.get(variables::WORKER_NOTES)?).join(hex::encode(&Sha256::digest(key)[..16])))
}

fn authorized_keys(ssh_dir: Option<PathBuf>) -> Result<PathBuf> {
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
    Ok(keys)
}

/// The launcher has the same image, so this is the port that its ssh will call.
fn port_of_client() -> u16 {
    let settings = command::ask(Command::new("ssh").args(["-G", &hpurun_node::host_name()]), TOOL_TIMEOUT);
    let port = |text: &str| text.lines().find_map(|line| line.strip_prefix("port ")?.parse().ok());
    settings.ok().and_then(|answer| port(&answer.stdout)).unwrap_or(22)
}

enum Over {
    Exit(u8),
    Unclaimed(Duration),
}

struct Sshd {
    pid: Pid,
    folder: TempDir,
}

impl Sshd {
    fn start(request: &Worker, environment: &Environment) -> Result<Self> {
        let keys = authorized_keys(request.ssh_dir.clone())?;
        // Intel's images have no host key from release 1.18 on, and one that came with an image would be everybody's.
        let folder = tempfile::Builder::new().prefix("hpurun-sshd-").tempdir()?;
        let config = folder.path().join("sshd_config");
        make_key(&folder.path().join(HOST_KEY))?;
        let port = request.port.unwrap_or_else(port_of_client);
        fs_err::write(&config, settings(port, folder.path(), &keys, environment))?;
        fs_err::write(folder.path().join(session::IDLE), "")?;
        if geteuid().is_root() {
            fs_err::create_dir_all("/run/sshd")?;
        }
        // sshd insists on an absolute path.
        let mut sshd = Command::new(which::which("sshd").unwrap_or("/usr/sbin/sshd".into()));
        let detached = Detached { on_parent_death: Some(Signal::SIGTERM), ..Detached::default() };
        let sshd = detached
            .spawn(sshd.args(["-D", "-e", "-f"]).arg(&config))
            .map_err(|error| lacking("sshd", &error))?;
        tracing::info!(
            "worker {}: waiting for the launcher; the ranks' output is in its log",
            hpurun_node::host_name()
        );
        Ok(Self { pid: process::pid_of(&sshd), folder })
    }

    fn serve(&self, request: &Worker, signalled: &mpsc::Receiver<i32>) -> Result<Over> {
        let (mut last_claimed, mut was_claimed, mut has_served) = (Instant::now(), false, false);
        loop {
            if has_ended(self.pid) {
                let error = Error::failed("sshd has ended")
                    .fix("its own message is in the worker's log; ports below 1024 need root");
                // It has worked before, so a restart of the container will bring it back.
                return if has_served { Ok(Over::Exit(1)).inspect(|_| error.log()) } else { Err(error) };
            }
            if self.folder.path().join(session::RELEASED).exists() {
                tracing::info!("the job is over");
                return Ok(Over::Exit(0));
            }
            let is_claimed = self.is_claimed();
            if is_claimed {
                (last_claimed, has_served) = (Instant::now(), true);
            } else if was_claimed {
                self.mark(session::IDLE);
            }
            was_claimed = is_claimed;
            // A new launcher would find the cards in use.
            let orphan_limit =
                request.wait_for_workers.map_or(ORPHAN_LIMIT, |wait| ORPHAN_LIMIT.min(wait / 2));
            if last_claimed.elapsed() > orphan_limit && running(SuperviseRank {}).next().is_some() {
                tracing::warn!("the launcher is lost, so its ranks are ended");
                process::kill_descendants(&[self.pid]);
            }
            if let Some(limit) = request.wait_for_workers.filter(|&limit| last_claimed.elapsed() > limit) {
                return Ok(Over::Unclaimed(limit));
            }
            match signalled.recv_timeout(CLAIM_POLL) {
                Ok(signal) if !STOPPING.contains(&signal) => tell_ranks(signal),
                Ok(signal) => {
                    self.stop();
                    return Ok(Over::Exit(128 + signal as u8));
                }
                Err(_) => {}
            }
        }
    }

    /// Ranks and MPI's daemon outlive a launcher whose node is lost, and its session does not. Any other launcher is
    /// known by what its logins run: someone who only connects to the port starts nothing but sshd.
    fn is_claimed(&self) -> bool {
        match self.folder.path().join(session::HELD).exists() {
            true => running(WorkerSession {}).next().is_some(),
            false => process::descendants(&[]).iter().any(|process| !process.name.starts_with("sshd")),
        }
    }

    fn mark(&self, name: &str) {
        let _ = std::fs::write(self.folder.path().join(name), "\n");
    }

    /// The container ends with this process, so it stays until the ranks have saved. The launcher keeps the time.
    fn stop(&self) {
        let _ = kill(self.pid, Signal::SIGTERM);
        self.mark(session::STOPPING);
        process::continue_descendants();
        tell_ranks(SIGTERM);
        let stopped = Instant::now();
        while process::reap() && self.is_claimed() && stopped.elapsed() < LONGER_THAN_AN_EVICTION {
            thread::sleep(POLL);
        }
        self.mark(session::DELETED);
        while process::reap() && running(SuperviseRank {}).next().is_some() {
            thread::sleep(POLL);
        }
        let deadline = Instant::now() + SESSION_TIMEOUT;
        while process::reap() && Instant::now() < deadline {
            thread::sleep(POLL);
        }
    }
}

fn lacking(program: &str, error: &std::io::Error) -> Error {
    Error::usage(format!("cannot run {program}: {error}"))
        .fix("use an image with openssh-server and openssh-client")
}

fn make_key(path: &Path) -> Result<()> {
    let mut keygen = Command::new("ssh-keygen");
    keygen.args(["-q", "-t", "ecdsa", "-N", "", "-f"]).arg(path);
    let answer = command::ask(&mut keygen, TOOL_TIMEOUT).map_err(|error| lacking("ssh-keygen", &error))?;
    if path.exists() {
        Ok(())
    } else {
        Err(Error::failed(format!("ssh-keygen failed: {}", answer.last_line())))
    }
}

fn settings(port: u16, folder: &Path, keys: &Path, environment: &Environment) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let (host_key, keys) = (
        quoted(&folder.join(HOST_KEY).to_string_lossy()),
        quoted(&keys.to_string_lossy().replace('%', "%%")),
    );
    // A mounted Secret's folder is writable by all, which StrictModes would refuse. A launcher whose node has died
    // closes nothing, so sshd asks it for signs of life.
    let mut settings = format!(
        "Port {port}\nHostKey {host_key}\nAuthorizedKeysFile {keys}\nAuthenticationMethods publickey\n\
         StrictModes no\nPidFile none\nClientAliveInterval 15\nClientAliveCountMax 4\n"
    );
    let variables = environment.iter().filter_map(|(name, value)| Some((name.to_str()?, value.to_str()?)));
    let kept: Vec<_> = variables
        .filter(|(name, value)| {
            FOR_LOGINS.iter().any(|start| name.starts_with(start)) && !value.contains('\n')
        })
        .chain(folder.to_str().map(|folder| (variables::WORKER_DIR, folder)))
        .map(|(name, value)| quoted(&format!("{name}={value}")))
        .collect();
    let _ = writeln!(settings, "SetEnv {}", kept.join(" "));
    settings
}

/// Reaps every child that has ended, and says whether `wanted` was among them.
fn has_ended(wanted: Pid) -> bool {
    let ended = std::iter::from_fn(|| {
        waitpid(None, Some(WaitPidFlag::WNOHANG)).ok().as_ref().and_then(WaitStatus::pid)
    });
    ended.collect::<Vec<_>>().contains(&wanted)
}

/// This Pod's processes for one of hpurun's commands.
fn running(command: impl Into<Request>) -> impl Iterator<Item = Pid> {
    let name = command.into().name().to_owned();
    process::descendants(&[])
        .into_iter()
        .filter(move |process| process.arguments().get(1) == Some(&name))
        .map(|process| process.pid)
}

fn tell_ranks(signal: i32) {
    for supervisor in running(SuperviseRank {}) {
        process::send_signal(supervisor.as_raw(), signal);
    }
}
