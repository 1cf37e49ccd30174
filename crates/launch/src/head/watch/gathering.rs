//! Before the start: no rank runs until every rank's node has accepted its plan.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::record::Failure;
use hpurun_core::{Cause, Error, Result, secrets};

use super::{Member, Phase, Watch};
use crate::head::connections::SupervisorServer;
use crate::head::{Notice, starting};
use crate::session::Session;
use crate::wire::{Delivery, Hello, Order, Preparation, Sender, Streams};
use crate::{Job, Placement, RankPlan, diagnosis, folder, process};

/// Time for ssh, and for a worker to compile the emulator.
const GATHERING_TIMEOUT: Duration = Duration::from_secs(600);

impl Watch<'_> {
    /// On a thread of its own, so that a signal need not wait for the workers.
    pub(super) fn wait_for_workers(&self) {
        let (plan, environment, notify) = (self.plan.clone(), self.environment.clone(), self.notify.clone());
        thread::spawn(move || {
            drop(notify.send(Notice::WorkersAnswered(starting::reach_workers(&plan, &environment))));
        });
    }

    pub(super) fn start_supervisors(&mut self, sessions: Vec<Session>) -> Result<()> {
        self.sessions = sessions;
        let token = folder::random_word()?;
        let server = SupervisorServer {
            token: token.clone(),
            folder: Arc::clone(&self.folder),
            console: Arc::clone(&self.console),
            notify: self.notify.clone(),
        };
        let address = server.listen(starting::listening_address(&self.plan.placement)?)?;
        starting::spawn(self.plan, self.environment, &self.folder, (address, &token), self.notify.clone())?;
        self.launcher_is_running = true;
        self.deadline = Some(Instant::now() + GATHERING_TIMEOUT);
        Ok(())
    }

    pub(super) fn on_hello(&mut self, hello: Hello, supervisor: Sender) -> Result<()> {
        let Self { plan, environment, folder, .. } = self;
        let topology = hello.topology;
        if topology.world_size != plan.placement.world_size() || self.members.contains_key(&topology.rank) {
            return Err(Error::failed(format!(
                "mpirun started {topology}, which is not what hpurun asked for"
            ))
            .fix("unset any OMPI_*, PRTE_* and PMI_* variables that place ranks"));
        }
        let member = Member { hello, supervisor, plan: None, last_event: None, exit: None, is_gone: false };
        self.members.insert(topology.rank, member);
        let (plan, environment, folder) = (*plan, *environment, Arc::clone(folder));
        if self.members.len() < self.plan.placement.started_ranks() {
            return Ok(());
        }
        let nodes: Vec<_> = self.members.values().map(|member| member.hello.node.as_str()).collect();
        let free_port = self.members.values().next().map_or(0, |first| first.hello.free_port);
        let study = plan.job.script.as_ref().and_then(|script| script.study_folder.as_deref());
        let first_start = folder::claimed_at(study.unwrap_or(&folder.path));
        for Member { hello, supervisor, .. } in self.members.values() {
            let mut place = plan.placement.place(hello.topology, &nodes, free_port, &folder.id, &folder.path);
            (place.attempt, place.first_start) = (folder.attempt, first_start);
            if matches!(plan.placement, Placement::Workers(..)) {
                place.interface.clone_from(&hello.interface);
            }
            // Engines learn it from rank 0, through MPI.
            let needs_host = plan.job.training().is_none() || hello.topology.rank == 0;
            if place.first_host.is_none() && needs_host {
                place.first_host = match environment.get("MASTER_ADDR") {
                    Some(given) => Some(given.to_owned()),
                    None => starting::first_host_by_folder(&folder, hello.topology.rank)?,
                };
            }
            let private = match &plan.placement {
                Placement::Workers(_, workers) => {
                    let session = self.sessions.get(workers.host_of(hello.topology.rank));
                    Delivery::File(session.map(|session| session.file.clone()).unwrap_or_default())
                }
                _ => Delivery::Enclosed(Box::new(starting::private(plan, environment))),
            };
            let preparation = Preparation { private, place, working_folder: std::env::current_dir()?.into() };
            supervisor.send(&Order::Prepare(Box::new(preparation)))?;
        }
        Ok(())
    }

    pub(super) fn on_ready(&mut self, rank: u32, plan: RankPlan) -> Result<()> {
        self.members.entry(rank).and_modify(|member| member.plan = Some(plan));
        let Some(plans) =
            self.members.values().map(|member| member.plan.as_ref()).collect::<Option<Vec<_>>>()
        else {
            return Ok(());
        };
        // Every supervisor has read its file.
        self.sessions.clear();
        check_alike(&plans)?;
        self.observer.starting(&plans, &self.folder.path);
        plans.iter().for_each(|plan| log_decisions(plan, &self.plan.job, self.folder.attempt));
        let by_line = self.plan.placement.world_size() > 1;
        let terminals = if by_line || !self.observer.is_transparent() {
            [None; 2]
        } else {
            [1, 2].map(process::terminal_size)
        };
        let merged = self.observer.is_transparent() && process::has_one_output();
        self.order(&Order::Start(Streams { by_line, merged, terminals }));
        self.has_started = true;
        self.enter(Phase::Running);
        Ok(())
    }

    pub(super) fn launcher_log(&self) -> String {
        let log = std::fs::read(self.folder.log_path(starting::LAUNCHER_LOG)).unwrap_or_default();
        diagnosis::tail(&String::from_utf8_lossy(&log))
    }

    pub(super) fn launcher_failure(&self, what: &str) -> Failure {
        let is_missing = |rank: &u32| self.members.get(rank).is_none_or(|member| member.plan.is_none());
        let error = match (&self.plan.placement, self.has_started) {
            (Placement::Alone { .. } | Placement::Rank(_), _) => {
                Error::failed(format!("the supervisor {what}"))
            }
            (_, true) => Error::failed(format!("mpirun {what}")),
            (placement, false) => {
                let missing: Vec<_> =
                    (0..placement.world_size()).filter(is_missing).map(|rank| rank as usize).collect();
                Error::failed(format!("mpirun {what}; ranks that never reported: {}", hpurun_node::format_cpu_list(&missing)))
                    .fix("check that hpurun and MPI are at the same paths on every node, and that the workers can reach this one")
            }
        };
        Failure { log_tail: self.launcher_log(), ..Failure::new(Cause::Launch, error) }
    }
}

