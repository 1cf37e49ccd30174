"""Batch scripts run by a real Slurm and in converted form, and hpurun under a real srun."""

import json
import os
import re
import subprocess

import launcher_cases
import pytest
import slurm_cluster
from support import HPURUN, SHOW_RANK, shown_ranks, write_program
from workers import launcher

# Records what this process sees. An argument `exit=N` is its exit code. With `mpi` it starts MPI, which in
# converted form must not take the variables for a real Slurm.
SEE = """
import ctypes, json, os, subprocess, sys
if "mpi" in sys.argv and "SLURM_CONF" not in os.environ:
    mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    assert mpi.MPI_Init(None, None) == mpi.MPI_Finalize() == 0
hosts = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]], text=True).split()
with open(f"{os.environ['SLURM_SUBMIT_DIR']}/seen-{os.urandom(8).hex()}.json", "w") as file:
    json.dump({**os.environ, "ARGUMENTS": sys.argv[1:], "FOLDER": os.getcwd(), "HOSTS": len(hosts)}, file)
sys.exit(next((int(word[5:]) for word in sys.argv if word.startswith("exit=")), 0))
"""
COMPARED = re.compile(
    r"SLURM.*|MY_.*|ARGUMENTS|FOLDER|HOSTS|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_(RUN_ID|MAX_RESTARTS)"
)
# Slurm's own workings, and its accounts of users and machines. docs/guides/sbatch.md says that these are not set.
ONLY_IN_SLURM = re.compile(
    r"SLURM_(CONF|CLUSTER_NAME|WORKING_CLUSTER|SUBMIT_HOST|NODE_ALIASES|TOPOLOGY_.*|PRIO_PROCESS|UMASK|TASK_PID|"
    r"JOB_(UID|GID|USER)|.*_PORT|.*_PACK_GROUP_0|DISTRIBUTION|NTASKS_PER_TRES|EXPORT_ENV)|SLURMD_TRES_BIND"
)
# Each run has its own value.
OF_THE_RUN = re.compile(r".*(JOB_?ID|NODENAME|ADDR|COMM_HOST|RUN_ID)|MASTER_PORT")
# The Gaudi bridge needs these, so several tasks get them although srun sets none.
FOR_THE_BRIDGE = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}

TWO_NODES = "-N2 --ntasks-per-node=2 --gpus-per-node=2"
# The header, the body, the number of processes that it starts, and its exit code.
SCRIPTS = {
    "plain": ("--gres=gpu:1", "python see.py 'a b' mpi exit=3", 1, 3),
    "plain with tasks": ("-n2 -c3 -G2 --mem=1G -J Fit -A lab", "python see.py", 1, 0),
    "one task": ("--gres=gpu:2 -c2 --mem-per-cpu=100", "cd sub\nexport MY_A=1\nsrun python ../see.py mpi", 1, 0),
    "its own rendezvous": (
        "--gres=gpu:2",
        "export MASTER_ADDR=localhost MASTER_PORT=1234 WORLD_SIZE=2 RANK=0\npython see.py",
        1,
        0,
    ),
    "tasks": ("-n2 --gpus-per-task=1", "srun python see.py mpi exit=5", 2, 5),
    "tasks from GPUs": ("-G2 --ntasks-per-gpu=1", "srun --export=ALL,MY_A=1 python see.py", 2, 0),
    "regrouped": (TWO_NODES, "srun python see.py $SLURM_NTASKS $SLURM_TASKS_PER_NODE", 4, 0),
    "steps": (
        TWO_NODES,
        "python see.py before\nfor n in 2 3; do srun -n $n python see.py $n; done\n"
        "srun -N1 -n1 -J last python see.py\nexit 4",
        7,
        4,
    ),
    "values of the run": (
        "--gres=gpu:1",
        'RATE=0.2\nsource settings.sh\nRATE=${RATE:-0.1} SIZE=${SIZE:-8} FILES="*.sh"\n'
        'RUN="srun python see.py $RATE $SIZE"\n$RUN $FILES "$1"\nRATE=0.3\neval "python see.py $RATE"',
        2,
        0,
    ),
    "a script for each task": (
        "-n2 -G2",
        "export MY_A=1\nB=2\nsrun bash -c \"MY_B=$B MY_C=\\$SLURM_PROCID python see.py \\$MY_A '\\$B'\"",
        2,
        0,
    ),
    "output that the script reads": (
        "-n2 -G2",
        "srun echo a >plain\nsrun -l echo b | sort >labelled\n"
        'bash <<END\npython see.py "$(cat plain labelled)" \\$SLURM_NTASKS\nEND',
        1,
        0,
    ),
    "short names": ("-N2 --tasks=2 --gres=gpu:2", "srun --tasks=2 python see.py", 4, 0),
    "array": ("--gres=gpu:1 --array=7", "srun python see.py $SLURM_ARRAY_TASK_ID", 1, 0),
    "handled failure": ("-G1", "fit() { srun python see.py $1; }\nfit exit=2 || fit again", 2, 0),
}
TORCHRUN = """export MASTER_ADDR=localhost MASTER_PORT=29500
srun bash -c 'torchrun --nnodes $SLURM_NNODES --nproc_per_node 2 --max-restarts 1 --master_addr $MASTER_ADDR \\
  --node_rank $SLURM_NODEID see.py $SLURM_NNODES'"""


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster.started() as cluster:
        yield cluster


def write_job(folder, header, body):
    (folder / "sub").mkdir()
    (folder / "see.py").write_text(SEE)
    (folder / "settings.sh").write_text("RATE=0.5\nSIZE=16\n")
    return write_program(folder / "job.sbatch", f"#!/bin/bash\n#SBATCH -t 5 -p gpu {header}\n{body}\n")


