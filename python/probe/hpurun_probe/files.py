"""Keeps a file before the script replaces or removes it.

In a study, hpurun puts the kept files back after each run. In a retry, they stay in the run folder. Python's audit
events show all that Python code does to files; torch and safetensors write from native code, and are wrapped.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import stat
import sys
import threading
import time
from typing import Any

from . import channel, settings
from .patching import after_import, around

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
# Lists what a study's run has newly saved, which the next run must not resume from.
NEW_CHECKPOINTS_FILE = ".new-checkpoints"
CLOCK_SKEW_SECONDS = 60

_NOT_THE_USERS = re.compile(r"^/(proc|sys)/|^/dev/(?!shm/.+/)|/(\.cache|__pycache__|torchinductor_[^/]*|\.triton)/")
_SCRATCH = os.environ.get("HPURUN_EMULATOR_STATE", "\0")
# In a cluster job, the caches of Hugging Face and torch are there, and not under ~/.cache.
_CACHE = os.path.realpath(os.environ.get("HPURUN_CACHE") or "/.cache")
_DOWNLOADS = (f"{_CACHE}/huggingface/", f"{_CACHE}/torch/")
_created: set[str] = set()
_checkpoints: set[str] = set()
# In a retry: the earlier attempts' files that this process has read, without the digits that count their steps.
_loaded: set[str] = set()
_busy = threading.local()
# Under `hpurun fit`: set once any new file may hold made-up values, so that none is left to pose as a result.
_has_made_up_values = threading.Event()


def _resolve(path: Any, folder: int = -1, *, follow: bool) -> str:
    full = os.path.join(os.readlink(f"/proc/self/fd/{folder}") if folder >= 0 else "", os.fsdecode(path))
    parent, name = os.path.split(full.rstrip("/"))
    return os.path.realpath(full) if follow else os.path.join(os.path.realpath(parent), name)


def _is_ignored(path: str) -> bool:
    own = (settings.STUDY_FOLDER or settings.KEEP_FOLDER) + "/"
    return bool(_NOT_THE_USERS.search(path)) or path.startswith((own, *_DOWNLOADS))


def _changed_at(path: str, *, follow: bool = False) -> float | None:
    """None unless it is a file from before this run. An empty one holds nothing, and may be a lock."""
    try:
        facts = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    is_new = path in _created or settings.START <= facts.st_mtime <= time.time() + CLOCK_SKEW_SECONDS
    is_file = stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode)
    return facts.st_mtime if is_file and facts.st_size and not is_new and not _is_ignored(path) else None


def _series(path: str) -> str:
    return re.sub(r"\d+", "", path)


def _keep(path: str, *, in_place: bool = False, needs_content: bool = False, is_checkpoint: bool = False) -> None:
    """A hard link costs nothing. A write in place then goes to a new file of the same name."""
    if _changed_at(path) is None or _series(path) in _loaded:
        return
    kept = settings.KEEP_FOLDER + path
    os.makedirs(settings.KEEP_FOLDER, 0o700, exist_ok=True)
    with open(settings.KEEP_FOLDER + ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.lexists(kept):
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            _link_or_copy(path, kept)
            if not settings.STUDY_FOLDER:
                # A script may well open its log before it loads its checkpoint.
                has_resumed = any(
                    it.endswith((*CHECKPOINT_SUFFIXES, os.path.splitext(path)[1] or "/")) for it in _loaded
                )
                starts_over = not has_resumed and (is_checkpoint or path.endswith(CHECKPOINT_SUFFIXES))
                channel.send("kept", file=channel.text(path), copy=channel.text(kept), starts_over=starts_over)
        if in_place and os.path.samefile(path, kept):
            new = f"{path}.hpurun-{os.getpid()}"
            os.close(os.open(new, os.O_CREAT | os.O_WRONLY, 0o600))
            if needs_content:
                shutil.copyfile(path, new)
            shutil.copystat(path, new)
            os.replace(new, path)


def _link_or_copy(path: str, kept: str) -> None:
    if os.access(os.path.dirname(path), os.W_OK):
        try:
            return os.link(path, kept, follow_symlinks=False)
        except OSError:
            pass  # It is on another file system.
    # If this fails, so does the script's write.
    partial = settings.KEEP_FOLDER + ".partial"
    shutil.copy2(path, partial, follow_symlinks=False)
    os.replace(partial, kept)


def _note_checkpoint(path: str) -> None:
    folder = os.path.dirname(path)
    path = folder if folder in _created else path
    if settings.STUDY_FOLDER and path not in _checkpoints and not _is_ignored(path + "/"):
        _checkpoints.add(path)
        with open(os.path.join(settings.RUN_FOLDER, NEW_CHECKPOINTS_FILE), "ab", buffering=0) as listing:
            listing.write(os.fsencode(path) + b"\0")


def _note_new(path: str, *, is_checkpoint: bool) -> None:
    # A file that the script has removed, and that is put back later, is not new.
    if not os.path.lexists(path) and not os.path.lexists(settings.KEEP_FOLDER + path):
        _created.add(path)
    is_made_up = _has_made_up_values.is_set() and not path.startswith(_SCRATCH)
    if path in _created and (is_checkpoint or is_made_up or path.endswith(CHECKPOINT_SUFFIXES)):
        _note_checkpoint(path)


def _on_open(file: Any, _mode: object, flags: int, *, is_checkpoint: bool = False) -> None:
    reads = flags & os.O_ACCMODE == os.O_RDONLY
    if not isinstance(file, (str, bytes, os.PathLike)) or (reads and settings.STUDY_FOLDER):
        return
    if reads:
        path = os.path.abspath(os.fsdecode(file))
        if (_changed_at(path, follow=True) or 0) >= settings.FIRST_START:
            _loaded.add(_series(os.path.realpath(path)))
        return
    path = _resolve(file, follow=True)
    _note_new(path, is_checkpoint=is_checkpoint)
    # Adding to a log loses nothing, but a study's lines do not belong in one that the user had before.
    is_harmless = flags & os.O_APPEND and (
        not settings.STUDY_FOLDER or (_changed_at(path) or 0) >= settings.FIRST_START
    )
    if not is_harmless:
        _keep(path, in_place=True, needs_content=not flags & os.O_TRUNC, is_checkpoint=is_checkpoint)


def _on_rename(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    source, target = _resolve(source, source_folder, follow=False), _resolve(target, target_folder, follow=False)
    _keep(target)
    if settings.STUDY_FOLDER:
        inside = [os.path.join(folder, name) for folder, _, names in os.walk(source) for name in names]
        for path in (source, *inside):
            _keep(path)
        was_the_users = os.path.lexists(settings.KEEP_FOLDER + source)
        _note_new(target, is_checkpoint=was_the_users or source in _checkpoints)
        if was_the_users:
            _created.discard(target)


def _on_mkdir(path: Any, _mode: int, folder: int) -> None:
    _note_new(_resolve(path, folder, follow=False), is_checkpoint=False)


_EVENTS: dict[str, Any] = {
    "open": _on_open,
    "os.mkdir": _on_mkdir,
    "os.remove": lambda path, folder: _keep(_resolve(path, folder, follow=False)),
    "os.rename": _on_rename,
    "os.truncate": lambda path, _length: _on_open(path, None, os.O_WRONLY),
    "hpurun.made_up_values": _has_made_up_values.set,
    "hpurun.save": lambda path: _on_open(path, None, os.O_WRONLY | os.O_TRUNC, is_checkpoint=True),
}


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and not getattr(_busy, "is_set", False):
        _busy.is_set = True
        try:
            _EVENTS[event](*args)
        finally:
            _busy.is_set = False


def _wrap(module: str, function: str, before: Any) -> None:
    after_import(
        module, lambda: hasattr(sys.modules[module], function) and around(sys.modules[module], function, before)
    )


def start() -> None:
    sys.addaudithook(_on_event)
    _wrap("torch.serialization", "_open_zipfile_writer", lambda file, *_: _on_event("hpurun.save", (file,)))
    _wrap("safetensors", "serialize_file", lambda _tensors, filename, *_, **__: _on_event("hpurun.save", (filename,)))
    _wrap("safetensors.torch", "load_file", lambda filename, *_, **__: _on_event("open", (filename, None, os.O_RDONLY)))
