//! A file that grows as a run goes on, and that outlasts a disk which is full for a while.

use std::io::{self, Write};
use std::path::PathBuf;

use hpurun_core::Error;

use super::with_retries;

/// What may wait in memory for the disk. Anything more is lost.
const MAX_PENDING_BYTES: usize = 16 << 20;

pub struct LogFile {
    path: PathBuf,
    file: Option<fs_err::File>,
    pending: Vec<u8>,
    lost_bytes: usize,
}

impl LogFile {
    /// Adds to whatever the file holds.
    pub fn new(path: PathBuf) -> Self {
        let mut log = Self { path, file: None, pending: Vec::new(), lost_bytes: 0 };
        let _ = log.flush();
        log
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let was_behind = !self.pending.is_empty();
        if was_behind && self.pending.len() + bytes.len() > MAX_PENDING_BYTES && self.flush().is_err() {
            self.lost_bytes += bytes.len();
            return;
        }
        self.pending.extend(bytes);
        if let (Err(error), false) = (self.flush(), was_behind) {
            tracing::warn!(fix = error.fix, "{error}; the rest is kept in memory until it can be written");
        }
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(fs_err::OpenOptions::new().create(true).append(true).open(&self.path)?),
        };
        while !self.pending.is_empty() {
            match file.write(&self.pending)? {
                0 => return Err(io::Error::from(io::ErrorKind::StorageFull).into()),
                written => drop(self.pending.drain(..written)),
            }
        }
        Ok(())
    }

    /// Writes what is left, or says how much is lost.
    pub fn finish(&mut self) {
        let _ = with_retries(|| self.flush());
        let lost = std::mem::take(&mut self.lost_bytes) + std::mem::take(&mut self.pending).len();
        if lost > 0 {
            tracing::warn!("{} lacks {lost} bytes that could not be written", self.path.display());
        }
    }
}
