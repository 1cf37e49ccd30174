"""Every command that the tutorials type on Voyager's login node, scaled down."""

import os
import shutil
import sys
from pathlib import Path

import manual
import pytest


@pytest.mark.parametrize("page", manual.pages_typed_at("voyager"), ids=lambda page: page.stem)
def test_a_reader_gets_what_the_page_shows(demo, operator, page, tmp_path):
    for part in ("python/tutorials", "crates/data/sample"):
        shutil.copytree(manual.ROOT / part, demo.home / "hpurun" / part)
    (demo.home / "tutorials").mkdir()
    hpurun = tmp_path / "hpurun"
    hpurun.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("scaled_down.py")}" "$@"\n')
    hpurun.chmod(0o755)
    env = {"HOME": str(demo.home), "HPURUN_SITE": str(demo.profile), "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def on_this_cluster(command):
        return command.replace("$USER-restricted", demo.namespace).replace("/voyager/ceph/users/$USER", str(demo.ceph))

    manual.follow(manual.session(page, "voyager"), demo.home / "tutorials", os.environ | env, on_this_cluster)
