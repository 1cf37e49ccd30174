"""Watches a training script from inside its process, and reports to the rank's supervisor.

This runs at the start of every Python, so it imports almost nothing until the script itself imports torch.
"""

from . import settings, stacks
from .patching import after_import


def _start(module: str) -> None:
    __import__(f"{__name__}.{module}", fromlist=["start"]).start()


stacks.start()
if settings.KEEP_FOLDER:
    _start("files")
if settings.TRACE_SEED is not None:
    _start("seeding")
if settings.MEASURE:
    after_import("torch", lambda: _start("hooks"))
