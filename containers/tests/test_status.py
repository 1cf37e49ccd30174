"""`status`, `cancel` and `submit`'s dry run, on what a real cluster says."""

import json

import pytest
from machine import until
from node import CARDS

WAIT = ["--", "run", "--device", "cpu", "sleep", "600"]


def test_a_quota_refusal_is_explained(demo):
    demo.set_quota(2)
    demo.submit("--cards", "1", "--name", "small", "--shell")
    submitted = demo.hpurun("submit", "--cards", "2", "--name", "big", *WAIT)
    assert "until your resource quota allows it" in submitted.stderr
    assert "requests.habana.ai/gaudi=2" in demo.status_when("big", "quota")["why"]["detail"]
    assert "exceed your namespace's resource quota" in demo.hpurun("logs", "big", code=1).stderr


@pytest.mark.whole_cluster
def test_a_job_waits_for_cards_until_the_one_that_holds_them_is_cancelled(demo):
    demo.configure(cards=CARDS)
    demo.submit("--cards", str(CARDS), "--name", "first", *WAIT)
    demo.status_when("first", "running")
    demo.submit("--cards", "1", "--name", "first-2", *WAIT)
    assert "Insufficient habana.ai/gaudi" in demo.status_when("first-2", "no-free-cards")["why"]["detail"]
    table = [line.split(maxsplit=5) for line in demo.hpurun("status").stdout.splitlines()]
    assert [row[:3] + row[4:5] for row in table[1:]] == [
        ["first", "Job", str(CARDS), "running"],
        ["first-2", "Job", "1", "pending"],
    ]
    assert table[2][5] == "no node has enough free cards"
    assert demo.hpurun("cards").stdout.splitlines()[1].split() == ["gaudi", "1", "16", "16", "0", "0", "0"]

    demo.hpurun("cancel", "first", "firs", code=2)
    assert len(demo.get("jobs")["items"]) == 2
    folder = demo.run_folder("first")
    until((folder / "logs/rank-0.log").exists, "the first job to begin")
    demo.hpurun("cancel", "first")
    demo.status_when("first-2", "running")
    assert [job["metadata"]["name"] for job in demo.get("jobs")["items"]] == ["first-2"]
    assert '"interrupted"' in (folder / "result.json").read_text()


def test_what_keeps_a_pod_from_starting_is_named(demo):
    obstacles = {
        "image-pull": ["--image", "localhost/absent:test"],
        "mount": ["--mount", "/no/such/folder"],
        "no-matching-node": ["--exclude", "node-0"],
    }
    for reason, flags in obstacles.items():
        demo.submit("--cards", "0", "--cpus", "0.1", "--memory", "100Mi", "--name", reason, *flags, *WAIT)
    for reason in obstacles:
        assert demo.status_when(reason, reason)["state"] == "pending"


def test_running_out_of_memory_is_named(demo):
    # containerd hears of the kill and of the exit separately, and drops the kill if it hears of the exit first.
    demo.write("hog.sh", "python3 -c \"b'x' * 2**30\" || { status=$?; sleep 5; exit $status; }")
    hog = ["--", "run", "bash", "hog.sh"]
    failed = demo.hpurun("submit", "--cards", "0", "--memory", "200Mi", "--wait", *hog, code=137)
    assert "out of host memory, at its limit of 200Mi" in failed.stderr


def test_the_time_limit_ends_a_job_and_is_named(demo):
    name = demo.submit("--cards", "1", "--time", "30s", *WAIT)
    assert demo.status_when(name, "failed")["why"]["reason"] == "deadline"
    (run,) = json.loads(demo.hpurun("history", "--json").stdout)["runs"]
    assert (run["state"], run["cause"]) == ("failed", "deadline")
    assert run["card_hours"] == run["wall_seconds"] / 3600


def test_the_dry_run_finds_what_only_the_pods_would_meet(demo):
    demo.hpurun("submit", "--cards", "4", "--dry-run", *WAIT)
    refused = demo.hpurun("submit", "--cards", "1", "--user", "nobody", *WAIT, code=1)
    assert 'serviceaccount "nobody" not found' in refused.stderr
    assert demo.get("mpijobs,jobs,pods")["items"] == []
