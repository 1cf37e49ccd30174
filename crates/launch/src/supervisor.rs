//! The parent of one rank: it prepares the rank, relays its output and signals, and leaves nothing running.

mod activity;
mod output;
mod probe;
mod sampling;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::engine::{Assignment, Event};
use hpurun_core::record::RankRecord;
use hpurun_core::signals::STOPPING;
use hpurun_core::{Error, Mode, Result, Topology, variables};
use hpurun_node::{Environment, Node, Root};
use nix::sched::CpuSet;
use nix::sys::signal::{Signal, kill};
use nix::unistd::getpid;
use signal_hook::consts::{SIGINT, SIGQUIT};

use self::probe::{Probe, Reporters};
use self::sampling::Sampler;
use crate::launcher::Family;
use crate::process::{self, Detached};
use crate::rank::emulator_state;
use crate::wire::{self, Exit, Frame, Hello, Order, Preparation, Private, Report, Sender, Stream, Streams};
use crate::{RankPlan, signals};

/// How long the processes that a rank leaves behind have to end by themselves, and again after SIGTERM.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// The head's own settings, which would point an hpurun inside the rank at this run.
const NOT_FOR_THE_CHILD: [&str; 5] =
    [variables::HEAD, variables::HEAD_TOKEN, variables::HEAD_TOPOLOGY, variables::OUT, variables::RESUME];

/// What the thread that takes orders shares with the one that waits.
#[derive(Default)]
struct Shared {
    /// The child's process ID while it runs.
    child: AtomicI32,
    stopping: AtomicBool,
    killed: AtomicBool,
    /// By [`Stream`].
    closed: [AtomicBool; 3],
    /// What the rank has printed.
    output_bytes: AtomicU64,
    reporters: Reporters,
}

/// Serves the head that started this process, until it hangs up.
pub fn supervise() -> Result<()> {
    let own = Environment::current();
    let (Some(address), Some(token)) = (own.get(variables::HEAD), own.get(variables::HEAD_TOKEN)) else {
        return Err(
            Error::usage("this command is internal to hpurun").fix("use `hpurun run` or `hpurun train`")
        );
    };
    process::adopt_orphans();
    let unreachable =
        |error: io::Error| Error::failed(format!("cannot reach the launcher at {address}: {error}"));
    let connection = TcpStream::connect(address).map_err(unreachable)?;
    let head = Sender::of(&connection)?;
    let free_port = TcpListener::bind("0.0.0.0:0")?.local_addr()?.port();
    let hello = Hello {
        token: token.to_owned(),
        topology: topology(&own)?,
        node: hpurun_node::host_name(),
        free_port,
        interface: hpurun_node::interface_with(connection.local_addr()?.ip()),
    };
    head.send(&hello).map_err(unreachable)?;
    let relay = head.clone();
    signals::on_signal(move |signal| drop(relay.send(&Report::Signalled(signal))))?;

    let shared = Arc::new(Shared::default());
    let orders = take_orders(connection, Arc::clone(&shared));
    let serve = || {
        let Ok(Order::Prepare(preparation)) = orders.recv() else { return Ok(()) };
        let rank = Rank::prepare(*preparation, &own)?;
        head.send(&Report::Ready(Box::new(rank.plan.clone())))?;
        let Ok(Order::Start(streams)) = orders.recv() else { return Ok(()) };
        let exit = rank.run(streams, &head, &shared)?;
        Ok(head.send(&Report::Exited(Box::new(exit)))?)
    };
    if let Err(error) = serve() {
        let _ = head.send(&Report::Refused(error));
    }
    // If this process ended now, mpirun might end the other ranks before their time.
    while orders.recv().is_ok() {}
    Ok(())
}

