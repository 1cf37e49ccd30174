"""`--engine tch`, and through it an independent check on the Python engine."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import HPURUN, ROOT, metrics, newest_checkpoint, result, write_digits

sys.path.insert(0, str(ROOT / "python"))
from hpurun_bridge import models

# An engine that was wanted and did not build fails these tests.
pytestmark = pytest.mark.skipif(os.environ.get("HPURUN_TEST_TCH") == "0", reason="TCH=0 leaves the engine out")

ENGINE = HPURUN.with_name("hpurun-tch")
TCH = ("train", "--engine=tch", "--dataset=sample")
CNN = ("--no-dropout", "--max-training-step=10")


@pytest.fixture(scope="module")
def few_images(tmp_path_factory):
    """Nine images to train on and four to test, since wide-resnet takes 10 GFLOP for each."""
    folder = write_digits(tmp_path_factory.mktemp("data") / "digits", 9, 4)
    return ("--dataset=mnist", f"--data-path={folder}")


@pytest.fixture
def train(hpurun, tmp_path):
    """Returns the result, with the loss of each step in `losses`."""

    def run(out, *flags, engine="tch", **options):
        data = [] if "--dataset=mnist" in flags else ["--dataset=sample"]
        hpurun("train", f"--engine={engine}", "--log-interval=1", f"--out={out}", *data, *flags, **options)
        found = result(tmp_path / out)
        assert (found["status"], found["engine"]) == ("succeeded", engine)
        return {**found, "losses": [step["loss"] for step in metrics(tmp_path / out, "step")]}

    return run


@pytest.mark.parametrize(("precision", "tolerance"), [((), 2e-3), (("--autocast",), 5e-2)], ids=["fp32", "bf16"])
def test_both_engines_give_the_same_losses(train, precision, tolerance):
    ours, theirs = (train(engine, *CNN, *precision, engine=engine) for engine in ("tch", "torch"))
    assert len(ours["losses"]) == 10
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=tolerance)
    assert ours["test_loss"] == pytest.approx(theirs["test_loss"], rel=tolerance)
    assert ours["torch_version"] == theirs["torch_version"].partition("+")[0]


@pytest.mark.parametrize(("precision", "tolerance"), [((), 2e-3), (("--autocast",), 5e-2)], ids=["fp32", "bf16"])
def test_both_engines_give_the_same_losses_for_wide_resnet(train, few_images, precision, tolerance):
    flags = ("--model=wide-resnet", "--no-dropout", "--batch-size=3", "--lr=0.0002", *few_images, *precision)
    ours, theirs = (train(engine, *flags, engine=engine) for engine in ("tch", "torch"))
    assert len(ours["losses"]) == 3
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=tolerance)
    assert ours["test_loss"] == pytest.approx(theirs["test_loss"], rel=tolerance)


def test_it_learns_and_a_seed_fixes_every_bit(train):
    first = train("first", env={"OMP_NUM_THREADS": "1"})
    assert first["test_correct"] / first["test_examples"] > 0.93
    assert train("again", env={"OMP_NUM_THREADS": "3"})["weights_sha256"] == first["weights_sha256"]
    assert train("other", "--seed=2")["weights_sha256"] != first["weights_sha256"]


def test_ranks_learn_what_one_rank_does(train, few_images):
    flags = ("--no-dropout", "--epochs=2", *few_images)
    alone, three = (train(f"n{ranks}", f"-n{ranks}", "--global-batch-size=6", *flags) for ranks in (1, 3))
    assert three["losses"] == pytest.approx(alone["losses"], rel=2e-3)
    # The second step has one image for four ranks.
    four = train("n4", "-n4", "--batch-size=2", *flags)
    assert four["losses"] == pytest.approx(train("eight", "--batch-size=8", *flags)["losses"], rel=2e-3)


@pytest.mark.parametrize(("model", "ranks"), [("cnn", 4), ("wide-resnet", 2)])
def test_resume_is_exact_on_several_ranks(train, few_images, tmp_path, model, ranks):
    flags = (f"--model={model}", f"-n{ranks}", "--batch-size=1", "--max-training-step=3", *few_images)
    whole = train("whole", *flags, "--checkpoint-every=2")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(newest_checkpoint(tmp_path / "cut"))
    resumed = train("cut", *flags, "--resume")
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert (resumed["attempt"], resumed["steps"]) == (2, 3)


def test_checkpoints_move_between_engines(train):
    flags = ("--no-dropout", "--max-training-step=3")
    expected = train("alone", *flags, "--epochs=3")
    for epochs, engine in enumerate(["tch", "torch", "tch"], 1):
        mixed = train("mixed", *flags, f"--epochs={epochs}", "--resume", engine=engine)
    assert mixed["losses"] == pytest.approx(expected["losses"], rel=2e-3)


@pytest.mark.parametrize("name", ["cnn", "wide-resnet"])
def test_a_saved_model_goes_through_stock_pytorch_and_back(train, few_images, tmp_path, name):
    flags = (f"--model={name}", "--batch-size=2", "--max-training-step=1", *few_images)
    train("first", *flags, "--save-model")
    saved = torch.load(tmp_path / "mnist_cnn.pt", weights_only=True, mmap=True)
    model = models.Cnn(True, False) if name == "cnn" else models.WideResNet(True)
    optimizer = (torch.optim.Adadelta if name == "cnn" else torch.optim.SGD)(model.parameters())
    assert saved["optimizer"]["param_groups"][0].keys() == optimizer.state_dict()["param_groups"][0].keys()
    assert list(saved["model"]) == list(model.state_dict())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

    weights = model.to(memory_format=torch.channels_last).state_dict(prefix="module.", keep_vars=True)
    torch.save({"model": weights, "optimizer": optimizer.state_dict(), "epoch": saved["epoch"]}, tmp_path / "back.pt")
    continued = train("second", *flags, "--epochs=2", "--checkpoint=back.pt")
    assert continued["weights_sha256"] == train("whole", *flags, "--epochs=2")["weights_sha256"]


@pytest.mark.parametrize(("dtype", "protocol"), [(torch.float64, 2), (torch.bfloat16, 4)])
def test_a_bare_state_dict_loads(train, few_images, tmp_path, dtype, protocol):
    model = models.Cnn(True, False).to(torch.bfloat16)
    torch.save(model.float().state_dict(), tmp_path / "float.pt")
    torch.save(model.to(dtype).state_dict(), tmp_path / "other.pt", pickle_protocol=protocol)
    found = [train(name, "--epochs=0", f"--checkpoint={name}.pt", *few_images) for name in ("float", "other")]
    assert found[0]["weights_sha256"] == found[1]["weights_sha256"]


def cut_storages(path):
    torch.save(models.Cnn(True, False).state_dict(), path.with_suffix(".whole"))
    with zipfile.ZipFile(path.with_suffix(".whole")) as whole, zipfile.ZipFile(path, "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 6 if "/data/" in name else None])


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: path.write_text("weights"), "cannot be read as a saved model"),
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "cannot be read as a saved model"),
        (lambda path: torch.save({"model": {"conv1.weight": 3}}, path), "conv1.weight is not a dense tensor"),
        (lambda path: torch.save({"conv1.weight": torch.ones(1).expand(2**30, 8)}, path), "has shape [1073741824, 8]"),
        (cut_storages, "out of bounds"),
    ],
    ids=["text", "whole module", "no tensor", "other shape", "cut storage"],
)
def test_an_unusable_saved_model_is_refused(hpurun, tmp_path, write, reason):
    write(tmp_path / "bad.pt")
    assert reason in hpurun(*TCH, "--checkpoint=bad.pt", code=2).stderr


def test_compare_finds_the_engines_in_agreement(hpurun):
    compared = hpurun("compare", "--devices=cpu,cpu:tch", "--dataset=sample", "--max-training-step=10")
    assert "The sides agree" in compared.stdout


def test_communication_can_be_timed_and_changes_no_weight(train):
    flags = ("-n2", "--batch-size=2", "--max-training-step=20")
    timed = train("timed", *flags, "--measure-communication")
    assert timed["timing"]["communication"]["alone_seconds"] > 0
    assert timed["weights_sha256"] == train("plain", *flags)["weights_sha256"]


def test_divergence_ends_the_run(hpurun):
    assert "diverged" in hpurun(*TCH, "--lr=1e30", code=1).stderr


def test_the_engine_needs_no_python(train, few_images):
    libraries = subprocess.run(["ldd", ENGINE], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libtorch_cpu.so" in names
    assert not [name for name in names if "python" in name]
    train("run", *few_images, env={"PATH": "/nowhere"})


@pytest.mark.parametrize("flag", ["--hpu", "--device=hpu", "--emulate-hpu", "--use-torch-compile", "--graphs"])
def test_what_it_lacks_points_to_the_other_engine_even_if_it_is_not_built(hpurun, tmp_path, flag):
    refusal = hpurun(*TCH, flag, env={"HPURUN_ENGINE_DIR": str(tmp_path)}, code=2).stderr
    assert "--engine tch does not support" in refusal
    assert "use --engine torch" in refusal


def test_a_missing_engine_says_why(hpurun, tmp_path):
    refusal = hpurun(*TCH, env={"HPURUN_ENGINE_DIR": str(tmp_path)}, code=2).stderr
    assert "its build was skipped or failed" in refusal


def test_another_libtorch_is_named(hpurun, tmp_path):
    header = Path("include/torch/csrc/api/include/torch/version.h")
    installed, other = Path(torch.__file__).parent, tmp_path / "other"
    (other / header).parent.mkdir(parents=True)
    (other / header).write_text((installed / header).read_text().replace("MINOR 6", "MINOR 7"))
    (other / "lib").mkdir()
    # Like another release, it lacks symbols that the engine needs.
    shutil.copy(installed / "lib/libc10.so", other / "lib/libtorch_cpu.so")
    refusal = hpurun(*TCH, env={"LD_LIBRARY_PATH": str(other / "lib")}, code=2).stderr
    assert f"built for libtorch 2.6.0, and {other}/lib/libtorch_cpu.so is version 2.7.0" in refusal
