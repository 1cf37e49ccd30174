"""For `hpurun compare`: one seed for all generators, unless the script sets its own."""

import importlib
import random
import sys

from . import settings
from .patching import after_import


def start() -> None:
    seed = settings.TRACE_SEED or 0
    random.seed(seed)
    after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed % 2**32))
    after_import("torch", lambda: importlib.import_module(f"{__package__}.same_draws").start(seed))
