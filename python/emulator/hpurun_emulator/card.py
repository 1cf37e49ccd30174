"""Gives each process one module, and each module one process."""

import fcntl
import os
import threading

from . import settings
from .findings import refuse, report

_lock = threading.Lock()
_holder: int | None = None


def visible_modules() -> list[int]:
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    if listed is None:
        return list(range(settings.CARDS))
    try:
        return [module for module in map(int, listed.split(",")) if module in range(settings.CARDS)]
    except ValueError:
        refuse(
            "visible-modules",
            f"HABANA_VISIBLE_MODULES is {listed!r}, which is not a list of module IDs",
            "set it to comma-separated numbers, such as 0,1, or unset it",
            ValueError,
        )


def is_held() -> bool:
    return _holder == os.getpid()


def _take(module: int) -> bool:
    settings.STATE.mkdir(parents=True, exist_ok=True)
    # Left open on success. A POSIX lock ends with its process, and no forked child inherits it.
    descriptor = os.open(settings.STATE / f"module-{module}.lock", os.O_CREAT | os.O_WRONLY)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return False
    return True


def acquire() -> None:
    """Take a card, as the bridge does at first use."""
    global _holder
    if is_held():
        return
    if _holder is not None:
        refuse(
            "forked-child",
            "a forked child process used its parent's HPU",
            "keep datasets and collate functions on the CPU, and start processes that need a card with spawn",
        )
    if settings.lazy_requested() != settings.is_lazy():
        report(
            "mode-set-too-late",
            "warning",
            "the script changed PT_HPU_LAZY_MODE after the bridge had read it, so the mode did not change",
            "choose the mode with --mode, and remove the assignment",
        )
    with _lock:
        if _holder is None:
            _take_any()
            _holder = os.getpid()


def _take_any() -> None:
    visible = visible_modules()
    wanted = os.environ.get("HLS_MODULE_ID")
    candidates = [module for module in visible if wanted in (None, str(module))]
    if "HABANA_VISIBLE_MODULES" not in os.environ and len(visible) >= int(os.environ.get("WORLD_SIZE", "1")):
        candidates += visible
    if any(_take(module) for module in candidates):
        return
    if not candidates:
        why = f"No devices found: {f'module {wanted} is not' if wanted else 'no visible module is'} on this node"
    elif len(set(candidates)) == 1:
        why = f"Another process has module {candidates[0]}"
    else:
        why = "Other processes have all the modules"
    refuse(
        "acquire-failed",
        f"Device acquire failed. {why} (cards: {settings.CARDS})",
        "only one process can use a card: request as many cards as processes, and give each its own HLS_MODULE_ID",
    )
