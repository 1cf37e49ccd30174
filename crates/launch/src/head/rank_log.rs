//! A rank's log: its output byte for byte, but for the secrets that hpurun was given.

use std::collections::VecDeque;

use hpurun_core::secrets::MASK;
use memchr::memmem;

use crate::Stream;
use crate::diagnosis::LogEnd;
use crate::folder::LogFile;

/// As much of a log's end as a diagnosis reads.
const KEPT_BYTES: usize = 1 << 16;

pub struct RankLog<'a> {
    file: LogFile,
    secrets: &'a [String],
    /// Output that may be the start of a secret.
    held: Vec<u8>,
    end: VecDeque<u8>,
    stderr_end: VecDeque<u8>,
}

impl<'a> RankLog<'a> {
    pub fn new(file: LogFile, secrets: &'a [String]) -> Self {
        Self { file, secrets, held: Vec::new(), end: VecDeque::new(), stderr_end: VecDeque::new() }
    }

    pub fn append(&mut self, stream: Stream, bytes: &[u8]) {
        if stream == Stream::Stderr {
            keep_end(&mut self.stderr_end, bytes);
        }
        let mut text = std::mem::take(&mut self.held);
        text.extend(bytes);
        for secret in self.secrets {
            text = masked(text, secret.as_bytes());
        }
        let begun =
            |secret: &String| (1..secret.len()).rfind(|&end| text.ends_with(&secret.as_bytes()[..end]));
        self.held = text.split_off(text.len() - self.secrets.iter().filter_map(begun).max().unwrap_or(0));
        self.write(&text);
    }

    fn write(&mut self, text: &[u8]) {
        self.file.append(text);
        keep_end(&mut self.end, text);
    }

    /// Writes what is left, and returns the end of the log.
    pub fn finish(&mut self) -> LogEnd {
        let held = std::mem::take(&mut self.held);
        self.write(&held);
        self.file.finish();
        let text = |end: &mut VecDeque<u8>| String::from_utf8_lossy(end.make_contiguous()).into_owned();
        LogEnd { all: text(&mut self.end), stderr: text(&mut self.stderr_end) }
    }
}

fn keep_end(end: &mut VecDeque<u8>, bytes: &[u8]) {
    end.extend(bytes);
    end.drain(..end.len().saturating_sub(KEPT_BYTES));
}

fn masked(text: Vec<u8>, secret: &[u8]) -> Vec<u8> {
    let (mut masked, mut done) = (Vec::new(), 0);
    for start in memmem::find_iter(&text, secret) {
        masked.extend([&text[done..start], MASK.as_bytes()].concat());
        done = start + secret.len();
    }
    if done == 0 { text } else { [&masked, &text[done..]].concat() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_output_is_cut() {
        let (output, secrets) =
            (b"token=s3cr3t\xff, twice s3cr3ts3cr3t, nearly s3cr3", ["s3cr3t".to_owned()]);
        for size in 1..output.len() {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut log = RankLog::new(LogFile::new(file.path().into()), &secrets);
            output.chunks(size).for_each(|chunk| log.append(Stream::Stdout, chunk));
            assert!(log.finish().all.ends_with("nearly s3cr3"));
            assert_eq!(std::fs::read(file.path()).unwrap(), b"token=***\xff, twice ******, nearly s3cr3");
        }
    }
}
