"""Replacing a function with one that checks or changes its arguments first."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def change(owner: Any, name: str, edit: Callable[[dict[str, Any]], object]) -> None:
    """Let `edit` change the arguments of each call, which it gets by name."""
    stock = getattr(owner, name)
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def changed(*args: Any, **options: Any) -> Any:
        bound = signature.bind(*args, **options)
        edit(bound.arguments)
        return stock(*bound.args, **bound.kwargs)

    setattr(owner, name, changed)
