"""The user's packages, code and tokens, and what is known of a job while it runs and after it has gone."""

import json
import subprocess
import sys

from machine import until

TOKEN = "hf_" + "a1B2c3D4" * 4
SEE_PACKAGES = """
    import importlib.metadata, json, sys, einops
    torch = importlib.metadata.distribution("torch")
    print(json.dumps([einops.__version__, torch.version, str(torch.locate_file(""))]), file=open(sys.argv[1], "w"))
"""


def queued(demo, *args):
    """Submits a job that gets no node until the returned function is called."""
    demo.kubectl("create", "quota", "full", "--hard=pods=1")
    until(lambda: demo.get("quota", "full")["status"].get("used"), "the quota to count")
    demo.submit("--cards=0", "--name=blocker", "--shell")
    demo.submit(*args)
    return lambda: demo.kubectl("delete", "quota/full", "pod/blocker", "--wait=false")


def test_requirements_are_installed_once_over_the_images_torch(demo):
    # The node has no network, so the real package comes from a folder.
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "einops==0.8.1"]
    subprocess.run([*download, "--dest", demo.home / "wheels"], check=True)
    demo.write("base.txt", "einops>=0.8\n--find-links wheels\n--no-index\npywin32; os_name == 'nt'\n")
    (demo.home / "requirements.txt").write_bytes(b"\xef\xbb\xbftorch==2.1.0\r\n\r\ntriton==2.1.0\r\n-r base.txt\r\n")
    demo.write("see.py", SEE_PACKAGES)
    flags = ["--requirements=requirements.txt", "--wait"]
    both = [demo.start("submit", "--cards=0", *flags, "--", "run", "see.py", name) for name in "ab"]
    said = "".join(process.communicate()[1] for process in both)
    assert [process.returncode for process in both] == [0, 0], said
    assert "left out `torch==2.1.0`" in said and "NVIDIA GPUs: triton" in said

    demo.write("job.sbatch", "#!/bin/bash\n#SBATCH -t 10\nconda activate mine\npython see.py c\nls\npython see.py d\n")
    again = demo.hpurun("submit", "--from-sbatch=job.sbatch", "--name=s", *flags)
    assert "installs the requirements" not in again.stderr and "warning: job.sbatch" not in again.stderr
    for name in "abcd":
        version, torch, folder = json.loads((demo.home / name).read_text())
        assert (version, torch[:5], folder[:10]) == ("0.8.1", "2.6.0", "/opt/torch")
    assert "einops==0.8.1\n" in (demo.run_folder("s") / "packages.txt").read_text()

    demo.write("base.txt", "--no-index\nno-such-package\n")
    refused = demo.hpurun("submit", "--cards=1", "--name=never", *flags, "--", "run", "see.py", code=1)
    assert "No matching distribution found for no-such-package" in refused.stderr
    assert "never" not in demo.kubectl("get", "jobs")


def test_a_job_runs_the_files_of_its_start_and_keeps_them(demo):
    demo.write("main.py", "print('as submitted')")
    demo.write("keys.yaml", f"api_key: {TOKEN}\n")
    start = queued(demo, "--cards=0", "--name=j", "--", "run", "main.py")
    edited = "import os; print('edited', *(os.environ[name] for name in ('HOME', 'HF_HOME', 'TORCH_HOME')))"
    demo.write("main.py", edited)
    start()
    demo.status_when("j", "succeeded")

    log, code = demo.logs("j"), demo.run_folder("j") / "code"
    assert "have changed since it was submitted: main.py\n" in log
    assert f"edited {demo.home} {demo.cache}/huggingface {demo.cache}/torch" in log
    assert {path.name: path.read_text() for path in code.iterdir()} == {"main.py": edited}


def test_a_snapshot_is_what_runs_and_what_a_resubmission_runs(demo):
    (demo.home / "data.bin").write_text("early data")
    demo.write("helper.py", "WORD = 'frozen'")
    demo.write("main.py", "import helper, sys; print(helper.WORD, open('data.bin').read(), *sys.argv[1:])")
    start = queued(demo, "--cards=0", "--name=j", "--snapshot", "--", "run", "main.py")
    demo.write("helper.py", "WORD = 'edited'")
    (demo.home / "data.bin").write_text("late data")
    start()
    demo.status_when("j", "succeeded")
    assert demo.logs("j").endswith("frozen late data\n")

    (demo.home / "main.py").unlink()
    demo.hpurun("cancel", "j")
    demo.hpurun("resubmit", "j", "--on-retry=--resume", "--wait")
    assert demo.logs("j").endswith("frozen late data --resume\n")
    assert demo.result("j")["attempt"] == 2


def test_a_token_goes_into_a_secret_that_the_job_owns(demo, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    demo.write("see.py", "import os, sys; print(os.environ['HF_TOKEN'], sys.argv[2], file=open('seen', 'a'))")
    demo.submit("--cards=0", "--name=t", "--env=HF_TOKEN", "--wait", "--", "run", "see.py", "--password", "ec'ret$!")
    monkeypatch.delenv("HF_TOKEN")
    demo.hpurun("resubmit", "t", "--wait")
    assert (demo.home / "seen").read_text() == f"{TOKEN} ec'ret$!\n" * 2

    stored = [path.read_text() for path in demo.ceph.rglob("*") if path.is_file()]
    assert not any(TOKEN in text or "ec'ret" in text for text in [demo.kubectl("get", "jobs,pods", "-o=json"), *stored])
    demo.hpurun("cancel", "t")
    until(lambda: not demo.get("secrets")["items"], "the Secret to go with its job")
    assert "--env HF_TOKEN=VALUE" in demo.hpurun("resubmit", "t", "--env=ARGUMENT_1_SECRET=x", code=2).stderr


def test_a_resubmitted_array_runs_only_what_has_not_succeeded(demo):
    part = "echo $JOB_COMPLETION_INDEX >> ran; [ $JOB_COMPLETION_INDEX = 0 ] || [ -e fixed ]"
    demo.submit("--cards=0", "--array=2", "--name=a", "--wait", "--", "run", "sh", "-c", part, code=1)
    (demo.home / "fixed").touch()
    demo.hpurun("resubmit", "a", "--wait")
    assert sorted((demo.home / "ran").read_text().split()) == ["0", "1", "1"]
    runs = json.loads(demo.hpurun("history", "--json").stdout)["runs"]
    assert sorted((run["name"], run["state"]) for run in runs) == [("a/0", "succeeded"), ("a/1", "succeeded")]
