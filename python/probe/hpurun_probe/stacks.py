"""Lets the supervisor see where the main thread is. faulthandler answers even while the interpreter is blocked."""

import faulthandler
import os

from . import settings


def _path() -> str:
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "stacks", str(os.getpid()))


def name_rank(rank: int) -> None:
    """A rank that mp.spawn starts has no variable that tells its number."""
    if settings.STACK_SIGNAL is not None:
        start()
        with open(_path() + ".rank", "w") as file:
            file.write(str(rank))


def start() -> None:
    if settings.STACK_SIGNAL is None:
        return
    try:
        file = os.open(_path(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        # Then a hang in this process is reported without its line.
        return
    faulthandler.register(settings.STACK_SIGNAL, file, all_threads=False)
