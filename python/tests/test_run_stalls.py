"""`--stall-limit` ends a run in which nothing moves, and no other."""

import pytest
from support import MPIRUN, result

HANGS = """import os, threading, time, torch, torch.distributed as dist
class Data(torch.utils.data.Dataset):
    def __len__(self): return 99
    def __getitem__(self, index):
        time.sleep(0 if dist.get_rank() != 1 else 999 if index == 30 else 0.1)
        return torch.ones(2)
def log():
    while True: print("alive"), time.sleep(0.1)
dist.init_process_group("gloo")
threading.Thread(target=log, daemon=True).start()
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(Data()):
    model(batch).sum().backward()
    dist.all_reduce(model.weight.grad)
    optimizer.step()
"""

# Each part lasts longer than the limit, with one sign of life.
IS_BUSY = """import subprocess, sys, time
def running(seconds=4):
    end = time.monotonic() + seconds
    return iter(lambda: time.monotonic() < end, False)
if sys.argv[1] == "compiles":
    subprocess.run(["timeout", "4", "sh", "-c", "while :; do :; done"])
if sys.argv[1] == "saves":
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in running(): file.write(b"x"), time.sleep(0.2)
if sys.argv[1] == "evaluates":
    for _ in running():
        time.sleep(0.5)
        time.sleep(0.5)
"""


def test_a_hang_is_ended_with_the_place_of_each_rank_and_a_slow_rank_is_named(hpurun, tmp_path):
    (tmp_path / "train.py").write_text(HANGS)
    done = hpurun("run", "-n", 3, "--stall-limit=6s", "--out=run", "train.py", code=1)
    places = "2 ranks wait in all_reduce at train.py:15; rank 1 is in the loader at train.py:5"
    record = result(tmp_path / "run")
    assert (record["failure"]["cause"], record["failure"]["rank"], record["steps"]) == ("stalled", 1, 30)
    assert record["failure"]["message"] == f"no rank has made progress for 6s: {places}"
    assert f"warning: no rank has made progress for 2s: {places}" in done.stderr
    assert "line 5, in __getitem__" in (tmp_path / "run/logs/stacks.log").read_text()
    assert f"rank 1 on {record['ranks'][1]['node']} was the slowest" in hpurun("report", "run").stdout


@pytest.mark.parametrize("work", ["compiles", "saves", "evaluates"])
def test_long_work_without_steps_is_no_hang(hpurun, tmp_path, work):
    (tmp_path / "work.py").write_text(IS_BUSY)
    hpurun("run", "--stall-limit=2s", "work.py", work)


def test_spawned_ranks_are_named_before_their_first_step(hpurun, tmp_path):
    (tmp_path / "spawn.py").write_text(
        "import os, time, torch, torch.distributed as dist\n"
        "def main(rank):\n"
        "    dist.init_process_group('gloo', f'file://{os.getcwd()}/store', rank=rank, world_size=2)\n"
        "    time.sleep(999) if rank else dist.barrier()\n"
        "torch.multiprocessing.start_processes(main, nprocs=2, start_method='fork')"
    )
    done = hpurun("run", "--stall-limit=3s", "spawn.py", code=1)
    assert "3s: rank 0 waits in barrier at spawn.py:4; rank 1 is at spawn.py:4" in done.stderr


def test_a_collective_that_spins_is_no_progress(hpurun, tmp_path):
    (tmp_path / "wait.py").write_text(
        "import time\nfrom mpi4py.MPI import COMM_WORLD as world\nif world.rank: time.sleep(999)\nworld.Barrier()"
    )
    done = hpurun("run", "-n", 2, "--stall-limit=2s", "wait.py", code=1)
    assert "rank 0 waits in barrier at wait.py:4; rank 1 is at wait.py:3" in done.stderr


def test_under_another_launcher_a_rank_may_wait_while_any_other_works(hpurun, tmp_path):
    script = 'if [ $RANK = 0 ]; then timeout 5 sh -c "while :; do :; done"; touch worked; fi; exec sleep 999'
    hpurun("run", "--stall-limit=2s", "--out=run", "sh", "-c", script, under=[*MPIRUN, "-n", 2], code=1)
    assert (tmp_path / "worked").exists() and result(tmp_path / "run")["failure"]["cause"] == "stalled"
