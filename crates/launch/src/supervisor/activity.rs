//! Whether a rank moves: it steps, reads or writes, changes its main thread's stack, or computes outside a collective.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use hpurun_probe::Stack;

use super::Shared;
use crate::process;
use crate::wire::{Activity, Report, Sender, Wait};

/// A twelfth of the limit, within these.
const INTERVALS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];
/// Threads that only log or keep a connection alive stay under this share of a core, and this many bytes a second.
const BUSY_CORES: f64 = 0.1;
const BUSY_BYTES: f64 = 64e3;
const TICKS_PER_SECOND: f64 = 100.0;
/// How long a process has to write its stack.
const STACK_TIMEOUT: Duration = Duration::from_millis(50);

/// One that neither schedulers nor libraries use.
pub fn stack_signal() -> i32 {
    libc::SIGRTMAX() - 3
}

/// What a process has used so far.
#[derive(Clone, Copy, Default)]
struct Used {
    ticks: u64,
    bytes: u64,
    main_thread_bytes: u64,
}

impl Used {
    fn read(pid: i32) -> Self {
        let text = |file: String| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let moved = |io: String| {
            let counts =
                io.lines().filter_map(|line| line.strip_prefix("rchar: ").or(line.strip_prefix("wchar: ")));
            counts.flat_map(str::parse::<u64>).sum()
        };
        // User and system time, of its own and of the children that it has waited for.
        let stat = text("stat".into());
        let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(4);
        Self {
            ticks: times.flat_map(str::parse::<u64>).sum(),
            bytes: moved(text("io".into())),
            main_thread_bytes: moved(text(format!("task/{pid}/io"))),
        }
    }
}

struct Watcher {
    own_rank: u32,
    /// Where each Python that has the probe writes its stacks.
    stacks: Option<PathBuf>,
    shared: Arc<Shared>,
    interval: Duration,
    steps: u64,
    output_bytes: u64,
    used: BTreeMap<i32, Used>,
    waits: Vec<Wait>,
}

/// Reports until what it returns is dropped. Time is counted in intervals, so a job that is suspended has not stalled.
pub(super) fn watch(
    limit: Duration,
    own_rank: u32,
    stacks: Option<PathBuf>,
    head: &Sender,
    shared: &Arc<Shared>,
) -> mpsc::Sender<()> {
    let (running, stopped) = mpsc::channel();
    let (head, shared, interval) =
        (head.clone(), Arc::clone(shared), (limit / 12).clamp(INTERVALS[0], INTERVALS[1]));
    let (used, waits) = (BTreeMap::new(), Vec::new());
    let mut watcher = Watcher { own_rank, stacks, shared, interval, steps: 0, output_bytes: 0, used, waits };
    thread::spawn(move || {
        let mut still_for = Duration::ZERO;
        while stopped.recv_timeout(interval) == Err(mpsc::RecvTimeoutError::Timeout) {
            still_for = if watcher.has_moved() { Duration::ZERO } else { still_for + interval };
            let _ = head.send(&Report::Activity(Activity { still_for, waits: watcher.waits.clone() }));
        }
    });
    running
}

impl Watcher {
    fn has_moved(&mut self) -> bool {
        let steps = self.shared.reporters.steps();
        // A rank that trains is never disturbed.
        if std::mem::replace(&mut self.steps, steps) != steps {
            self.waits.clear();
            return true;
        }
        let pids: Vec<_> = process::descendants(&[]).iter().map(|process| process.pid.as_raw()).collect();
        let read = || pids.iter().map(|&pid| (pid, Used::read(pid))).collect::<BTreeMap<_, _>>();
        let output_bytes = |shared: &Shared| shared.output_bytes.load(Ordering::Relaxed);
        let (used, printed) = (read(), output_bytes(&self.shared) - self.output_bytes);
        let waits = self.ask_for_stacks(&pids);
        // Read again, since writing a stack is no progress.
        let earlier = std::mem::replace(&mut self.used, read());
        self.output_bytes = output_bytes(&self.shared);

        // Some collectives spin while they wait.
        let counts = |pid: &i32| waits.get(pid).is_none_or(|wait| wait.collective.is_none());
        let added = |figure: fn(&Used) -> u64| -> u64 {
            let since = |(pid, now)| figure(now).saturating_sub(earlier.get(pid).map_or(0, figure));
            used.iter().filter(|(pid, _)| counts(pid)).map(since).sum()
        };
        let seconds = self.interval.as_secs_f64();
        let is_busy = added(|used| used.ticks) as f64 > BUSY_CORES * TICKS_PER_SECOND * seconds
            || added(|used| used.main_thread_bytes) > printed
            || added(|used| used.bytes).saturating_sub(printed) as f64 > BUSY_BYTES * seconds;
        let earlier = std::mem::replace(&mut self.waits, waits.into_values().collect());
        is_busy || (!earlier.is_empty() && earlier != self.waits)
    }

    /// Of the processes that train, or may come to. By process ID.
    fn ask_for_stacks(&self, pids: &[i32]) -> BTreeMap<i32, Wait> {
        let Some(folder) = &self.stacks else { return BTreeMap::new() };
        let file = |pid: i32| folder.join(pid.to_string());
        let reporters = &self.shared.reporters;
        let has_reporter = pids.iter().any(|&pid| reporters.rank_of(pid).is_some());
        let mut asked = pids.to_vec();
        asked.retain(|&pid| {
            (!has_reporter || reporters.rank_of(pid).is_some())
                && file(pid).exists()
                && std::fs::write(file(pid), "").is_ok()
                && process::signal_main_thread(pid, stack_signal())
        });
        if !asked.is_empty() {
            thread::sleep(STACK_TIMEOUT);
        }
        let wait = |pid| {
            let stack = Stack::parse(&String::from_utf8_lossy(&std::fs::read(file(pid)).ok()?));
            let named = || std::fs::read_to_string(file(pid).with_extension("rank")).ok()?.parse().ok();
            let rank = reporters.rank_of(pid).or_else(named).or_else(|| process::rank_variable(pid));
            (!stack.is_empty() && !stack.is_of_helper())
                .then(|| (pid, Wait { rank, pid, collective: stack.collective(), stack }))
        };
        let mut waits: BTreeMap<_, _> = asked.into_iter().filter_map(wait).collect();
        if waits.len() == 1 {
            waits.values_mut().for_each(|wait| wait.rank = wait.rank.or(Some(self.own_rank)));
        }
        waits
    }
}
