//! Reading this process's place from the variables of the launcher that started it.

pub(crate) mod slurm;

use std::fmt;

use hpurun_core::{Error, Result, Topology, variables};
use hpurun_node::Environment;
use serde::Serialize;

use crate::process;

/// The launchers that hpurun knows, innermost first: each can run inside those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Family {
    Torchrun,
    OpenMpi,
    Hydra,
    Flux,
    Slurm,
}

/// The launcher that made this process a rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Launcher {
    pub family: Family,
    pub topology: Topology,
    /// The same on all ranks of one launch, and seldom the same for two launches.
    pub launch: String,
    /// Rank 0's host, where the variables name it.
    pub first_host: Option<String>,
}

impl fmt::Display for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI",
            Self::Hydra => "MPICH or Intel MPI",
            Self::Flux => "Flux",
            Self::Slurm => "srun",
        })
    }
}

impl Family {
    const ALL: [Self; 5] = [Self::Torchrun, Self::OpenMpi, Self::Hydra, Self::Flux, Self::Slurm];

    /// The MPI whose own daemon is this process's parent, and so is innermost whatever other variables are left.
    pub fn of_parent() -> Option<Self> {
        match process::ancestors().next()?.name.as_str() {
            "orted" | "prted" | "mpirun" | "orterun" | "prterun" | "prte" | "mpirun.openmpi" => {
                Some(Self::OpenMpi)
            }
            "hydra_pmi_proxy" => Some(Self::Hydra),
            _ => None,
        }
    }

    fn is_present(self, environment: &Environment) -> bool {
        let has = |name| environment.get(name).is_some();
        match self {
            Self::Torchrun => has("RANK") && (has("WORLD_SIZE") || has("LOCAL_RANK")),
            Self::OpenMpi => has("OMPI_COMM_WORLD_RANK"),
            // Slurm and Flux export PMI_RANK too, but not the local rank.
            Self::Hydra => has("PMI_RANK") && has("MPI_LOCALRANKID"),
            Self::Flux => has("FLUX_TASK_RANK"),
            Self::Slurm => has("SLURM_PROCID") && slurm::is_step(environment),
        }
    }

    /// The topology that this family's variables give.
    pub fn topology(self, environment: &Environment) -> Result<Topology> {
        let refuse = |what: String| {
            Error::usage(format!("the variables of {self} {what}"))
                .fix("unset those that were set by hand or left by an earlier job")
        };
        let optional = |name: &str| {
            let parse = |text: &str| {
                text.trim().parse::<u32>().map_err(|_| refuse(format!("are unusable: {name}={text}")))
            };
            environment.get(name).map(parse).transpose()
        };
        let number =
            |name: &str| optional(name)?.ok_or_else(|| refuse(format!("are incomplete: {name} is not set")));
        let spread =
            |size: u32, nodes| Ok::<_, Error>(optional(nodes)?.map(|nodes| size.div_ceil(nodes.max(1))));
        let (rank, world_size, local_rank, local_size) = match self {
            Self::Torchrun => (
                number("RANK")?,
                number("WORLD_SIZE")?,
                optional("LOCAL_RANK")?.unwrap_or(0),
                optional("LOCAL_WORLD_SIZE")?,
            ),
            Self::OpenMpi => (
                number("OMPI_COMM_WORLD_RANK")?,
                number("OMPI_COMM_WORLD_SIZE")?,
                number("OMPI_COMM_WORLD_LOCAL_RANK")?,
                optional("OMPI_COMM_WORLD_LOCAL_SIZE")?,
            ),
            Self::Hydra => (
                number("PMI_RANK")?,
                number("PMI_SIZE")?,
                number("MPI_LOCALRANKID")?,
                optional("MPI_LOCALNRANKS")?,
            ),
            Self::Flux => {
                let (size, local_rank) = (number("FLUX_JOB_SIZE")?, number("FLUX_TASK_LOCAL_ID")?);
                // Flux gives no count for the node, and may spread tasks unevenly.
                let local_size =
                    spread(size, "FLUX_JOB_NNODES")?.map(|even| even.max(local_rank.saturating_add(1)));
                (number("FLUX_TASK_RANK")?, size, local_rank, local_size)
            }
            Self::Slurm => {
                let size = optional("SLURM_STEP_NUM_TASKS")?.map_or_else(|| number("SLURM_NTASKS"), Ok)?;
                let local_size = match environment.get("SLURM_STEP_TASKS_PER_NODE") {
                    Some(counts) => {
                        let node = number("SLURM_NODEID")?;
                        let unusable = || {
                            refuse(format!(
                                "are unusable: SLURM_STEP_TASKS_PER_NODE={counts} has no node {node}"
                            ))
                        };
                        Some(slurm::tasks_on_node(counts, node).ok_or_else(unusable)?)
                    }
                    None => spread(size, "SLURM_STEP_NUM_NODES")?,
                };
                (number("SLURM_PROCID")?, size, number("SLURM_LOCALID")?, local_size)
            }
        };
        let topology = Topology {
            rank,
            world_size,
            local_rank,
            local_size: local_size.unwrap_or(local_rank.saturating_add(1)),
        };
        if rank >= world_size || local_rank >= topology.local_size || topology.local_size > world_size {
            return Err(refuse(format!("are inconsistent: they describe {topology}")));
        }
        Ok(topology)
    }

