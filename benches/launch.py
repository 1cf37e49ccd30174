"""What hpurun itself costs: `--help`, starting two ranks against torchrun, and memory while a script prints 1 GB.

.venv/bin/python benches/launch.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HPURUN = str(Path(sys.executable).with_name("hpurun"))
TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
ROUNDS = 21
PRINT_A_GIGABYTE = "import sys\nfor _ in range(10_000):\n    sys.stdout.write(('x' * 99 + '\\n') * 1000)\n"


def seconds(command: list[str], folder: Path) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started


def spread(values: list[float], unit: str) -> str:
    return f"{statistics.median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("--help:", spread([1000 * seconds([HPURUN, "--help"], folder) for _ in range(50)], " ms"))

        (folder / "empty.py").touch()
        commands = (
            [HPURUN, "run", "-n", "2", "empty.py"],
            [TORCHRUN, "--standalone", "--nproc-per-node=2", "empty.py"],
        )
        # The first round only warms the file cache.
        rounds = [[seconds(command, folder) for command in commands] for _ in range(1 + ROUNDS)][1:]
        print("two empty ranks, hpurun:", spread([ours for ours, _ in rounds], " s"))
        print("two empty ranks, torchrun:", spread([theirs for _, theirs in rounds], " s"))
        print("torchrun over hpurun:", spread([theirs / ours for ours, theirs in rounds], " times"))

        (folder / "loud.py").write_text(PRINT_A_GIGABYTE)
        taken = seconds([HPURUN, "run", "-n", "2", "--out=loud", "loud.py"], folder)
        ranks = json.loads((folder / "loud/result.json").read_text())["ranks"]
        peak = max(rank["supervisor_peak_memory_bytes"] for rank in ranks) / 1e6
        print(f"two ranks printing 1 GB each: {taken:.1f} s, and at most {peak:.1f} MB a supervisor")


if __name__ == "__main__":
    main()
