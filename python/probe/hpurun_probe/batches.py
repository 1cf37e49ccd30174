"""How many examples a batch holds. Where that cannot be known, the answer is None."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

MAX_NESTING = 4

# For each loader's iterator: its pass over the sampler, and the sizes of the batches that are on their way.
_drawn: weakref.WeakKeyDictionary[object, tuple[object, deque[int]]] = weakref.WeakKeyDictionary()
_takes_batch_first: weakref.WeakKeyDictionary[torch.nn.Module, bool] = weakref.WeakKeyDictionary()


def tensors_in(value: object, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)) and depth < MAX_NESTING:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part, depth + 1)


def on_indices(indices: Any, iterator: Any) -> None:
    """The sampler's indices give a batch's size whatever `collate_fn` makes of it."""
    if iterator._auto_collation and hasattr(indices, "__len__"):
        if iterator not in _drawn or _drawn[iterator][0] is not iterator._sampler_iter:
            _drawn[iterator] = iterator._sampler_iter, deque()
        _drawn[iterator][1].append(len(indices))


def size_of_batch(batch: object, iterator: Any) -> int | None:
    sizes = _drawn[iterator][1] if iterator in _drawn else None
    drawn = sizes.popleft() if sizes else None
    if drawn is not None and not isinstance(iterator._dataset, IterableDataset):
        return drawn
    shapes = [tensor.shape for tensor in tensors_in(batch) if tensor.dim() > 0 and not tensor.is_nested]
    # The last batch of a stream may be short, and a data set that makes its own batches may put the sequence first.
    if drawn is not None and (not shapes or drawn in shapes[0][:2]):
        return drawn
    leading = {shape[0] for shape in shapes}
    return leading.pop() if drawn is not None and len(leading) == 1 else None


def has_sequence_first(module: torch.nn.Module) -> bool:
    return getattr(module, "__dict__", {}).get("batch_first") is False


def size_of_input(model: torch.nn.Module, first: torch.Tensor | None) -> int | None:
    """The size of a model's first input, if no layer of it puts the sequence first."""
    if model not in _takes_batch_first:
        _takes_batch_first[model] = not any(map(has_sequence_first, model.modules()))
    return first.size(0) if first is not None and first.dim() > 1 and _takes_batch_first[model] else None
