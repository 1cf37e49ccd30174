//! The mpirun command line, in the spelling that each MPI accepts.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hpurun_core::{Error, Result, secrets, variables};
use hpurun_node::{Environment, command};
use hpurun_request::{Request, SuperviseRank};

use crate::launcher::Family;
use crate::mpijob::{Workers, ssh_arguments, ssh_setting};

/// What an outer launcher, or the MPI Operator, leaves in the environment to mislead a new mpirun.
const LEFTOVERS: [&str; 7] = [
    "OMPI_MCA_ess",
    "OMPI_MCA_pmix",
    "OMPI_MCA_orte_",
    "PRTE_MCA_prte_default_hostfile",
    "PMI_",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
];
/// Under these prefixes, all but a user's `MCA_` settings describe a job.
const OPEN_MPI_PREFIXES: [&str; 3] = ["OMPI_", "PMIX_", "PRTE_"];

/// Without it, Open MPI 4.1 crashes on a host name of 57 characters or more.
pub(crate) const LONG_HOST_NAMES: (&str, &str) = ("OMPI_MCA_regx", "naive");

/// The mpirun on this node.
#[derive(Clone, Debug)]
pub struct Mpirun {
    /// Its absolute path, from which Open MPI also finds its daemon on other hosts.
    pub path: PathBuf,
    /// Such as "Open MPI 4.1.6".
    pub version: String,
    family: Family,
    is_open_mpi_4: bool,
}

impl Mpirun {
    /// `HPURUN_MPIRUN`, or else the one on `PATH` or under `MPI_ROOT`.
    pub fn find(environment: &Environment) -> Result<Self> {
        let find = |name: &Path| which::which_in(name, environment.raw("PATH"), ".").ok();
        let path = match environment.get(variables::MPIRUN) {
            Some(named) => find(named.as_ref()),
            None => find("mpirun".as_ref())
                .or_else(|| find(&Path::new(environment.get("MPI_ROOT")?).join("bin/mpirun"))),
        };
        let install =
            "install Open MPI (`apt-get install openmpi-bin`), load its module, or set HPURUN_MPIRUN";
        let path =
            path.ok_or_else(|| Error::usage("several ranks need mpirun, and none was found").fix(install))?;
        let path = std::path::absolute(path)?;
        let unusable = |why: &str| {
            Error::usage(format!("{} is not a usable mpirun: {why}", path.display())).fix(install)
        };
        let answer = command::ask(Command::new(&path).arg("--version"), Duration::from_secs(30))
            .map_err(|error| unusable(&error.to_string()))?;
        let text = &answer.stdout;
        let number =
            text.split_whitespace().find(|word| word.starts_with(|first: char| first.is_ascii_digit()));
        let (family, name) = match () {
            () if text.contains("Open MPI") || text.contains("OpenRTE") => (Family::OpenMpi, "Open MPI"),
            () if text.contains("HYDRA") => (Family::Hydra, "MPICH"),
            () if text.contains("Intel") => (Family::Hydra, "Intel MPI"),
            () => return Err(unusable(answer.last_line())),
        };
        let major = number.and_then(|number| number.split('.').next()?.parse::<u32>().ok());
        let version = format!("{name} {}", number.unwrap_or_default());
        Ok(Self { path, version, family, is_open_mpi_4: family == Family::OpenMpi && major < Some(5) })
    }

    fn command(&self, ranks: u32, environment: &Environment) -> Command {
        let mut command = Command::new(&self.path);
        for (name, _) in environment.iter().filter(|(name, _)| is_leftover(name)) {
            command.env_remove(name);
        }
        command.args(["-n", &ranks.to_string()]);
        if self.family == Family::OpenMpi {
            // Each supervisor binds its own rank, since only it knows where the card is.
            command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
        }
        let (name, value) = LONG_HOST_NAMES;
        command.envs((self.is_open_mpi_4 && environment.get(name).is_none()).then_some((name, value)));
        command
    }

    pub(crate) fn local(&self, ranks: u32, environment: &Environment) -> Result<Command> {
        let mut command = self.command(ranks, environment);
        match self.family {
            Family::OpenMpi => command.args(["--host", &format!("localhost:{ranks}")]),
            _ => command.args(["-launcher", "fork", "-hosts", "localhost"]),
        };
        // In a Slurm job, Open MPI would look for localhost among the job's nodes.
        command.envs([("OMPI_MCA_ras", "^slurm"), ("PRTE_MCA_ras", "^slurm")]);
        if self.is_open_mpi_4 {
            // Otherwise it insists on finding ssh.
            command.args(["--mca", "plm", "isolated"]);
        }
        with_supervisor(command)
    }

    /// Hosts are named on the command line: Open MPI 5 ignores the operator's variable and would start the ranks here.
    pub(crate) fn remote(&self, workers: &Workers, environment: &Environment) -> Result<Command> {
        let mut command = self.command(workers.ranks(), environment);
        // Some MPIs send their whole environment to the other hosts, unencrypted.
        for (name, value) in environment.iter() {
            if secrets::holds_secret(&name.to_string_lossy(), &value.to_string_lossy()) {
                command.env_remove(name);
            }
        }
        let hosts: Vec<_> =
            workers.hosts.iter().map(|host| format!("{}:{}", host.name, host.ranks)).collect();
        if self.family != Family::OpenMpi {
            command.args(["-hosts", &hosts.join(",")]);
            for name in ["HYDRA_LAUNCH_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"] {
                let arguments = ssh_arguments(environment.get(name), environment);
                command.envs((!arguments.is_empty()).then_some((name, arguments)));
            }
            return with_supervisor(command);
        }
        command.args(["--host", &hosts.join(","), "--map-by", "slot", "--rank-by", "slot"]);
        command.args(["-x", variables::HEAD, "-x", variables::HEAD_TOKEN]);
        // Workers are known only by their full names, and need not be able to reach each other by ssh.
        command.envs([
            ("OMPI_MCA_orte_keep_fqdn_hostnames", "true"),
            ("PRTE_MCA_prte_keep_fqdn_hostnames", "true"),
            ("OMPI_MCA_plm_rsh_no_tree_spawn", "true"),
            ("PRTE_MCA_plm_ssh_no_tree_spawn", "true"),
        ]);
        let arguments = ssh_arguments(ssh_setting("args", environment), environment);
        let agent = ssh_setting("agent", environment).unwrap_or_default();
        for (name, value) in [("agent", agent), ("args", &arguments)] {
            let names = [format!("OMPI_MCA_plm_rsh_{name}"), format!("PRTE_MCA_plm_ssh_{name}")];
            command.envs(names.into_iter().filter(|_| !value.is_empty()).map(|name| (name, value)));
        }
        with_supervisor(command)
    }
}

fn with_supervisor(mut command: Command) -> Result<Command> {
    command.arg(std::env::current_exe()?).args(Request::from(SuperviseRank {}).to_args());
    Ok(command)
}

pub(crate) fn is_leftover(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    let describes_a_job = |prefix| name.strip_prefix(prefix).is_some_and(|rest| !rest.starts_with("MCA_"));
    LEFTOVERS.iter().any(|prefix| name.starts_with(prefix))
        || OPEN_MPI_PREFIXES.into_iter().any(describes_a_job)
}
