"""Running the probe's code around an import or a function, unseen by the script."""

from __future__ import annotations

import sys

# Importing `typing` would take longer than all else at start-up.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_waiting: dict[str, list[Callable[[], object]]] = {}


def around(
    owner: Any, name: str, before: Callable[..., object] | None = None, after: Callable[..., object] | None = None
) -> Any:
    """Give `before` the arguments of each call. Give `after` the result, and then the arguments."""
    # This is slow to import too, and PyTorch imports it anyway.
    import functools

    stock = getattr(owner, name)

    @functools.wraps(stock)
    def probed(*args: Any, **options: Any) -> Any:
        try:
            if before is not None:
                before(*args, **options)
            result = stock(*args, **options)
            if after is not None:
                after(result, *args, **options)
            return result
        except BaseException as error:
            # From Python 3.11 on, this takes the wrapper out of the traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    setattr(owner, name, probed)
    return probed


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        _waiting.setdefault(name, []).append(action)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        spec = next(filter(None, (it.find_spec(name, *where) for it in others if hasattr(it, "find_spec"))), None)
        loader = spec and spec.loader

        def on_loaded(_result: None, module: Any) -> None:
            if module.__name__ == name:
                vars(loader).pop("exec_module", None)
                for action in _waiting.pop(name, ()):
                    action()

        if hasattr(loader, "exec_module"):
            around(loader, "exec_module", after=on_loaded)
        return spec


sys.meta_path.insert(0, _Finder)
