//! Merging the ranks' output. One rank's bytes pass untouched; with several, each line begins with its rank.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::Observer;
use crate::Stream;
use crate::launcher::slurm::Replaced;

/// What each line begins with.
#[derive(Clone, Copy)]
enum Prefix {
    Rank,
    /// As with `srun --label`, in this many columns.
    Label(usize),
    Nothing,
}

pub struct Console {
    observer: Arc<dyn Observer>,
    /// `None` passes the bytes on untouched.
    prefix: Option<Prefix>,
    /// For stdout and stderr, the rank whose line is unfinished, and the last byte of it.
    open_lines: [Mutex<Option<(u32, u8)>>; 2],
    has_written: AtomicBool,
}

impl Console {
    pub fn new(observer: Arc<dyn Observer>, ranks: u32, replaced: Option<Replaced>) -> Self {
        let prefix = match replaced {
            Some(it) if it.labels_lines => Some(Prefix::Label((ranks - 1).to_string().len())),
            _ if ranks == 1 => None,
            Some(it) if it.is_redirected => Some(Prefix::Nothing),
            _ => Some(Prefix::Rank),
        };
        Self { observer, prefix, open_lines: Default::default(), has_written: AtomicBool::new(false) }
    }

    pub fn write(&self, rank: u32, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let mut open_line =
            self.open_lines[stream as usize - 1].lock().unwrap_or_else(PoisonError::into_inner);
        self.has_written.store(true, Ordering::Relaxed);
        match self.prefix {
            Some(prefix) => self.observer.output(stream, &tag(prefix, rank, bytes, &mut open_line)),
            None => self.observer.output(stream, bytes),
        }
    }

    /// Whether output is being written, or has been since this was last asked.
    pub fn is_busy(&self) -> bool {
        self.has_written.swap(false, Ordering::Relaxed)
            || self.open_lines.iter().any(|line| line.try_lock().is_err())
    }

    /// Ends unfinished lines, so that the last message or another hpurun's tag starts on its own.
    pub fn finish(&self) {
        for (stream, open_line) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&self.open_lines) {
            // A thread that holds the lock is stuck on a reader that has stopped reading.
            if open_line.try_lock().is_ok_and(|mut open_line| open_line.take().is_some()) {
                let _ = self.observer.output(stream, b"\n");
            }
        }
    }
}

fn tag(prefix: Prefix, rank: u32, bytes: &[u8], open_line: &mut Option<(u32, u8)>) -> Vec<u8> {
    let tag = match prefix {
        Prefix::Rank => format!("[{rank}] "),
        Prefix::Label(width) => format!("{rank:width$}: "),
        Prefix::Nothing => String::new(),
    };
    let mut tagged = Vec::with_capacity(bytes.len() + bytes.len() / 8);
    if open_line.take_if(|(owner, _)| *owner != rank).is_some() {
        tagged.push(b'\n');
    }
    for piece in bytes.split_inclusive(|byte| b"\n\r".contains(byte)) {
        // A progress bar returns to the line's start, and would write over the tag.
        let redraws = open_line.is_some_and(|(_, last)| last == b'\r') && piece != b"\n";
        if open_line.is_none() || redraws {
            tagged.extend(tag.as_bytes());
        }
        tagged.extend(piece);
        *open_line = piece.last().filter(|&&last| last != b'\n').map(|&last| (rank, last));
    }
    tagged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_line_mixes_two_ranks() {
        let mut open_line = None;
        let pieces: [(u32, &[u8]); 5] =
            [(0, b"a\r\nb"), (0, b"c"), (1, b"\xff\n\n"), (0, b"1%\r"), (0, b"2%\n")];
        let merged: Vec<u8> =
            pieces.iter().flat_map(|(rank, bytes)| tag(Prefix::Rank, *rank, bytes, &mut open_line)).collect();
        assert_eq!(merged, b"[0] a\r\n[0] bc\n[1] \xff\n[1] \n[0] 1%\r[0] 2%\n");
    }
}
