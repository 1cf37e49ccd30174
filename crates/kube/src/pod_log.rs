//! A Pod's log through kubectl, with no line lost or repeated when the connection breaks.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{ChildStdout, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use hpurun_core::{Error, Result};

use crate::Kubectl;
use crate::kubectl::{KubectlError, NO_ANSWER, TIME_LIMIT, not_started, read_all};
use crate::status::PodStatus;

pub struct PodLog {
    pub pod: PodStatus,
    tail: Option<u32>,
    /// The time stamp of the last line that was shown. These sort as text.
    shown_until: Option<Vec<u8>>,
    /// A last line without its end. If the connection broke, it will come again.
    unfinished: Vec<u8>,
    was_read: bool,
}

impl PodLog {
    pub fn new(pod: PodStatus, tail: Option<u32>) -> Self {
        Self { pod, tail, shown_until: None, unfinished: Vec::new(), was_read: false }
    }

    /// Copies what has not been shown yet. The outer error is the output's, and the inner one kubectl's.
    pub fn copy(&mut self, kubectl: &Kubectl, follow: bool, output: &mut dyn Write) -> Result<Result<()>> {
        let since =
            self.shown_until.as_deref().map(|time| format!("--since-time={}", String::from_utf8_lossy(time)));
        let start = since.or(self.tail.map(|lines| format!("--tail={lines}")));
        let mut args = vec!["logs", &self.pod.name, "-c", &self.pod.container, "--timestamps"];
        args.extend(follow.then_some("-f").into_iter().chain(start.as_deref()));
        let mut command = kubectl.command(&args);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(not_started)?;
        let complaint = read_all(child.stderr.take());
        let mut stream = Impatient::of(child.stdout.take(), TIME_LIMIT);
        let copied = self.copy_lines(BufReader::new(&mut stream), output);
        if copied.is_err() || stream.has_given_up {
            let _ = child.kill();
        }
        let has_succeeded = child.wait()?.success();
        copied?;
        let complaint = match stream.has_given_up {
            true => format!("{NO_ANSWER} within {}", humantime::format_duration(TIME_LIMIT)),
            false => String::from_utf8_lossy(&complaint.recv().unwrap_or_default()).trim().to_owned(),
        };
        self.was_read |= has_succeeded;
        Ok(if has_succeeded { Ok(()) } else { Err(Error::from(KubectlError(complaint))) })
    }

    /// Whether any of it has come, or it is known to be empty.
    pub fn was_shown(&self) -> bool {
        self.was_read || self.shown_until.is_some()
    }

    fn copy_lines(&mut self, mut lines: impl BufRead, output: &mut dyn Write) -> std::io::Result<()> {
        // `--since-time` counts whole seconds, so it repeats some lines.
        let (mut repeats_until, mut line) = (self.shown_until.clone(), Vec::new());
        self.unfinished.clear();
        while lines.read_until(b'\n', &mut line)? > 0 {
            let (time, text) = match line.iter().position(|&byte| byte == b' ') {
                Some(space) if line[0].is_ascii_digit() => (Some(&line[..space]), &line[space + 1..]),
                _ => (None, &line[..]),
            };
            if !line.ends_with(b"\n") {
                self.unfinished = time.map(|_| text.into()).unwrap_or_default();
            } else if time > repeats_until.as_deref() || time.is_none() {
                output.write_all(text)?;
                repeats_until = None;
                self.shown_until = time.map(Into::into).or(self.shown_until.take());
            }
            line.clear();
        }
        output.flush()
    }

    /// Call this when nothing more will come.
    pub fn finish(self, output: &mut dyn Write) -> Result<()> {
        Ok(output.write_all(&self.unfinished).and_then(|()| output.flush())?)
    }
}

/// A stream that ends when nothing has come for a while. A quiet job looks the same as a dead connection, and
/// connecting again costs nothing.
struct Impatient {
    chunks: mpsc::Receiver<Vec<u8>>,
    unread: VecDeque<u8>,
    patience: Duration,
    has_given_up: bool,
}

impl Impatient {
    fn of(stream: Option<ChildStdout>, patience: Duration) -> Self {
        let (sender, chunks) = mpsc::sync_channel(1);
        std::thread::spawn(move || {
            let (mut stream, mut chunk) = (stream?, vec![0; 1 << 16]);
            while let Ok(length @ 1..) = stream.read(&mut chunk) {
                sender.send(chunk[..length].to_vec()).ok()?;
            }
            Some(())
        });
        Self { chunks, unread: VecDeque::new(), patience, has_given_up: false }
    }
}

impl Read for Impatient {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if self.unread.is_empty() && !self.has_given_up {
            let chunk = self.chunks.recv_timeout(self.patience);
            self.has_given_up = chunk == Err(RecvTimeoutError::Timeout);
            self.unread = chunk.unwrap_or_default().into();
        }
        self.unread.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_stream_that_stays_open_and_silent_is_given_up() {
        let mut silent =
            std::process::Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut stream = Impatient::of(silent.stdout.take(), Duration::from_millis(10));
        assert_eq!((stream.read(&mut [0]).unwrap(), stream.has_given_up), (0, true));
        silent.wait().unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_log_is_the_same_wherever_the_connection_breaks(
            texts in prop::collection::vec("[ a1\r]{0,6}", 1..9), cuts in prop::collection::vec(0..400usize, 0..4),
        ) {
            let stamp = |index: usize| format!("2026-01-01T00:00:0{}.{index:09}Z", index / 3);
            let lines: Vec<_> = texts.iter().enumerate().map(|(index, text)| format!("{} {text}", stamp(index))).collect();
            let (mut log, mut output) = (PodLog::new(PodStatus::default(), None), Vec::new());
            for cut in cuts.into_iter().chain([usize::MAX]) {
                let second = log.shown_until.as_ref().map_or(&[][..], |time| &time[..19]).to_vec();
                let sent: Vec<_> = lines.iter().filter(|line| line.as_bytes() >= &second[..]).cloned().collect();
                let sent = sent.join("\n");
                log.copy_lines(&sent.as_bytes()[..cut.min(sent.len())], &mut output)?;
            }
            log.finish(&mut output).unwrap();
            prop_assert_eq!(String::from_utf8(output)?, texts.join("\n"));
        }
    }
}
