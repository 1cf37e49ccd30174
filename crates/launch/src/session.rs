//! An ssh session from the launcher to a worker, in lines of JSON. It carries what must be encrypted, and for as long
//! as it is open, `hpurun worker` knows that its cards are wanted.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use hpurun_core::{Error, Result, variables};
use hpurun_node::Environment;
use hpurun_request::{Request, WorkerSession};
use serde::{Deserialize, Serialize};

use crate::mpijob;
use crate::process::Detached;

/// In the worker's folder. This file's time is when the last launcher left, or else when the worker started.
pub const IDLE: &str = "idle";
/// A session with an empty first line makes this file. Its launcher keeps a session open for as long as it lives.
pub const HELD: &str = "held";
/// The session makes this file to end the worker.
pub const RELEASED: &str = "released";
/// The worker makes these files for the [`News`] of the same names.
pub const STOPPING: &str = "stopping";
pub const DELETED: &str = "deleted";
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    /// The first line that the launcher sent is in `file`.
    Ready { file: PathBuf, idle_for: Duration },
    /// The worker has been told to stop.
    Stopping,
    /// It has been given time to do so, which means that its Pod was deleted.
    Deleted,
}

/// Dropping it closes the session, and so deletes the file.
pub struct Session {
    /// Only the job's user can read it.
    pub file: PathBuf,
    /// How long the worker had been without a launcher.
    pub idle_for: Duration,
    orders: Option<ChildStdin>,
    news: BufReader<ChildStdout>,
    _ssh: Child,
}

impl Session {
    /// `line` has no line break.
    pub fn open(host: &str, environment: &Environment, line: &str) -> Result<Self> {
        let program = std::env::current_exe()?.to_string_lossy().into_owned();
        let words = [program.as_str(), Request::from(WorkerSession {}).name()];
        let mut login = mpijob::login(host, environment);
        login.arg(shlex::try_join(words).unwrap_or_default());
        let mut ssh = Detached::default()
            .spawn(login.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let (Some(mut orders), Some(news)) = (ssh.stdin.take(), ssh.stdout.take()) else {
            unreachable!("both are pipes")
        };
        // If ssh has already ended, its own message says more.
        let _ = writeln!(orders, "{line}");
        let mut news = BufReader::new(news);
        if let Some(News::Ready { file, idle_for }) = next(&mut news) {
            return Ok(Self { file, idle_for, orders: Some(orders), news, _ssh: ssh });
        }
        let mut complaint = String::new();
        let _ = ssh.stderr.take().map(|mut stderr| stderr.read_to_string(&mut complaint));
        Err(Error::failed(format!("cannot start hpurun on {host}: {}", complaint.trim()))
            .fix("check that hpurun is at the same path on every node"))
    }

    /// Writing any line to it ends the worker.
    pub fn take_orders(&mut self) -> Option<ChildStdin> {
        self.orders.take()
    }

    /// Waits. `None` means that the session has ended.
    pub fn next_news(&mut self) -> Option<News> {
        next(&mut self.news)
    }
}

/// A login shell may print lines of its own.
fn next(lines: &mut impl BufRead) -> Option<News> {
    lines.split(b'\n').map_while(io::Result::ok).find_map(|line| serde_json::from_slice(&line).ok())
}

/// The worker's end. It also works under an sshd that is not hpurun's.
pub fn serve_session() -> Result<()> {
    let worker = Environment::current().get(variables::WORKER_DIR).map(PathBuf::from);
    let in_folder = |name: &str| worker.as_deref().map(|folder| folder.join(name));
    let tell = |news: &News| writeln!(io::stdout(), "\n{}", serde_json::to_string(news)?);

    let (sender, orders) = mpsc::channel();
    std::thread::spawn(move || {
        io::stdin().lines().map_while(io::Result::ok).try_for_each(|it| sender.send(it))
    });
    let line = orders.recv().map_err(|_| Error::failed("ssh has not passed the launcher's input on"))?;
    let mut file = tempfile::Builder::new().prefix("hpurun-job-").tempfile()?;
    file.write_all(line.as_bytes())?;
    in_folder(HELD).filter(|_| line.is_empty()).map_or(Ok(()), |file| fs_err::write(file, ""))?;
    let idle_for = in_folder(IDLE).and_then(|file| file.metadata().ok()?.modified().ok()?.elapsed().ok());
    tell(&News::Ready { file: file.path().into(), idle_for: idle_for.unwrap_or_default() })?;

    for (name, news) in [(STOPPING, News::Stopping), (DELETED, News::Deleted)] {
        while !in_folder(name).as_deref().is_some_and(Path::exists) {
            match orders.recv_timeout(POLL) {
                Ok(_) => return Ok(in_folder(RELEASED).map_or(Ok(()), |file| fs_err::write(file, ""))?),
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        tell(&news)?;
    }
    Ok(())
}
