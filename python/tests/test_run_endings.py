"""How `hpurun run` ends: signals, failures, and what is left running, which is nothing."""

import os
import select
import signal

import pytest
from nodes import node
from support import Background, result, wait_until

SAVES_SLOWLY = """
import os, signal, sys, time

def save(number, _):
    print("got", signal.Signals(number).name)
    if number != signal.SIGUSR1:
        time.sleep(3)
        open(f"saved-{os.environ['RANK']}", "w").close()
        sys.exit(0)

for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, save)
print("ready")
while True:
    time.sleep(0.05)
"""

STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run("setsid sleep 9999 &", shell=True)
print("ready")
time.sleep(9999)
"""


@pytest.mark.parametrize(
    ("stop", "command"),
    [(signal.SIGINT, ["save.py"]), (signal.SIGTERM, ["save.py"]), (signal.SIGTERM, ["sh", "-c", "python save.py; :"])],
    ids=["SIGINT", "SIGTERM", "SIGTERM through a shell"],
)
def test_signals_reach_every_rank_with_time_to_save(tmp_path, stop, command):
    (tmp_path / "save.py").write_text(SAVES_SLOWLY)
    with Background(tmp_path, "run", "-n", 2, "--out=run", *command) as job:
        job.wait_for("ready", 2)
        if command == ["save.py"]:
            job.process.send_signal(signal.SIGUSR1)
            job.wait_for("got SIGUSR1", 2)
        job.process.send_signal(stop)
        job.ends_with(128 + stop)
    assert job.output.count(f"got {stop.name}") == 2
    assert (tmp_path / "saved-0").exists() and (tmp_path / "saved-1").exists()
    assert result(tmp_path / "run")["status"] == "interrupted"


WARNINGS = [signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM, signal.SIGURG, signal.SIGRTMIN + 3]


@pytest.mark.parametrize("command", [["run", "-n", 2], ["bench", "--cards=2"]], ids=["run", "bench"])
def test_whichever_signal_a_scheduler_warns_with_reaches_every_rank(tmp_path, command):
    (tmp_path / "listen.py").write_text(
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "print('ready')\n"
        "while (number := signal.sigwait(signal.valid_signals())) != signal.SIGQUIT: print(f'got {number:d}.')"
    )
    with Background(tmp_path, *command, "--out=out", "listen.py") as job:
        job.wait_for("ready", 2)
        for warning in WARNINGS:
            job.process.send_signal(warning)
            job.wait_for(f"got {warning:d}.", 2)
        job.process.send_signal(signal.SIGQUIT)
        job.ends_with(131)
    (record,) = (result(path.parent) for path in tmp_path.rglob("result.json"))
    assert (record["status"], [rank["exit_code"] for rank in record["ranks"]]) == ("interrupted", [0, 0])


def test_a_stopped_rank_gets_its_grace_too(tmp_path):
    (tmp_path / "save.py").write_text(SAVES_SLOWLY.replace("sleep(3)", "sleep(0)"))
    with Background(tmp_path, "run", "-n", 1, "save.py") as job:
        job.wait_for("ready")
        for process in job.processes():
            if process.pid != job.process.pid:
                process.suspend()
        job.process.terminate()
        job.ends_with(143)
    assert (tmp_path / "saved-0").exists()


def test_a_time_that_could_be_months_is_refused(hpurun):
    assert "for minutes, write 5m" in hpurun("run", "--grace=5M", "true", code=2).stderr


def test_after_the_grace_period_everything_is_killed(tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    with Background(tmp_path, "run", "-n", 2, "--grace=0.5", "stubborn.py") as job:
        job.wait_for("ready", 2)
        job.process.terminate()
        job.ends_with(143)
    assert "the grace period is over" in job.output


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("victim", ["head", "supervisor"])
def test_nothing_outlives_kill_9(tmp_path, ranks, victim):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    with Background(tmp_path, "run", "-n", ranks, "--grace=1", "stubborn.py") as job:
        job.wait_for("ready", ranks)
        wait_until(lambda: len(job.processes("sleep")) == ranks)
        if victim == "head":
            job.process.kill()
            job.ends_with(-signal.SIGKILL)
        else:
            next(process for process in job.processes("hpurun") if process.pid != job.process.pid).kill()
            job.ends_with(1)
            assert "disappeared with its supervisor process" in job.output


def test_what_a_finished_script_leaves_behind_is_ended(tmp_path):
    with Background(tmp_path, "run", "sh", "-c", "trap '' TERM; setsid sleep 9999 &") as job:
        job.ends_with(0)
    assert "stopped the processes that rank 0 left running: sleep" in job.output


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(tmp_path):
    (tmp_path / "orphans.py").write_text(
        "import psutil, subprocess, time\n"
        "subprocess.run('(true &) ; (true &)', shell=True)\n"
        "while len(psutil.pids()) > 3: time.sleep(0.02)\n"
        "print('first is', psutil.Process(1).name())\n"
        "time.sleep(9999)"
    )
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    with Background(tmp_path, "run", "orphans.py", under=container) as job:
        job.wait_for("first is hpurun")
        next(process for process in job.processes("hpurun") if process.ppid() == job.process.pid).terminate()
        job.ends_with(143)


def test_the_first_failure_is_reported_with_its_log_and_its_code(hpurun, tmp_path):
    """Rank 0 ends first, but only because it lost rank 1. Rank 2 would wait for ever."""
    (tmp_path / "fail.py").write_text(
        "import os, psutil, sys, time\n"
        "rank = os.environ['RANK']\n"
        "if rank == '1':\n"
        "    print('the real cause')\n"
        "    while not os.path.exists('pid') or psutil.pid_exists(int(open('pid').read())): time.sleep(0.01)\n"
        "    sys.exit(7)\n"
        "if rank == '0':\n"
        "    open('new', 'w').write(str(os.getpid())); time.sleep(1); os.rename('new', 'pid')\n"
        "    sys.exit('RuntimeError: Connection closed by peer')\n"
        "time.sleep(9999)"
    )
    done = hpurun("run", "-n", 3, "--out=run", "fail.py", code=7)
    assert f"ends:\n  | the real cause\nerror: rank 1 on {os.uname().nodename} exited with code 7" in done.stderr
    record = result(tmp_path / "run")
    assert (record["failure"]["rank"], record["ranks"][2]["signal"]) == (1, signal.SIGTERM)


@pytest.mark.parametrize(
    ("last_words", "death", "code", "cause", "fix"),
    [
        ("terminate called without an active exception", "kill -ABRT $$", 134, "huge pages", "hugepages-2Mi: 95000Mi"),
        ("RuntimeError: Device acquire failed.", "exit 1", 1, "could not acquire its card", "hpurun check"),
        ("Device acquire failed. No devices found.", "exit 1", 1, "found no card", "habana.ai/gaudi"),
        ("Synapse detected a device critical error", "kill -KILL $$", 137, "critical error", "--resume"),
        ("workspace Allocation of size ::28127918336 failed!", "exit 1", 1, "a graph", "lower the batch size"),
        ("PT_DEVMEM Allocation failed for size::234881024 (224)MB", "exit 1", 1, "for tensors", "lower the batch size"),
    ],
)
def test_known_gaudi_deaths_get_a_cause_and_a_fix(hpurun, tmp_path, last_words, death, code, cause, fix):
    done = hpurun("run", "--out=run", "sh", "-c", f"ulimit -c 0; echo '{last_words}' >&2; {death}", code=code)
    failure = result(tmp_path / "run")["failure"]
    assert cause in failure["message"] and fix in failure["fix"] and failure["fix"] in done.stderr


@pytest.mark.parametrize(("kills", "blamed"), [(3, False), (4, True)])
def test_memory_is_blamed_only_on_evidence(hpurun, tmp_path, kills, blamed):
    env = node(tmp_path / "root", modules=[], extra={"sys/fs/cgroup/memory.events": "oom 3\noom_kill 3"})
    script = f'[ $RANK = 0 ] && exec sleep 9999; echo "oom_kill {kills}" > root/sys/fs/cgroup/memory.events; kill -9 $$'
    done = hpurun("run", "-n", 2, "sh", "-c", script, env=env, code=137)
    assert f"rank 1 on {os.uname().nodename} was killed by SIGKILL" in done.stderr
    assert ("ran out of memory (its limit is 418816 MiB)" in done.stderr) == blamed


def test_a_helper_gets_to_finish_its_output(hpurun, tmp_path):
    done = hpurun("run", "bash", "-c", "exec > >(sort > sorted.txt); seq 1000")
    assert len((tmp_path / "sorted.txt").read_text().split()) == 1000 and "left running" not in done.stderr


def test_a_reader_that_has_stalled_does_not_hold_signals_up(tmp_path):
    reader, writer = os.pipe()
    with Background(tmp_path, "run", "--out=run", "yes", stdout=writer, stderr=writer) as job:
        wait_until(lambda: not select.select([], [writer], [], 0)[1])
        job.process.terminate()
        wait_until(lambda: not job.processes("yes"), 60)
        os.close(reader)
        job.ends_with(143)
    os.close(writer)


def test_what_a_script_survived_is_not_given_as_the_cause(hpurun, tmp_path):
    (tmp_path / "retry.py").write_text("print('Device acquire failed. Retrying')\nraise ValueError")
    assert "acquire its card" not in hpurun("run", "retry.py", code=1).stderr
