"""A run's record is there from the start, survives whatever ends the run, and keeps every attempt."""

import json
import signal

from nodes import gaudi_python, node
from support import MPIRUN, Background, result, wait_until


def report(hpurun, folder):
    return json.loads(hpurun("report", folder, "--json").stdout)["reports"][0]


def test_a_run_whose_hpurun_is_killed_keeps_its_record_and_its_label(hpurun, tmp_path):
    with Background(tmp_path, "run", "--emulate-hpu", "-n", 2, "--out=run", "sh", "-c", "echo ready; sleep 999") as job:
        job.wait_for("ready", 2)
        first = result(tmp_path / "run")
        wait_until(lambda: result(tmp_path / "run")["wall_seconds"] > first["wall_seconds"] + 0.5)
        job.process.kill()
        job.ends_with(-signal.SIGKILL)
    record = result(tmp_path / "run")
    assert (record["status"], record["exit_code"], record["emulated"], record["world_size"]) == (
        "unfinished",
        None,
        True,
        2,
    )
    text = hpurun("report", "run").stdout
    assert "has not ended" in text and "EMULATED" in text


def test_every_attempt_is_kept_and_card_hours_are_summed(hpurun, tmp_path):
    env = node(tmp_path / "root", modules=[0, 1]) | gaudi_python(tmp_path / "image")
    records = []
    for ranks, code in ((2, 3), (1, 4), (1, 0)):
        hpurun("run", "-n", ranks, "--out=run", "--resume", "sh", "-c", f"exit {code}", env=env, code=code)
        records.append(result(tmp_path / "run"))
    run = report(hpurun, "run")
    assert [*run["earlier_attempts"], run["result"]] == records and run["notes"] == []
    assert run["usage"]["card_hours"] == sum(record["world_size"] * record["wall_seconds"] / 3600 for record in records)
    assert "exited with code 3" in hpurun("report", "run").stdout


def test_under_another_launcher_a_run_has_not_succeeded_until_every_rank_has(tmp_path):
    script = 'touch "started-$RANK"; until [ -e started-1 ]; do sleep 0.05; done; [ $RANK = 0 ] || sleep 999'
    with Background(tmp_path, "run", "--out=run", "sh", "-c", script, under=[*MPIRUN, "-n", 2]):
        wait_until(lambda: (tmp_path / "started-1").exists() and result(tmp_path / "run")["ranks"])
        assert result(tmp_path / "run")["status"] == "unfinished"


# Makes every write of the outermost hpurun fail, as on a full disk, or work again.
FILLS_THE_DISK = """
import psutil, sys, time
head = psutil.Process().parent().parent()
def limit(size): head.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))
print("before")
limit(0)
print("during")
if "for-a-while" in sys.argv:
    input()
    limit(psutil.RLIM_INFINITY)
print("after")
"""


def test_a_log_loses_nothing_to_a_disk_that_is_full_for_a_while(tmp_path):
    (tmp_path / "fill.py").write_text(FILLS_THE_DISK)
    pipes = {"stdin": -1, "stdout": -1, "stderr": -1, "text": True}
    with Background(tmp_path, "run", "--out=run", "fill.py", "for-a-while", **pipes) as job:
        next(line for line in job.process.stderr if "kept in memory" in line)
        job.process.communicate("\n")
        job.ends_with(0)
    assert (tmp_path / "run/logs/rank-0.log").read_text() == "before\nduring\nafter\n"
    assert result(tmp_path / "run")["status"] == "succeeded"


def test_a_result_that_could_not_be_written_is_not_pointed_to(hpurun, tmp_path):
    (tmp_path / "fill.py").write_text(FILLS_THE_DISK)
    done = hpurun("run", "--out=run", "fill.py", code=1)
    assert "cannot write" in done.stderr and "logs are in" in done.stderr and "result.json are in" not in done.stderr
    assert result(tmp_path / "run")["status"] == "unfinished"
