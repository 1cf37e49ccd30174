//! The launcher's side of an MPIJob: the hostfile, waiting for the workers, and what they must not inherit.

use std::ffi::OsStr;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use hpurun_core::{Error, Result, counted, text, variables};
use hpurun_node::{Environment, command};
use hpurun_request::RankCount;

const HOSTFILE_VARIABLES: [&str; 4] = [
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
];
const LARGEST_HOSTFILE: usize = 4 << 20;
pub(crate) const ATTEMPT_LIMIT: Duration = Duration::from_secs(15);
pub(crate) const NO_SSH: &str = "ssh is not installed";

/// Variables, or the starts of their names, that describe the launcher's own Pod.
const SPECIFIC_TO_POD: [&str; 13] = [
    "HABANA_VISIBLE_",
    "HL_VISIBLE_",
    "HLS_MODULE_ID",
    "HABANA_RUNTIME_ERROR",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "K_MPI_JOB_ROLE",
    "HOSTNAME",
    "SSH_",
    variables::SYSROOT,
    variables::HOSTFILE,
    variables::CHOSEN_THREADS,
];

/// A worker, and the ranks that it gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub ranks: u32,
}

/// The hosts that get ranks, in order. Rank 0 is on the first.
#[derive(Clone, Debug)]
pub struct Workers {
    pub hosts: Vec<Host>,
    timeout: Duration,
}

/// The hostfile, if this is an MPIJob's launcher.
pub fn operators_hostfile(environment: &Environment) -> Option<PathBuf> {
    let named = HOSTFILE_VARIABLES.iter().find_map(|name| environment.get(name));
    (environment.get("K_MPI_JOB_ROLE") == Some("launcher"))
        .then(|| named.unwrap_or("/etc/mpi/hostfile").into())
}

pub fn is_specific_to_pod(name: &OsStr) -> bool {
    SPECIFIC_TO_POD.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

impl Workers {
    /// With no count, every slot gets a rank.
    pub fn read(
        hostfile: &Path,
        count: RankCount,
        timeout: Duration,
        environment: &Environment,
    ) -> Result<Self> {
        let fix = "give the MPIJob a Worker section, with replicas times slotsPerWorker at least the number of ranks";
        let refuse =
            |why: String| Error::usage(format!("the hostfile {} {why}", hostfile.display())).fix(fix);
        let text = text::read(hostfile, LARGEST_HOSTFILE)
            .map_err(|error| refuse(format!("cannot be read: {error}")))?;
        let slots = ["OMPI_MCA_orte_set_default_slots", "I_MPI_PERHOST"]
            .iter()
            .find_map(|name| environment.get(name)?.parse().ok());
        let mut hosts = parse(&text, slots.unwrap_or(1)).map_err(refuse)?;
        let all_slots = hosts.iter().fold(0, |sum: u32, host| sum.saturating_add(host.ranks));
        let wanted = match count {
            _ if hosts.is_empty() => {
                return Err(refuse("names no worker, and ranks never start on the launcher".into()));
            }
            RankCount::Unstated => all_slots,
            RankCount::Total(ranks) => ranks,
            RankCount::PerNode(ranks) => {
                hosts.iter_mut().for_each(|host| host.ranks = host.ranks.min(ranks));
                ranks.saturating_mul(hosts.len() as u32)
            }
        };
        let mut left = wanted;
        for host in &mut hosts {
            host.ranks = host.ranks.min(left);
            left -= host.ranks;
        }
        if left > 0 {
            return Err(refuse(format!("has {} for {wanted} ranks", counted(wanted - left, "slot"))));
        }
        hosts.retain(|host| host.ranks > 0);
        Ok(Self { hosts, timeout })
    }

    pub fn ranks(&self) -> u32 {
        self.hosts.iter().map(|host| host.ranks).sum()
    }

    /// The index of a rank's host.
    pub fn host_of(&self, rank: u32) -> usize {
        let ends = self.hosts.iter().scan(0, |end, host| {
            *end += host.ranks;
            Some(*end)
        });
        ends.take_while(|&end| end <= rank).count()
    }

    /// A Pod can be ready before its sshd listens or its name resolves, so the test is a real login.
    pub fn wait(&self, environment: &Environment) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        let wait_for = |host: &Host| {
            let mut announced = false;
            loop {
                let limit = ATTEMPT_LIMIT
                    .min(deadline.saturating_duration_since(Instant::now()) + Duration::from_secs(2));
                let complaint = try_login(&host.name, environment, limit).err()?;
                if Instant::now() >= deadline || complaint == NO_SSH {
                    return Some(complaint);
                }
                if !std::mem::replace(&mut announced, true) {
                    tracing::info!(
                        "waiting up to {} for {}",
                        humantime::format_duration(self.timeout),
                        host.name
                    );
                }
                thread::sleep(Duration::from_millis(500));
            }
        };
        let missing: Vec<_> = thread::scope(|scope| {
            let waits: Vec<_> =
                self.hosts.iter().map(|host| (host, scope.spawn(|| wait_for(host)))).collect();
            waits
                .into_iter()
                .filter_map(|(host, wait)| Some(format!("\n  {}: {}", host.name, wait.join().ok()??)))
                .collect()
        });
        if missing.is_empty() {
            return Ok(());
        }
        let (count, timeout) = (counted(missing.len(), "worker"), humantime::format_duration(self.timeout));
        Err(Error::failed(format!("{count} of {} did not answer within {timeout}:{}", self.hosts.len(), missing.concat()))
            .fix("see why with `kubectl describe pod`; if it is only waiting for cards or an image, raise --wait-for-workers"))
    }

    /// This host's address, as the workers can reach it.
    pub fn route_back(&self) -> Result<IpAddr> {
        // Connecting a datagram socket only chooses the route; nothing is sent.
        let towards = |host: &str| {
            let mut addresses: Vec<_> = (host, 22).to_socket_addrs().ok()?.collect();
            addresses.sort_by_key(|address| address.is_ipv6());
            let socket =
                UdpSocket::bind(if addresses.first()?.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
            socket.connect(addresses[0]).ok()?;
            Some(socket.local_addr().ok()?.ip())
        };
        // A name may be an alias that only ssh knows.
        let mut names =
            self.hosts.iter().rev().map(|host| host.name.clone()).chain([hpurun_node::host_name()]);
        names.find_map(|name| towards(&name)).ok_or_else(|| {
            Error::failed("neither the workers' names nor this host's resolve")
                .fix("put IP addresses in the hostfile")
        })
    }
}

/// The error is what ssh said.
pub(crate) fn try_login(
    host: &str,
    environment: &Environment,
    limit: Duration,
) -> std::result::Result<(), String> {
    match command::ask(login(host, environment).arg("echo ready"), limit) {
        Ok(answer) if answer.stdout.contains("ready") => Ok(()),
        Ok(answer) => Err(answer.last_line().to_owned()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(NO_SSH.to_owned()),
        Err(error) => Err(error.to_string()),
    }
}

/// The login that mpirun will make, without its command.
pub(crate) fn login(host: &str, environment: &Environment) -> Command {
    // Of two values for an option, ssh takes the first.
    let agent = ssh_setting("agent", environment).unwrap_or(
        "ssh -o BatchMode=yes -o ConnectionAttempts=1 -o ConnectTimeout=10 \
         -o ServerAliveInterval=5 -o ServerAliveCountMax=5",
    );
    let arguments = ssh_arguments(ssh_setting("args", environment), environment);
    let mut words = agent.split_whitespace().chain(arguments.split_whitespace());
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).arg(host);
    command
}

/// Open MPI's `agent` or `args` for ssh, under the name of either version.
pub fn ssh_setting<'a>(name: &str, environment: &'a Environment) -> Option<&'a str> {
    environment
        .get(&format!("PRTE_MCA_plm_ssh_{name}"))
        .or(environment.get(&format!("OMPI_MCA_plm_rsh_{name}")))
}

