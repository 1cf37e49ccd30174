//! What each signal means to hpurun. Left unhandled, any of these would end it with no record.

use libc::{
    SIGALRM, SIGHUP, SIGINT, SIGIO, SIGPROF, SIGPWR, SIGQUIT, SIGRTMAX, SIGRTMIN, SIGTERM, SIGURG, SIGUSR1,
    SIGUSR2, SIGVTALRM, SIGXCPU,
};

/// These stop a run, after its grace period.
pub const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// These go to the ranks as they are, and the run goes on. Slurm lets a job choose any of them as its warning.
pub fn warnings() -> impl Iterator<Item = i32> {
    [SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM, SIGVTALRM, SIGPROF, SIGURG, SIGIO, SIGPWR]
        .into_iter()
        .chain(SIGRTMIN()..=SIGRTMAX())
}
