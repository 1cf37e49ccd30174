"""Restarts and retries, and the files that they and studies must not lose."""

import json
import os
import tempfile
from pathlib import Path

import pytest
from support import MPIRUN, metrics, result

# Like many scripts, it resumes only when told to, and then needs the checkpoint to be there.
TRAINS = """import sys, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
start = torch.load("ckpt.pt")["step"] if "--resume" in sys.argv else 0
for step in range(start + 1, 10):
    model(torch.ones(4, 2)).sum().backward()
    optimizer.step()
    torch.save({"step": step}, "ckpt.pt")
    print("saved", step)
"""

# Every way to lose a file that needs no PyTorch.
OVERWRITES = """import os, pathlib, shutil
assert not os.path.exists("new.pt") and not os.path.exists("checkpoint-1"), "this run would resume from the last"
open("written", "w").write("new")
open("appended", "a").write("new")
open("changed", "r+").write("new")
pathlib.Path("temporary").write_text("new"), os.replace("temporary", "replaced")
os.rename("renamed", "renamed.old"), open("renamed", "w").write("new")
os.remove("removed"), shutil.rmtree("tree")
shutil.copyfile("written", "link")
open("new.pt", "w").write("new")
os.mkdir("checkpoint-1"), open("checkpoint-1/state.json", "w"), open("checkpoint-1/model.safetensors", "w")
open("downloaded", "a").write("x")
print("HPURUN_THROUGHPUT=1")
"""
NAMES = ("written", "appended", "changed", "replaced", "renamed", "removed", "tree/deep/file", "linked")


def users_files(folder):
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
        (folder / name).chmod(0o600)
    (folder / "link").symlink_to("linked")
    (folder / "work.py").write_text(OVERWRITES)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "study" not in path.relative_to(folder).parts)
    return {path: (path.read_text(), path.stat().st_mode, path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("on_another_disk", [False, True])
def test_a_study_leaves_the_users_files_as_they_were(hpurun, tmp_path, on_another_disk, shared_memory):
    users_files(tmp_path)
    before, study = snapshot(tmp_path), (shared_memory if on_another_disk else tmp_path) / "study"
    hpurun("bench", "--cards=1", "--repeats=2", "--out", study, "work.py")
    after = snapshot(tmp_path)
    assert after.pop(tmp_path / "downloaded")[0] == "xx" and after == before
    saved = study / "cards-1/run-2/saved" / tmp_path.relative_to("/")
    assert [(saved / name).read_text() for name in ("written", "new.pt")] == ["new", "new"]
    assert not (study / "kept").exists()


@pytest.fixture
def shared_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_a_retry_keeps_what_it_replaces_without_reading(hpurun, tmp_path):
    hpurun("run", "--out=run", "false", code=1)
    users_files(tmp_path)
    done = hpurun("run", "--out=run", "--resume", "work.py")
    kept = tmp_path / "run/kept/before-attempt-2" / tmp_path.relative_to("/")
    found = {os.fspath(path.relative_to(kept)): path.read_text() for path in kept.rglob("*") if path.is_file()}
    assert found == {name: f"the user's {name}" for name in NAMES if name not in ("appended", "renamed")}
    assert done.stderr.count("so it is kept as") == len(found)


def test_a_checkpoint_counts_as_read_through_an_older_link(hpurun, tmp_path):
    (tmp_path / "latest.pt").symlink_to("ckpt.pt")
    os.utime(tmp_path / "latest.pt", (0, 0), follow_symlinks=False)
    hpurun("run", "--out=run", "sh", "-c", "echo 1 >ckpt.pt; exit 1", code=1)
    (tmp_path / "work.py").write_text('step = int(open("latest.pt").read()); open("ckpt.pt", "w").write(str(step + 1))')
    hpurun("run", "--out=run", "--resume", "work.py")
    assert (tmp_path / "ckpt.pt").read_text() == "2" and not (tmp_path / "run/kept").exists()


def test_a_rehearsed_retry_that_starts_over_loses_nothing(hpurun, tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    done = hpurun("run", "--preempt-at=6", "--steps=7", "--out=run", "train.py")
    assert done.stdout.split()[1::2] == list("12345123456")
    assert [it["rule"] for it in result(tmp_path / "run")["findings"]] == ["retry-starts-over"]
    import torch

    assert torch.load(tmp_path / "run/kept/before-attempt-2" / tmp_path.relative_to("/") / "ckpt.pt") == {"step": 5}
    first = json.loads((tmp_path / "run/attempts/1.json").read_text())
    assert (first["status"], first["steps"], len(metrics(tmp_path / "run", "step"))) == ("interrupted", 6, 7)
    assert len((tmp_path / "run/attempts/1.metrics.jsonl").read_text().splitlines()) == 6


def test_on_retry_makes_it_resume(hpurun, tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    done = hpurun("run", "--preempt-at=6", "--on-retry", "--resume", "--out=run", "train.py")
    assert done.stdout.split()[1::2] == list("123456789")
    assert result(tmp_path / "run")["findings"] == [] and not (tmp_path / "run/kept").exists()


def test_restarts_are_torchruns(hpurun, tmp_path):
    script = 'echo $HPURUN_ATTEMPT $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS "$@" >> seen-$RANK\n'
    (tmp_path / "job.sh").write_text(
        script + "until [ -s seen-0 -a -s seen-1 ]; do sleep 0.05; done; [ $RANK = 0 -o $HPURUN_ATTEMPT = 3 ]"
    )
    hpurun("run", "-n", 2, "--max-restarts=5", "--on-retry=-a 'b c'", "--out=run", "job.sh")
    assert (tmp_path / "seen-1").read_text() == "1 0/5\n2 1/5 -a b c\n3 2/5 -a b c\n"
    assert [result(tmp_path / "run")[name] for name in ("status", "attempt")] == ["succeeded", 3]

    hpurun("run", "--restarts=1", "--out=failing", "sh", "-c", "exit 7", code=7)
    assert (result(tmp_path / "failing")["attempt"], result(tmp_path / "failing")["failure"]["cause"]) == (
        2,
        "exit-code",
    )
    assert "cannot restart" in hpurun("run", "--restarts=1", "true", under=[*MPIRUN, "-n", 2], code=2).stderr


def test_a_run_that_is_told_to_stop_is_not_restarted(hpurun, tmp_path):
    hpurun("run", "--restarts=3", "--out=run", "sh", "-c", "kill $PPID; exec sleep 99", code=143)
    assert result(tmp_path / "run")["attempt"] == 1


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("raise ValueError", "exception"),
        ("import os; os.kill(os.getpid(), 11)", "signal"),
        ("raise RuntimeError('PT_DEVMEM Allocation failed')", "out-of-memory"),
        ("import os; print('terminate called without an active exception'); os.abort()", "huge-pages"),
    ],
)
def test_a_failure_has_one_word_for_its_cause(hpurun, program, cause):
    assert json.loads(hpurun("run", "--json", "python", "-c", program, code=None).stdout)["failure"]["cause"] == cause


def test_a_study_leaves_downloaded_weights_in_a_jobs_cache(hpurun, tmp_path):
    (tmp_path / "cache/torch").mkdir(parents=True)
    (tmp_path / "work.py").write_text("for name in ('cache/torch/resnet.pth', 'own.pth'): open(name, 'w').write('x')")
    hpurun(
        "bench", "--cards=1", "--repeats=1", "--device=cpu", "work.py", env={"HPURUN_CACHE": str(tmp_path / "cache")}
    )
    assert (tmp_path / "cache/torch/resnet.pth").exists() and not (tmp_path / "own.pth").exists()
