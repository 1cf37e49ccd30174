//! The life of an engine program: take the assignment, join the other ranks, train, and report.

pub mod code;
mod ranks;

use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hpurun_core::engine::{Assignment, Description, Event, Finished};
use hpurun_core::signals::{STOPPING, warnings};
use hpurun_core::{Error, Result, variables};
use hpurun_train::{Requests, Session};
use serde_json::json;
use signal_hook::consts::SIGXFSZ;
use signal_hook::flag;

use crate::code::Listing;
pub use crate::ranks::Ranks;

/// Far above what the kernel needs to save the widest registers.
const SIGNAL_STACK_BYTES: usize = 1 << 18;

/// The whole of an engine's `main`. `train` builds the engine and passes it to [`Session::run`].
pub fn main(
    embedded_python: Option<String>,
    listings: fn() -> Vec<Listing>,
    train: impl FnOnce(&Assignment, &Ranks, Session<'_>) -> Result<Finished>,
) -> ExitCode {
    let print =
        |json: serde_json::Value| ExitCode::from(u8::from(writeln!(std::io::stdout(), "{json}").is_err()));
    match std::env::args_os().nth(1).unwrap_or_default().to_str() {
        Some("--describe") => {
            let version = env!("CARGO_PKG_VERSION").to_owned();
            return print(json!(Description { version, python: embedded_python }));
        }
        Some("--code") => {
            return print(listings().iter().map(|listing| json!((listing.device, listing.code()))).collect());
        }
        _ => {}
    }
    let Some((job, pipe)) = from_supervisor() else {
        eprintln!("error: this program is started by hpurun\n  fix: run `hpurun train`");
        return ExitCode::from(2);
    };
    let report = |event: Event| {
        let line = serde_json::to_string(&event).unwrap_or_default() + "\n";
        let _ = (&pipe).write_all(line.as_bytes());
    };
    let outcome = listen_for_signals().and_then(|requests| {
        keep_freed_memory();
        let ranks = Ranks::join(&job)?;
        let finished = train(&job, &ranks, Session::open(&job, &ranks, &requests, &report)?)?;
        ranks.leave();
        Ok(finished)
    });
    let (code, event) = match outcome {
        Ok(finished) => (finished.signal.map_or(0, |signal| 128 + signal as u8), Event::Finished(finished)),
        Err(error) => (error.exit_code(), Event::Failed(error)),
    };
    let has_failed = matches!(event, Event::Failed(_));
    report(event);
    if has_failed {
        // A device library's destructors would wait for the other ranks.
        signal_hook::low_level::exit(code.into());
    }
    ExitCode::from(code)
}

#[expect(unsafe_code)]
fn from_supervisor() -> Option<(Assignment, File)> {
    let job = serde_json::from_str(&std::env::var(variables::ASSIGNMENT).ok()?).ok()?;
    let descriptor = std::env::var(variables::EVENTS_FD).ok()?.parse().ok()?;
    // SAFETY: the supervisor opened this descriptor for the engine alone, and `fcntl` confirms that it is open.
    let pipe = unsafe {
        (libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) == 0)
            .then(|| File::from_raw_fd(descriptor))?
    };
    Some((job, pipe))
}

/// These handlers are in place before Python starts, so Python leaves them alone and a signal during a long
/// import ends the process at once.
fn listen_for_signals() -> Result<Requests> {
    let requests = Requests::default();
    let register = || {
        for signal in STOPPING {
            flag::register_conditional_shutdown(signal, 128 + signal, requests.nothing_to_save.clone())?;
            flag::register_usize(signal, requests.stop.clone(), signal as usize)?;
        }
        // With a handler, a write past `ulimit -f` fails as on a full disk, and does not kill the rank.
        flag::register(SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
        warnings().try_for_each(|signal| flag::register(signal, requests.save.clone()).map(drop))
    };
    register().map_err(|error| Error::failed(format!("cannot handle signals: {error}")))?;
    handle_signals_on_their_own_stack();
    Ok(requests)
}

/// oneDNN's convolutions crash if a signal handler has written to the stack below them. That would lose the very
/// checkpoint which the signal asks for. The kernel delivers a process's signals to this, its main thread.
#[expect(unsafe_code)]
fn handle_signals_on_their_own_stack() {
    let stack = vec![0u8; SIGNAL_STACK_BYTES].leak();
    let stack = libc::stack_t { ss_sp: stack.as_mut_ptr().cast(), ss_flags: 0, ss_size: stack.len() };
    // SAFETY: the stack is never freed.
    unsafe { libc::sigaltstack(&raw const stack, std::ptr::null_mut()) };
    let mut actions = signal_actions();
    actions.iter_mut().for_each(|(_, action)| action.sa_flags |= libc::SA_ONSTACK);
    install(&actions);
}

/// Runs `load`, and then takes back the signals that its libraries have taken. Intel's bridge takes SIGINT and
/// exits at once, which would leave Ctrl-C with no checkpoint.
pub fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    let ours = signal_actions();
    let loaded = load();
    install(&ours);
    loaded
}

#[expect(unsafe_code)]
fn signal_actions() -> Vec<(i32, libc::sigaction)> {
    let current = |signal| {
        // SAFETY: `sigaction` is plain numbers, and with no new action the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            (signal, action)
        }
    };
    STOPPING.into_iter().chain(warnings()).map(current).collect()
}

#[expect(unsafe_code)]
fn install(actions: &[(i32, libc::sigaction)]) {
    for (signal, action) in actions {
        // SAFETY: this handler was installed before, and it lives as long as the process.
        unsafe { libc::sigaction(*signal, action, std::ptr::null_mut()) };
    }
}

/// A step allocates and frees the same large buffers as the one before. By default glibc hands them back to
/// the kernel, which then zeroes and maps them again each step: a third of the time on a CPU.
#[expect(unsafe_code)]
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: no other thread exists yet, and both settings take any positive size.
        unsafe { libc::mallopt(setting, 1 << 30) };
    }
}
