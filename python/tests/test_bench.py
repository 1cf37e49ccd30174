"""`hpurun bench` of a built-in model. Studies of scripts need no torch, and are in crates/cli/tests/bench.rs."""

import json
import os
import sys

import pytest
from conftest import HPURUN

COUNT_EXCHANGES = """
import os
if "HPURUN_ASSIGNMENT" in os.environ:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.nn import parallel

    def counting(state, bucket):
        with open("exchanges", "a") as file:
            file.write("x" if bucket.is_last() else "")
        return allreduce_hook(state, bucket)

    class Counted(parallel.DistributedDataParallel):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.register_comm_hook(None, counting)

    parallel.DistributedDataParallel = Counted
"""
TRAINING = ("--dataset", "sample", "--max-training-step", 8, "--no-dropout")


def test_strong_scaling_on_the_emulator(hpurun, tmp_path):
    flags = ("--cards", "1,2", "--repeats", 1, "--scaling", "strong", "--batch-size", 32, "--target-accuracy", 0.15)
    study = json.loads(hpurun("bench", *flags, *TRAINING, "--emulate-hpu", "--out", "study", "--json").stdout)
    assert study == json.loads((tmp_path / "study/study.json").read_text())
    assert (study["status"], study["emulated"], study["measure"]) == ("succeeded", True, "throughput")

    one, two = study["points"]
    for point, batch_size in ((one, 32), (two, 16)):
        run = tmp_path / "study" / point["samples"][0]["run"]
        result = json.loads((run / "result.json").read_text())
        assert (result["world_size"], result["batch_size"]) == (point["cards"], batch_size)
        assert point["images_per_second"]["median"] == result["images_per_second"]
        assert 0 < point["warmup_seconds"] < point["seconds_to_target"] < point["wall_seconds"]["median"]
        assert 0 < point["data_share"] + point["communication_share"] < 1
        assert "emulated" in point["labels"]
        assert not (run / "checkpoints").exists()
    assert one["communication_share"] == 0
    assert two["efficiency"] == pytest.approx(
        two["images_per_second"]["median"] / one["images_per_second"]["median"] / 2
    )
    # The same global batches teach the same.
    assert two["accuracy"] == pytest.approx(one["accuracy"], abs=0.02)
    assert study["advice"] is None and "EMULATED" in study["no_advice"]


def test_communication_is_timed_with_and_without_the_exchange(hpurun, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(COUNT_EXCHANGES)
    done = hpurun("train", "-n", 2, *TRAINING, "--measure-communication", "--json", env={"PYTHONPATH": str(tmp_path)})
    result = json.loads(done.stdout)
    # On each rank: the pass that settles DDP's buckets, the training, and only one of the two kinds of timed step.
    exchanges = 1 + result["steps"] + result["timing"]["communication"]["steps"]
    assert (result["steps"], len((tmp_path / "exchanges").read_text())) == (8, 2 * exchanges)


# A cluster whose jobs run here, to their end, as they are created. containers/tests has the real one.
KUBECTL = """
import json, os, subprocess, sys
from pathlib import Path

jobs = Path(__file__).with_name("jobs")
if "get" in sys.argv:
    wants_jobs = "job.batch" in sys.argv
    print(json.dumps({"items": [json.loads(job.read_text()) for job in jobs.iterdir() if wants_jobs]}))
elif "--dry-run=server" not in sys.argv:
    job = yaml.safe_load(sys.stdin)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable.get("value", "") for variable in container["env"]}
    env = {**os.environ, **variables, "HPURUN_DEVICE": "cpu", "HPURUN_JOB_DIR": ""}
    code = subprocess.run([HPURUN, *container["args"]], env=env, cwd=container["workingDir"]).returncode
    job["metadata"]["uid"] = job["metadata"]["name"]
    job["status"] = {"conditions": [{"type": "Failed" if code else "Complete", "status": "True"}]}
    (jobs / job["metadata"]["name"]).write_text(json.dumps(job))
"""


def test_one_job_a_size_is_submitted_gathered_and_continued(hpurun, tmp_path):
    (tmp_path / "bin/jobs").mkdir(parents=True)
    (tmp_path / "bin/kubectl").write_text(f"#!{sys.executable}\nimport yaml\nHPURUN = {str(HPURUN)!r}{KUBECTL}")
    (tmp_path / "bin/kubectl").chmod(0o755)
    (tmp_path / "site.toml").write_text(f"""
        extends = "voyager"
        user = "demo"
        image = {{ name = "hpurun:test", has_hpurun = true }}
        storage = {{ home = "{tmp_path}", runs = "{tmp_path}/runs", cache = "{tmp_path}/cache" }}
        volumes.home.path = "{tmp_path}"
    """)
    (tmp_path / "work.sh").write_text(
        '[ "$WORLD_SIZE" = 1 ] || [ -e mended ] || exit 3; echo "HPURUN_THROUGHPUT=$((10 + 40 * WORLD_SIZE))"'
    )
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "KUBECONFIG": os.devnull}

    def bench(*flags, code):
        study = ("--cards", "1,2", "--repeats", 2, "--submit=--site site.toml --time 7m", "--json")
        return json.loads(hpurun("bench", *study, *flags, "work.sh", env=env, code=code).stdout)

    failed = bench(code=1)
    assert [point["failure"] is None for point in failed["points"]] == [True, False]
    (tmp_path / "mended").touch()
    (folder,) = (tmp_path / "runs").iterdir()
    study = bench("--resume", "--out", folder, code=0)
    assert [(len(point["samples"]), point["speedup"]) for point in study["points"]] == [(2, 1), (2, 1.8)]

    jobs = [json.loads(job.read_text())["spec"] for job in (tmp_path / "bin/jobs").iterdir()]
    limits = [job["template"]["spec"]["containers"][0]["resources"]["limits"] for job in jobs]
    assert sorted(int(limit["habana.ai/gaudi"]) for limit in limits) == [1, 2, 2]
    assert {job["template"]["spec"]["activeDeadlineSeconds"] for job in jobs} == {420}
