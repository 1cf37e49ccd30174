"""`hpurun compare`, with the CPU recorded once and the emulator as the other side."""

import json
import os
import subprocess

import pytest
from conftest import HPURUN, ROOT

TRAINING = ("--dataset", "sample", "--batch-size", "16", "--max-training-step", "10")

# From the fourth of each ten batches on, conv2's gradient has the wrong sign.
FAULT = """
import os
if "HPURUN_ASSIGNMENT" in os.environ:
    import torch

    passes = 0
    backward = torch.Tensor.backward
    kernels = []
    torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: kernels.append(module.weight) if getattr(module, "in_channels", 0) == 32 else None
    )

    def faulty(loss):
        global passes
        backward(loss)
        if passes % 10 >= 3:
            kernels[-1].grad.neg_()
        passes += 1

    torch.Tensor.backward = faulty
"""


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """The folder of a comparison on a machine that has only one of the two devices."""
    folder = tmp_path_factory.mktemp("elsewhere")
    command = [HPURUN, "compare", "--devices", "cpu,cuda", *TRAINING, "--out", folder]
    done = subprocess.run(command, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    (folder / "stdout").write_text(done.stdout)
    return folder


def test_an_absent_device_is_not_measured_and_its_code_is_shown(elsewhere):
    comparison = json.loads((elsewhere / "comparison.json").read_text())
    cpu, cuda = comparison["sides"]
    assert (comparison["verdict"], comparison["steps"], cuda["measurement"]) == ("not_measured", [], None)
    assert cpu["measurement"]["result"]["steps"] == 10
    text = (elsewhere / "stdout").read_text()
    assert "not measured" in text and 'backend = "nccl"' in text and 'backend = "gloo"' in text
    for excerpt in cuda["code"]["excerpts"]:
        source = (ROOT / excerpt["file"]).read_text()
        assert all(line in source for line in excerpt["text"].splitlines())


@pytest.mark.parametrize("recorded", [False, True])
def test_a_comparison_that_measures_nothing_fails(hpurun, elsewhere, recorded):
    flags = ["--devices=cpu,hpu", "--recorded", elsewhere / "cpu.json"] if recorded else ["--dataset=sample"]
    comparison = json.loads(hpurun("compare", *flags, "--out=out", "--json", code=1).stdout)
    assert (comparison["status"], comparison["verdict"]) == ("failed", "not_measured")
    assert "nothing was measured" in hpurun("report", "out").stdout


def test_the_emulator_agrees_with_a_recording_of_the_cpu(hpurun, elsewhere):
    done = hpurun("compare", "--devices", "cpu,hpu", "--emulate-hpu", "--recorded", elsewhere / "cpu.json", "--json")
    comparison = json.loads(done.stdout)
    assert (comparison["verdict"], comparison["emulated"], len(comparison["steps"])) == ("agree", True, 10)
    for index, side in enumerate(comparison["sides"]):
        # Training begins where the trace did, so tracing has left nothing behind.
        first, last = side["measurement"]["metrics"]["steps"]
        for step in (first, last):
            assert step["loss"] == pytest.approx(comparison["steps"][step["step"] - 1]["losses"][index], rel=1e-5)

    planned = json.loads(hpurun("run", "-n", 2, "--emulate-hpu", "--plan", "--json", "true").stdout)["ranks"][0]
    named = {variable["name"] for variable in comparison["sides"][1]["code"]["variables"]}
    assert named <= {variable["name"] for variable in planned["variables"]}


@pytest.mark.skipif(os.environ.get("HPURUN_TEST_TCH") == "0", reason="TCH=0 leaves the engine out")
def test_the_tch_engine_agrees_with_it_too_and_can_be_studied(hpurun, elsewhere):
    done = hpurun("compare", "--devices", "cpu,cpu:tch", "--recorded", elsewhere / "cpu.json")
    assert "The sides agree over the first 10 steps." in done.stdout
    done = hpurun("bench", "--cards", "1,2", "--repeats", 1, "--engine", "tch", "--device", "cpu", *TRAINING, "--json")
    assert 0 <= json.loads(done.stdout)["points"][1]["communication_share"] < 1


def test_a_planted_fault_is_found_at_its_step_and_layer(hpurun, elsewhere, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    flags = ("--devices", "cpu,cpu", "--recorded", elsewhere / "cpu.json", "--out", "faulty")
    done = hpurun("compare", *flags, env={"PYTHONPATH": str(tmp_path)}, code=1)
    assert "The sides DIFFER, first at step 4 in the gradient of conv2.weight" in done.stdout
    assert hpurun("report", "faulty").stdout == done.stdout


def test_sides_that_were_given_different_work_are_refused(hpurun, elsewhere, tmp_path):
    whole = (elsewhere / "cpu.json").read_text()
    recording = json.loads(whole)
    other_data = {**recording, "trace": {**recording["trace"], "batches_sha256": "0"}}
    for text, flags, complaint in (
        (whole, ("--seed", 2), "was recorded with"),
        (whole[:1000], (), "damaged"),
        (json.dumps({**recording, "format": 2}), (), "format 2"),
        (json.dumps({**recording, "flags": ["--python=other"]}), (), "damaged"),
        (json.dumps(other_data), ("--recorded", elsewhere / "cpu.json"), "different batches"),
    ):
        (tmp_path / "side.json").write_text(text)
        assert complaint in hpurun("compare", "--devices", "cpu,cpu", "--recorded", "side.json", *flags, code=2).stderr
