"""`bench` and `compare` of a script that was not edited for them."""

import json
import subprocess
from pathlib import Path

import pytest
from support import HPURUN

COMPARED = Path(__file__).with_name("probed") / "compared.py"
SCALES = """import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.ones(9999, 2), 8):
    model(batch).sum().backward()
    optimizer.step()
    time.sleep(0.1)
"""


def test_a_study_goes_by_steady_speed_and_sees_the_kind_of_scaling(hpurun, tmp_path):
    (tmp_path / "train.py").write_text(SCALES)
    flags = ("--cards=1,2", "--repeats=1", "--steps=17", "--out=study")
    text = hpurun("bench", *flags, "train.py").stdout
    assert "examples/s" in text and "keeps each card's batch the same" in text
    study = json.loads(hpurun("bench", *flags, "--resume", "--json", "train.py").stdout)
    assert (study["measure"], study["scaling"], study["no_advice"]) == ("throughput", "weak", None)
    for point in study["points"]:
        record = json.loads((tmp_path / "study" / point["samples"][0]["run"] / "result.json").read_text())
        assert point["images_per_second"]["median"] == record["examples_per_second"]
        assert point["examples_per_step"] == 8 * point["cards"] and point["data_share"] > 0 < point["warmup_seconds"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The script on an emulated card, recorded for a machine that has the other device."""
    folder = tmp_path_factory.mktemp("recorded")
    (folder / "model.pt").write_text("the user's model")
    command = [HPURUN, "compare", "--devices=cuda,hpu", "--emulate-hpu", "--out=out", COMPARED, "{device}"]
    done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert (folder / "model.pt").read_text() == "the user's model"
    return folder / "out/hpu.json"


@pytest.mark.xdist_group("recorded")
@pytest.mark.parametrize(
    ("fault", "parting"),
    [
        ("none", None),
        ("flipped", (4, "gradient", "block.linear1.weight")),
        ("dropped", (1, "use", "extra.weight")),
        ("doubled", (1, "weights", "head.bias")),
    ],
)
def test_a_right_run_agrees_and_a_fault_is_named(hpurun, recorded, fault, parting):
    flags = ("--devices=cpu,hpu", "--recorded", recorded, "--out=out", "--json")
    comparison = json.loads(hpurun("compare", *flags, COMPARED, "{device}", fault, code=int(bool(parting))).stdout)
    found = comparison["parting"] and tuple(comparison["parting"][name] for name in ("step", "quantity", "layer"))
    assert (found, comparison["verdict"], len(comparison["steps"])) == (parting, "differ" if parting else "agree", 10)
    assert (parting[2] if parting else "The sides agree") in hpurun("report", "out").stdout


@pytest.mark.xdist_group("recorded")
def test_what_cannot_be_compared_is_no_pass(hpurun, recorded, tmp_path):
    (tmp_path / "clock.py").write_text(f"import torch\ntorch.seed()\n{COMPARED.read_text()}")
    flags = ("--devices=cpu,hpu", "--steps=1", "--emulate-hpu", "--second-script", COMPARED)
    text = hpurun("compare", *flags, "clock.py", "cpu", code=1).stdout
    assert "two runs of the script from one seed are unrelated" in text
    assert "trained on cpu, not on hpu" in text

    for arguments, complaint in (
        (("--recorded", recorded), "end this command with the script"),
        (("--recorded", recorded, "--steps=3", COMPARED), "recorded with --steps 10"),
        (("--epochs=2", COMPARED), "is for the built-in models"),
    ):
        assert complaint in hpurun("compare", "--devices=cpu,hpu", *arguments, code=2).stderr
