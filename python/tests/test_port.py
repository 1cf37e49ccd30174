"""`hpurun port` as a command. Nothing here imports torch."""

import json
import shutil
import subprocess

from conftest import ROOT

TUTORIALS = ROOT / "python/tutorials"
CORPUS = ROOT / "python/tests/port_corpus"


def test_the_tutorials_port_is_the_tools_output(hpurun, tmp_path):
    shutil.copy(TUTORIALS / "mnist_gpu.py", tmp_path / "mnist.py")
    port = json.loads(hpurun("port", "--write", "--json", "mnist.py").stdout)
    ported = (tmp_path / "mnist.py").read_text()
    assert ported == (TUTORIALS / "mnist_hpu.py").read_text()
    assert {finding["severity"] for finding in port["findings"]} == {"note"}
    assert port["mode"] == "auto"
    prelude = (ROOT / "docs/commands/port.md").read_text().split("```python\n")[1].split("```")[0]
    assert prelude in ported


def test_the_diff_is_what_write_does(hpurun, tmp_path):
    shown, written = (shutil.copytree(CORPUS, tmp_path / name) for name in ["shown", "written"])
    diff = hpurun("port", ".", cwd=shown)
    assert "add --write" in diff.stderr
    subprocess.run(["git", "apply", "-p0"], input=diff.stdout, text=True, cwd=shown, check=True)
    hpurun("port", "--write", written)
    for path in written.rglob("*.py"):
        assert path.read_text() == (shown / path.relative_to(written)).read_text()
    assert "no change to make" in hpurun("port", written).stderr


def test_a_blocker_is_no_success(hpurun, tmp_path):
    (tmp_path / "train.py").write_text("import torch\nimport cupy\nmodel = torch.compile(model.cuda())\n")
    done = hpurun("port", "train.py", code=1)
    assert "train.py:2: error[cuda-library]: `cupy` is built for NVIDIA GPUs\n  fix: use torch tensors" in done.stdout
    assert "execution mode: compile" in done.stderr
    assert "not ready for a Gaudi: 1 error" in done.stderr


def test_a_missing_path_is_bad_usage(hpurun):
    done = hpurun("port", "trian.py", code=2)
    assert "trian.py" in done.stderr
    assert done.stdout == ""
