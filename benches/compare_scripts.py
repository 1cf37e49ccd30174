"""How much of its tolerances `compare` uses for right runs of a script, and whether it finds faults.

.venv/bin/python benches/compare_scripts.py [MODEL...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HPURUN = str(Path(sys.executable).with_name("hpurun"))
SCRIPT = str(Path(__file__).with_name("compared_models.py").resolve())
FAULTS = ("flipped", "dropped", "doubled")
# Each is compared with a plain run on the CPU.
SIDES = ["cpu other-kernels", "hpu", "hpu bf16", *(f"cpu {fault}{it}" for it in ("", " bf16") for fault in FAULTS)]


def compare(folder: Path, *flags: str) -> Any:
    return json.loads(subprocess.run([HPURUN, "compare", "--json", *flags], cwd=folder, capture_output=True).stdout)


def record(folder: Path, model: str, side: str) -> str:
    device, *variants = side.split()
    emulation = ["--emulate-hpu"] if device == "hpu" else []
    compare(folder, f"--devices={device},cuda", *emulation, f"--out={side}", SCRIPT, model, device, *variants)
    return f"--recorded={side}/{device}.json"


def share_of_tolerance(step: Any) -> float:
    pairs = [(step["loss"], step["tolerances"]["loss"]), step["step_size"]]
    for layer in step["layers"]:
        pairs += zip((layer["gradient"], layer["weights"]), layer["tolerances"], strict=True)
    return float(max(found / allowed for found, allowed in pairs))


def main() -> None:
    for model in sys.argv[1:] or ["resnet18", "transformer", "lstm"]:
        with tempfile.TemporaryDirectory() as name:
            plain = record(Path(name), model, "cpu")
            for side in SIDES:
                result = compare(Path(name), f"--devices=cpu,{side[:3]}", plain, record(Path(name), model, side))
                share = max(map(share_of_tolerance, result["steps"]), default=0)
                print(f"{model}, {side}: {result['verdict']}, {share:.2f} of a tolerance, {result['parting'] or ''}")


if __name__ == "__main__":
    main()
