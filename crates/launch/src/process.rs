//! The tree of processes around this one.

#![expect(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::fstat;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getppid, setsid};

/// A process in the kernel, such as one that waits on a stuck card, may never die.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub name: String,
    is_zombie: bool,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let mut fields = rest.split(' ');
        let is_zombie = fields.next()? == "Z";
        Some(Self {
            pid,
            parent: Pid::from_raw(fields.next()?.parse().ok()?),
            name: name.to_owned(),
            is_zombie,
        })
    }

    pub fn arguments(&self) -> Vec<String> {
        let line = std::fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&line).split('\0').map(str::to_owned).collect()
    }
}

/// The parent, its parent, and so on.
pub fn ancestors() -> impl Iterator<Item = Process> {
    std::iter::successors(Process::read(getppid()), |child| Process::read(child.parent))
}

/// The living processes below this one, apart from the `spared` and those below them.
pub fn descendants(spared: &[Pid]) -> Vec<Process> {
    let mut children = BTreeMap::<Pid, Vec<Process>>::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok()).map(Pid::from_raw);
        if let Some(process) = pid.filter(|pid| !spared.contains(pid)).and_then(Process::read) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut found = children.remove(&getpid()).unwrap_or_default();
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children.remove(&process.pid).unwrap_or_default());
        next += 1;
    }
    found.retain(|process| !process.is_zombie);
    found
}

/// Makes orphans below this process its children, so that none can slip away.
pub fn adopt_orphans() {
    let _ = prctl::set_child_subreaper(true);
}

/// Collects children that have ended, and says whether any is left.
pub fn reap() -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return true,
            Ok(_) => {}
            Err(_) => return false,
        }
    }
}

/// Kills until nothing is left, since a process may fork while the list is read.
pub fn kill_descendants(spared: &[Pid]) {
    let deadline = Instant::now() + KILL_TIMEOUT;
    loop {
        let living = descendants(spared);
        if living.is_empty() || Instant::now() > deadline {
            return;
        }
        for process in living {
            let _ = kill(process.pid, Signal::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Lets stopped processes go on, so that they can act on a signal.
pub fn continue_descendants() {
    for process in descendants(&[]) {
        let _ = kill(process.pid, Signal::SIGCONT);
    }
}

/// Sends any signal, the real-time ones too. A negative `pid` names a process group.
pub fn send_signal(pid: i32, signal: i32) {
    // SAFETY: `kill` takes only numbers.
    unsafe { libc::kill(pid, signal) };
}

/// Signals a process's main thread, but only if it has a handler, without which it would die.
pub fn signal_main_thread(pid: i32, signal: i32) -> bool {
    let caught = status(&pid.to_string(), "SigCgt:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let has_handler = caught.is_some_and(|mask| (mask >> (signal - 1)) & 1 == 1);
    // SAFETY: `tgkill` takes only numbers.
    has_handler && unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, signal) } == 0
}

/// `RANK`, as a process had it when it started.
pub fn rank_variable(pid: i32) -> Option<u32> {
    let variables = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    String::from_utf8_lossy(&variables).split('\0').find_map(|it| it.strip_prefix("RANK=")?.parse().ok())
}

/// How a child is started.
#[derive(Default)]
pub struct Detached {
    /// What it gets if the thread that starts it dies.
    pub on_parent_death: Option<Signal>,
    /// The CPUs that it is bound to.
    pub cpus: Option<nix::sched::CpuSet>,
    /// A descriptor for it to inherit.
    pub keeps: Option<RawFd>,
}

impl Detached {
    /// Starts it in a session of its own: a terminal's Ctrl-C then reaches only the head, which passes it on
    /// once, and the child may still read the terminal.
    pub fn spawn(self, command: &mut Command) -> io::Result<Child> {
        hpurun_node::command::log_start(command);
        let prepare = move || {
            setsid()?;
            prctl::set_pdeathsig(self.on_parent_death)?;
            if let Some(cpus) = &self.cpus {
                // CPUs can be taken away after planning. Running unbound is then better than not running.
                let _ = nix::sched::sched_setaffinity(Pid::from_raw(0), cpus);
            }
            // SAFETY: `fcntl` only clears a flag of a descriptor that the caller holds open.
            if self.keeps.is_some_and(|descriptor| unsafe { libc::fcntl(descriptor, libc::F_SETFD, 0) } != 0)
            {
                return Err(io::Error::last_os_error());
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) }.spawn()
    }
}

pub fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}

/// What a child used, with the children that it waited for.
pub struct Ended {
    pub status: ExitStatus,
    pub cpu_seconds: f64,
    pub peak_memory_bytes: u64,
}

/// Waits for one child, and meanwhile reaps every other, as a container's first process must.
pub fn wait_for(child: Pid) -> io::Result<Ended> {
    loop {
        let mut status = 0;
        // SAFETY: `rusage` is plain numbers, and both pointers are to locals that outlive the call.
        let (pid, usage) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::wait4(-1, &raw mut status, 0, &raw mut usage), usage)
        };
        let error = io::Error::last_os_error();
        if pid == child.as_raw() {
            let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
            return Ok(Ended {
                status: ExitStatus::from_raw(status),
                cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
                peak_memory_bytes: usage.ru_maxrss.cast_unsigned() * 1024,
            });
        }
        if pid < 0 && error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}

/// A line of this process's `/proc/self/status`, without its name.
pub fn own_status(name: &str) -> Option<String> {
    status("self", name)
}

fn status(process: &str, name: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.split_whitespace().next()?.to_owned()))
}

/// The rows and columns of the terminal behind a descriptor, if it is one.
pub fn terminal_size(descriptor: RawFd) -> Option<(u16, u16)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`, or fails.
    (unsafe { libc::ioctl(descriptor, libc::TIOCGWINSZ, &raw mut size) } == 0)
        .then_some((size.ws_row, size.ws_col))
}

/// Whether stdout and stderr are the same file, as at a terminal or after `2>&1`.
pub fn has_one_output() -> bool {
    let identity = |stat: libc::stat| (stat.st_dev, stat.st_ino);
    fstat(io::stdout()).map(identity) == fstat(io::stderr()).map(identity)
}
