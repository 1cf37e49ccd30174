"""No card stays idle, whatever becomes of the launcher, a worker or the operator."""

import json
import subprocess
import time

import cluster
import pytest
from machine import until

# Each attempt notes its number, and then does what the file of that number says: it waits, unless told to exit.
SCRIPT = """
    touch started-$HPURUN_ATTEMPT-$RANK
    until [ -e exit-$HPURUN_ATTEMPT ]; do sleep 0.2; done
    echo "attempt $HPURUN_ATTEMPT ends"
    exit $(cat exit-$HPURUN_ATTEMPT)
"""
JOB = ["--cards=4", "--memory=300Mi", "--name=m", "--", "run", "--device=cpu", "bash", "job.sh"]


@pytest.fixture(autouse=True)
def script(demo):
    demo.write("job.sh", SCRIPT)


def wait_for_attempt(demo, number):
    until(lambda: len(list(demo.home.glob(f"started-{number}-*"))) == 4, f"attempt {number}")


def assert_ends(demo, reason):
    job = demo.status_when("m", "failed")
    assert job["why"]["reason"] == reason
    until(lambda: demo.status("m")["cards_held"] == 0, "the cards to be free")
    return job


def create(demo, *flags):
    """Without `submit`'s checks, as from a manifest."""
    return demo.create(json.loads(demo.hpurun("manifest", "--json", *flags, *JOB).stdout))


def cut_off(demo, pod):
    """What the other Pods see of a lost node: no answer, and no connection closed."""
    peer = int(demo.kubectl("exec", pod, "--", "cat", "/sys/class/net/eth0/iflink"))
    ip = [cluster.BIN / "on-the-node", "ip", "-json", "link"]
    (link,) = (
        it for it in json.loads(subprocess.check_output([*ip, "show", "master", "cni0"])) if it["ifindex"] == peer
    )
    subprocess.run([*ip, "set", link["ifname"], "nomaster"], check=True)


def test_a_job_beyond_the_quota_is_refused_and_its_lone_worker_gives_up(demo, operator):
    demo.set_quota(2)
    assert "needs 4 of requests.habana.ai/gaudi" in demo.hpurun("submit", *JOB, code=2).stderr
    assert demo.get("mpijobs")["items"] == []

    demo.configure('defaults.wait_for_workers = "10s"')
    create(demo)
    assert demo.status_when("m", "over-quota")["cards_held"] == 2
    operator.is_down = True
    assert "m-worker-0 gave up" in assert_ends(demo, "launcher-missing")["why"]["message"]


def test_a_missing_secret_is_refused_and_workers_do_not_wait_for_it(demo, operator):
    demo.kubectl("create", "secret", "generic", "keys", "--from-literal=one=s3cret")
    assert "no Secret called kyes" in demo.hpurun("submit", "--secret=kyes", *JOB, code=2).stderr
    assert "its keys are: one" in demo.hpurun("submit", "--secret=A=keys/two", *JOB, code=2).stderr

    demo.configure('defaults.wait_for_workers = "5s"')
    create(demo, "--secret=kyes")
    assert_ends(demo, "launcher-missing")
    # A launcher that comes too late does not wait for them for ever.
    demo.kubectl("create", "secret", "generic", "kyes")
    until(lambda: "completionTime" in demo.get("mpijob", "m").get("status", {}), "the launcher's end")
    assert "gave up its cards" in demo.logs("m")


def test_the_queue_has_no_limit_and_is_not_counted_but_the_run_is(demo, operator):
    demo.configure('defaults.wait_for_workers = "25s"')
    operator.unscheduled = {"m-worker-0", "m-worker-1"}
    demo.submit("--time=15s", *JOB)
    until(lambda: "waiting for m-worker-1" in demo.logs("m"), "the launcher")
    time.sleep(26)
    assert demo.status("m")["state"] == "pending"
    for worker in sorted(operator.unscheduled):
        operator.schedule(worker)
    assert "hpurun resubmit m" in assert_ends(demo, "deadline")["why"]["fix"]
    folder = demo.run_folder("m")
    assert json.loads((folder / "job.json").read_text())["starts"][0]["seconds"] >= 15

    attempt = demo.result("m")["attempt"] + 1
    demo.write(f"exit-{attempt}", "0")
    demo.hpurun("resubmit", "m", "--time=1h", "--wait")
    assert (demo.run_folder("m"), demo.result("m")["attempt"]) == (folder, attempt)


