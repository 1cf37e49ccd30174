//! Copies all that the job prints into its folder, since Kubernetes rotates a Pod's log and deletes it with the Pod.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hpurun_core::{Result, secrets};
use nix::unistd::{dup2_stderr, dup2_stdout};

use crate::Stream;
use crate::folder::LogFile;
use crate::head::rank_log::RankLog;

const CHUNK_BYTES: usize = 1 << 16;
/// How many chunks may wait for a slow disk before the job has to.
const WAITING_CHUNKS: usize = 1024;
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Capture {
    stdout: OwnedFd,
    stderr: OwnedFd,
    finished: mpsc::Receiver<()>,
}

impl Capture {
    /// From now on, this process's stdout and stderr, and so its children's, are one pipe.
    pub fn start(path: PathBuf) -> Result<Self> {
        let (stdout, stderr) =
            (io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?);
        let mut console = File::from(stdout.try_clone()?);
        let (mut reader, writer) = io::pipe()?;
        dup2_stdout(&writer).and_then(|()| dup2_stderr(&writer)).map_err(io::Error::from)?;

        let (chunks, waiting) = mpsc::sync_channel::<Vec<u8>>(WAITING_CHUNKS);
        thread::spawn(move || {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let Ok(length @ 1..) = reader.read(&mut chunk) {
                let _ = console.write_all(&chunk[..length]);
                let _ = chunks.send(chunk[..length].to_vec());
            }
        });
        let (done, finished) = mpsc::channel();
        thread::spawn(move || {
            let mut log = RankLog::new(LogFile::new(path), secrets::known());
            waiting.iter().for_each(|chunk| log.append(Stream::Stdout, &chunk));
            log.finish();
            drop(done);
        });
        Ok(Self { stdout, stderr, finished })
    }

    /// Call this when the children have ended.
    pub fn finish(self) {
        let _ = dup2_stdout(&self.stdout).and_then(|()| dup2_stderr(&self.stderr));
        let _ = self.finished.recv_timeout(FINISH_TIMEOUT);
    }
}
