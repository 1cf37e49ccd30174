"""A cluster that is out of reach for a while, a user with few rights, and logs that Kubernetes has lost."""

import json
import os
import signal
import subprocess

import cluster
import pytest
from machine import until

COUNTER = "n=0; until [ -e stop ]; do echo line $((n += 1)); sleep 0.05; done; printf 'after %s' $n"


@pytest.fixture
def wrap_kubectl(tmp_path, monkeypatch):
    """Puts shell code before the real kubectl, for hpurun alone."""

    def wrap(code):
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/kubectl").write_text(f'#!/bin/sh\n{code}\nexec {cluster.BIN}/kubectl "$@"\n')
        (tmp_path / "bin/kubectl").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    return wrap


@pytest.mark.parametrize("log", ["the job's folder", "kubectl"])
def test_following_a_job_outlasts_an_outage(demo, wrap_kubectl, tmp_path, log):
    # During the outage, kubectl calls a port of the node's own on which nothing listens.
    wrap_kubectl(f"""
        case "$*" in *" logs "*) echo $$ > {tmp_path}/stream ;; esac
        [ ! -e {tmp_path}/outage ] || {{ echo >> {tmp_path}/outage; set -- --server=https://127.0.0.1:1 "$@"; }}
    """)
    flags = ["--env=HPURUN_JOB_DIR=", "--env=HPURUN_OUT=/scratch/run"] if log == "kubectl" else []
    waiting = demo.start("submit", "--cards=0", "--name=c", *flags, "--wait", "--", "run", "sh", "-c", COUNTER)
    assert waiting.stdout.readline() == "c\n"
    following = demo.start("logs", "-f", "c")
    while following.stdout.readline() not in ("line 20\n", ""):
        pass
    (tmp_path / "outage").touch()
    if log == "kubectl":
        os.kill(int((tmp_path / "stream").read_text()), signal.SIGKILL)
    until(lambda: len((tmp_path / "outage").read_text()) >= 8, "some failed requests")
    (demo.home / "stop").touch()
    until(lambda: demo.get("job", "c")["status"].get("succeeded"), "the job's end")
    (tmp_path / "outage").unlink()

    *lines, last = following.stdout.read().splitlines()
    assert lines == [f"line {number}" for number in range(21, int(last.removeprefix("after ")) + 1)]
    for process in (following, waiting):
        said = process.stderr.read()
        assert process.wait() == 0 and "lost sight of the cluster" in said and "c succeeded" in said, said


def test_a_rotated_or_lost_log_is_read_from_the_run_folder(demo):
    talk = "echo first; head -c 11000000 /dev/zero | tr '\\0' x | fold -w 9999; sleep 12; echo; echo last"
    name = demo.submit("--cards=0", "--wait", "--", "run", "sh", "-c", talk)
    assert "first" not in demo.kubectl("logs", f"job/{name}")
    assert demo.hpurun("logs", name, "--tail=1").stdout == "last\n"
    whole = demo.logs(name)
    assert "first\n" in whole and whole.count("x") >= 11_000_000
    assert "may be cut off" not in demo.hpurun("logs", name, "--tail=1").stderr
    (record,) = demo.ceph.glob("hpurun-runs/*/job.json")
    record.write_text("")
    assert "may be cut off" in demo.hpurun("logs", name, "--tail=1").stderr
    demo.hpurun("cancel", name)
    assert demo.logs(name) == whole


def test_what_the_user_may_not_list_is_not_called_none(demo, operator, wrap_kubectl):
    demo.set_quota(6)
    demo.kubectl("create", "role", "few", "--verb=get,list", "--resource=pods,jobs,resourcequotas")
    demo.kubectl("create", "rolebinding", "few", "--role=few", "--user=ada")
    (everything,) = json.loads(demo.hpurun("cards", "--json").stdout)["generations"]
    assert everything["used"] + everything["free"] == everything["cards"] == 16
    job = json.loads(demo.hpurun("manifest", "--json", "--cards=4", "--memory=300Mi", "--", "run", "true").stdout)
    operator.unscheduled = {"true-worker-1"}

    wrap_kubectl('set -- --as=ada "$@"')
    assert "whether you have MPIJobs is not known" in demo.hpurun("status", code=1).stderr
    demo.create(job)
    until(lambda: len(demo.get("pods")["items"]) == 3, "the job's Pods")
    listed = demo.hpurun("status")
    assert "may not list MPIJobs" in listed.stderr
    assert listed.stdout.splitlines()[1].split()[:3] == ["true", "MPIJob", "4"]
    cards = json.loads(demo.hpurun("cards", "--json").stdout)
    assert (cards["generations"], cards["quotas"]) == (None, [{"name": "cards", "limit": 6, "used": 4}])


