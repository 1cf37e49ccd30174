//! Flags, variables and node facts, resolved into one value that is printed or launched.

mod request;

use std::path::{Path, PathBuf};

use hpurun_core::{Error, MAX_RANKS, Result, Topology, counted};
use hpurun_node::{Environment, Node, python};
use hpurun_request::{HostFlags, RankCount};
use sha2::{Digest, Sha256};

use crate::launcher::{Family, Launcher};
use crate::mpijob::{self, Workers};
use crate::rank::Place;
use crate::{Job, Mpirun, RankPlan};

/// Below Linux's range for outgoing connections.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..29_000;

/// Where the ranks run, and who starts them.
#[derive(Clone, Debug)]
pub enum Placement {
    /// One process here, with rank variables only if a count was given.
    Alone {
        /// Whether it gets rank variables.
        as_rank: bool,
    },
    /// This process is one rank of another launcher's job.
    Rank(Launcher),
    /// mpirun starts this many ranks here.
    Local(Mpirun, u32),
    /// mpirun starts them on other hosts.
    Workers(Mpirun, Workers),
}

impl Placement {
    /// Another launcher comes first, then a hostfile, then this node.
    pub fn resolve(count: RankCount, hosts: &HostFlags, environment: &Environment) -> Result<Self> {
        let hostfile = hosts.hostfile.as_deref();
        if let RankCount::Total(ranks) | RankCount::PerNode(ranks) = count
            && !(1..=MAX_RANKS).contains(&ranks)
        {
            return Err(Error::usage(format!("{ranks} ranks cannot be started"))
                .fix(format!("ask for 1 to {MAX_RANKS}")));
        }
        if let Some(launcher) = Launcher::detect(environment, Family::of_parent())? {
            let Topology { world_size, local_size, rank, .. } = launcher.topology;
            if let (Some(hostfile), 0, 2..) = (hostfile, rank, world_size) {
                let (hostfile, family) = (hostfile.display(), launcher.family);
                tracing::warn!("the hostfile {hostfile} is not used, since {family} has placed the ranks");
            }
            match count {
                RankCount::Unstated => return Ok(Self::Rank(launcher)),
                RankCount::Total(ranks) if ranks == world_size => return Ok(Self::Rank(launcher)),
                RankCount::PerNode(ranks) if ranks == local_size => return Ok(Self::Rank(launcher)),
                // A launcher's only task may start ranks of its own.
                _ if world_size == 1 => {}
                RankCount::Total(ranks) | RankCount::PerNode(ranks) => {
                    let Launcher { family, topology, .. } = launcher;
                    return Err(Error::usage(format!(
                        "{} requested, but {family} has started this as {topology}",
                        counted(ranks, "rank")
                    ))
                    .fix("remove -n under another launcher, or start hpurun without that launcher"));
                }
            }
        }
        if let Some(hostfile) =
            hostfile.map(Path::to_owned).or_else(|| mpijob::operators_hostfile(environment))
        {
            let workers = Workers::read(&hostfile, count, hosts.worker_timeout(), environment)?;
            return Ok(Self::Workers(Mpirun::find(environment)?, workers));
        }
        Ok(match count {
            RankCount::Unstated => Self::Alone { as_rank: false },
            RankCount::Total(1) | RankCount::PerNode(1) => Self::Alone { as_rank: true },
            RankCount::Total(ranks) | RankCount::PerNode(ranks) => {
                Self::Local(Mpirun::find(environment)?, ranks)
            }
        })
    }

    /// The number of ranks in the job.
    pub fn world_size(&self) -> u32 {
        match self {
            Self::Alone { .. } => 1,
            Self::Rank(launcher) => launcher.topology.world_size,
            Self::Local(_, ranks) => *ranks,
            Self::Workers(_, workers) => workers.ranks(),
        }
    }

    /// How many ranks this hpurun starts, on any node.
    pub(crate) fn started_ranks(&self) -> usize {
        if matches!(self, Self::Rank(_)) { 1 } else { self.world_size() as usize }
    }

    /// The ranks on this node that this hpurun starts.
    pub fn own_ranks(&self) -> Vec<Topology> {
        match self {
            Self::Alone { .. } => vec![Topology::ALONE],
            Self::Rank(launcher) => vec![launcher.topology],
            Self::Local(_, ranks) => (0..*ranks).map(|rank| Topology::on_one_node(rank, *ranks)).collect(),
            Self::Workers(..) => Vec::new(),
        }
    }

    /// Whether this hpurun speaks for the job. Under another launcher, only rank 0's does.
    pub fn is_first(&self) -> bool {
        !matches!(self, Self::Rank(launcher) if launcher.topology.rank > 0)
    }

