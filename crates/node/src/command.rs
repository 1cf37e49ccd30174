//! Running another program for its output, with a timeout.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::secrets;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Answer {
    pub stdout: String,
    pub stderr: String,
}

impl Answer {
    /// The last line that it printed, which is where programs say what went wrong.
    pub fn last_line(&self) -> &str {
        let lines = self.stdout.lines().chain(self.stderr.lines());
        lines.map(str::trim).rfind(|line| !line.is_empty()).unwrap_or("it printed nothing")
    }
}

pub fn log_start(command: &Command) {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words =
        secrets::mask_command(&words.map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>());
    let shown = words.iter().map(|word| if word.contains('\n') { "(a script)" } else { word });
    tracing::debug!("starting {}", shown.collect::<Vec<_>>().join(" "));
}

/// Runs `command` to its end. Past `limit` it is killed, with its children, and the error is `TimedOut`.
pub fn ask(command: &mut Command, limit: Duration) -> io::Result<Answer> {
    log_start(command);
    let deadline = Instant::now() + limit;
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.process_group(0).spawn()?;
    let group = Pid::from_raw(child.id().cast_signed());
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let stdout = in_background(move || read_text(stdout));
    let stderr = in_background(move || read_text(stderr));
    let ended = in_background(move || drop(child.wait()));
    let left = || deadline.saturating_duration_since(Instant::now());
    let answer = (|| {
        let answer = Answer { stdout: stdout.recv_timeout(left())?, stderr: stderr.recv_timeout(left())? };
        ended.recv_timeout(left()).map(|()| answer)
    })();
    answer.map_err(|_| {
        let _ = killpg(group, Signal::SIGKILL);
        io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {} s", limit.as_secs()))
    })
}

fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> mpsc::Receiver<T> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || drop(sender.send(work())));
    receiver
}

fn read_text(stream: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let _ = stream.take(MAX_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
