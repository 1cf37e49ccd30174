//! Carrying a child's output to the head, in constant memory.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};

use super::Shared;
use crate::wire::{Sender, Stream};

const BUFFER: usize = 1 << 16;
/// How long an unfinished line, such as a prompt, waits for its end.
const LINE_TIMEOUT_MS: u16 = 500;

/// The end to read and the child's end: a pipe, or a terminal of the given size.
pub fn open(terminal: Option<(u16, u16)>) -> io::Result<(File, OwnedFd)> {
    let Some((ws_row, ws_col)) = terminal else {
        let (reader, writer) = io::pipe()?;
        return Ok((OwnedFd::from(reader).into(), writer.into()));
    };
    let ends = openpty(&Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    // The real terminal will turn newlines into CRLF; this one must pass every byte as it is.
    let mut settings = tcgetattr(&ends.slave)?;
    settings.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&ends.slave, SetArg::TCSANOW, &settings)?;
    for end in [&ends.master, &ends.slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    Ok((ends.master.into(), ends.slave))
}

/// Sends until the pipe ends. Once the stream is closed it drops the pipe, so that the child sees a broken one.
pub(super) fn pump(mut pipe: File, stream: Stream, by_line: bool, head: &Sender, shared: &Shared) {
    let mut buffer = vec![0; BUFFER];
    let mut held = 0;
    while !shared.closed[stream as usize].load(Ordering::SeqCst) {
        let is_idle = held > 0
            && poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PollTimeout::from(LINE_TIMEOUT_MS))
                == Ok(0);
        if !is_idle {
            match pipe.read(&mut buffer[held..]) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                // A terminal reports its end as an error.
                Ok(0) | Err(_) => break,
                Ok(count) => {
                    held += count;
                    shared.output_bytes.fetch_add(count as u64, Ordering::Relaxed);
                }
            }
        }
        let whole_lines = buffer[..held].iter().rposition(|byte| b"\n\r".contains(byte)).map(|last| last + 1);
        let ready = if by_line && !is_idle {
            whole_lines.unwrap_or(if held == BUFFER { held } else { 0 })
        } else {
            held
        };
        if ready > 0 && head.output(stream, &buffer[..ready]).is_err() {
            return;
        }
        buffer.copy_within(ready..held, 0);
        held -= ready;
    }
    if held > 0 {
        let _ = head.output(stream, &buffer[..held]);
    }
}