def take_seen(folder):
    """What each process saw, without what no two runs share."""
    processes = []
    for file in folder.glob("seen-*.json"):
        seen = {name: value for name, value in json.loads(file.read_text()).items() if COMPARED.fullmatch(name)}
        file.unlink()
        assert seen["SLURM_JOB_ID"] == seen["SLURM_JOBID"]
        for name in list(seen):
            if ONLY_IN_SLURM.fullmatch(name):
                del seen[name]
            elif OF_THE_RUN.fullmatch(name) or name.endswith("NODELIST"):
                seen[name] = "set"
        processes.append(seen)
    order = ("SLURM_STEPID", "SLURM_PROCID", "RANK", "ARGUMENTS")
    return sorted(processes, key=lambda seen: [str(seen.get(name)) for name in order])


def run_converted(hpurun, folder, cards_per_node):
    """Run the command of the manifest's Pod, or of its launcher, as a kubelet would."""
    (folder / "site.toml").write_text(
        f'extends = "voyager"\nimage.has_hpurun = true\nnodes.gaudi.cards = {cards_per_node}'
    )
    flags = ["--json", "--site=site.toml", "--user=ada", "--mount=.", "--from-sbatch=job.sbatch", "--", "an argument"]
    spec = json.loads(hpurun("manifest", *flags, env={"PWD": str(folder)}).stdout)["spec"]
    roles = spec.get("mpiReplicaSpecs")
    (container,) = (roles["Launcher"] if roles else spec)["template"]["spec"]["containers"]
    env = os.environ | {variable["name"]: variable.get("value", "0") for variable in container["env"]}
    env |= {"HPURUN": str(HPURUN), "HPURUN_DEVICE": "cpu", "HPURUN_OUT": str(folder / "run"), "JOB_UID": "00003e8f"}
    env |= {"HPURUN_JOB_DIR": str(folder / "run"), "HOME": os.environ["HOME"]}
    env |= {"HPURUN_CACHE": os.environ["HPURUN_CACHE"], **(launcher(folder) if roles else {})}
    command = [HPURUN if word == "hpurun" else word for word in container["command"] + container["args"]]
    for script in folder.glob("job-*.sh"):
        command[-1] = script.rename(folder / "sub" / script.name)
    return subprocess.run(command, cwd=container["workingDir"], env=env, text=True, capture_output=True, timeout=300)


def compare(slurm, hpurun, folder, script, cards_per_node=8):
    header, body, processes, code = script
    status = slurm.sbatch(write_job(folder, header, body), "an argument")
    expected = take_seen(folder)
    assert (status, len(expected)) == (code, processes), [out.read_text() for out in folder.glob("slurm-*.out")]

    done = run_converted(hpurun, folder, cards_per_node)
    found = take_seen(folder)
    assert (done.returncode, len(found)) == (code, processes), done.stderr
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.pop("SLURM_TMPDIR") == "/scratch"
        if theirs.get("SLURM_STEP_NUM_TASKS") == "1" and "SLURM_STEP_ID" not in ours:
            del theirs["SLURM_STEP_ID"]  # It would make Open MPI abort.
        if "RANK" not in theirs and int(theirs.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            assert (ours["RANK"], ours["WORLD_SIZE"]) == (theirs["SLURM_PROCID"], theirs["SLURM_NTASKS"])
            ours = {name: value for name, value in ours.items() if name not in FOR_THE_BRIDGE}
        assert ours == theirs


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_process_sees_what_it_saw_under_slurm(slurm, hpurun, tmp_path, name):
    compare(slurm, hpurun, tmp_path, SCRIPTS[name])


@pytest.mark.parametrize(
    "script",
    [
        (TWO_NODES, "srun python see.py", 4, 0),
        ("-N2 --gres=gpu:2", f"python see.py first\n{TORCHRUN}", 5, 0),
    ],
    ids=["srun", "torchrun"],
)
def test_the_same_holds_on_an_mpijobs_workers(slurm, hpurun, tmp_path, script):
    compare(slurm, hpurun, tmp_path, script, cards_per_node=2)


def test_hpurun_is_a_rank_under_srun(slurm, hpurun, tmp_path):
    under = slurm.under("env", f"SLURM_CONF={slurm.env['SLURM_CONF']}", "srun", "-N1", "-n3")
    launcher_cases.is_a_rank_under(under, hpurun, tmp_path)


@pytest.mark.parametrize(
    ("header", "command", "places"),
    [
        ("-N2 --ntasks-per-node=2", "srun hpurun run", [(0, 0), (1, 0), (0, 1), (1, 1)]),
        ("-n1 -c2", "srun hpurun run -n 2", [(0, 0), (1, 0)]),
        ("-n2", "hpurun run -n 2", [(0, 0), (1, 0)]),
    ],
)
def test_hpurun_in_a_batch_script(slurm, tmp_path, header, command, places):
    (tmp_path / "show.py").write_text(SHOW_RANK)
    status = slurm.sbatch(write_job(tmp_path, f"-o out {header}", f"{command} --device cpu show.py"))
    output = (tmp_path / "out").read_text()
    shown = shown_ranks(output)
    assert (status, [(int(rank["LOCAL_RANK"]), int(rank["GROUP_RANK"])) for rank in shown]) == (0, places), output
    assert len({(rank["MASTER_ADDR"], rank["MASTER_PORT"], rank["HPURUN_RUN_DIR"]) for rank in shown}) == 1
