"""Stands in for `hpurun` while a tutorial is followed: the same command, with fewer cards and emulated ones."""

import os
import sys

from tenant import HPURUN, QUICK_TRAINING

PER_NODE = int(os.environ["CARDS_PER_NODE"])
FEWER = {"8": str(PER_NODE), "16": str(2 * PER_NODE)}


def scaled_down(words):
    if "--cards" in words:
        at = words.index("--cards") + 1
        words[at] = ",".join(FEWER.get(count, count) for count in words[at].split(","))
    if "--from-sbatch" in words:
        # A batch script has no place for --emulate-hpu.
        return [*words, "--cards=2", "--env=HPURUN_DEVICE=cpu"]
    if words[0] == "bench":
        return ["bench", "--emulate-hpu", "--repeats=1", *words[1:]]
    if "--" in words:
        at = words.index("--") + 1
        words.insert(at + 1, "--emulate-hpu")
        words += {"train": QUICK_TRAINING[1:], "validate": ["--modes=lazy", "--time=1h"]}.get(words[at], [])
    return words


os.execv(HPURUN, [HPURUN, *scaled_down(sys.argv[1:])])
