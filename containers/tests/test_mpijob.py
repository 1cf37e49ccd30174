"""MPIJobs over real ssh between Pods. A stand-in does the operator's work."""

import contextlib
import json
import subprocess
import sys

import cluster
import pytest
from machine import until
from tenant import QUICK_TRAINING, pod_specs

ON_THE_CPU = ["--cards", "4", "--name", "m", "--", "run", "--device", "cpu"]


def test_the_shipped_mpijob_waits_for_a_late_worker_and_trains(demo, operator):
    name = "mnist-16-cards"
    early, late = f"{name}-worker-0", f"{name}-worker-1"
    operator.unscheduled = {late}
    demo.create(demo.shipped(name, *QUICK_TRAINING))
    until(lambda: any("waiting" in line and late in line for line in demo.logs(name).splitlines()), "the launcher")
    assert demo.status(name)["state"] == "pending"
    operator.schedule(late)

    demo.status_when(name, "succeeded")
    result = demo.result(name)
    assert [result[key] for key in ("device", "emulated", "world_size", "test_examples")] == ["hpu", True, 4, 2000]
    assert [rank["node"] for rank in result["ranks"]] == [early, early, late, late]


@pytest.mark.parametrize("uid", [0, 1000])
def test_every_rank_gets_the_jobs_variables(demo, operator, uid):
    demo.configure(f"run_as = {{ uid = {uid}, gid = {uid} }}")
    demo.kubectl("create", "secret", "generic", "keys", "--from-literal=TOKEN=s3cret")
    demo.write(
        "show.py",
        """
        import json, os
        seen = [os.getuid(), os.environ["NOTE"], os.environ["TOKEN"], os.environ["MASTER_ADDR"].split(".")[0]]
        json.dump(seen, open(f"rank-{os.environ['RANK']}.json", "w"))
        """,
    )
    note = 'it\'s "two"\nlines, $HOME'
    demo.submit("--env", f"NOTE={note}", "--secret", "keys", *ON_THE_CPU, "show.py")
    demo.status_when("m", "succeeded")
    for rank in range(4):
        assert json.loads((demo.home / f"rank-{rank}.json").read_text()) == [uid, note, "s3cret", "m-worker-0"]
    assert "s3cret" not in demo.logs("m")


def test_a_failing_rank_fails_the_mpijob(demo, operator):
    demo.write("crash.py", "import os, time; os._exit(7) if os.environ['RANK'] == '3' else time.sleep(600)")
    demo.submit(*ON_THE_CPU, "crash.py")
    assert demo.status_when("m", "failed")["exit_code"] == 7
    assert demo.result("m")["failure"]["rank"] == 3


def test_no_secret_crosses_the_network_unencrypted(demo, operator):
    demo.kubectl("create", "secret", "generic", "keys", "--from-literal=ANY_NAME=first-5ecret")
    show = "echo $ANY_NAME $HF_TOKEN $2 > seen-$RANK; echo plain-output"
    with listening_to_pods(demo.home / "packets"):
        flags = ["--secret=keys", "--env=HF_TOKEN=second-5ecret", "--wait"]
        demo.submit(*flags, *ON_THE_CPU, "sh", "-c", show, "sh", "--token", "third-5ecret")
    assert (demo.home / "seen-3").read_text() == "first-5ecret second-5ecret third-5ecret\n"
    packets = (demo.home / "packets").read_bytes()
    assert b"plain-output" in packets
    # hpurun's own messages would spell a variable as a list of numbers.
    assert b"5ecret" not in packets and ",".join(map(str, b"5ecret")).encode() not in packets


@contextlib.contextmanager
def listening_to_pods(file):
    """Saves the packets of the test cluster's own network."""
    listen = f"""if True:
        import socket
        packets, file = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)), open("{file}", "wb", 0)
        print(flush=True)
        while True:
            packet, (interface, *_) = packets.recvfrom(1 << 17)
            file.write(packet if interface.startswith("veth") else b"")
    """
    with subprocess.Popen([cluster.BIN / "on-the-node", sys.executable, "-c", listen], stdout=subprocess.PIPE) as tap:
        tap.stdout.readline()
        try:
            yield
        finally:
            tap.kill()


def test_the_longest_names_and_an_image_with_its_own_ssh_port_work(demo, operator):
    name = "n" * 54
    job = json.loads(demo.hpurun("manifest", "--json", "--cards=4", f"--name={name}", *ON_THE_CPU[4:], "true").stdout)
    demo.write("port.conf", "Port 2200\n")
    for spec in pod_specs(job):
        spec["volumes"].append({"name": "port", "hostPath": {"path": str(demo.home / "port.conf")}})
        spec["containers"][0]["volumeMounts"].append({"name": "port", "mountPath": "/etc/ssh/ssh_config.d/port.conf"})
    demo.create(job)
    demo.status_when(name, "succeeded")
    demo.submit("--cards=0", f"--name={'n' * 63}", "--wait", "--", "train", "--dataset=sample", "--dry-run")


@pytest.mark.parametrize("removed", ["the job", "a worker"])
def test_every_rank_has_time_to_save_when_stopped(demo, operator, removed):
    demo.write(
        "patient.py",
        """
        import os, pathlib, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        pathlib.Path(f"started-{os.environ['RANK']}").touch()
        signal.sigwait([signal.SIGTERM])
        time.sleep(3)
        pathlib.Path(f"saved-{os.environ['RANK']}").touch()
        """,
    )
    demo.submit("--grace", "20m", *ON_THE_CPU, "patient.py")
    until(lambda: len(list(demo.home.glob("started-*"))) == 4, "the ranks")
    result = demo.run_folder("m") / "result.json"
    worker = demo.get("pod", "m-worker-1")["metadata"]["uid"]
    if removed == "the job":
        demo.hpurun("cancel", "m")
    else:
        demo.kubectl("delete", "pod", "m-worker-1", "--wait=false")

    # Long before the grace period is over, the worker has given its cards back.
    until(lambda: worker not in demo.kubectl("get", "pods", "-o=json"), "the worker to go")
    until(lambda: json.loads(result.read_text())["status"] == "interrupted", "the result")
    assert len(list(demo.home.glob("saved-*"))) == 4
