"""`make test-install`: each way to install hpurun, tried outside the checkout. Builds are unoptimised, for speed."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from support import ROOT

TARGET = ROOT / "target/install"
BUILD = {"CARGO_TARGET_DIR": str(TARGET), "SETUPTOOLS_RUST_CARGO_PROFILE": "dev"}
OLD_GLIBC = ROOT / ".tools/glibc-2.17/x86_64-conda-linux-gnu/sysroot/lib64"
TRAIN = ["train", "--dataset=sample", "--max-training-step=3", "--json"]


def run(*command, cwd=ROOT, code=0, **variables):
    # make passes this on, and pip must get by without it.
    env = {name: value for name, value in os.environ.items() if name != "PYO3_PYTHON"} | BUILD | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, text=True, capture_output=True)
    assert done.returncode == code, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout + (done.stderr if code else "")


def start_from_the_checkouts_build(target):
    subprocess.run([ROOT / ".ci/share-build", target], check=True)


@pytest.fixture(scope="module", autouse=True)
def compiled_dependencies():
    start_from_the_checkouts_build(TARGET)


def wheel(folder):
    run("make", "wheel", f"DIST={folder}")
    (built,) = folder.glob("*.whl")
    # The engine embeds one minor version of Python, so pip must refuse the wheel to any other.
    assert f"-cp3{sys.version_info.minor}-" in built.name
    return built


def git_url(folder):
    """A repository of the checkout as it is now, committed or not."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", f"--git-dir={folder}"]
    run("git", "init", "--bare", folder)
    run(*git, "--work-tree=.", "add", "--all")
    run(*git, "--work-tree=.", "commit", "--message=Test")
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_pip_gives_an_hpurun_that_trains_and_keeps_torch(source, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    # An environment that has torch already, as Intel's image does.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "existing.pth").write_text(sysconfig.get_path("purelib"))
    pip = [venv / "bin/python", "-m", "pip", "install", "--upgrade", "--report", tmp_path / "report.json"]
    run(*pip, source(tmp_path / "source"), cwd=tmp_path)

    (installed,) = [entry["metadata"] for entry in json.loads((tmp_path / "report.json").read_text())["install"]]
    assert [installed["name"], installed["version"]] == run(venv / "bin/hpurun", "--version").split()
    # Any bound would make pip replace some build of torch.
    assert installed["requires_dist"] == ["torch"]
    for flags, expected in (([], ["cpu", 1]), (["--emulate-hpu", "-n", "2"], ["hpu", 2])):
        result = json.loads(run(venv / "bin/hpurun", *TRAIN, *flags, cwd=tmp_path))
        assert [result["device"], result["world_size"], result["steps"]] == [*expected, 3]


def assert_works_without_python(hpurun, folder):
    def answer(*args, code=0):
        return run(*hpurun, *args, cwd=folder, code=code, PATH=str(folder))

    (folder / "job.yaml").write_text(answer("manifest", "--user=ada", "--cards=16", "--", "run", "train.py"))
    assert json.loads(answer("lint", "--json", "job.yaml")) == {"findings": []}
    assert "mark_step()" in answer("port", ROOT / "python/tutorials/mnist_gpu.py")
    checks = json.loads(answer("check", "--json"))["checks"]
    assert {"rule": "matrix-product", "verdict": "skip"}.items() <= checks[-1].items()
    assert answer("run", "--out=run", shutil.which("echo"), "hello") == "hello\n"
    assert "succeeded" in answer("report", "run")
    assert "pip install" in answer(*TRAIN, code=2)


def test_cargo_installs_the_client_alone(tmp_path):
    run("cargo", "install", "--locked", "--debug", "--path=crates/cli", f"--root={tmp_path}")
    assert os.listdir(tmp_path / "bin") == ["hpurun"]
    assert_works_without_python([tmp_path / "bin/hpurun"], tmp_path)


@pytest.fixture
def dist():
    """What `make test-dist` has built."""
    return ROOT / ".tools/dist"


def test_the_checksums_cover_the_single_file_and_the_clients_wheel(dist):
    version = run(dist / "hpurun", "--version").split()[1]
    wheel = f"hpurun_client-{version}-py3-none-manylinux2014_x86_64.manylinux_2_17_x86_64.whl"
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=dist) == f"hpurun: OK\n{wheel}: OK\n"
    assert (
        zipfile.ZipFile(dist / wheel).read(f"hpurun_client-{version}.data/scripts/hpurun")
        == (dist / "hpurun").read_bytes()
    )


def test_the_single_file_needs_only_an_old_glibc(dist, tmp_path):
    headers = run("objdump", "--private-headers", dist / "hpurun")
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", headers)) <= 17
    libraries = {Path(name).name.split(".so")[0] for name in re.findall(r"NEEDED\s+(\S+)", headers)}
    assert libraries <= {"libc", "libm", "libdl", "libpthread", "librt", "libutil", "ld-linux-x86-64"}
    on_old_glibc = [OLD_GLIBC / "ld-linux-x86-64.so.2", "--library-path", OLD_GLIBC, dist / "hpurun"]
    assert "kind: MPIJob" in run(*on_old_glibc, "manifest", "--user=ada", "--cards=16", "--", "check")
    assert_works_without_python([dist / "hpurun"], tmp_path)


@pytest.mark.parametrize(("typed", "offered"), [("su", "submit"), ("train --emulate-h", "--emulate-hpu")])
def test_bash_completes_commands_and_flags(dist, typed, offered):
    complete = f"""
        source {dist}/completions/hpurun.bash
        COMP_WORDS=(hpurun {typed}) COMP_CWORD={len(typed.split())}
        _hpurun hpurun "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}"
    """
    assert run("bash", "-c", complete).strip() == offered