def test_a_user_who_may_not_list_mpijobs_can_wait_for_one(demo, operator, wrap_kubectl):
    wrap_kubectl('case "$*" in *"get mpijob"*" -o"*) set -- --as=nobody "$@" ;; esac')
    command = ["run", "--device=cpu", "sh", "-c", "exit 7"]
    waited = demo.hpurun("submit", "--cards=4", "--memory=300Mi", "--wait", "--", *command, code=7)
    assert "may not list MPIJobs" in waited.stderr


def test_a_quota_that_the_user_may_not_list_still_refuses(demo, wrap_kubectl):
    demo.set_quota(2)
    wrap_kubectl('case "$*" in *"get resourcequota"*) set -- --as=nobody "$@" ;; esac')
    assert "the quota cards allows 2" in demo.hpurun("submit", "--cards=4", "--", "check", code=2).stderr


def test_a_job_whose_creation_was_not_confirmed_has_its_secret(demo, wrap_kubectl):
    wrap_kubectl(f"""
        case "$*" in *"create -o"*)
          {cluster.BIN}/kubectl "$@" | grep '"kind": "Secret"' && exit
          echo connection reset by peer >&2; exit 1 ;;
        esac
    """)
    refused = demo.hpurun("submit", "--cards=0", "--name=t", "--env=A_TOKEN=abcdefgh", "--", "run", "true", code=1)
    assert "may have been created" in refused.stderr
    demo.status_when("t", "succeeded")


def test_an_array_is_refused_by_a_server_that_drops_its_retry_limit(demo, wrap_kubectl):
    # As an old API server does with the fields that it does not know.
    wrap_kubectl(f"""
        case "$*" in *"create "*)
          python3 -c 'import json, sys; job = json.load(sys.stdin)
for field in ("backoffLimitPerIndex", "podFailurePolicy"): job["spec"].pop(field, None)
print(json.dumps(job))' | {cluster.BIN}/kubectl "$@"; exit ;;
        esac
    """)
    flags = ["submit", "--cards=0", "--retries=1", "--dry-run"]
    assert "Kubernetes 1.29" in demo.hpurun(*flags, "--array=2", "--", "check", code=1).stderr
    assert "uses up a retry" in demo.hpurun(*flags, "--", "check").stderr


def test_the_client_wheel_installs_without_tools_and_submits(demo, tmp_path):
    (wheel,) = (cluster.ROOT / ".tools/dist").glob("*.whl")
    subprocess.run(["python3", "-m", "venv", tmp_path / "venv"], check=True)
    # It has no compiler, Rust or MPI.
    (tmp_path / "path").mkdir()
    (tmp_path / "path/nsenter").symlink_to("/usr/bin/nsenter")
    env = {"PATH": f"{tmp_path}/venv/bin:{tmp_path}/path:{cluster.BIN}", "HPURUN_SITE": str(demo.profile)}
    subprocess.run(["pip", "install", "--no-index", wheel], env=env, check=True)
    submit = ["hpurun", "submit", "--stock-image=localhost/runtime:test", "--cards=0", "--name=w", "--wait"]
    subprocess.run([*submit, "--", "run", "echo", "hello"], env=env, cwd=demo.home, check=True)
    assert "hello" in demo.logs("w")

    # Another version that submits later changes nothing of this job's.
    program = demo.get("job", "w")["spec"]["template"]["spec"]["containers"][0]["command"][0]
    demo.submit("--stock-image=localhost/runtime:test", "--cards=0", "--", "run", "true")
    assert subprocess.run(["cmp", program, tmp_path / "venv/bin/hpurun"]).returncode == 0
    assert len(list(demo.home.glob(".hpurun/bin/copy-*"))) == 2