def test_a_worker_does_not_wait_for_ever_for_the_other_even_without_the_operator(demo, operator):
    demo.configure('defaults.wait_for_workers = "25s"')
    operator.unscheduled = {"m-worker-1"}
    demo.submit(*JOB)
    until(lambda: "waiting for m-worker-1" in demo.logs("m"), "the launcher")
    operator.is_down = True
    assert "m-worker-1" in assert_ends(demo, "workers-missing")["why"]["message"]
    (run,) = json.loads(demo.hpurun("history", "--json").stdout)["runs"]
    assert (run["cause"], run["wall_seconds"]) == ("workers-missing", 0)
    assert run["card_hours"] >= 2 * 25 / 3600


def test_a_crash_uses_a_retry_and_drains_do_not(demo, operator):
    demo.submit("--retries=1", *JOB)
    wait_for_attempt(demo, 1)
    demo.drain("m-worker-1")
    wait_for_attempt(demo, 2)
    demo.drain(next(pod["name"] for pod in demo.status("m")["pods"] if not pod["worker"]))
    wait_for_attempt(demo, 3)
    container = demo.get("pod", "m-worker-0")["status"]["containerStatuses"][0]["containerID"].split("//")[1]
    subprocess.run([cluster.BIN / "ctr", "--namespace=k8s.io", "task", "kill", "--signal=KILL", container], check=True)
    wait_for_attempt(demo, 4)
    assert demo.get("pod", "m-worker-0")["status"]["containerStatuses"][0]["restartCount"] == 1

    demo.write("exit-4", "7")
    assert assert_ends(demo, "exit-code")["exit_code"] == 7
    # The launcher's Job starts another Pod, which must not start the script again.
    until(lambda: len([pod for pod in demo.status("m")["pods"] if pod["started"]]) > 3, "the next launcher")
    assert (demo.result("m")["attempt"], demo.status("m")["exit_code"]) == (4, 7)


def test_a_worker_on_a_lost_node_ends_the_job(demo, operator):
    demo.configure('defaults.wait_for_workers = "25s"')
    demo.submit("--retries=1", *JOB)
    wait_for_attempt(demo, 1)
    operator.is_down = True
    cut_off(demo, "m-worker-1")
    assert "m-worker-1" in assert_ends(demo, "worker-lost")["why"]["message"]
    # To this worker, it is the launcher that is lost.
    assert "its ranks are ended" in demo.kubectl("logs", "m-worker-1")


def test_an_evicted_worker_ends_the_job_at_once(demo, operator):
    job = json.loads(demo.hpurun("manifest", "--json", "--retries=3", *JOB).stdout)
    volumes = job["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["volumes"]
    next(volume for volume in volumes if volume["name"] == "scratch")["emptyDir"]["sizeLimit"] = "1Mi"
    demo.create(job)
    wait_for_attempt(demo, 1)
    demo.kubectl("exec", "m-worker-1", "--", "dd", "if=/dev/zero", "of=/scratch/large", "bs=1M", "count=2")
    assert "--retries" not in assert_ends(demo, "evicted")["why"]["fix"]
    assert demo.get("pod", "m-worker-1")["status"]["reason"] == "Evicted"
    assert demo.result("m")["attempt"] == 1


def test_a_usage_error_is_not_retried_and_keep_frees_the_name(demo, operator):
    demo.write("exit-1", "2")
    demo.submit("--retries=3", "--keep=1s", "--wait", *JOB, code=2)
    until(lambda: demo.hpurun("status").stdout == "" and not demo.get("mpijobs")["items"], "the MPIJob to go")
    assert "attempt 1 ends" in demo.logs("m")
    (run,) = json.loads(demo.hpurun("history", "--json").stdout)["runs"]
    assert (run["name"], run["exit_code"], run["cards"]) == ("m", 2, 4)
    assert not list(demo.home.glob("started-2-*"))
    demo.hpurun("submit", "--dry-run", *JOB)


def test_a_job_on_one_node_retries_a_drain_for_free_and_never_a_usage_error(demo):
    demo.write("exit-2", "1")
    demo.write("exit-3", "2")
    demo.submit("--cards=1", "--retries=2", *JOB[1:])
    until((demo.home / "started-1-0").exists, "the first attempt")
    demo.drain(demo.status("m")["pods"][0]["name"])
    assert demo.status_when("m", "failed")["exit_code"] == 2
    status = demo.get("job", "m")["status"]
    assert (status["failed"], status["conditions"][-1]["reason"]) == (2, "PodFailurePolicy")