/// The `given` arguments for ssh, and then those that reach an MPIJob's workers from any image.
pub fn ssh_arguments(given: Option<&str>, environment: &Environment) -> String {
    let mut arguments = Vec::from_iter(given.map(str::to_owned));
    if operators_hostfile(environment).is_some() && ssh_setting("agent", environment).is_none() {
        // A worker's host key is made when it starts, so nobody can know it beforehand.
        arguments
            .push("-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR".into());
        arguments.extend(environment.get(variables::SSH_PORT).map(|port| format!("-p {port}")));
        arguments.extend(environment.get(variables::SSH_DIR).map(|folder| format!("-i {folder}/id_rsa")));
    }
    arguments.join(" ")
}

/// Takes Open MPI's `host slots=8` and Hydra's `host:8`. A host that is named twice has both lines' slots.
fn parse(text: &str, default_slots: u32) -> std::result::Result<Vec<Host>, String> {
    let mut hosts: Vec<Host> = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(first) = words.next() else { continue };
        let (name, slots) = match first.split_once(':') {
            Some((name, slots)) => (name, Some(slots.to_owned())),
            None => {
                (first, words.find_map(|word| Some(word.to_lowercase().strip_prefix("slots=")?.to_owned())))
            }
        };
        let is_name = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._@".contains(letter));
        let ranks = (slots.map_or(Some(default_slots), |slots| slots.parse::<u16>().ok().map(u32::from)))
            .filter(|&slots| slots > 0 && is_name)
            .ok_or_else(|| format!("has no `host slots=N` in line {number}: {}", line.trim()))?;
        match hosts.iter_mut().find(|host| host.name == name) {
            Some(host) => host.ranks = host.ranks.saturating_add(ranks),
            None => hosts.push(Host { name: name.to_owned(), ranks }),
        }
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_operators_hostfile_reads_the_same(
            names in prop::collection::btree_set("[a-z][a-z0-9.-]{0,30}", 1..6), slots in 1..9u32, style in 0..4usize,
            ending in prop::sample::select(&["\n", "\r\n", "\n\n", " # a worker\n"][..]), bom: bool,
        ) {
            let after = [format!(" slots={slots}"), format!(":{slots}"), String::new(), format!("\tSLOTS={slots} max_slots=9")];
            let lines: String = names.iter().map(|name| format!("{name}{}{ending}", after[style])).collect();
            let hosts: Vec<_> = names.into_iter().map(|name| Host { name, ranks: slots }).collect();
            let file = format!("{}{lines}", if bom { "\u{feff}" } else { "" });
            prop_assert_eq!(parse(&text::decode(file.as_bytes()).unwrap(), slots), Ok(hosts));
        }
    }

    #[test]
    fn a_line_that_is_no_host_is_named() {
        for line in ["a slots=many", "a:0", "-oProxyCommand=x", "a,b"] {
            assert_eq!(
                parse(&format!("ok\n{line}\n"), 1),
                Err(format!("has no `host slots=N` in line 2: {line}"))
            );
        }
    }
}
