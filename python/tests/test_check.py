"""`hpurun check`: on recorded trees of Voyager's nodes, and for real on the emulator."""

import json
import shutil
import subprocess

import pytest
import workers
from nodes import gaudi_python, hl_smi, node
from support import HPURUN, at_startup, with_program


def lines_of(done):
    report = json.loads(done.stdout)
    unwell = [line for line in report["checks"] if line["verdict"] != "pass"]
    assert [finding["rule"] for finding in report["findings"]] == [line["rule"] for line in unwell]
    assert all(finding["fix"] for finding in report["findings"])
    assert done.returncode == any(finding["severity"] == "error" for finding in report["findings"])
    return {line["rule"]: f"{line['verdict']}: {line['message']} | {line['fix']}" for line in report["checks"]}


@pytest.fixture
def check(hpurun, tmp_path):
    """The recorded nodes have no real cards, so their matrix product always fails."""

    def run(*args, smi=None, image=(), env=None, **facts):
        tool = hl_smi(tmp_path, facts.get("kind", "gaudi")) if smi is None else smi
        env = node(tmp_path / "root", **facts) | gaudi_python(tmp_path / "image", *image) | tool | (env or {})
        return lines_of(hpurun("check", "--json", *args, env=env, code=1))

    return run


@pytest.mark.parametrize(("kind", "cgroup", "name"), [("gaudi", 1, "first-generation Gaudi"), ("gaudi2", 2, "Gaudi2")])
def test_a_healthy_node_passes_all_but_the_product_on_cards_that_are_not_there(check, kind, cgroup, name):
    lines = check("--cards=8", kind=kind, cgroup=cgroup)
    assert [rule for rule, line in lines.items() if not line.startswith("pass")] == ["matrix-product"]
    assert f"8 x {name}" in lines["cards"] and "95000 MiB" in lines["huge-pages"]
    assert len(lines) <= 15


@pytest.mark.parametrize(
    ("setting", "rule", "expected"),
    [
        ({"modules": range(4)}, "cards", ["fail", "4 x", "8 were expected", "habana.ai/gaudi: 8"]),
        ({"modules": []}, "cards", ["fail", "the host has 8"]),
        ({"status": {3: "Disabled"}}, "card-status", ["fail", "module 3: Disabled"]),
        ({"status": {3: "In reset after device release"}}, "card-status", ["warn", "wait"]),
        ({"status": {3: "In reset"}}, "card-status", ["fail", "module 3: In reset"]),
        ({"driver": "1.4.1-abc", "image": ["1.10.0.494"]}, "driver", ["fail", "1.4.1", "release 1.10", "release 1.4"]),
        ({"driver": "1.19.2-abc"}, "driver", ["fail", "1.19.2/ubuntu22.04/habanalabs/pytorch-installer-2.5.1"]),
        ({"driver": "1.20.0-abc", "kind": "gaudi2"}, "driver", ["warn", "tolerated"]),
        ({"image": ["1.21.4.3", "2.9.1"]}, "bridge", ["fail", "torch 2.6.0", "2.9.1", "pip uninstall torch"]),
        ({"image": ["1.21.4.3", "2.6.0"]}, "bridge", ["warn", "stock build"]),
        ({"huge_mib": 0, "cgroup": 1}, "huge-pages", ["fail", "host has 96000 MiB free", "hugepages-2Mi"]),
        ({"huge_mib": 0, "cgroup": 2}, "huge-pages", ["fail", "host has 96000 MiB free", "hugepages-2Mi"]),
        ({"huge_mib": 12000}, "huge-pages", ["warn", "12000"]),
        ({"shm_kib": 65536}, "shared-memory", ["warn", "64 MiB", "medium: Memory"]),
        ({"quota": 2}, "cpu-limit", ["warn", "2 CPUs for 8 ranks"]),
        ({"extra": {"sys/fs/cgroup/memory.max": 4 << 30}}, "memory-limit", ["warn", "4 GiB for 8 ranks"]),
        ({"env": {"HABANA_LOGS": "/dev/null/logs"}}, "log-folder", ["warn", "HABANA_LOGS"]),
        ({"env": {"HPURUN_OUT": "/dev/null/run"}}, "output-folder", ["fail", "--out"]),
        ({"env": {"HPURUN_MPIRUN": "absent"}}, "mpi", ["fail", "openmpi-bin"]),
    ],
)
def test_each_fault_is_named_with_its_fix(check, setting, rule, expected):
    line = check("--cards=8", "--timeout=1", **setting)[rule]
    assert line.startswith(expected[0]) and all(part in line for part in expected), line