fn topology(environment: &Environment) -> Result<Topology> {
    match environment.get(variables::HEAD_TOPOLOGY) {
        Some(given) => serde_json::from_str(given).map_err(|error| Error::usage(error.to_string())),
        None if environment.get("OMPI_COMM_WORLD_RANK").is_some() => Family::OpenMpi.topology(environment),
        None => Family::Hydra.topology(environment),
    }
}

/// Carries out signals itself, and passes the other orders on. The channel ends when the head has gone.
fn take_orders(mut connection: TcpStream, shared: Arc<Shared>) -> mpsc::Receiver<Order> {
    let (sender, receiver) = mpsc::channel();
    let kill_all = |shared: &Shared| {
        shared.killed.store(true, SeqCst);
        process::kill_descendants(&[]);
    };
    let (started, running) = mpsc::channel::<i32>();
    let for_signals = Arc::clone(&shared);
    // A signal may be ordered in the moment between the order to start and the child's birth.
    thread::spawn(move || {
        for signal in running {
            while for_signals.child.load(SeqCst) == 0 {
                thread::sleep(Duration::from_millis(1));
            }
            pass_on(signal, &for_signals);
        }
    });
    thread::spawn(move || {
        while let Ok(Frame::Message(order)) = wire::receive(&mut connection) {
            match order {
                Order::Signal(signal) => drop(started.send(signal)),
                Order::Close(stream) => shared.closed[stream as usize].store(true, SeqCst),
                // A script that is the child itself can exit with 0. A shell around it would go on to its next line.
                Order::Finish if shared.reporters.is_waiting(shared.child.load(SeqCst)) => {
                    shared.killed.store(true, SeqCst);
                    shared.reporters.release("exit");
                }
                Order::Finish | Order::Kill => kill_all(&shared),
                Order::Prepare(_) | Order::Start(_) => drop(sender.send(order)),
            }
        }
        kill_all(&shared);
    });
    receiver
}

/// A terminal's signals go to the child's whole group, as they would from there. Others go to the child alone, as
/// from `kill`: they would kill DataLoader workers under a script that is trying to save.
fn pass_on(signal: i32, shared: &Shared) {
    let child @ 1.. = shared.child.load(SeqCst) else { return };
    let stops = STOPPING.contains(&signal);
    shared.stopping.fetch_or(stops, SeqCst);
    process::send_signal(if [SIGINT, SIGQUIT].contains(&signal) { -child } else { child }, signal);
    if stops {
        process::continue_descendants();
        shared.reporters.release("continue");
    }
}

struct Rank {
    plan: RankPlan,
    node: Node,
    command: Command,
    is_engine: bool,
    emulator_state: Option<std::path::PathBuf>,
    probe: Option<Probe>,
    _scontrol: Option<tempfile::TempDir>,
    stall_limit: Option<Duration>,
}

