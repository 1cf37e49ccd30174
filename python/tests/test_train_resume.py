"""Stopping and resuming `hpurun train`, with real ranks and real signals."""

import signal
import time

import psutil
from support import Background, at_startup, metrics, newest_checkpoint, result, wait_until, write_digits


def test_four_ranks_stopped_and_then_killed_end_on_the_weights_of_a_run_never_stopped(hpurun, tmp_path):
    data = write_digits(tmp_path / "data", train=250, test=10)
    common = ["train", "-n", 4, f"--data-path={data}", "--batch-size=4", "--epochs=5", "--log-interval=1"]
    hpurun(*common, "--out=whole")
    out = tmp_path / "parts"
    common += ["--out=parts", "--resume"]

    with Background(tmp_path, *common) as job:
        job.wait_for("step 2/")
        job.process.send_signal(signal.SIGTERM)
        job.ends_with(143)
    stopped = result(out)
    assert "starts from the beginning" in job.output
    assert (stopped["status"], [rank["exit_code"] for rank in stopped["ranks"]]) == ("interrupted", [143] * 4)
    saved = newest_checkpoint(out)
    assert saved.name.startswith(f"step-{stopped['steps']:08}")

    refused = hpurun(*common, "--lr=0.5", "--seed=2", code=2)
    assert "--lr was 1, and is now 0.5\n  --seed was 1, and is now 2" in refused.stderr
    assert result(out) == stopped

    with Background(tmp_path, *common, "--checkpoint-every=3") as job:
        wait_until(lambda: newest_checkpoint(out) > saved)
        job.process.kill()
        job.ends_with(-signal.SIGKILL)

    hpurun(*common)
    whole = tmp_path / "whole"
    assert result(out)["weights_sha256"] == result(whole)["weights_sha256"]
    for event in ("step", "test"):
        losses = [[(entry["step"], entry["loss"]) for entry in metrics(run, event)] for run in (out, whole)]
        assert losses[0] == losses[1]


def test_a_signal_in_the_middle_of_a_convolution_does_no_harm(tmp_path):
    flags = ["--dataset=sample", "--batch-size=4", "--epochs=99", "--log-interval=1", "--out=run"]
    with Background(tmp_path, "train", *flags) as job:
        job.wait_for("step 2/")
        (engine,) = [it for it in psutil.Process(job.process.pid).children(True) if it.name() == "hpurun-torch"]
        # On the thread's own stack, some hundreds of these were enough for a crash.
        for _ in range(4000):
            engine.send_signal(signal.SIGUSR2)
            time.sleep(0.0005)
        job.process.send_signal(signal.SIGTERM)
        job.ends_with(143)
    assert result(tmp_path / "run")["ranks"][0]["exit_code"] == 143


def test_ctrl_c_saves_and_a_full_disk_loses_nothing(hpurun, tmp_path):
    common = ["train", "--dataset=sample", "--batch-size=4", "--epochs=99", "--log-interval=1", "--out=run"]
    out = tmp_path / "run"
    with Background(tmp_path, *common) as job:
        job.wait_for("step 1/")
        # For the time of two checkpoints, which the engine writes, hpurun itself can write nothing.
        head = psutil.Process(job.process.pid)
        head.rlimit(psutil.RLIMIT_FSIZE, (0, psutil.RLIM_INFINITY))
        for count, warning in enumerate((signal.SIGUSR1, signal.SIGUSR2), 1):
            job.process.send_signal(warning)
            wait_until(lambda count=count: len(list(out.glob("checkpoints/step-*"))) >= count)
        head.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        job.process.send_signal(signal.SIGINT)
        job.ends_with(130)
    assert "--resume --out" in job.output
    assert [line["step"] for line in metrics(out, "step")] == list(range(1, result(out)["steps"] + 1))
    saved = {path: path.read_bytes() for path in out.glob("checkpoints/*/*")}

    assert "already holds a run" in hpurun(*common, code=2).stderr

    # No file may grow past 1 MB, and a checkpoint's are larger.
    with Background(tmp_path, *common, "--resume", "--checkpoint-every=1", under=["prlimit", "--fsize=1000000"]) as job:
        job.wait_for("training continues")
        job.process.send_signal(signal.SIGTERM)
        job.ends_with(1)
    assert "older checkpoints are intact" in result(out)["failure"]["message"]
    assert {path: path.read_bytes() for path in out.glob("checkpoints/*/*")} == saved


def test_a_run_that_was_stopped_before_it_saved_is_not_told_to_resume(tmp_path):
    slow = at_startup(
        tmp_path, "import os, time\nif 'HPURUN_ASSIGNMENT' in os.environ: print('importing'); time.sleep(99)"
    )
    with Background(tmp_path, "train", "--dataset=sample", env=slow) as job:
        job.wait_for("importing")
        job.process.send_signal(signal.SIGINT)
        job.ends_with(130)
    assert "before any checkpoint" in job.output and "--resume" not in job.output


def test_resuming_a_finished_run_changes_nothing_and_no_wish_or_file_is_lost(hpurun, tmp_path):
    data = write_digits(tmp_path / "data", train=64, test=10)
    common = ["train", f"--data-path={data}", "--batch-size=8", "--target-accuracy=1", "--save-model", "--out=run"]
    out, model = tmp_path / "run", tmp_path / "mnist_cnn.pt"
    model.write_text("a better model")
    done = hpurun(*common)
    assert "--target-accuracy 1 was not met" in done.stderr and "NOT met" in done.stdout
    first, lines = result(out), metrics(out, "test")

    refused = hpurun(*common, "--resume", "--checkpoint=mnist_cnn.1.pt", code=2)
    assert "did not start from --checkpoint" in refused.stderr and result(out) == first

    assert "is not loaded" in hpurun(*common, "--resume", "--checkpoint=mnist_cnn.pt").stderr
    again = result(out)
    assert (again["attempt"], again["target_met"], metrics(out, "test")) == (2, False, lines)
    assert again["images_per_second"] == first["images_per_second"] > 0
    assert {path.name: path.read_text() for path in tmp_path.glob("mnist_cnn.*.pt")} == {
        "mnist_cnn.1.pt": "a better model"
    }
    assert model.read_bytes() == (out / "mnist_cnn.pt").read_bytes()
