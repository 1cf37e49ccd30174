"""Every command that the tutorials type on Voyager's login node, scaled down."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import pytest
from huggingface_hub import snapshot_download


def stand_in_for_the_internet(demo):
    """The node has no route out, so pip finds the real packages in a folder, and the model is already in the cache."""
    wheels, cache = demo.ceph / "wheels", demo.ceph / "cache"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--python-version=3.10", "--only-binary=:all:"]
    # Their dependencies would include torch, with NVIDIA's libraries.
    subprocess.run([*download, "--dest", wheels, "--no-deps", "accelerate==1.7.0", "peft==0.15.2"], check=True)
    subprocess.run([*download, "--dest", wheels, "transformers==4.51.3", "psutil"], check=True)
    model = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    shutil.copytree(model.parents[1], cache / "hub" / model.parents[1].name, symlinks=True)
    variables = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": wheels, "HF_HUB_OFFLINE": 1, "HF_HOME": cache}
    demo.configure("\n".join(f'defaults.env.{name} = "{value}"' for name, value in variables.items()), cards=1)


@pytest.mark.parametrize("page", manual.pages_typed_at("voyager"), ids=lambda page: page.stem)
def test_a_reader_gets_what_the_page_shows(demo, operator, page, tmp_path):
    for part in ("python/tutorials", "crates/data/sample"):
        shutil.copytree(manual.ROOT / part, demo.home / "hpurun" / part)
    (demo.home / "tutorials").mkdir()
    if page == manual.LORA:
        stand_in_for_the_internet(demo)
    hpurun = tmp_path / "hpurun"
    hpurun.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("scaled_down.py")}" "$@"\n')
    hpurun.chmod(0o755)
    env = {"HOME": str(demo.home), "HPURUN_SITE": str(demo.profile), "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    # Two ranks with a language model would not fit in one of this node's workers.
    env["CARDS_PER_NODE"] = "1" if page == manual.LORA else "2"

    def on_this_cluster(command):
        return command.replace("$USER-restricted", demo.namespace).replace("/voyager/ceph/users/$USER", str(demo.ceph))

    manual.follow(manual.session(page, "voyager"), demo.home / "tutorials", os.environ | env, on_this_cluster)
