//! The head's signals. A container's first process ignores any that it does not handle, so it handles them
//! from the start.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use hpurun_core::signals::{STOPPING, warnings};
use hpurun_core::{Error, Result};
use nix::unistd::Pid;
use signal_hook::consts::{SIGHUP, SIGXFSZ};

use crate::process;

type Listener = Box<dyn Fn(i32) + Send>;

/// Until a launch listens, a signal to stop ends the process and whatever it has started.
pub struct Signals {
    listener: Arc<Mutex<Option<Listener>>>,
    /// Children from before hpurun began, such as the `tee` of `hpurun > >(tee log)`.
    pub(crate) inherited: Vec<Pid>,
}

impl Signals {
    /// Call this once, before anything slow.
    pub fn install() -> Result<Self> {
        process::adopt_orphans();
        let inherited: Vec<_> = process::descendants(&[]).iter().map(|process| process.pid).collect();
        let listener = Arc::new(Mutex::new(None::<Listener>));
        let (current, spared) = (Arc::clone(&listener), inherited.clone());
        on_signal(move |signal| match &*current.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(listener) => listener(signal),
            None if !STOPPING.contains(&signal) => {}
            None => {
                // The main thread would otherwise report the death of its child as an error of its own.
                let _quiet = std::io::stderr().lock();
                process::kill_descendants(&spared);
                signal_hook::low_level::exit(128 + signal);
            }
        })?;
        Ok(Self { listener, inherited })
    }

    pub(crate) fn send_to(&self, listener: Option<Listener>) {
        *self.listener.lock().unwrap_or_else(PoisonError::into_inner) = listener;
    }
}

/// Catches each signal that hpurun passes on. Under `nohup`, SIGHUP stays ignored.
pub(crate) fn catch_signals() -> Result<signal_hook::iterator::Signals> {
    let ignored =
        process::own_status("SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    let under_nohup = ignored & (1 << (SIGHUP - 1)) != 0;
    let wanted = STOPPING.into_iter().filter(|&signal| signal != SIGHUP || !under_nohup).chain(warnings());
    // With a handler, a write past `ulimit -f` fails as on a full disk, and does not end the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default())
        .and_then(|_| signal_hook::iterator::Signals::new(wanted))
        .map_err(|error| Error::failed(format!("cannot handle signals: {error}")))
}

/// Calls `handle` on a thread of its own for each of those signals.
pub(crate) fn on_signal(handle: impl Fn(i32) + Send + 'static) -> Result<()> {
    let mut signals = catch_signals()?;
    thread::spawn(move || signals.forever().for_each(handle));
    Ok(())
}

/// Such as "SIGKILL".
pub(crate) fn name(signal: i32) -> String {
    nix::sys::signal::Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