    /// Such as "16 ranks on 2 hosts, through Open MPI 4.1.6".
    pub fn describe(&self) -> String {
        let ranks = counted(self.world_size(), "rank");
        match self {
            Self::Alone { .. } => ranks,
            Self::Rank(launcher) => format!("{ranks}, started by {}", launcher.family),
            Self::Local(mpirun, _) => format!("{ranks}, through {}", mpirun.version),
            Self::Workers(mpirun, workers) => {
                format!("{ranks} on {}, through {}", counted(workers.hosts.len(), "host"), mpirun.version)
            }
        }
    }

    /// What follows for one rank. `nodes` has every rank's host name, where they are known.
    pub(crate) fn place(
        &self,
        topology: Topology,
        nodes: &[&str],
        free_port: u16,
        id: &str,
        out: &Path,
    ) -> Place {
        let mut distinct: Vec<&str> = Vec::new();
        for node in nodes {
            if !distinct.contains(node) {
                distinct.push(node);
            }
        }
        let index = distinct.iter().position(|node| Some(node) == nodes.get(topology.rank as usize));
        let mut place = Place {
            topology,
            launcher: Some("hpurun".to_owned()),
            foreign: false,
            may_be_bound: false,
            node: Some((index.unwrap_or(0) as u32, distinct.len().max(1) as u32)),
            workers: Vec::new(),
            first_host: Some("127.0.0.1".to_owned()),
            port: free_port,
            interface: None,
            id: id.to_owned(),
            attempt: 1,
            first_start: 0.0,
            out: out.to_owned(),
        };
        match self {
            Self::Alone { as_rank: false } => place.launcher = None,
            Self::Alone { .. } | Self::Local(..) => {}
            Self::Workers(_, workers) => {
                place.workers = workers.hosts.iter().map(|host| host.name.clone()).collect();
                place.first_host = place.workers.first().cloned();
            }
            Self::Rank(launcher) => {
                let Topology { rank, world_size, local_rank, local_size } = topology;
                let in_blocks = local_size == world_size
                    || (world_size.is_multiple_of(local_size) && rank % local_size == local_rank);
                place.launcher = Some(launcher.family.to_string());
                place.foreign = true;
                place.may_be_bound = launcher.family != Family::Torchrun;
                place.node = in_blocks.then_some((rank / local_size, world_size / local_size));
                if local_size < world_size {
                    place.first_host.clone_from(&launcher.first_host);
                }
                // The ranks cannot talk to each other yet, so each works the same port out.
                let digest = Sha256::digest(&launcher.launch);
                place.port = DERIVED_PORTS.start
                    + u16::from_be_bytes([digest[0], digest[1]]) % DERIVED_PORTS.len() as u16;
            }
        }
        place
    }
}

/// A job, and where it runs.
#[derive(Clone, Debug)]
pub struct Plan {
    pub job: Job,
    pub placement: Placement,
    /// The plans of this node's ranks. Each supervisor draws its own up again, with the real port and folder.
    pub ranks: Vec<RankPlan>,
}

impl Plan {
    /// Refuses whatever can be known not to work, before anything is started or written.
    pub fn new(
        mut job: Job,
        placement: Placement,
        out: Option<&Path>,
        node: &Node,
        environment: &Environment,
    ) -> Result<Self> {
        let may_have_cards = !node.cards.is_empty() || matches!(placement, Placement::Workers(..));
        if let Some(candidate) = job.python.as_ref().filter(|_| may_have_cards && job.interpreter.is_none()) {
            job.interpreter = Some(python::describe(&candidate.path)?);
        }
        if job.emulation.is_some() && job.python.is_none() {
            return Err(python::not_found());
        }
        let out = out.map_or_else(|| Ok(PathBuf::from("(a new folder)")), std::path::absolute)?;
        let plan_rank = |topology| {
            let place = placement.place(topology, &[], 0, "(the run's ID)", &out);
            RankPlan::new(&job, &place, node, environment)
        };
        let ranks = placement.own_ranks().into_iter().map(plan_rank).collect::<Result<_>>()?;
        Ok(Self { job, placement, ranks })
    }

    /// Unpacks and compiles the emulator, if this node's ranks need it.
    pub fn prepare_emulator(&self) -> Result<()> {
        if let (Some(_), Some(python), false) = (&self.job.emulation, &self.job.python, self.ranks.is_empty())
        {
            hpurun_emulator::install(&python.path, &Environment::current().cache_folder())?;
        }
        Ok(())
    }

    /// The command that starts the ranks, if mpirun does.
    pub fn mpirun_line(&self, environment: &Environment) -> Option<Vec<String>> {
        let command = match &self.placement {
            Placement::Local(mpirun, ranks) => mpirun.local(*ranks, environment).ok()?,
            Placement::Workers(mpirun, workers) => mpirun.remote(workers, environment).ok()?,
            _ => return None,
        };
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        Some(words.map(|word| word.to_string_lossy().into_owned()).collect())
    }
}
