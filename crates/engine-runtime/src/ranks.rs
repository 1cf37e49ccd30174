//! The ranks of a run, as MPI knows them.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::net::TcpListener;

use hpurun_core::engine::Assignment;
use hpurun_core::{Error, Result, Topology};
use hpurun_train::Group;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

type AroundWait = fn(&mut dyn FnMut());

pub struct Ranks {
    /// A lone rank has none. Finalising waits for every rank, so a failing one must not do it by dropping.
    universe: Option<ManuallyDrop<Universe>>,
    topology: Topology,
    around_wait: Cell<AroundWait>,
}

impl Ranks {
    /// Asks MPI for this process's place, and holds the answer against the launcher's.
    pub(crate) fn join(job: &Assignment) -> Result<Self> {
        let around_wait = Cell::<AroundWait>::new(|wait| wait());
        if job.topology.world_size == 1 {
            return Ok(Self { universe: None, topology: Topology::ALONE, around_wait });
        }
        // PyTorch starts threads, but only this one calls MPI.
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
            .ok_or_else(|| Error::failed("MPI was already initialized"))?;
        let universe = ManuallyDrop::new(universe);
        let world = universe.world();
        // Open MPI 5 may number a node's ranks in another order than the job's, and the cards follow its order.
        let node = world.split_shared(job.topology.local_rank.cast_signed());
        let topology = Topology {
            rank: world.rank().cast_unsigned(),
            world_size: world.size().cast_unsigned(),
            local_rank: node.rank().cast_unsigned(),
            local_size: node.size().cast_unsigned(),
        };
        if topology != job.topology {
            let library = mpi::environment::library_version().unwrap_or_default();
            let library = library.split([',', '\n']).next().unwrap_or_default();
            let Assignment { launcher, topology: told, .. } = job;
            return Err(Error::usage(format!(
                "{launcher} says that this is {told}, but the engine's MPI ({library}) says {topology}, \
                 so the ranks would train separate models"
            ))
            .fix(format!(
                "use `hpurun train -n {}`, or start the ranks with that MPI's own mpirun",
                told.world_size
            )));
        }
        Ok(Self { universe: Some(universe), topology, around_wait })
    }

    pub(crate) fn leave(self) {
        drop(self.universe.map(ManuallyDrop::into_inner));
    }

    /// From now on, each wait for the other ranks is passed to `around`, which must call it once.
    pub fn wait_inside(&self, around: AroundWait) {
        self.around_wait.set(around);
    }

    /// All ranks, unless this one is alone.
    pub fn world(&self) -> Option<SimpleCommunicator> {
        self.universe.as_ref().map(|universe| universe.world())
    }

    /// Rank 0's address and a port that is free there, for PyTorch's rendezvous. Every rank must call this.
    pub fn rendezvous(&self, job: &Assignment) -> Result<(String, String)> {
        let mut meeting = String::new();
        if self.topology.rank == 0 {
            let given = |name| std::env::var(name).ok().filter(|value: &String| !value.is_empty());
            let one_node = self.topology.local_size == self.topology.world_size;
            let address = (given("MASTER_ADDR").or(one_node.then(|| "127.0.0.1".to_owned())))
                .or(job.first_host.clone())
                .unwrap_or_else(|| mpi::environment::processor_name().unwrap_or_default());
            let port = match given("MASTER_PORT") {
                Some(port) => port,
                None => TcpListener::bind("0.0.0.0:0")?.local_addr()?.port().to_string(),
            };
            meeting = format!("{address} {port}");
        }
        let meeting = String::from_utf8_lossy(&self.broadcast(meeting.into())).into_owned();
        let (address, port) = meeting.rsplit_once(' ').unwrap_or_default();
        Ok((address.to_owned(), port.to_owned()))
    }
}

impl Group for Ranks {
    fn topology(&self) -> Topology {
        self.topology
    }

    fn sum(&self, values: &mut [f64]) {
        if let Some(world) = self.world() {
            let own = values.to_vec();
            self.around_wait.get()(&mut || world.all_reduce_into(&own[..], values, SystemOperation::sum()));
        }
    }

    fn broadcast(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        if let Some(world) = self.world() {
            let first = world.process_at_rank(0);
            let mut length = bytes.len() as u64;
            self.around_wait.get()(&mut || first.broadcast_into(&mut length));
            bytes.resize(length as usize, 0);
            first.broadcast_into(&mut bytes[..]);
        }
        bytes
    }
}
