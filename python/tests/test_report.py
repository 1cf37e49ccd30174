"""`hpurun report` of a real run. Damaged folders and awkward names are in crates/report/tests."""

import csv
import json
import re

import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer


def test_every_output_of_a_real_run(hpurun, tmp_path):
    training = ("--dataset", "sample", "--batch-size", 2, "--max-training-step", 130, "--device", "cpu")
    env = {"OMP_NUM_THREADS": "1", "HPURUN_TIME_LIMIT": "7200s"}
    result = json.loads(hpurun("train", *training, "--out", "runs/first", "--json", env=env).stdout)
    logged = [json.loads(line) for line in (tmp_path / "runs/first/metrics.jsonl").read_text().splitlines()]
    accuracy = result["test_correct"] / result["test_examples"]

    text = hpurun("report", "runs", "--html", "page.html", "--tensorboard", "events").stdout
    assert f"{accuracy:.2%}" in text and "Next time: hpurun submit --cards 0 --cpus" in text
    assert result["time_limit_seconds"] == 7200 and " of 2h 00m" in text
    (row,) = csv.DictReader(hpurun("report", "runs", "--csv").stdout.splitlines())
    assert (row["labels"], float(row["accuracy"])) == ("cpu", accuracy)
    assert json.loads(hpurun("report", "runs/first", "--json").stdout)["reports"][0]["result"] == result
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 3 and not re.search(r"<script|src=|href=|url\(", page)

    board = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "events")).Reload()
    losses = {event.step: event.value for event in board.Scalars("first (cpu)", "train/loss")}
    assert losses == pytest.approx({line["step"]: line["loss"] for line in logged if line["event"] == "step"})
    assert [event.value for event in board.Scalars("first (cpu)", "test/accuracy")] == pytest.approx([accuracy])

    hpurun("report", "runs", "--html", "runs/first/result.json", code=2)
