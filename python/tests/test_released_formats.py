"""What users stored with a release opens whole in this build. The samples are in released/."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
from support import metrics, result

RELEASES = sorted(Path(__file__).with_name("released").glob("format-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name, autouse=True)
def samples(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    for packed in list(tmp_path.rglob("*.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))


def read(path):
    return json.loads(path.read_text())


def lost(old, new, path=""):
    """The places where `new` lacks or changes a value of `old`. It may add fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for name in old for place in lost(old[name], new.get(name, "absent"), f"{path}/{name}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [place for index, item in enumerate(old) for place in lost(item, new[index], f"{path}/{index}")]
    return [] if old == new else [path]


@pytest.mark.parametrize("folder", ["train", "run", "study", "comparison", "validation"])
def test_a_report_keeps_every_value(hpurun, tmp_path, folder):
    now = json.loads(hpurun("report", folder, "--json").stdout)
    # A study's sentences are written anew from its figures.
    assert [place for place in lost(read(tmp_path / f"{folder}-report.json"), now) if "/reasons/" not in place] == []
    assert folder in hpurun("report", folder, "--html=page.html").stdout


def test_a_checkpoint_resumes_as_if_never_stopped(hpurun, tmp_path):
    flags = ("--dataset=sample", "--max-training-step=6", "--log-interval=2", "--checkpoint=start.pt", "--epochs=2")
    assert "resuming after step 6" in hpurun("train", *flags, "--out=train", "--resume").stderr
    whole = [json.loads(line) for line in (tmp_path / "two-epochs.jsonl").read_text().splitlines()]
    for event in ("step", "test"):
        expected = {line["step"]: line["loss"] for line in whole if line["event"] == event}
        # Another CPU rounds differently.
        assert {line["step"]: line["loss"] for line in metrics(tmp_path / "train", event)} == pytest.approx(
            expected, rel=1e-3
        )
    assert (result(tmp_path / "train")["attempt"], result(tmp_path / "train")["steps"]) == (2, 12)


def test_a_failed_run_resumes(hpurun, tmp_path):
    hpurun("run", "-n", 2, "--out=run", "--resume", "work.sh")
    assert (result(tmp_path / "run")["attempt"], result(tmp_path / "run")["status"]) == (2, "succeeded")
    (failed,) = json.loads(hpurun("report", "run", "--json").stdout)["reports"][0]["earlier_attempts"]
    assert lost(read(tmp_path / "run-report.json")["reports"][0]["result"], failed) == []
    assert (tmp_path / "run/logs/rank-0.log").read_text().count("HPURUN_THROUGHPUT") == 2


def test_a_study_keeps_its_runs_and_gains_more(hpurun, tmp_path):
    before = read(tmp_path / "study/study.json")
    after = json.loads(
        hpurun("bench", "--cards=1,2", "--repeats=2", "--out=study", "--resume", "--json", "work.sh").stdout
    )
    for old, new in zip(before["points"], after["points"], strict=True):
        assert len(new["samples"]) == 2 and lost(old["samples"][0], new["samples"][0]) == []
    assert after["advice"]["cards"] == 2


def test_a_token_in_a_stored_study_is_masked(hpurun, tmp_path):
    study = read(tmp_path / "study/study.json")
    (tmp_path / "study/study.json").write_text(
        json.dumps(study | {"command": [*study["command"], "--token", "s3cr3t"]})
    )
    assert "s3cr3t" not in hpurun("report", "study").stdout
    hpurun("bench", "--cards=1,2", "--repeats=1", "--out=study", "--resume", "work.sh", "--token", "s3cr3t")
    assert "s3cr3t" not in (tmp_path / "study/study.json").read_text()


def test_a_recording_agrees_with_a_run_of_this_build(hpurun):
    done = hpurun("compare", "--devices=cpu,cpu", "--recorded=comparison/cpu.json", "--json")
    assert json.loads(done.stdout)["verdict"] == "agree"


def test_a_comparison_resumes_without_running_again(hpurun, tmp_path):
    before = read(tmp_path / "comparison/comparison.json")
    flags = ("--devices=cpu,cuda", "--dataset=sample", "--batch-size=8", "--max-training-step=10")
    after = json.loads(hpurun("compare", *flags, "--out=comparison", "--resume", "--json").stdout)
    assert lost(before["sides"][0], after["sides"][0]) == []


def test_a_validation_keeps_the_steps_that_passed(hpurun, tmp_path):
    before = read(tmp_path / "validation/validation.json")
    done = hpurun("validate", "--emulate-hpu", "--modes=lazy", "--out=validation", "--resume", "--json")
    *kept, added = json.loads(done.stdout)["steps"]
    assert lost(before["steps"], kept) == [] and (added["name"], added["verdict"]) == ("fit", "pass")


def test_a_site_profile_gives_the_same_job(hpurun, tmp_path):
    done = hpurun("manifest", "--site=site.toml", "--cards=16", "--name=sample", "--json", "--", "check")
    old, new = read(tmp_path / "site-manifest.json"), json.loads(done.stdout)
    for job in (old, new):
        (launcher,) = job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"]
        launcher["env"] = {variable["name"]: variable for variable in launcher["env"]}
    # The launcher now keeps the time and counts the retries, and the operator no longer does.
    policy, env = old["spec"]["runPolicy"], launcher["env"]
    assert env["HPURUN_TIME_LIMIT"]["value"] == f"{policy.pop('activeDeadlineSeconds')}s"
    assert env["HPURUN_RETRIES"]["value"] == str(policy.pop("backoffLimit"))
    env["HPURUN_OUT"]["value"] = env["HPURUN_JOB_DIR"]["value"]
    assert lost(old, new) == ["/spec/mpiReplicaSpecs/Worker/restartPolicy"]
