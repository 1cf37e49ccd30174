"""`hpurun history`, on folders that a job's first process and plain runs have written."""

import json
import shutil

from support import ROOT

UID = "0a1b2c3d-0000-4000-8000-123456789abc"


def test_jobs_and_runs_are_listed_once_and_a_damaged_folder_is_skipped(hpurun, tmp_path):
    runs = tmp_path / "hpurun-runs"

    def job(name, *command, out=None, code=0):
        folder = str(runs / f"{name}-{UID}")
        variables = {"HPURUN_JOB_DIR": folder, "HPURUN_OUT": out or folder, "HPURUN_JOB_CARDS": "8"}
        hpurun("run", *command, env=variables, code=code)

    job("good", "true")
    job("bad", "sh", "-c", "exit 3", code=3)
    job("elsewhere", "true", out=str(runs / "chosen"))
    job("damaged", "true")
    (runs / f"damaged-{UID}/job.json").write_text('{"format": 1, "sta')
    hpurun("run", "--out", runs / "by-hand", "true")
    shutil.copytree(ROOT / "python/tests/released/format-1/validation/train-lazy-1", runs / f"old-{UID}/0")

    listed = hpurun("history", "--json")
    history = json.loads(listed.stdout)
    assert {run["name"]: (run["state"], run["cause"], run["exit_code"], run["cards"]) for run in history["runs"]} == {
        "good": ("succeeded", None, 0, 8),
        "bad": ("failed", "exit-code", 3, 8),
        "elsewhere": ("succeeded", None, 0, 8),
        "by-hand": ("succeeded", None, 0, 0),
        "old/0": ("succeeded", None, 0, 0),
    }
    seconds = sum(run["wall_seconds"] for run in history["runs"] if run["cards"])
    assert abs(history["card_hours"] * 3600 - 8 * seconds) < 1e-6 < seconds
    assert [skipped["folder"] for skipped in history["skipped"]] == [str(runs / f"damaged-{UID}")]
    assert "skipped" in listed.stderr
    assert hpurun("history", runs).stdout.splitlines()[-1].startswith("5 runs used ")


def test_a_job_whose_pod_was_killed_is_lost_and_an_old_one_can_be_left_out(hpurun, tmp_path):
    folder = tmp_path / f"runs/killed-{UID}"
    hpurun("run", "true", env={"HPURUN_JOB_DIR": str(folder)})
    record = json.loads((folder / "job.json").read_text())
    record["starts"][0] |= {"ending": None, "updated": record["starts"][0]["updated"] - 7200}
    (folder / "job.json").write_text(json.dumps(record))

    def states(*flags):
        return [run["state"] for run in json.loads(hpurun("history", "--json", *flags, "runs").stdout)["runs"]]

    assert (states(), states("--since=1h")) == (["lost"], [])
