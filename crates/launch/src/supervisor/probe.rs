//! The supervisor's end of the probe: a private folder that holds it, and a socket on which it reports.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use hpurun_core::{Device, Error, Result};
use hpurun_node::Environment;
use hpurun_probe::{Message, Settings, kept};
use nix::sys::socket::{Shutdown, getsockopt, shutdown, sockopt};
use tempfile::TempDir;

use super::{Shared, activity};
use crate::rank::Place;
use crate::wire::{Report, Sender};
use crate::{Job, RankPlan, ScriptOptions, folder};

pub struct Probe {
    folder: TempDir,
    socket: UnixListener,
}

impl Probe {
    /// If it cannot be set up, a run that only wanted its measurements goes on, with a warning in its plan.
    pub fn prepare(
        job: &Job,
        place: &Place,
        plan: &mut RankPlan,
        environment: &Environment,
    ) -> Result<Option<Self>> {
        let Some(script) = job.script.as_ref().filter(|it| it.measure || it.study_folder.is_some()) else {
            return Ok(None);
        };
        let has_real_gaudi = plan.device == Device::Hpu && job.emulation.is_none();
        let settings = Settings { has_real_gaudi, ..settings(script, place)? };
        let is_needed = settings.last_step.is_some() || settings.profile || settings.keep_folder.is_some();
        match Self::unpack(&settings, environment.get("TMPDIR").unwrap_or("/tmp")) {
            Ok(probe) => Ok(Some(probe)),
            Err(error) => {
                let error = Error::failed(format!("the script's steps cannot be measured: {error}"))
                    .fix("set TMPDIR to a folder that you can write to");
                if is_needed {
                    return Err(error);
                }
                plan.warnings.push(error);
                Ok(None)
            }
        }
    }

    fn unpack(settings: &Settings, parent: &str) -> Result<Self> {
        let private = std::fs::Permissions::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix("hpurun-probe-").permissions(private).tempdir_in(parent)?;
        hpurun_probe::unpack(folder.path(), settings)?;
        // The path of a socket in the folder could be over the limit of 108 bytes.
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&settings.socket)?)?;
        Ok(Self { folder, socket })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Relays what this user's processes report. One that names no rank is `own_rank`.
    pub(super) fn listen(&self, own_rank: u32, head: &Sender, shared: &Arc<Shared>) -> Result<Listener> {
        let (socket, head, shared) = (self.socket.try_clone()?, head.clone(), Arc::clone(shared));
        let thread = thread::spawn(move || {
            thread::scope(|scope| {
                for connection in socket.incoming().map_while(std::io::Result::ok) {
                    let Ok(peer) = getsockopt(&connection, sockopt::PeerCredentials) else { continue };
                    if peer.uid() == nix::unistd::geteuid().as_raw() {
                        let (head, reporters) = (&head, &shared.reporters);
                        scope.spawn(move || serve(&connection, peer.pid(), own_rank, head, reporters));
                    }
                }
            });
        });
        Ok(Listener { socket: self.socket.try_clone()?, thread })
    }
}

fn settings(script: &ScriptOptions, place: &Place) -> Result<Settings> {
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let out = std::fs::canonicalize(&place.out).unwrap_or_else(|_| place.out.clone());
    let for_retry = (place.attempt > 1).then(|| kept::folder_of_retry(&out, place.attempt));
    Ok(Settings {
        socket: format!("hpurun-{}", folder::random_word()?),
        run_folder: text(out),
        measure: script.measure,
        last_step: script.preempt_at.or(script.steps),
        stack_signal: script.stall_limit.map(|_| activity::stack_signal()),
        profile: script.profile,
        has_real_gaudi: false,
        keep_folder: script.study_folder.as_deref().map(kept::folder_of_study).or(for_retry).map(text),
        study_folder: script.study_folder.clone().map(text),
        first_start: place.first_start,
        start: hpurun_core::now(),
        is_fit: script.fit_ranks.is_some(),
        trace_seed: script.trace_seed,
        add_rounding_noise: script.rounding_noise,
    })
}

pub struct Listener {
    socket: UnixListener,
    thread: JoinHandle<()>,
}

impl Listener {
    /// Once the rank's processes have ended, waits until all that they sent has been relayed.
    pub fn finish(self) {
        // Connections that are already waiting are still accepted.
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Read);
        let _ = self.thread.join();
    }
}

#[derive(Default)]
struct Reporter {
    /// The process that now reports for the rank.
    pid: Option<i32>,
    /// Its connection, while it waits at its last step.
    waiting: Option<UnixStream>,
    /// With those of earlier processes, as when a shell script trains twice.
    steps: u64,
}

/// By rank.
#[derive(Default)]
pub struct Reporters(Mutex<BTreeMap<u32, Reporter>>);

impl Reporters {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Reporter>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn rank_of(&self, pid: i32) -> Option<u32> {
        self.lock().iter().find(|(_, reporter)| reporter.pid == Some(pid)).map(|(rank, _)| *rank)
    }

    pub fn is_waiting(&self, pid: i32) -> bool {
        self.lock().values().any(|reporter| reporter.pid == Some(pid) && reporter.waiting.is_some())
    }

    /// Of all ranks together.
    pub fn steps(&self) -> u64 {
        self.lock().values().map(|reporter| reporter.steps).sum()
    }

    /// Answers the processes that wait at their last step.
    pub fn release(&self, answer: &str) {
        for mut connection in self.lock().values_mut().filter_map(|reporter| reporter.waiting.take()) {
            let _ = connection.write_all(answer.as_bytes());
        }
    }
}

fn serve(mut connection: &UnixStream, pid: i32, own_rank: u32, head: &Sender, reporters: &Reporters) {
    let (mut rank, mut unsent) = (own_rank, None);
    let lines = BufReader::new(connection).lines().map_while(std::io::Result::ok);
    for line in lines {
        let message =
            serde_json::from_str(&line).unwrap_or_else(|error| Message::Fault { message: error.to_string() });
        match &message {
            Message::Hello { rank: given, .. } => {
                rank = given.unwrap_or(own_rank);
                let mut reporters = reporters.lock();
                let reporter = reporters.entry(rank).or_default();
                if *reporter.pid.get_or_insert(pid) != pid {
                    let _ = connection.write_all(b"taken");
                    continue;
                }
                let _ = connection.write_all(reporter.steps.to_string().as_bytes());
            }
            Message::Step { totals, logged, .. } => {
                reporters.lock().entry(rank).or_default().steps = totals.steps;
                // The head hears of the steps between logging steps only if they are the last.
                unsent = logged.is_none().then(|| message.clone());
                if unsent.is_some() {
                    continue;
                }
            }
            Message::LastStep => {
                reporters.lock().entry(rank).or_default().waiting = connection.try_clone().ok()
            }
            _ => {}
        }
        let _ = head.send(&Report::Probe(rank, message));
    }
    unsent.into_iter().for_each(|message| drop(head.send(&Report::Probe(rank, message))));
    if let Some(reporter) = reporters.lock().get_mut(&rank).filter(|reporter| reporter.pid == Some(pid)) {
        (reporter.pid, reporter.waiting) = (None, None);
    }
}
