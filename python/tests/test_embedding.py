"""Which Python `hpurun train` embeds, and how that Python starts and ends."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import HPURUN, Background, at_startup, result, wait_until, write_program


def test_the_client_links_no_python_mpi_or_torch():
    linked = subprocess.run(["ldd", HPURUN], capture_output=True, text=True, check=True).stdout
    names = {os.path.basename(line.split()[0]).split(".so")[0] for line in linked.splitlines()}
    assert {name for name in names if not name.startswith(("ld-linux", "linux-vdso"))} <= {"libc", "libm", "libgcc_s"}


def test_the_client_alone_needs_no_python_and_says_what_train_lacks(tmp_path):
    client = shutil.copy(HPURUN, tmp_path)

    def run(*args):
        return subprocess.run([client, *args], cwd=tmp_path, env={"PATH": ""}, capture_output=True, text=True)

    assert run("run", "/bin/echo", "hello").stdout == "hello\n"
    refused = run("train", "--dataset=sample")
    assert refused.returncode == 2 and "hpurun-torch, which does not exist" in refused.stderr


def test_the_embedded_python_is_the_virtual_environments_and_runs_its_exit_hooks(hpurun, tmp_path):
    hook = """
import atexit, json, os, sys
if "HPURUN_ASSIGNMENT" in os.environ:
    seen = {"prefix": sys.prefix, "executable": sys.executable, **os.environ}
    atexit.register(lambda: open(f"rank-{seen['RANK']}.json", "w").write(json.dumps(seen)))
"""
    env = at_startup(tmp_path, hook) | {"PATH": "/usr/bin:/bin"}
    hpurun("train", "--dataset=sample", "--dry-run", "--batch-size=2", "-n", 2, "--out=run", env=env)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert os.path.samefile(first["prefix"], sys.prefix) and os.path.samefile(first["executable"], sys.executable)
    assert (second["WORLD_SIZE"], second["LOCAL_RANK"], second["MASTER_PORT"]) == ("2", "1", first["MASTER_PORT"])
    assert (result(tmp_path / "run")["steps"], result(tmp_path / "run")["test_examples"]) == (1, 2000)


def test_a_python_without_torch_is_refused_if_named_and_passed_over_if_only_active(hpurun, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    named = hpurun("train", "--dataset=sample", "--python=bare/bin/python", code=2)
    assert "bare/bin/python has no torch" in named.stderr
    active = hpurun("train", "--dataset=sample", "--plan", env={"VIRTUAL_ENV": str(tmp_path / "bare")})
    assert "has no torch; using" in active.stderr and "(beside hpurun)" in active.stdout


@pytest.mark.parametrize(
    ("library", "cause", "fix"),
    [
        (b"libpython3.77.", "embeds Python 3.77, and", "pip install ."),
        (b"libpython3.%d.s0" % sys.version_info.minor, "libpython", "make build"),
    ],
)
def test_an_engine_whose_libpython_is_missing_is_explained(hpurun, tmp_path, library, cause, fix):
    """The engine is the real one, with the name of the library that it asks for changed."""
    engine = HPURUN.with_name("hpurun-torch").read_bytes()
    needed = (b"libpython3.%d.so" % sys.version_info.minor)[: len(library)]
    write_program(tmp_path / "hpurun-torch", "").write_bytes(engine.replace(needed, library))
    done = hpurun("train", "--dataset=sample", env={"HPURUN_ENGINE_DIR": str(tmp_path)}, code=2)
    assert cause in done.stderr and fix in done.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_during_import_ends_at_once(tmp_path, ranks):
    stall = 'import os, time\nif "HPURUN_ASSIGNMENT" in os.environ: print("importing"); time.sleep(9999)'
    arguments = ["train", "--dataset=sample", "-n", ranks, "--out=run", "--grace=1h"]
    with Background(tmp_path, *arguments, env=at_startup(tmp_path, stall)) as job:
        job.wait_for("importing", ranks)
        job.process.send_signal(signal.SIGINT)
        job.ends_with(130, seconds=60)
    assert result(tmp_path / "run")["status"] == "interrupted"
    assert "Traceback" not in job.output


def test_ctrl_c_while_rust_waits_ends_at_once(tmp_path):
    python = write_program(tmp_path / "python", "#!/bin/sh\nexec sleep 9999\n")
    with Background(tmp_path, "train", "--dataset=sample", f"--python={python}") as job:
        wait_until(lambda: job.processes("sleep"))
        job.process.send_signal(signal.SIGINT)
        job.ends_with(130, seconds=30)
    assert job.output == ""
