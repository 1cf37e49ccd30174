"""A script under `hpurun run` cannot tell it from plain Python."""

import json
import os
import pty
import subprocess
import sys

import pytest
from support import HPURUN, SHOW_RANK, result, shown_ranks, write_program

AWKWARD = ["--", "-n", "3", "--help", "--out=x", "", "a b", "$HOME;'\"", ":", "-m", os.fsdecode(b"\xff\n")]


@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"], ["python", "show.py"]], ids=" ".join)
@pytest.mark.parametrize("ranks", [[], ["-n", 2]], ids=["alone", "two"])
def test_arguments_folder_and_interpreter_are_plain_pythons(hpurun, tmp_path, target, ranks):
    (tmp_path / "show.py").write_text(
        "import json, os, sys\nprint(json.dumps([sys.argv, sys.path[0], os.getcwd(), sys.prefix, __name__]))"
    )
    plain = [sys.executable, *(word for word in target if word != "python"), *AWKWARD]
    expected = subprocess.run(plain, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    done = hpurun("run", *ranks, *target, *AWKWARD, env={"PATH": "/usr/bin:/bin"})
    assert sorted(done.stdout.splitlines(keepends=True)) == (
        [f"[0] {expected}", f"[1] {expected}"] if ranks else [expected]
    )


def test_every_byte_the_exit_hooks_and_the_exit_code_come_through(hpurun, tmp_path):
    (tmp_path / "echo.py").write_text(
        "import atexit, os, sys\n"
        "atexit.register(os.write, 2, b'hook\\n')\n"
        "sys.stdout.buffer.write(sys.stdin.buffer.read())\n"
        "sys.exit(42)"
    )
    payload = bytes(range(256)) * 5000
    done = hpurun("run", "--out=run", "echo.py", input=payload, text=False, code=42)
    assert done.stdout == payload and b"hook\n" in done.stderr
    assert (tmp_path / "run/logs/rank-0.log").read_bytes().replace(b"hook\n", b"") == payload
    record = result(tmp_path / "run")
    assert (record["status"], record["world_size"], record["ranks"][0]["exit_code"]) == ("failed", 1, 42)


def test_several_ranks_keep_whole_lines_their_own_logs_and_one_stdin(hpurun, tmp_path):
    (tmp_path / "talk.py").write_text(
        "import os, sys\n"
        "heard = sys.stdin.read()\n"
        "for n in range(2000): print(os.environ['RANK'], n, 'x' * 50)\n"
        "print(f'heard {heard!r}', end='')"
    )
    done = hpurun("run", "--nproc-per-node=3", "--out=run", "talk.py", input="hello")
    for rank in range(3):
        own = [f"{rank} {n} {'x' * 50}" for n in range(2000)] + [f"heard {'hello' if rank == 0 else ''!r}"]
        assert (tmp_path / f"run/logs/rank-{rank}.log").read_text() == "\n".join(own)
        pieces = [line[4:] for line in done.stdout.splitlines() if line.startswith(f"[{rank}] ")]
        assert "".join(pieces) == "".join(own)


def test_a_lone_script_sees_the_terminal_and_can_read_it(tmp_path):
    (tmp_path / "ask.py").write_text("import os\nprint([os.isatty(n) for n in range(3)], input().upper())")
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(["setsid", "--ctty", "--wait", HPURUN, "run", "ask.py"], cwd=tmp_path, **streams) as process:
        os.write(keyboard, b"yes\n")
    assert process.returncode == 0
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output error"):
        while True:
            shown += os.read(keyboard, 1 << 16)
    assert b"[True, True, True] YES\r\n" in shown


def test_a_reader_that_leaves_breaks_the_scripts_pipe(tmp_path):
    with subprocess.Popen([HPURUN, "run", "yes"], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.wait(60) == 141


def test_spawned_workers_do_not_run_the_main_again(hpurun, tmp_path):
    (tmp_path / "pool.py").write_text(
        "import multiprocessing\n"
        "def square(n): return n * n\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(2) as pool: print(pool.map(square, [2, 3]))"
    )
    assert sorted(hpurun("run", "-n", 2, "pool.py").stdout.splitlines()) == ["[0] [4, 9]", "[1] [4, 9]"]


def test_a_script_has_mpi_to_itself(hpurun, tmp_path):
    (tmp_path / "sum.py").write_text("from mpi4py import MPI\nprint(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank))")
    assert sorted(hpurun("run", "-n", 3, "sum.py").stdout.splitlines()) == ["[0] 3", "[1] 3", "[2] 3"]

    (tmp_path / "abort.py").write_text(
        "from mpi4py.MPI import COMM_WORLD as world\nworld.Abort(7) if world.rank else world.recv()"
    )
    assert "MPI_Abort" in hpurun("run", "-n", 2, "--out=run", "abort.py", code=7).stderr
    assert result(tmp_path / "run")["status"] == "failed"


def test_rank_variables_come_only_with_a_count(hpurun, tmp_path):
    (tmp_path / "show.py").write_text(SHOW_RANK)
    [alone] = shown_ranks(hpurun("run", "show.py").stdout)
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "HPURUN_HEAD_TOKEN"} & alone.keys()
    assert alone["cpus"] == sorted(os.sched_getaffinity(0))
    [one] = shown_ranks(hpurun("run", "-n", 1, "show.py").stdout)
    assert (one["RANK"], one["WORLD_SIZE"], one["GROUP_RANK"], one["MASTER_ADDR"]) == ("0", "1", "0", "127.0.0.1")


def test_a_script_written_for_torchrun_runs_unchanged(hpurun, tmp_path):
    (tmp_path / "ddp.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "total = torch.tensor(dist.get_rank() + 1)\n"
        "dist.all_reduce(total)\n"
        "print(int(total), dist.is_torchelastic_launched())\n"
        "dist.destroy_process_group()"
    )
    assert sorted(hpurun("run", "-n", 2, "ddp.py").stdout.splitlines()) == ["[0] 3 True", "[1] 3 True"]


def test_the_run_folder_records_what_each_rank_used(hpurun, tmp_path):
    (tmp_path / "work.py").write_text(
        "import os, time\n"
        "held = b'x' * (int(os.environ['RANK']) * 200 << 20)\n"
        "while time.process_time() < 0.3: pass\n"
        "for _ in range(1600): os.write(1, b'x' * 65535 + b'\\n')"
    )
    hpurun("run", "-n", 2, "--out=run", "work.py", capture_output=False, stdout=subprocess.DEVNULL)
    small, large = result(tmp_path / "run")["ranks"]
    assert small["peak_memory_bytes"] < 100 << 20 and large["peak_memory_bytes"] > 200 << 20
    for rank in (small, large):
        assert rank["node"] == os.uname().nodename and rank["wall_seconds"] >= 0.25 <= rank["cpu_seconds"]
        assert (tmp_path / f"run/logs/rank-{rank['rank']}.log").stat().st_size == 100 << 20
        (tmp_path / f"run/logs/rank-{rank['rank']}.log").unlink()


def test_a_run_folder_is_reused_only_to_resume(hpurun, tmp_path):
    hpurun("run", "--out=run", "echo", "first")
    assert "already holds a run" in hpurun("run", "--out=run", "echo", "other", code=2).stderr
    assert "was written by `hpurun run`" in hpurun("train", "--dataset=sample", "--out=run", "--resume", code=2).stderr
    record = json.loads(hpurun("run", "--out=run", "--resume", "--json", "sh", "-c", "echo second >&2").stdout)
    assert record["attempt"] == 2
    assert (tmp_path / "run/logs/rank-0.log").read_text() == "first\nsecond\n"


def test_programs_are_found_as_a_shell_user_expects(hpurun, tmp_path):
    write_program(tmp_path / "tool", "#!/bin/sh\necho tool")
    (tmp_path / "job.sh").write_text("echo ${BASH_VERSION:+bash}")
    assert (hpurun("run", "tool").stdout, hpurun("run", "job.sh").stdout) == ("tool\n", "bash\n")
    for missing in ("absent.py", "absent"):
        assert f"no script or program {missing}" in hpurun("run", "-n", 2, missing, code=2).stderr
    (tmp_path / "job.sbatch").write_text("#!/bin/bash\ntrue")
    assert "chmod +x" in hpurun("run", "job.sbatch", code=2).stderr
    write_program(tmp_path / "windows", "#!/bin/sh\r\necho no\r\n")
    assert "CRLF" in hpurun("run", "./windows", code=2).stderr


def test_stdout_and_stderr_keep_their_order_in_one_file(hpurun):
    streams = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = hpurun("run", "sh", "-c", "for n in 1 3 5 7; do echo $n; echo $((n + 1)) >&2; done", **streams)
    assert done.stdout.splitlines()[-8:] == list("12345678")


def test_output_that_cannot_be_written_fails_the_run(hpurun):
    with open("/dev/full", "w") as full:
        done = hpurun("run", "echo", "lost", capture_output=False, stdout=full, stderr=subprocess.PIPE, code=1)
    assert "No space left on device" in done.stderr


def test_a_result_file_that_is_not_hpuruns_is_never_lost(hpurun, tmp_path):
    write_program(tmp_path / "mine/result.json", "mine")
    assert "is not a run folder" in hpurun("run", "--out=mine", "--resume", "true", code=2).stderr
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]

    done = hpurun("run", "--out=run", "--json", "sh", "-c", "echo its own | tee $HPURUN_RUN_DIR/result.json")
    assert json.loads(done.stdout) == result(tmp_path / "run")
    assert (tmp_path / "run/result.attempt-1.json").read_text() == "its own\n"
