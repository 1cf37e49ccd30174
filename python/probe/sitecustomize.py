"""Starts the probe in each Python that a rank runs, and then the sitecustomize that this file hides."""

import os
import sys

_folder = os.path.dirname(__file__)
_own = sys.modules.pop(__name__)
try:
    # A shell script may also run a Python that is too old for PyTorch.
    if sys.version_info >= (3, 9):  # noqa: UP036
        __import__("hpurun_probe")
finally:
    sys.path[:] = [entry for entry in sys.path if entry != _folder]

try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _own
