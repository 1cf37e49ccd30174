"""Keeps the probe's hooks out of compiled graphs, and its faults out of the script."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from . import channel
from .patching import after_import

_LIBRARIES = (os.path.dirname(__file__), os.path.dirname(os.__file__), "<")
_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame  # type: ignore[attr-defined]

is_on = True


class DeviceError(Exception):
    """Carries an error of the script's own work on the card, which the probe happened to wait for."""


def _is_from_the_script(error: Exception) -> bool:
    """A signal handler can raise an exception at any line of the probe."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(not (file.startswith(_LIBRARIES) or "-packages/" in file) for file in files)


def attempt(action: Callable[..., object], *args: Any, **options: Any) -> None:
    global is_on
    try:
        if is_on:
            action(*args, **options)
    except DeviceError as error:
        raise error.args[0] from None
    except Exception as error:
        if _is_from_the_script(error):
            raise
        is_on = False
        channel.send("fault", message=channel.text(f"{type(error).__name__}: {error}"))


def hook(action: Callable[..., object]) -> Callable[..., None]:
    """Make a hook that returns nothing, and that is empty while torch.compile traces it."""

    def guarded(*args: Any, **options: Any) -> None:
        if not torch.compiler.is_compiling():
            compiler = _set_eval_frame(None)
            try:
                attempt(action, *args, **options)
            finally:
                _set_eval_frame(compiler)

    return guarded


def never_compile(function: Any) -> None:
    """Python code that runs between compiled graphs would otherwise be compiled on its own."""
    module = "torch._dynamo.eval_frame"
    after_import(module, lambda: attempt(lambda: sys.modules[module].skip_code(function.__code__)))


never_compile(hook(print))
