"""The real frameworks on the emulated card. `make test-frameworks` installs them, in environments of their own.

Each script in scripts/ asserts that its weights are on the card, have changed, and are the same on every rank.
"""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import manual
import pytest
from support import HPURUN, ROOT, result

SCRIPTS = Path(__file__).with_name("scripts")
FOR_1_21 = ROOT / ".tools/frameworks/bin/python"
NEWEST = ROOT / ".tools/frameworks-newest/bin/python"
HELPERS = {"PYTHONPATH": f"{SCRIPTS}:{ROOT / 'python/tests/rehearsals'}", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def rehearse(hpurun, tmp_path):
    """Return the output, and the fix of each error and warning by its rule."""

    def run(python, *args, code=0):
        done = hpurun("run", "--emulate-hpu", "--python", python, "--out", "out", *args, env=HELPERS, code=code)
        findings = result(tmp_path / "out")["findings"]
        return done.stdout, {it["rule"]: it["fix"] for it in findings if it["severity"] != "note"}

    return run


def test_the_lora_tutorial_on_a_laptop(tmp_path):
    shutil.rmtree(Path(os.environ["HPURUN_CACHE"], "environments"), ignore_errors=True)
    manual.follow_on_a_laptop(manual.LORA, tmp_path, HPURUN)


@pytest.mark.parametrize(("python", "ranks"), [(FOR_1_21, 1), (FOR_1_21, 2), (NEWEST, 2)], ids=["1", "2", "newest"])
def test_the_trainer_accelerate_peft_and_timm(rehearse, python, ranks):
    _, fixes = rehearse(python, "-n", ranks, "--mode", "eager", SCRIPTS / "hugging_face.py")
    assert not fixes


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_launch(rehearse, ranks):
    launch = ("accelerate", "launch", "--num_processes", ranks, SCRIPTS / "launched.py")
    output, fixes = rehearse(FOR_1_21, "--mode", "eager", *launch)
    assert output.count(f"trained on hpu as one of {ranks}") == ranks and not fixes


@pytest.mark.parametrize(("ranks", "mode"), [(1, "eager"), (2, "lazy")])
def test_the_gaudi_trainer(rehearse, ranks, mode):
    _, fixes = rehearse(FOR_1_21, "-n", ranks, "--mode", mode, SCRIPTS / "gaudi_trainer.py")
    assert not fixes


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning(rehearse, ranks):
    output, fixes = rehearse(FOR_1_21, "-n", ranks, SCRIPTS / "with_lightning.py")
    assert output.count(f"trained on hpu as one of {ranks}") == ranks and not fixes


def test_advice_at_a_trainer_names_its_settings(rehearse):
    _, fixes = rehearse(FOR_1_21, SCRIPTS / "advice.py")
    expected = {
        "no-mark-step": "--mode eager",
        "changing-shapes": 'collator padding="max_length"',
        "host-sync": "logging_nan_inf_filter=False",
        "unsupported-dtype": "no device_map",
    }
    assert fixes.keys() == expected.keys()
    assert all(words in fixes[rule] for rule, words in expected.items())


def test_a_release_that_chooses_the_cpu_is_named_with_one_that_does_not(rehearse):
    _, fixes = rehearse(sys.executable, SCRIPTS / "advice.py", code=1)
    assert "transformers 4.49.0 does not detect a Gaudi" in fixes["two-devices"]
    assert "transformers>=4.50" in fixes["two-devices"]


def test_lightning_without_intel_s_plugin_is_told_what_to_install(rehearse):
    _, fixes = rehearse(NEWEST, "--steps", 2, SCRIPTS / "cuda_lightning.py", "auto", code=1)
    assert 'lightning-habana==1.6.0 "lightning<=2.5.5"' in fixes["card-unused"]


@pytest.mark.parametrize("script", ["cuda_trainer.py", "cuda_lightning.py"])
def test_the_command_that_port_suggests_trains_on_the_card(hpurun, rehearse, tmp_path, script):
    shutil.copy(SCRIPTS / script, tmp_path)
    summary = hpurun("port", "--write", script).stderr
    assert not json.loads(hpurun("port", "--json", script).stdout)["changed"]
    flags = shlex.split(summary.split("`hpurun run --emulate-hpu")[1].split("`")[0])[:-1]
    output, fixes = rehearse(FOR_1_21, *flags, script)
    assert "trained on hpu" in output and not fixes


def test_an_unported_trainer_script_with_migrate(rehearse):
    output, fixes = rehearse(FOR_1_21, "--migrate", "--emulate-generation", "gaudi2", SCRIPTS / "cuda_trainer.py")
    assert "trained on hpu" in output and "card-unused" not in fixes


@pytest.mark.parametrize("python", [FOR_1_21, NEWEST], ids=["1.21", "newest"])
def test_fit_sizes_lora_under_the_trainer_without_reading_the_weights(hpurun, tmp_path, python):
    sized = json.loads(hpurun("fit", "--json", "--python", python, SCRIPTS / "large_lora.py", env=HELPERS).stdout)
    frozen, adapters = 2 * 32000 * 8192 + 2 * (4 * 8192 + 3 * 16384 + 2) * 8192 + 8192, 2 * 2 * 2 * 8 * 8192
    assert sized["parameters"] == frozen + adapters
    assert (sized["memory"]["parameters"], sized["memory"]["optimizer"]) == (2 * frozen + 4 * adapters, 8 * adapters)
    assert (sized["examples_per_step"], sized["steps_per_epoch"]) == (4, 16)
    assert not list(tmp_path.glob("tuned/*"))


def test_fit_agrees_with_the_fullest_published_run(hpurun):
    sized = json.loads(hpurun("fit", "--json", ROOT / "benches/published_model.py", "bert-large-384", 24).stdout)
    first = sized["cards"][0]
    assert first["fits"] and first["step_seconds"]["low"] < 24 / 54.1 < first["step_seconds"]["high"]
    assert sized["flops_per_step"] / 24 == pytest.approx(739.3e9, rel=0.001)
