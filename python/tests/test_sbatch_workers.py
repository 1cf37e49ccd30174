"""A converted two-node sbatch file, with its script run as an MPIJob's launcher runs it."""

import json
import os
import subprocess

from support import HPURUN
from workers import launcher

SBATCH = """#!/bin/bash
#SBATCH --time=20 --nodes=2 --ntasks-per-node=1 --gres=gpu:2
module load cuda
export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
srun torchrun --nnodes=$SLURM_NNODES --nproc_per_node=2 step.py all $MASTER_ADDR $SLURM_JOB_ID
srun python step.py each $MASTER_ADDR $SLURM_JOB_ID
srun --ntasks=1 false
echo "all done"
"""
STEP = """
import json, os, sys
step, master, job = sys.argv[1:]
assert (master, job) == (os.environ["MASTER_ADDR"], os.environ["SLURM_JOB_ID"])
place = [int(os.environ[name]) for name in ("LOCAL_RANK", "SLURM_NTASKS")]
json.dump([os.environ["WORKER"], *place], open(f"{step}-{os.environ['RANK']}.json", "w"))
"""


def test_each_launch_runs_on_the_workers_and_a_failed_one_fails_the_job(hpurun, tmp_path):
    (tmp_path / "job.sbatch").write_text(SBATCH)
    (tmp_path / "step.py").write_text(STEP)
    (tmp_path / "site.toml").write_text('extends = "voyager"\nnodes.gaudi.cards = 2')
    flags = ["--json", "--site=site.toml", "--user=ada", "--mount=.", "--from-sbatch=job.sbatch"]
    roles = json.loads(hpurun("manifest", *flags).stdout)["spec"]["mpiReplicaSpecs"]
    (container,) = roles["Launcher"]["template"]["spec"]["containers"]
    assert roles["Worker"]["replicas"] == 2

    env = os.environ | launcher(tmp_path) | {"HPURUN": str(HPURUN), "HPURUN_DEVICE": "cpu"}
    command = [HPURUN, *container["command"][1:], *container["args"]]
    done = subprocess.run(command, cwd=container["workingDir"], env=env, text=True, capture_output=True, timeout=900)

    def places(step):
        return [json.loads(file.read_text()) for file in sorted(tmp_path.glob(f"{step}-*.json"))]

    assert (done.returncode, done.stdout) == (1, "all done\n"), done.stderr
    assert places("all") == [[f"j-worker-{rank // 2}.j.test", rank % 2, 2] for rank in range(4)], done.stderr
    assert places("each") == [[f"j-worker-{rank}.j.test", 0, 2] for rank in range(2)], done.stderr