/// For `-v` and `-vv`. A supervisor's own messages would go only to the launcher's log.
fn log_decisions(plan: &RankPlan, job: &Job, attempt: u32) {
    let (rank, node) = (plan.topology.rank, &plan.node);
    let words: Vec<_> =
        job.command_line_of(attempt).iter().map(|word| word.to_string_lossy().into_owned()).collect();
    tracing::debug!("rank {rank} on {node} starts {}", secrets::mask_command(&words).join(" "));
    tracing::debug!("rank {rank} has {}", plan.resources());
    for variable in &plan.variables {
        tracing::trace!("rank {rank}: {variable} ({})", variable.why);
    }
}

/// Collectives need the same cards and driver on every node.
fn check_alike(plans: &[&RankPlan]) -> Result<()> {
    let hardware = |plan: &RankPlan| match (plan.generation, &plan.driver) {
        (Some(generation), Some(driver)) => format!("{generation} with driver {driver}"),
        (Some(generation), None) => generation.to_string(),
        (None, _) => format!("only {}", plan.device),
    };
    let first = plans[0];
    match plans.iter().find(|plan| {
        (plan.device, plan.generation, &plan.driver) != (first.device, first.generation, &first.driver)
    }) {
        None => Ok(()),
        Some(other) => Err(Error::failed(format!(
            "the workers differ: {} has {}, and {} has {}",
            first.node,
            hardware(first),
            other.node,
            hardware(other)
        ))
        .fix("select one kind of node with a nodeSelector, or exclude the node that differs")),
    }
}
