//! Running hpurun commands as child processes, one at a time, as `bench`, `compare` and `validate` do.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use hpurun_core::record::{self, CHECKPOINTS_FOLDER, RESULT_FILE, RunRecord};
use hpurun_core::signals::STOPPING;
use hpurun_core::{Result, variables};
use hpurun_request::{Flags, LoggingFlags, Request};
use nix::sys::signal::Signal;
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

use crate::process::{self, Detached};
use crate::signals::catch_signals;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Starts the children, and passes signals on to them.
pub struct Children {
    signals: Signals,
    stopped_by: Option<i32>,
    pub logging: LoggingFlags,
}

impl Children {
    /// Call this once, before anything slow.
    pub fn new(logging: &LoggingFlags) -> Result<Self> {
        Ok(Self { signals: catch_signals()?, stopped_by: None, logging: logging.clone() })
    }

    /// The exit code to end with, once a signal has asked to stop.
    pub fn interruption(&mut self) -> Option<u8> {
        let pending = self.signals.pending().find(|signal| STOPPING.contains(signal));
        self.stopped_by = self.stopped_by.or(pending);
        self.stopped_by.map(|signal| 128 + signal as u8)
    }

    /// Runs a request to its end, and returns its exit code. It gets SIGTERM once `limit` has passed. `adjust` may
    /// set its streams and variables.
    pub fn run(
        &mut self,
        request: &Request,
        limit: Option<Duration>,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<u8> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(self.logging.to_args()).args(request.to_args()).stdin(Stdio::null());
        adjust(command.env_remove(variables::OUT).env_remove(variables::RESUME));
        // In a session of its own, it gets a terminal's Ctrl-C only from here. A second one would end its grace period.
        let mut child =
            Detached { on_parent_death: Some(Signal::SIGTERM), ..Detached::default() }.spawn(&mut command)?;
        let pid = child.id().cast_signed();
        let mut deadline = limit.map(|limit| Instant::now() + limit);
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            for signal in self.signals.pending() {
                self.stopped_by = self.stopped_by.or(STOPPING.contains(&signal).then_some(signal));
                process::send_signal(pid, signal);
            }
            if deadline.take_if(|deadline| Instant::now() >= *deadline).is_some() {
                process::send_signal(pid, SIGTERM);
            }
            std::thread::sleep(POLL_INTERVAL);
        };
        request.out().into_iter().for_each(discard_checkpoints);
        Ok(status.code().map_or(1, |code| code as u8))
    }
}

/// Those of a built-in model are large, and a measurement is never resumed. What a script saved is the user's.
fn discard_checkpoints(run: &std::path::Path) {
    if RunRecord::read(&run.join(RESULT_FILE)).is_ok_and(|record| record.training.is_some()) {
        for checkpoint in record::checkpoints(run).unwrap_or_default() {
            let _ = std::fs::remove_dir_all(checkpoint);
        }
        let _ = std::fs::remove_dir(run.join(CHECKPOINTS_FOLDER));
    }
}
