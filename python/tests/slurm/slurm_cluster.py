"""A real Slurm of two nodes with pretend GPUs, in namespaces of its own.

Its network has only loopback, so its ports meet no others. Its daemons and jobs all end with its first process.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import wait_until

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=4000 Gres=gpu:4
NodeName=node1 NodeHostname=localhost Port=7001
NodeName=node2 NodeHostname=localhost Port=7002
PartitionName=gpu Nodes=ALL Default=YES
"""
# The C library resolves no name, not even localhost, on a machine whose only address is 127.0.0.1.
START = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost
mkdir state node1 node2
for gpu in 0 1 2 3; do ln -s /dev/null gpu$gpu; done
mungekey --keyfile=munge.key
munged --force --socket=$PWD/munge.socket --key-file=$PWD/munge.key --pid-file=$PWD/munge.pid \\
  --seed-file=$PWD/munge.seed --log-file=$PWD/munge.log
slurmctld -D &
slurmd -D -N node1 &
slurmd -D -N node2 &
touch started
wait -n
"""


class Slurm:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.env = environment(folder)

    def under(self, *command):
        """The command line that runs a command in the cluster's network."""
        return ["nsenter", "--net", "--uts", f"--target={self.process.pid}", *map(str, command)]

    def run(self, *command, cwd=None):
        return subprocess.run(self.under(*command), cwd=cwd, env=self.env, text=True, capture_output=True, timeout=300)

    def is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return (self.folder / "started").exists() and self.run("sinfo", "-h", "-o", "%D %t").stdout == "2 idle\n"

    def sbatch(self, file, *arguments):
        """Run a batch script to its end, and return its exit code. `sbatch --wait` polls too seldom."""
        submitted = self.run("sbatch", "--parsable", file.name, *arguments, cwd=file.parent)
        assert submitted.returncode == 0, submitted.stderr

        def ended():
            shown = self.run("scontrol", "show", "job", submitted.stdout.strip()).stdout
            fields = dict(word.split("=", 1) for word in shown.split() if "=" in word)
            time.sleep(0.1)
            return fields if fields["JobState"] in ("COMPLETED", "FAILED") else None

        return int(wait_until(ended)["ExitCode"].split(":")[0])


def environment(folder):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "CUDA_"))}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    # Open MPI would find no network.
    kept["OMPI_MCA_oob_tcp_if_include"] = "lo"
    return kept | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}


@contextlib.contextmanager
def started():
    assert os.geteuid() == 0, "the Slurm tests need root, for a network of their own"
    # A socket's path has at most 108 bytes.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name, open(f"{name}/log", "w") as log:
        folder = Path(name)
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
        isolated = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        process = subprocess.Popen(
            [*isolated, "bash", "-ec", START], cwd=folder, env=environment(folder), stdout=log, stderr=log
        )
        try:
            slurm = Slurm(folder, process)
            wait_until(slurm.is_ready, 120)
            yield slurm
        finally:
            process.kill()
            process.wait()