impl Rank {
    fn prepare(preparation: Preparation, own: &Environment) -> Result<Self> {
        let Preparation { private, place, working_folder } = preparation;
        let Private { job, environment } = private.open()?;
        let environment: Environment =
            own.iter().map(|(name, value)| (name.clone(), value.clone())).chain(environment).collect();
        std::env::set_current_dir(&working_folder).map_err(|error| {
            Error::usage(format!("cannot enter the working folder {}: {error}", working_folder.display()))
                .fix("mount it at the same path on the launcher and the workers")
        })?;
        let node = job.probe_node();
        let mut plan = RankPlan::new(&job, &place, &node, &environment)?;
        let scontrol = plan.provide_scontrol(&environment)?;

        let line = job.command_line_of(place.attempt);
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]).envs(environment.iter());
        for variable in &plan.variables {
            match &variable.value {
                Some(value) => command.env(&variable.name, value),
                None => command.env_remove(&variable.name),
            };
        }
        for name in NOT_FOR_THE_CHILD {
            command.env_remove(name);
        }
        if plan.device == hpurun_core::Device::Hpu {
            fs_err::create_dir_all(environment.scratch_folder())?;
        }
        let probe = Probe::prepare(&job, &place, &mut plan, &environment)?;
        let mut folders: Vec<_> = probe.iter().map(|probe| probe.folder().to_owned()).collect();
        let unusable = |error| Error::usage(format!("HPURUN_CACHE or TMPDIR is unusable: {error}"));
        if let (Some(emulation), Some(python)) = (&job.emulation, &job.python) {
            let emulator = hpurun_emulator::install(&python.path, &environment.cache_folder())?;
            let release = hpurun_emulator::release_folder(&emulator, &emulation.release.to_string())?;
            let planned =
                plan.variables.iter().find(|it| it.name == "PATH").and_then(|it| it.value.as_deref());
            let programs = planned.map(AsRef::as_ref).or(environment.raw("PATH")).unwrap_or_default();
            let path = std::env::join_paths(std::env::split_paths(programs).chain([release.clone()]));
            command.env("PATH", path.map_err(unusable)?);
            folders.extend([emulator, release]);
        }
        if !folders.is_empty() {
            let listed = environment.raw("PYTHONPATH").filter(|path| !path.is_empty());
            let path = std::env::join_paths(
                folders.into_iter().chain(listed.into_iter().flat_map(std::env::split_paths)),
            );
            command.env("PYTHONPATH", path.map_err(unusable)?);
        }
        if let Some(options) = job.training() {
            let assignment = Assignment {
                options: options.clone(),
                device: plan.device,
                mode: plan.mode.unwrap_or(Mode::Eager),
                topology: place.topology,
                launcher: place.launcher.clone().unwrap_or_default(),
                first_host: place.first_host.clone(),
                out: place.out.clone(),
                python: job.interpreter.as_ref().map(|python| python.executable.clone()),
            };
            command.env(variables::ASSIGNMENT, serde_json::to_string(&assignment).map_err(io::Error::from)?);
        }
        let emulator_state = job.emulation.as_ref().map(|_| emulator_state(&environment, &place.id));
        let stall_limit = job.script.as_ref().and_then(|script| script.stall_limit);
        Ok(Self {
            plan,
            node,
            command,
            is_engine: job.training().is_some(),
            emulator_state,
            probe,
            _scontrol: scontrol,
            stall_limit,
        })
    }

    fn run(mut self, streams: Streams, head: &Sender, shared: &Arc<Shared>) -> Result<Exit> {
        let root = Root::from_environment();
        let oom_kills = hpurun_node::oom_kills(&root);
        let [(stdout, child_stdout), (stderr, child_stderr)] =
            [output::open(streams.terminals[0])?, output::open(streams.terminals[1])?];
        let child_stderr = if streams.merged {
            drop(child_stderr);
            child_stdout.try_clone()?
        } else {
            child_stderr
        };
        let (events, child_events) = io::pipe()?;
        let keeps = self.is_engine.then(|| child_events.as_raw_fd());
        self.command
            .stdout(child_stdout)
            .stderr(child_stderr)
            .envs(keeps.map(|pipe| (variables::EVENTS_FD, pipe.to_string())));
        let cpus = self.plan.cpus.as_ref().map(|cpus| {
            let mut set = CpuSet::new();
            for &cpu in cpus {
                let _ = set.set(cpu);
            }
            set
        });

        let started = Instant::now();
        let child = Detached { on_parent_death: Some(Signal::SIGKILL), cpus, keeps }.spawn(&mut self.command).map_err(|error| {
            Error::usage(format!("cannot start {}: {error}", self.command.get_program().display()))
                .fix("check that it is there on every node, and that a script's #! line is right and has no CRLF")
        })?;
        let child = process::pid_of(&child);
        shared.child.store(child.as_raw(), SeqCst);
        if shared.killed.load(SeqCst) {
            process::kill_descendants(&[]);
        }
        // With these ends closed here, the pipes end when the last of the rank's processes does.
        drop((self.command, child_events));
        let mut pumps =
            Vec::from([(Stream::Stdout, stdout), (Stream::Stderr, stderr)].map(|(stream, pipe)| {
                let (head, shared) = (head.clone(), Arc::clone(shared));
                thread::spawn(move || output::pump(pipe, stream, streams.by_line, &head, &shared))
            }));
        let relay = head.clone();
        pumps.push(thread::spawn(move || {
            let lines = BufReader::new(events).lines().map_while(io::Result::ok);
            lines
                .filter_map(|line| serde_json::from_str(&line).ok())
                .for_each(|event| drop(relay.send(&Report::Event(event))));
        }));
        let rank = self.plan.topology.rank;
        let listener = self.probe.as_ref().map(|probe| probe.listen(rank, head, shared)).transpose()?;
        let stacks = self.probe.as_ref().map(|probe| probe.folder().join("stacks"));
        let watcher = self.stall_limit.map(|limit| activity::watch(limit, rank, stacks, head, shared));
        let sampler = (self.plan.topology.local_rank == 0).then(|| Sampler::start(&self.node));

        let ended = process::wait_for(child)?;
        let (at, wall_seconds) = (hpurun_core::now(), started.elapsed().as_secs_f64());
        shared.child.store(-1, SeqCst);
        drop(watcher);
        let cards = sampler.map(Sampler::stop).unwrap_or_default();
        let leftovers = stop_leftovers(shared);
        if !leftovers.is_empty() {
            let message = format!(
                "stopped the processes that rank {} left running: {}",
                self.plan.topology.rank,
                leftovers.join(", ")
            );
            head.send(&Report::Event(Event::Note { message }))?;
        }
        pumps.into_iter().for_each(|pump| drop(pump.join()));
        listener.into_iter().for_each(probe::Listener::finish);
        let own_peak = process::own_status("VmHWM:").and_then(|kib| kib.parse::<u64>().ok());
        Ok(Exit {
            record: RankRecord {
                rank: self.plan.topology.rank,
                node: self.node.name,
                module_id: self.plan.module_id,
                cpus_available: self.node.cpus.usable() / f64::from(self.plan.topology.local_size),
                memory_limit_bytes: self.node.memory.limit,
                exit_code: ended.status.code(),
                signal: ended.status.signal(),
                wall_seconds,
                cpu_seconds: ended.cpu_seconds,
                peak_memory_bytes: ended.peak_memory_bytes,
                supervisor_peak_memory_bytes: own_peak.unwrap_or(0) * 1024,
            },
            at,
            out_of_memory: hpurun_node::oom_kills(&root) > oom_kills,
            cards,
            findings: self.emulator_state.map(|state| hpurun_emulator::findings(&state)).unwrap_or_default(),
        })
    }
}

/// Returns the names of the processes that had to be ended.
///
/// A helper such as `tee` needs a moment to finish. A shell dies of a signal at once and leaves the real program
/// behind, so after a signal the orphans get SIGTERM without delay, and the rest of the grace period.
fn stop_leftovers(shared: &Shared) -> Vec<String> {
    let started = Instant::now();
    let mut told = BTreeMap::new();
    while process::reap() && !shared.killed.load(SeqCst) {
        let stopping = shared.stopping.load(SeqCst);
        if !stopping && started.elapsed() > 2 * LEFTOVER_GRACE {
            break;
        }
        if stopping || started.elapsed() > LEFTOVER_GRACE {
            for orphan in process::descendants(&[]).into_iter().filter(|process| process.parent == getpid()) {
                if told.insert(orphan.pid, orphan.name).is_none() {
                    let _ =
                        kill(orphan.pid, Signal::SIGTERM).and_then(|()| kill(orphan.pid, Signal::SIGCONT));
                }
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    if process::reap() {
        process::kill_descendants(&[]);
        process::reap();
    }
    told.into_values().filter(|_| !shared.stopping.load(SeqCst)).collect()
}
