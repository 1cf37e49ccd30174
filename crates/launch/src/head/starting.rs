//! Starting the supervisors, and what each is told.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::{Error, Result, variables};
use hpurun_node::Environment;
use hpurun_request::{Request, SuperviseRank};
use nix::sys::signal::Signal;
use nix::unistd::{getpgrp, tcgetpgrp};

use super::Notice;
use crate::folder::RunFolder;
use crate::mpijob::Host;
use crate::process::{self, Detached};
use crate::session::Session;
use crate::wire::Private;
use crate::{Placement, Plan, mpijob, mpirun};

/// Where mpirun's own messages go.
pub const LAUNCHER_LOG: &str = "launcher.log";
const FIRST_RANK_TIMEOUT: Duration = Duration::from_secs(20);

/// The address to listen on: loopback, unless ranks are on other hosts.
pub fn listening_address(placement: &Placement) -> Result<IpAddr> {
    match placement {
        Placement::Workers(_, workers) => workers.route_back(),
        _ => Ok(Ipv4Addr::LOCALHOST.into()),
    }
}

/// Starts mpirun, or the only supervisor, and sends a notice when it ends.
pub fn spawn(
    plan: &Plan,
    environment: &Environment,
    folder: &RunFolder,
    head: (SocketAddr, &str),
    notify: mpsc::Sender<Notice>,
) -> Result<()> {
    let (mut command, through_mpirun) = match &plan.placement {
        Placement::Local(mpirun, ranks) => (mpirun.local(*ranks, environment)?, true),
        Placement::Workers(mpirun, workers) => (mpirun.remote(workers, environment)?, true),
        alone => {
            let mut command = Command::new(std::env::current_exe()?);
            let topology = serde_json::to_string(&alone.own_ranks()[0]).map_err(io::Error::from)?;
            command.args(Request::from(SuperviseRank {}).to_args()).env(variables::HEAD_TOPOLOGY, topology);
            (command, false)
        }
    };
    let log = fs_err::OpenOptions::new().create(true).append(true).open(folder.log_path(LAUNCHER_LOG))?;
    command
        .env(variables::HEAD, head.0.to_string())
        .env(variables::HEAD_TOKEN, head.1)
        .stdout(log.try_clone()?.into_file())
        .stderr(log.into_file());
    // mpirun reads a terminal only from the foreground, where it must not be.
    if plan.job.training().is_some() {
        command.stdin(Stdio::null());
    } else if through_mpirun && io::stdin().is_terminal() {
        command.stdin(if tcgetpgrp(io::stdin()) == Ok(getpgrp()) { Stdio::piped() } else { Stdio::null() });
    }
    // A lone supervisor must outlive this process, to clean up after it.
    let detached =
        Detached { on_parent_death: through_mpirun.then_some(Signal::SIGTERM), ..Detached::default() };
    let mut child = (detached.spawn(&mut command)).map_err(|error| {
        Error::failed(format!("cannot start {}: {error}", command.get_program().display()))
    })?;
    if let Some(mut stdin) = child.stdin.take() {
        thread::spawn(move || io::copy(&mut io::stdin(), &mut stdin));
    }
    let child = process::pid_of(&child);
    thread::spawn(move || {
        process::wait_for(child).map(|ended| drop(notify.send(Notice::LauncherEnded(ended.status))))
    });
    Ok(())
}

/// The job, with the head's variables as every rank should have them whatever sshd and mpirun did on the way.
pub fn private(Plan { job, placement, .. }: &Plan, environment: &Environment) -> Private {
    let wanted = |name: &OsString| match placement {
        Placement::Local(..) => !mpirun::is_leftover(name),
        Placement::Workers(..) => !mpirun::is_leftover(name) && !mpijob::is_specific_to_pod(name),
        Placement::Alone { .. } | Placement::Rank(_) => false,
    };
    let forwarded = environment.iter().filter(|(name, _)| wanted(name));
    Private {
        job: job.clone(),
        environment: forwarded.map(|(name, value)| (name.clone(), value.clone())).collect(),
    }
}

/// Waits for the workers, if there are any, and sends each of them the job.
pub fn reach_workers(plan: &Plan, environment: &Environment) -> Result<Vec<Session>> {
    let Placement::Workers(_, workers) = &plan.placement else { return Ok(Vec::new()) };
    let private = serde_json::to_string(&private(plan, environment)).map_err(io::Error::from)?;
    let open = |host: &Host| Session::open(&host.name, environment, &private);
    let open_all = || -> Result<_> {
        thread::scope(|scope| {
            let opening: Vec<_> = workers.hosts.iter().map(|host| scope.spawn(move || open(host))).collect();
            opening.into_iter().flat_map(|thread| thread.join()).collect()
        })
    };
    // A name may stop resolving for a moment between the two logins.
    workers.wait(environment)?;
    open_all().or_else(|_| workers.wait(environment).and_then(|()| open_all()))
}

/// Rank 0's address where another launcher does not give it. It passes through the run folder.
pub fn first_host_by_folder(folder: &RunFolder, rank: u32) -> Result<Option<String>> {
    if rank == 0 {
        // A Pod's bare name resolves only inside it.
        let name = hpurun_node::host_name();
        let address = (name.as_str(), 0)
            .to_socket_addrs()
            .into_iter()
            .flatten()
            .find(|address| !address.ip().is_loopback());
        return folder.first_host(Some(address.map_or(name, |address| address.ip().to_string())));
    }
    let deadline = Instant::now() + FIRST_RANK_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(host) = folder.first_host(None)? {
            return Ok(Some(host));
        }
        thread::sleep(Duration::from_millis(100));
    }
    tracing::warn!(
        fix = "set MASTER_ADDR for all ranks, or pass --out with a folder that all nodes share",
        "rank 0's address is unknown, so rank {rank} starts without MASTER_ADDR"
    );
    Ok(None)
}
