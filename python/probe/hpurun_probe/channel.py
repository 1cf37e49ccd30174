"""The connection to the supervisor: one JSON object a line."""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import sys
from types import FrameType

from . import settings

_connection: _socket.socket | None = None


def send(event: str, **fields: object) -> None:
    """A process that has lost its supervisor goes on without it."""
    global _connection
    line = json.dumps({"event": event, **fields}, allow_nan=False).encode() + b"\n"
    with contextlib.suppress(OSError):
        if _connection is None:
            _connection = _socket.socket(_socket.AF_UNIX)
            _connection.settimeout(None)
            _connection.connect("\0" + settings.SOCKET)
        _connection.sendall(line, _socket.MSG_NOSIGNAL)


def ask(event: str, **fields: object) -> str:
    """Wait for the answer, which is empty if there is no supervisor."""
    send(event, **fields)
    try:
        return _connection.recv(64).decode() if _connection else ""
    except OSError:
        return ""


def stack() -> list[dict[str, object]]:
    """The callers, from the innermost."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.append({"file": text(frame.f_code.co_filename), "line": frame.f_lineno or 0})
        frame = frame.f_back
    return frames


def text(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _forget() -> None:
    global _connection
    _connection = None


os.register_at_fork(after_in_child=_forget)
