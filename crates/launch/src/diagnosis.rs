//! Why a rank died, from how it ended and what it last printed. A cause is named only on evidence.

use hpurun_core::record::{Failure, RankRecord};
use hpurun_core::{Cause, Device, Error, Mode};
use hpurun_node::gaudi::PUBLISHED_HUGE_PAGES_MIB;
use signal_hook::consts::{SIGABRT, SIGBUS, SIGKILL};

use crate::wire::Exit;
use crate::{RankPlan, signals};

const TAIL_LINES: usize = 20;
const LONGEST_TAIL_LINE: usize = 400;

/// What a rank prints when it dies only because another has.
const LOST_PEER: [&str; 5] = [
    "Connection closed by peer",
    "Connection reset by peer",
    "Connection closed by remote peer",
    "remote process exited",
    "DistNetworkError",
];

const TRACEBACK: &str = "Traceback (most recent call last)";

/// A cause, its text in the log, what that means, and what to do.
const KNOWN_FAILURES: [(Cause, &str, &str, &str); 9] = [
    (
        Cause::CardFault,
        "Synapse detected a device critical error",
        "its card had a critical error",
        "run again, with --resume before any script to keep the run folder; if it happens again on this node, tell the site's support and avoid the node",
    ),
    (
        Cause::NoCard,
        "Device acquire failed. No devices found",
        "it found no card",
        "request habana.ai/gaudi in the Pod's limits, and run `hpurun check`",
    ),
    (
        Cause::CardBusy,
        "Device acquire failed",
        "it could not acquire its card, which another process may hold",
        "run `hpurun check` to find a busy card; only one process can use a card, so child processes must not touch the HPU",
    ),
    (
        Cause::OutOfMemory,
        "workspace Allocation of size",
        "its card ran out of memory for a graph's workspace, which a Gaudi needs on top of the tensors",
        "lower the batch size or use bfloat16; in lazy mode, call mark_step() more often, which makes graphs smaller",
    ),
    (
        Cause::OutOfMemory,
        "PT_DEVMEM Allocation failed",
        "its card ran out of memory for tensors",
        "lower the batch size, or use bfloat16 or activation checkpointing",
    ),
    (
        Cause::OutOfMemory,
        "CUDA out of memory",
        "its GPU ran out of memory",
        "lower the batch size, or use bfloat16 or activation checkpointing",
    ),
    (
        Cause::OutOfMemory,
        "DefaultCPUAllocator: can't allocate memory",
        "it asked for more memory than the host has",
        "look for a tensor that is too large in the traceback, or use a smaller batch",
    ),
    (
        Cause::SharedMemory,
        "insufficient shared memory",
        "its DataLoader workers ran out of /dev/shm",
        "mount `emptyDir: {medium: Memory}` at /dev/shm, or use fewer workers",
    ),
    (
        Cause::NoBridge,
        "No module named 'habana_frameworks'",
        "its Python has no Gaudi bridge",
        "use Intel's Gaudi image, or add --emulate-hpu to rehearse without a card",
    ),
];

/// The last output of a rank.
#[derive(Debug, Default)]
pub struct LogEnd {
    /// Both streams. They travel apart, so a line of one may have overtaken a line of the other.
    pub all: String,
    pub stderr: String,
}

/// `reported` is the error that an engine sent before it ended.
pub fn failure(exit: &Exit, plan: Option<&RankPlan>, reported: Option<Error>, log: &LogEnd) -> Failure {
    let record = &exit.record;
    let ending = match (record.signal, record.exit_code) {
        (Some(signal), _) => format!("was killed by {}", signals::name(signal)),
        (None, code) => format!("exited with code {}", code.unwrap_or_default()),
    };
    let who = format!("rank {} on {}", record.rank, record.node);
    let log_tail = tail(&log.all);
    let known = known_cause(exit, plan, log);
    let follows_another = known.is_none() && LOST_PEER.iter().any(|text| log_tail.contains(text));
    let has_exception = reported.is_some() || (record.exit_code == Some(1) && log.all.contains(TRACEBACK));
    let cause = match &known {
        Some((cause, ..)) => *cause,
        None if follows_another => Cause::LostRank,
        None if has_exception => Cause::Exception,
        None if signal(record).is_some() => Cause::Signal,
        None => Cause::ExitCode,
    };
    let error = match (known, reported) {
        (Some((_, why, fix)), _) => Error::failed(format!("{who} {ending}: {why}")).fix(fix),
        (None, Some(error)) if plan.is_some_and(|plan| plan.topology.world_size == 1) => error,
        (None, Some(error)) => Error { message: format!("{who}: {error}"), ..error },
        (None, None) => Error::failed(format!("{who} {ending}")),
    };
    Failure { rank: Some(record.rank), log_tail, follows_another, at: exit.at, ..Failure::new(cause, error) }
}

