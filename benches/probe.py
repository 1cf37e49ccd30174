"""What the probe costs a script: bits, time per step, start-up and memory, each against `--no-probe`.

.venv/bin/python benches/probe.py
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from launch import HPURUN, seconds, spread

ROUNDS = 7
MODEL = """
import hashlib, resource, sys, time, torch
torch.set_num_threads(1)
torch.manual_seed(0)
def steps(width, layers, batches):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)), torch.nn.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield model
"""
# The step at the first decile, so that other work on the machine does not decide.
TIMED = """
data = torch.randn(64 * 300, 384)
batches = torch.utils.data.DataLoader(data, 64) if sys.argv[1] == "loader" else data.split(64)
ends = [(time.perf_counter(), model) for model in steps(384, 10, batches)]
times = sorted(later[0] - earlier[0] for earlier, later in zip(ends, ends[1:]))
bits = repr([weight.tolist() for weight in ends[-1][1].parameters()] + torch.get_rng_state().tolist())
print(times[len(times) // 10], hashlib.sha256(bits.encode()).hexdigest())
"""
MILLION_STEPS = """
for step, _ in enumerate(steps(1, 1, (torch.ones(1, 1) for _ in range(1_000_000))), 1):
    if step in (10_000, 1_000_000):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter())
"""
# Importing torch takes seconds, and varies by more than the probe costs. So it comes first here, under `python -S`.
LOAD_AFTER_TORCH = f"""
import sys, time
sys.path.append({sysconfig.get_path("purelib")!r})
import torch
started = time.perf_counter()
import sitecustomize
print(time.perf_counter() - started)
"""


def printed(folder: Path, *arguments: str) -> list[str]:
    command = [HPURUN, "run", *arguments]
    return subprocess.run(command, cwd=folder, check=True, text=True, capture_output=True).stdout.split()


def main() -> None:
    # Whether malloc hands a step's memory back to the kernel is luck, and is worth more than the probe costs.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 30), MALLOC_MMAP_THRESHOLD_=str(1 << 25))
    with tempfile.TemporaryDirectory() as name:
        folder, sides = Path(name), [["--no-probe"], []]
        for file, text in {"timed.py": MODEL + TIMED, "million.py": MODEL + MILLION_STEPS, "empty.py": ""}.items():
            (folder / file).write_text(text)

        for source in ("loader", "tensors"):
            rounds = [[printed(folder, *flags, "timed.py", source) for flags in sides] for _ in range(ROUNDS)]
            print(f"from {source}, same bits:", len({run[1] for runs in rounds for run in runs}) == 1)
            print("  a step without the probe:", spread([1000 * float(plain[0]) for plain, _ in rounds], " ms"))
            print("  with it:", spread([float(probed[0]) / float(plain[0]) for plain, probed in rounds], " times"))

        starts = [[seconds([HPURUN, "run", *flags, "empty.py"], folder) for flags in sides] for _ in range(30)]
        print("added to an empty script:", spread([1000 * (probed - plain) for plain, probed in starts], " ms"))
        loads = [printed(folder, sys.executable, "-S", "-c", LOAD_AFTER_TORCH)[0] for _ in range(ROUNDS)]
        print("loading all of it, after torch:", spread([1000 * float(load) for load in loads], " ms"))

        for label, flags in zip(("without", "with"), sides, strict=True):
            early_kib, began, late_kib, ended = map(float, printed(folder, *flags, "million.py"))
            growth, step = late_kib - early_kib, (ended - began) / 0.99
            print(f"a million empty steps {label} the probe: memory grew {growth:.0f} KiB; {step:.0f} µs a step")


if __name__ == "__main__":
    main()