def test_each_trouble_with_hl_smi_has_its_own_diagnosis(check, tmp_path):
    def diagnosis(tool):
        return check(smi=tool)["hl-smi"]

    assert diagnosis({}).startswith("warn: hl-smi is not on PATH")
    assert diagnosis(with_program(tmp_path, "hl-smi", "sleep 9999")).startswith("fail: hl-smi gave no answer")
    complaint = "habanalabs driver is not loaded or no AIPs available, aborting..."
    assert diagnosis(with_program(tmp_path, "hl-smi", f"echo {complaint}")).startswith(
        f"fail: hl-smi said: {complaint}"
    )
    assert diagnosis(hl_smi(tmp_path, modules=range(7))).startswith(
        "fail: hl-smi shows 7 of 8 cards; missing: module 7"
    )
    assert diagnosis(hl_smi(tmp_path, busy=[2])).startswith("fail: module 2 is busy")


def test_only_the_listed_modules_are_tried_and_must_be_idle(check, tmp_path):
    lines = check(smi=hl_smi(tmp_path, busy=[7]), env={"HABANA_VISIBLE_MODULES": "0,1"})
    assert lines["hl-smi"].startswith("pass: 2 x") and "ranks 0-1 gave no product" in lines["matrix-product"]


def test_with_no_python_it_checks_the_rest_and_says_what_it_could_not(tmp_path):
    env = node(tmp_path / "root", modules=[0]) | {"PATH": "", "HOME": str(tmp_path)}
    client = shutil.copy(HPURUN, tmp_path)
    lines = lines_of(subprocess.run([client, "check", "--json"], cwd=tmp_path, env=env, capture_output=True))
    assert lines["cards"].startswith("pass") and lines["huge-pages"].startswith("pass")
    assert lines["matrix-product"].startswith("skip: not checked: there is no Python")


def test_emulated_cards_multiply_and_reduce_and_the_screen_says_emulated(hpurun, tmp_path):
    screen = hpurun("check", "--emulate-hpu", "-n", 2).stdout
    assert "pass  matrix-product  correct on 2 x GAUDI, emulated" in screen
    assert "pass  all-reduce      correct on 2 ranks" in screen and "GB/s (hpu, emulated)" in screen
    assert "EMULATED" in screen.splitlines()[-1]
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_product_is_caught(hpurun, tmp_path):
    fault = """
import os
if "HPURUN_RUN_DIR" in os.environ:
    import torch
    torch.Tensor.__matmul__ = lambda left, right: torch.matmul(left, right) + left.is_floating_point()
"""
    lines = lines_of(hpurun("check", "--json", env=at_startup(tmp_path, fault), code=1))
    assert lines["matrix-product"].startswith("fail: rank 0 got a wrong product (off by 1)")


def test_a_rank_that_never_joins_is_named(hpurun, tmp_path):
    stall = "import os, time\nif os.environ.get('RANK') == '1': time.sleep(9999)"
    lines = lines_of(hpurun("check", "--json", "-n", 2, "--timeout=20", env=at_startup(tmp_path, stall), code=1))
    assert lines["all-reduce"].startswith(
        "fail: rank 1 never joined the all-reduce: the ranks did not finish within 20s"
    )


def test_on_an_mpijobs_launcher_it_is_the_workers_that_are_checked(hpurun, tmp_path):
    env = workers.launcher(tmp_path, "a.test slots=1\n") | gaudi_python(tmp_path / "image")
    root = node(tmp_path / "root", modules=[2], huge_mib=0)["HPURUN_SYSROOT"]
    (tmp_path / "a.test.env").write_text(f"HPURUN_SYSROOT={root}")
    lines = lines_of(hpurun("check", "--json", "--cards=1", env=env, code=1))
    assert lines["cards"].startswith("pass: 1 x first-generation Gaudi, modules 2 (on 1 worker)")
    assert lines["huge-pages"].startswith("fail")
