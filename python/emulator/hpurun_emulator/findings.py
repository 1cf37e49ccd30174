"""Places findings in the user's script, and writes each down at once: a process may end without notice."""

import functools
import json
import os
import site
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple, NoReturn

from . import settings

# One cause can show on many lines. Errors are not limited.
MAX_LINES_PER_RULE = 10

_START = Path.cwd()
_EMULATOR = str(Path(__file__).parents[1])
_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Place(NamedTuple):
    file: str
    line: int


_written: set[tuple[str, Place | None]] = set()
_lines = Counter[str]()


@functools.cache
def _owner(file: str, package: str) -> Literal["user", "library", "framework"]:
    if package in ("torch", "hpurun_probe") or file.startswith((_EMULATOR + os.sep, "<frozen", "<eval_with_key")):
        return "framework"
    if file.startswith((*_PACKAGES, "<")):
        return "library"
    return "framework" if file.startswith(_STANDARD_LIBRARY + os.sep) else "user"


@functools.cache
def _as_named(file: str) -> str:
    if file.startswith("<"):
        return file
    path = Path(os.path.normpath(_START / file))
    if sys.argv and os.path.normpath(_START / sys.argv[0]) == str(path):
        return sys.argv[0]
    return str(path.relative_to(_START) if path.is_relative_to(_START) else path)


def here() -> Place | None:
    """Return the innermost line of the user's own code, or failing that of an installed library."""
    in_library = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        owner = _owner(file, str(frame.f_globals.get("__name__")).partition(".")[0])
        if owner == "user":
            return Place(_as_named(file), frame.f_lineno)
        if owner == "library" and in_library is None:
            in_library = Place(file, frame.f_lineno)
        frame = frame.f_back
    return in_library


def report(rule: str, severity: Literal["error", "warning", "note"], message: str, fix: str) -> None:
    """Record a finding at the line that the script is now on."""
    place = here()
    if (rule, place) in _written or (severity != "error" and _lines[rule] >= MAX_LINES_PER_RULE):
        return
    _written.add((rule, place))
    _lines[rule] += 1
    finding = {"rule": rule, "severity": severity, "message": message, "fix": fix, **(place._asdict() if place else {})}
    settings.STATE.mkdir(parents=True, exist_ok=True)
    # One appending write, so that processes never mix their lines.
    with (settings.STATE / "findings.jsonl").open("ab", buffering=0) as log:
        log.write(json.dumps(finding, ensure_ascii=False).encode(errors="replace") + b"\n")


def refuse(rule: str, message: str, fix: str, error: type[Exception] = RuntimeError) -> NoReturn:
    """Fail as a Gaudi would, and record why."""
    report(rule, "error", message, fix)
    raise error(f"{message}\n  fix: {fix}")
