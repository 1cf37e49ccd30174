"""Lets the supervisor see where the main thread is. faulthandler answers even while the interpreter is blocked."""

import faulthandler
import os

from . import settings

_started_in_process = 0


def _path() -> str:
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "stacks", str(os.getpid()))


def name_rank(rank: int) -> None:
    """A rank that mp.spawn starts has no variable that tells its number."""
    if settings.STACK_SIGNAL is not None:
        start()
        with open(_path() + ".rank", "w") as file:
            file.write(str(rank))


def start() -> None:
    """Once for each process. A forked one calls it again, to get a file of its own."""
    global _started_in_process
    if settings.STACK_SIGNAL is None or _started_in_process == os.getpid():
        return
    try:
        file = os.open(_path(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        # Then a hang in this process is reported without its line.
        return
    faulthandler.register(settings.STACK_SIGNAL, file, all_threads=False)
    _started_in_process = os.getpid()
