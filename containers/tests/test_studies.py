"""Commands that start several runs from an MPIJob's launcher. The tutorials add `bench --submit` and `validate`."""

import json


def test_the_shipped_study_measures_every_size_in_one_allocation(demo, operator):
    job = demo.shipped("bench-16-cards", "--emulate-hpu", "--repeats=1", "--max-training-step=7")
    launcher = job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"][0]
    smaller = {"1,8,16": "1,4", "wide-resnet": "cnn", "fashion-mnist": "sample"}
    launcher["args"] = [smaller.get(word, word) for word in launcher["args"]]
    demo.create(job)
    demo.status_when("bench-16-cards", "succeeded")

    folder = demo.run_folder("bench-16-cards")
    points = json.loads((folder / "study.json").read_text())["points"]
    results = [json.loads((folder / point["samples"][0]["run"] / "result.json").read_text()) for point in points]
    assert [len({rank["node"] for rank in result["ranks"]}) for result in results] == [1, 2]
    assert all("emulated" in point["labels"] and point["efficiency"] > 0 for point in points)


def test_a_comparison_runs_on_a_worker_though_the_launcher_has_no_card(demo, operator):
    demo.submit(
        "--cards", "4", "--name", "m", "--", "compare", "--devices=cpu,hpu", "--dataset=sample", "--max-training-step=1"
    )
    # Nor has the worker, which only a run that gets there can learn.
    demo.status_when("m", "failed")
    assert "m-worker-0 has no Gaudi card" in demo.logs("m")
