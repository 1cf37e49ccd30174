"""`hpurun train` against the plain script, in turn, on this machine's CPU or GPU: speed, memory and start-up.

    .venv/bin/python benches/training.py FOLDER_WITH_MNIST

The machine's speed drifts, so each ratio is taken within a round, and the rounds give its spread.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PLAIN = Path(__file__).with_name("plain_mnist.py")


@dataclass
class Sample:
    images_per_second: float
    accuracy: float
    peak_mib: float
    first_step_seconds: float


def unpack(source: Path, root: Path) -> None:
    """torchvision wants its own folders, and the files unpacked."""
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for packed in source.glob("*-ubyte.gz"):
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))


def plain(data: Path, steps: int, device: str) -> Sample:
    started = time.time()
    flags = [f"--data={data}", f"--steps={steps}", f"--device={device}"]
    with subprocess.Popen([sys.executable, PLAIN, *flags], stdout=subprocess.PIPE) as run:
        assert run.stdout
        result = json.load(run.stdout)
        peak_kib = os.wait4(run.pid, 0)[2].ru_maxrss
    accuracy = result["test_correct"] / result["test_examples"]
    return Sample(result["images_per_second"], accuracy, peak_kib / 1024, result["first_step_at"] - started)


def hpurun(program: Path, data: Path, steps: int, flags: list[str]) -> Sample:
    """Its memory is the sum of the peaks of the head, the supervisors and the engines."""
    with tempfile.TemporaryDirectory() as out:
        command = [str(program), "train", f"--data-path={data}", f"--max-training-step={steps}", *flags]
        started, first_step, head_kib = time.time(), 0.0, 0
        with subprocess.Popen(
            [*command, f"--out={out}", "--log-format=json"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as run:
            assert run.stderr
            for line in run.stderr:
                if not first_step and json.loads(line).get("event") == "step":
                    first_step = time.time() - started
                    head_kib = int(Path(f"/proc/{run.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        result = json.loads(Path(out, "result.json").read_text())
    ranks = sum(rank["peak_memory_bytes"] + rank["supervisor_peak_memory_bytes"] for rank in result["ranks"])
    accuracy = result["test_correct"] / result["test_examples"]
    return Sample(result["images_per_second"], accuracy, ranks / 2**20 + head_kib / 1024, first_step)


def ratio(samples: list[Sample], baseline: list[Sample], field: str) -> str:
    ratios = [getattr(ours, field) / getattr(theirs, field) for ours, theirs in zip(samples, baseline, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist", type=Path, help="a folder with MNIST's four .gz files")
    parser.add_argument("--steps", type=int, default=150, help="0 is a whole epoch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", default=["torch"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--hpurun", type=Path, default=Path(sys.executable).with_name("hpurun"))
    args = parser.parse_args()

    settings = {"fp32": [], "bf16": ["--autocast"]}
    if args.device == "cuda":
        settings["bf16, graphs"] = ["--autocast", "--graphs"]
    variants = {
        f"{engine}, {setting}": [f"--engine={engine}", f"--device={args.device}", *flags]
        for engine in args.engines
        for setting, flags in settings.items()
    }
    samples: dict[str, list[Sample]] = {name: [] for name in ("plain script", *variants)}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        unpack(args.mnist, data)
        for _ in range(args.rounds):
            for name, taken in samples.items():
                if name in variants:
                    taken.append(hpurun(args.hpurun, data, args.steps, variants[name]))
                else:
                    taken.append(plain(data, args.steps, args.device))
                print(name, taken[-1], file=sys.stderr)

    print("| Training | Images/s | Speed | Peak memory | Time to first step | Accuracy |\n|---|---|---|---|---|---|")
    for name, taken in samples.items():
        fields = ("images_per_second", "peak_mib", "first_step_seconds")
        ratios = " | ".join(ratio(taken, samples["plain script"], field) for field in fields)
        speed = statistics.median(sample.images_per_second for sample in taken)
        print(f"| {name} | {speed:.0f} | {ratios} | {taken[0].accuracy:.2%} |")


if __name__ == "__main__":
    main()
