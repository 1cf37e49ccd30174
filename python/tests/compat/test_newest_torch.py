"""The probe, which leans on PyTorch's internals, with the newest PyTorch for Gaudi on the oldest Python."""

import json

from support import ROOT, metrics, result

PYTHON = ROOT / ".tools/torch-2.10/bin/python"
PROBED = ROOT / "python/tests/probed"


def test_loops_are_measured_and_not_changed(hpurun, tmp_path):
    kinds = ("workers_and_evaluation", "gan", "scaler", "compiled", "compiled_function", "compiled_step")
    probed, plain = (
        hpurun("run", "--python", PYTHON, flag, PROBED / "loops.py", *kinds) for flag in ("--out=run", "--no-probe")
    )
    assert probed.stdout == plain.stdout and "global hooks" not in probed.stderr
    assert (result(tmp_path / "run")["steps"], result(tmp_path / "run")["examples_per_step"]) == (12 * len(kinds), 8)
    assert metrics(tmp_path / "run", "step")[-1]["loss"] == json.loads(plain.stdout.splitlines()[-1])["losses"][-1]


def test_a_script_is_compared(hpurun):
    flags = ("--devices=cpu,hpu", "--emulate-hpu", "--python", PYTHON)
    done = hpurun("compare", *flags, PROBED / "compared.py", "{device}", "flipped", code=1)
    assert "first at step 4 in the gradient of block.linear1.weight" in done.stdout