    fn launch(self, environment: &Environment) -> String {
        let names: &[&str] = match self {
            Self::Torchrun => {
                &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"]
            }
            Self::OpenMpi => &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
            Self::Flux => &["FLUX_JOB_ID"],
            Self::Slurm => &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
            // Hydra names its launch in no variable, but each node's proxy is told where mpiexec listens.
            Self::Hydra => {
                let proxy = process::ancestors().find(|ancestor| ancestor.name == "hydra_pmi_proxy");
                let arguments = proxy.map(|proxy| proxy.arguments()).unwrap_or_default();
                let address = arguments
                    .into_iter()
                    .skip_while(|word| word != "--control-port" && word != "--upstream-port");
                return format!("{self} {}", address.skip(1).take(1).collect::<String>());
            }
        };
        names
            .iter()
            .filter_map(|name| environment.get(name))
            .fold(self.to_string(), |all, part| all + " " + part)
    }
}

impl Launcher {
    /// `None` if no launcher started this process. `parent` is [`Family::of_parent`].
    pub fn detect(environment: &Environment, parent: Option<Family>) -> Result<Option<Self>> {
        // A converted sbatch file sets rank variables for its own program.
        if environment.get(variables::REPLACES).is_some() {
            return Ok(None);
        }
        let present: Vec<_> =
            Family::ALL.into_iter().filter(|family| family.is_present(environment)).collect();
        let Some(family) = parent.filter(|parent| present.contains(parent)).or(present.first().copied())
        else {
            return match ["PMI_RANK", "PMIX_RANK"].into_iter().find(|name| environment.get(name).is_some()) {
                Some(name) => Err(Error::usage(format!(
                    "{name} is set, but no variable gives this rank's place on its node"
                ))
                .fix("start the ranks with `hpurun run -n N`, mpirun, srun, flux or torchrun")),
                None => Ok(None),
            };
        };
        let by_hand =
            ["TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE"].iter().all(|name| environment.get(name).is_none());
        let family = match present[..] {
            // RANK and WORLD_SIZE without the rest of torchrun's are a wrapper's copy of the real launcher's.
            [Family::Torchrun, real, ..] if by_hand => {
                let real = parent.filter(|parent| present.contains(parent)).unwrap_or(real);
                let (copy, original) = (Family::Torchrun.topology(environment)?, real.topology(environment)?);
                if (copy.rank, copy.world_size) != (original.rank, original.world_size) {
                    let message = format!(
                        "RANK={} and WORLD_SIZE={} contradict {real}, which says {original}",
                        copy.rank, copy.world_size
                    );
                    return Err(
                        Error::usage(message).fix("unset RANK, WORLD_SIZE and LOCAL_RANK: hpurun sets them")
                    );
                }
                real
            }
            _ => family,
        };
        let nodes = environment.get("SLURM_STEP_NODELIST").filter(|_| family == Family::Slurm);
        let topology = family.topology(environment)?;
        Ok(Some(Self {
            family,
            topology,
            launch: format!("{}, {} ranks", family.launch(environment), topology.world_size),
            first_host: nodes.map(slurm::first_host),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=17 SLURM_NTASKS=24 SLURM_STEP_NUM_TASKS=20 SLURM_LOCALID=1 \
                        SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=8(x2),4 SLURM_STEP_NODELIST=gpu[08-10] PMI_RANK=17 PMI_SIZE=20";
    const FLUX: &str = "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2";
    const INTEL: &str = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_RANK=1 \
                            OMPI_COMM_WORLD_LOCAL_SIZE=8 PMIX_RANK=9";
    const TORCHRUN: &str = "RANK=2 WORLD_SIZE=6 LOCAL_RANK=2 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none";

    fn detect(recorded: &[&str], parent: Option<Family>) -> Result<Option<(Family, [u32; 4])>> {
        let pairs = recorded
            .iter()
            .flat_map(|text| text.split_whitespace())
            .map(|pair| pair.split_once('=').unwrap());
        let launcher = Launcher::detect(&pairs.collect(), parent)?;
        Ok(launcher.map(|launcher| (launcher.family, launcher.topology.variables().map(|(_, value)| value))))
    }

    #[test]
    fn the_innermost_launcher_gives_every_number() {
        let cases: [(&[&str], _, _); 9] = [
            (&[SRUN], Family::Slurm, [17, 20, 1, 4]),
            (&[FLUX], Family::Flux, [5, 8, 1, 4]),
            (&[SRUN, FLUX], Family::Flux, [5, 8, 1, 4]),
            (&[SRUN, INTEL], Family::Hydra, [3, 4, 1, 2]),
            (&[SRUN, OPEN_MPI], Family::OpenMpi, [9, 16, 1, 8]),
            (&[SRUN, TORCHRUN], Family::Torchrun, [2, 6, 2, 3]),
            (&[OPEN_MPI, TORCHRUN], Family::Torchrun, [2, 6, 2, 3]),
            (&[OPEN_MPI, "RANK=9 WORLD_SIZE=16"], Family::OpenMpi, [9, 16, 1, 8]),
            (&["RANK=1 WORLD_SIZE=2"], Family::Torchrun, [1, 2, 0, 1]),
        ];
        for (recorded, family, numbers) in cases {
            assert_eq!(detect(recorded, None), Ok(Some((family, numbers))), "{recorded:?}");
        }
        assert_eq!(
            detect(&[TORCHRUN, OPEN_MPI], Some(Family::OpenMpi)),
            Ok(Some((Family::OpenMpi, [9, 16, 1, 8])))
        );
    }

    #[test]
    fn a_batch_script_or_a_stray_variable_is_no_launcher() {
        for recorded in [
            "SLURM_PROCID=0 SLURM_NTASKS=8",
            "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290",
            "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_PTY_PORT=4000",
            "WORLD_SIZE=8",
            "RANK=3",
            "RANK=0 WORLD_SIZE=8 HPURUN_REPLACES=none",
        ] {
            assert_eq!(detect(&[recorded], None), Ok(None), "{recorded}");
        }
    }

    #[test]
    fn contradictions_are_refused() {
        let cases: [(&[&str], _); 8] = [
            (&[TORCHRUN, "RANK=6"], "are inconsistent"),
            (&[TORCHRUN, "LOCAL_RANK=3"], "are inconsistent"),
            (&[INTEL, "MPI_LOCALNRANKS=5"], "are inconsistent"),
            (&[OPEN_MPI, "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"], "contradict Open MPI"),
            (&[TORCHRUN, "RANK=-1"], "RANK=-1"),
            (&[SRUN, "SLURM_NODEID=3"], "has no node 3"),
            (&["OMPI_COMM_WORLD_RANK=0"], "OMPI_COMM_WORLD_SIZE is not set"),
            (&["PMIX_RANK=1"], "PMIX_RANK is set"),
        ];
        for (recorded, cause) in cases {
            let error = detect(recorded, None).unwrap_err();
            assert!(error.message.contains(cause), "{error}");
        }
    }
}
