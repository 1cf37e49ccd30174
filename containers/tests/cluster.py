"""A one-node cluster that lives until this program's stdin closes, so it also ends when its starter is killed.

The tests start their own. To keep one between test runs, start `python containers/tests/cluster.py` in another
terminal and set HPURUN_TEST_CLUSTER_IS_UP=1.
"""

import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import machine
from images import ROOT

STATE = ROOT / ".tools" / "cluster"
PROGRAMS = ROOT / ".tools" / "kubernetes" / "bin"
# Holds a kubectl and a ctr that reach this cluster and no other.
BIN = STATE / "bin"


def write_clients(pid):
    BIN.mkdir()
    enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
    clients = {
        "on-the-node": enter,
        "kubectl": [*enter, PROGRAMS / "kubectl", f"--kubeconfig={STATE}/kubeconfig", f"--cache-dir={STATE}/cache"],
        "ctr": [*enter, f"--mount=/proc/{pid}/ns/mnt", f"--pid=/proc/{pid}/ns/pid_for_children", shutil.which("ctr")],
    }
    for name, command in clients.items():
        (BIN / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        (BIN / name).chmod(0o755)


def serve(lock):
    shutil.rmtree(STATE, ignore_errors=True)
    STATE.mkdir(parents=True)
    # When the first process of a PID namespace ends, so does every other, and their mounts and bridge with them.
    alone = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with (
        open(STATE / "node.log", "w") as log,
        subprocess.Popen(
            [*alone, "catatonit", "--", sys.executable, Path(__file__).resolve().with_name("node.py")],
            cwd=STATE,
            env={**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        ) as node,
    ):
        assert node.stdout.readline() == b"ready\n", (STATE / "node.log").read_text()
        write_clients(node.pid)
        print("ready", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    machine.SHARED.mkdir(exist_ok=True)
    with open(machine.SHARED / "lock", "w") as lock:
        # One cluster at a time on a machine.
        fcntl.flock(lock, fcntl.LOCK_EX)
        machine.restore()
        try:
            machine.prepare()
            serve(lock)
        finally:
            machine.restore()
            shutil.rmtree(STATE / "var-lib", ignore_errors=True)
