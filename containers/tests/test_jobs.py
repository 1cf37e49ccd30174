"""Jobs on one node."""

import json
import re

from machine import until
from tenant import QUICK_TRAINING

AWKWARD = [
    "two words",
    'it\'s "quoted"',
    "$(JOB_UID)",
    "$$",
    "$HOME",
    "line\nbreak",
    "",
    "no",
    "0o17",
    "1_000",
    "é\u2028#",
]


def test_the_check_sees_the_pods_own_huge_page_limit(demo):
    demo.create(demo.shipped("check-pod", "--emulate-hpu"))
    demo.status_when("check-pod", "succeeded")
    # The node has 96 MiB.
    assert "16 MiB" in next(line for line in demo.logs("check-pod").splitlines() if "huge" in line.lower())


def test_the_shipped_job_trains(demo):
    demo.create(demo.shipped("mnist-8-cards", *QUICK_TRAINING))
    followed = demo.hpurun("logs", "-f", "mnist-8-cards")
    assert "$ kubectl -n " in followed.stderr
    assert "mnist-8-cards succeeded" in followed.stderr
    assert "emulat" in followed.stdout
    result = demo.result("mnist-8-cards")
    assert [result[key] for key in ("status", "device", "emulated", "world_size")] == ["succeeded", "hpu", True, 2]
    assert (result["steps"], result["test_examples"]) == (5, 2000)


def test_the_users_text_arrives_unchanged(demo):
    demo.kubectl("create", "secret", "generic", "keys", "--from-literal=WHOLE=all", "--from-literal=one=s3cret")
    demo.write("show.py", "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('seen.json', 'w'))")
    variables = [f"--env=TEXT_{index}={text}" for index, text in enumerate(AWKWARD)]
    secrets = ["--secret", "keys", "--secret", "TOKEN=keys/one"]
    demo.submit("--cards", "0", "--exclude", "node-9", *variables, *secrets, "--wait", "--", "run", "show.py", *AWKWARD)

    args, env = json.loads((demo.home / "seen.json").read_text())
    assert args == AWKWARD
    assert [env[f"TEXT_{index}"] for index in range(len(AWKWARD))] == AWKWARD
    assert (env["WHOLE"], env["TOKEN"]) == ("all", "s3cret")


def test_a_failing_script_fails_the_job_with_its_own_code(demo):
    demo.write("crash.py", "print('about to fail'); raise SystemExit(7)")
    name = demo.submit("--cards", "0", "--wait", "--", "run", "crash.py", code=7)
    assert demo.get("job", name)["status"]["failed"] == 1
    assert "exit code 7" in demo.hpurun("status", name, code=1).stdout
    assert "about to fail" in demo.logs(name)
    assert demo.result(name)["status"] == "failed"


def test_a_retry_resumes_and_a_new_submission_starts_afresh(demo):
    training = ["train", "--emulate-hpu", "--dataset", "sample", "--log-interval", "1", "--epochs", "1000"]
    submit = ["--cards", "1", "--retries", "1", "--name", "digits", "--", *training]
    demo.submit(*submit)
    folder = demo.run_folder("digits")

    def steps():
        metrics = folder / "metrics.jsonl"
        whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        return [line["step"] for line in map(json.loads, whole_lines) if "epoch_step" in line]

    last_seen = until(steps, "the first step", 600)[-1]
    progress = demo.status("digits")["progress"]
    assert progress["step"] >= last_seen and progress["loss"] > 0 and progress["emulated"]
    assert 0 < progress["seconds_left"] < 3600
    demo.kubectl("delete", "pods", "--selector=job-name=digits", "--wait=false")
    saved = int(until(lambda: re.search(r"resuming after step (\d+)", demo.logs("digits")), "the retry")[1])
    assert saved >= last_seen
    until(lambda: steps()[-1] > saved, "a further step")
    assert "already exists" in demo.hpurun("submit", *submit, code=1).stderr

    demo.hpurun("cancel", "digits")
    until(lambda: not demo.get("pods")["items"], "the retry to stop")
    result = json.loads((folder / "result.json").read_text())
    assert (result["status"], result["attempt"]) == ("interrupted", 2)
    assert steps() == list(range(1, result["steps"] + 1))

    demo.submit(*submit)
    assert demo.run_folder("digits") != folder


def test_one_failing_copy_of_an_array_leaves_the_others(demo):
    demo.write(
        "part.py", "import os; n = os.environ['JOB_COMPLETION_INDEX']; print('part', n); raise SystemExit(n == '0')"
    )
    name = demo.submit("--cards", "0", "--array", "3%1", "--wait", "--", "run", "part.py", code=1)
    results = [json.loads(path.read_text()) for path in sorted(demo.run_folder(name).glob("*/result.json"))]
    assert [result["status"] for result in results] == ["failed", "succeeded", "succeeded"]
    assert "part 2" in demo.hpurun("logs", name, "--index", "2").stdout


def test_a_shell_has_the_jobs_storage(demo):
    name = demo.submit("--cards", "1", "--shell")
    demo.status_when(name, "running")
    shell = "touch was-here /scratch/too && df --output=size --block-size=1M /dev/shm | tail -1"
    assert int(demo.kubectl("exec", name, "--", "bash", "-c", shell)) > 64
    assert (demo.home / "was-here").exists()