/// A shell around the real program turns its signal into a code.
fn signal(record: &RankRecord) -> Option<i32> {
    record.signal.or(record.exit_code.filter(|code| (129..=192).contains(code)).map(|code| code - 128))
}

fn known_cause(exit: &Exit, plan: Option<&RankPlan>, end: &LogEnd) -> Option<(Cause, String, String)> {
    let (record, log, signal) = (&exit.record, end.all.as_str(), signal(&exit.record));
    if exit.out_of_memory && (signal == Some(SIGKILL) || log.contains("killed by signal: Killed")) {
        let limit = record
            .memory_limit_bytes
            .map_or(String::new(), |bytes| format!(" (its limit is {} MiB)", bytes >> 20));
        return Some((
            Cause::OutOfMemory,
            format!("the container ran out of memory{limit}"),
            "raise resources.limits.memory, or use a smaller batch or fewer DataLoader workers".into(),
        ));
    }
    // If Python's own exception ended it, what it survived earlier is no cause.
    let exception = [&end.stderr, log].into_iter().find_map(|text| text.rsplit_once(TRACEBACK));
    let ending = exception.filter(|_| signal.is_none()).map_or(log, |(_, exception)| exception);
    if let Some(&(cause, _, why, fix)) = KNOWN_FAILURES.iter().find(|(_, text, ..)| ending.contains(text)) {
        return Some((cause, why.into(), fix.into()));
    }
    let on_hpu = plan.is_some_and(|plan| plan.device == Device::Hpu);
    if (signal == Some(SIGABRT) && log.contains("terminate called without an active exception"))
        || (signal == Some(SIGBUS) && on_hpu)
    {
        return Some((
            Cause::HugePages,
            "on a Gaudi, this usually means that the Pod has too few huge pages".into(),
            format!(
                "put `hugepages-2Mi: {PUBLISHED_HUGE_PAGES_MIB}Mi` under resources.limits; `hpurun check` shows the current limit"
            ),
        ));
    }
    let last = log.lines().rfind(|line| line.contains("Error")).unwrap_or_default();
    match plan?.mode? {
        Mode::Lazy if last.contains("hpu_backend") => Some((
            Cause::WrongMode,
            "hpu_backend does not exist in lazy mode".into(),
            "run it with --mode compile".into(),
        )),
        Mode::Eager | Mode::Compile
            if ["hpu.graphs", "hpu_graph", "HPUGraph", "'graphs'", "ModuleCacher"]
                .iter()
                .any(|name| last.contains(name)) =>
        {
            Some((
                Cause::WrongMode,
                "HPU graphs exist only in lazy mode, and the mode is eager".into(),
                "run it with --mode lazy".into(),
            ))
        }
        _ => None,
    }
}

/// Whether mpirun failed with `code` because a rank called MPI_Abort.
///
/// On a busy node Open MPI 4.1 garbles the rank's message, and logs an error from `show_help.c` in its place.
/// The code must then tell: supervisors exit with 0, and mpirun's own failures give 1 or more than 127.
pub fn is_mpi_abort(code: i32, mpirun_log: &str) -> bool {
    mpirun_log.contains("MPI_ABORT") || ((2..128).contains(&code) && mpirun_log.contains("show_help.c"))
}

/// The last lines of a log, as a terminal would have left them.
pub fn tail(log: &str) -> String {
    let visible = |line: &str| {
        line.rsplit('\r')
            .find(|part| !part.is_empty())
            .unwrap_or_default()
            .chars()
            .take(LONGEST_TAIL_LINE)
            .collect()
    };
    let mut lines: Vec<String> = log.trim_end().lines().rev().take(TAIL_LINES).map(visible).collect();
    lines.reverse();
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abort_is_known_though_its_message_is_garbled() {
        let whole = "MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD";
        assert!(is_mpi_abort(1, whole));
        assert!(!is_mpi_abort(7, ""));
        for error in ["Data unpack would read past end of buffer", "Out of resource"] {
            let garbled = format!("ORTE_ERROR_LOG: {error} in file orte/util/show_help.c at line 501");
            assert_eq!([0, 1, 7, 137].map(|code| is_mpi_abort(code, &garbled)), [false, false, true, false]);
        }
    }
}
