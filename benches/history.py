"""Times `hpurun history` on 10,000 run folders, beside a Python loop that only reads and parses their records.

Usage: python benches/history.py [HPURUN]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

FOLDERS = 10_000
REPEATS = 5


def measure(hpurun: str, record: str) -> None:
    with tempfile.TemporaryDirectory() as top:
        sample, runs = Path(top, "sample"), Path(top, "runs")
        variables = {"HPURUN_JOB_DIR": str(sample), "HPURUN_OUT": str(sample), "HPURUN_JOB_CARDS": "8"}
        subprocess.run([hpurun, "run", "-q", "-n", "8", "true"], env=os.environ | variables, cwd=top, check=True)
        for number in range(FOLDERS):
            folder = runs / f"job-{number}-{uuid.uuid4()}"
            folder.mkdir(parents=True)
            (folder / record).write_bytes((sample / record).read_bytes())
        ours, ratios = [], []
        for _ in range(REPEATS):
            start = time.perf_counter()
            listed = subprocess.run([hpurun, "history", runs], capture_output=True, check=True).stdout
            middle = time.perf_counter()
            parsed = [json.loads((folder / record).read_bytes()) for folder in runs.iterdir()]
            ours.append(middle - start)
            ratios.append(ours[-1] / (time.perf_counter() - middle))
            assert listed.splitlines()[-1].startswith(b"%d runs" % len(parsed))
    spread = f"{min(ours):.2f} to {max(ours):.2f}"
    print(
        f"{record}: median {statistics.median(ours):.2f} s ({spread}), {statistics.median(ratios):.2f} times the loop"
    )


if __name__ == "__main__":
    program = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(sys.executable).with_name("hpurun")
    for name in ("job.json", "result.json"):
        measure(str(program.resolve()), name)
