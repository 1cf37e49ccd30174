"""The HPU adapter, run for real on the emulator."""

import json
import shutil
import signal

import pytest
from support import Background, at_startup, metrics, newest_checkpoint, result, write_digits

# Notes each mark_step and each wait for the device, in order.
TRACE = """
import atexit, os, sys

if "HPURUN_ASSIGNMENT" in os.environ:
    WATCHED = ("mark_step", "synchronize", "item", "cpu")
    calls = []

    def note(frame, event, function):
        name = function.__name__ if event == "c_call" else frame.f_code.co_name if event == "call" else ""
        caller = frame.f_back if event == "call" else frame
        if name in WATCHED and caller and "hpurun_bridge" in caller.f_code.co_filename:
            calls.append(name)

    import torch  # much quicker before tracing begins

    sys.setprofile(note)
    atexit.register(lambda: open("calls.txt", "w").write(" ".join(calls)))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Neither set divides into batches, so the last of each must be padded."""
    return write_digits(tmp_path_factory.mktemp("hpu") / "data", train=3 * 16 + 5, test=11)


def test_every_mode_learns_what_the_cpu_learns(hpurun, tmp_path, data):
    common = ["train", f"--data-path={data}", "--global-batch-size=16", "--test-batch-size=4", "--no-dropout"]
    common += ["--log-interval=1"]
    hpurun(*common, "--out=cpu")
    runs = {
        "lazy": ["-n", 2],
        "eager": ["--emulate-generation=gaudi2"],
        "compile": ["-n", 2, "--use-torch-compile"],
    }
    for mode, flags in runs.items():
        done = hpurun(*common, "--hpu", "--emulate-hpu", f"--out={mode}", *flags)
        record = result(tmp_path / mode)
        assert (record["device"], record["emulated"], record["mode"]) == ("hpu", True, mode)
        assert (record["steps"], record["test_examples"]) == (4, 11)
        assert "EMULATED" in done.stdout and f"{mode} mode" in done.stderr
        for event in ("step", "test"):
            losses = [[entry["loss"] for entry in metrics(tmp_path / run, event)] for run in (mode, "cpu")]
            assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert [rank["module_id"] for rank in result(tmp_path / "lazy")["ranks"]] == [0, 1]


def test_lazy_steps_are_marked_and_wait_for_the_card_only_to_log(hpurun, tmp_path):
    arguments = ["--batch-size=4", "--epochs=1", "--lr=1.0", "--gamma=0.7", "--hpu", "--autocast", "--emulate-hpu"]
    data = write_digits(tmp_path / "data", train=160, test=4)
    hpurun(
        "train", *arguments, f"--data-path={data}", "--log-interval=20", "--out=run", env=at_startup(tmp_path, TRACE)
    )

    calls = (tmp_path / "calls.txt").read_text()
    stretches = [len(stretch.split()) // 2 for stretch in calls.replace("item", "").split("synchronize")]
    # Two marks a step. The waits come after the first step, the warm-up, and each logging step.
    assert [steps for steps in stretches if steps][:4] == [1, 4, 15, 20]
    record = result(tmp_path / "run")
    assert record["precision"] == "bf16"
    assert [finding for finding in record["findings"] if finding["severity"] != "note"] == []


def test_batch_norm_drops_a_short_batch_and_says_so(hpurun, tmp_path):
    data = write_digits(tmp_path / "data", train=5, test=3)
    common = ["train", "--emulate-hpu", "--model=wide-resnet", f"--data-path={data}", "--autocast"]
    done = hpurun(*common, "--batch-size=2", "-n", 2, "--out=run")
    assert "drops its last, incomplete batch of 1 example" in done.stderr
    assert (result(tmp_path / "run")["steps"], result(tmp_path / "run")["test_examples"]) == (1, 3)
    assert "do not fill one batch of 32" in hpurun(*common, code=2).stderr


def test_a_checkpoint_moves_between_devices_and_hpu_graphs_train(hpurun, tmp_path, data):
    common = ["train", f"--data-path={data}", "--batch-size=16", "--no-dropout"]
    hpurun(*common, "--epochs=2", "--out=cpu")
    hpurun(*common, "--epochs=1", "--out=moved", "--emulate-hpu", "--graphs")
    hpurun(*common, "--epochs=2", "--out=moved", "--resume")
    assert result(tmp_path / "moved")["test_loss"] == pytest.approx(result(tmp_path / "cpu")["test_loss"], abs=5e-3)


def test_ctrl_c_saves_though_the_bridge_takes_sigint_and_compiled_dropout_resumes_exactly(hpurun, tmp_path, data):
    common = ["train", f"--data-path={data}", "--batch-size=16", "--emulate-hpu", "--mode=compile", "--log-interval=1"]
    common += ["--out=run", "--resume"]
    out = tmp_path / "run"
    with Background(tmp_path, *common, "--epochs=999") as job:
        job.wait_for("epoch 2/999, step 2/")
        job.process.send_signal(signal.SIGINT)
        job.ends_with(130)
    stopped, losses = result(out), [line["loss"] for line in metrics(out, "step")]
    assert newest_checkpoint(out).name.startswith(f"step-{stopped['steps']:08}")

    shutil.rmtree(newest_checkpoint(out))
    hpurun(*common, f"--epochs={stopped['epochs'] + 1}")
    assert [line["loss"] for line in metrics(out, "step")][: len(losses)] == losses


def test_the_cpu_is_used_without_the_bridge(hpurun, tmp_path, data):
    """The emulator is on the path as Intel's bridge is in its image, where `import torch` loads it in eager mode."""
    (tmp_path / "show.py").write_text("import json, os\nprint(json.dumps(dict(os.environ)))")
    image = json.loads(hpurun("run", "--emulate-hpu", "--mode=eager", "show.py").stdout)
    env = {name: value for name, value in image.items() if name.startswith(("HPURUN_EMULATOR_", "PYTHONPATH"))}
    loads = "import sys, torch; sys.exit('habana_frameworks' in sys.modules)"
    hpurun("run", "python", "-c", loads, env=env, code=1)
    hpurun("run", "--device=cpu", "python", "-c", loads, env=env)
    (rank,) = json.loads(hpurun("train", "--plan", "--json", f"--data-path={data}", env=env).stdout)["ranks"]
    assert {variable["name"]: variable["value"] for variable in rank["variables"]}["PT_HPU_AUTOLOAD"] == "0"
