"""What happens in one step, and the totals of the steps that show the training's steady speed."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from .guard import DeviceError

WARM_UP_STEPS = 5
# These bound the memory, in a script that never steps or whose steps all differ.
MAX_PASSES = 4096
MAX_KINDS = 256


def add(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


@dataclass
class Loss:
    """The sum of the scalars that backward() was called on. Those on a card are not read until they must be."""

    total: float = 0.0
    unread: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    is_known: bool = True

    def add(self, value: Any) -> None:
        if hasattr(value, "to_local"):
            value = value.detach().to_local()
        is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not value.is_meta
        if not is_plain or value.numel() != 1 or value.is_complex() or len(self.unread) >= MAX_PASSES:
            self.is_known = False
        elif value.is_cpu:
            self.total += value.item()
        else:
            self.unread.append((value.detach(), value._version))

    def read(self) -> float | None:
        unread, self.unread = self.unread, []
        for value, version in unread:
            module = getattr(torch, value.device.type, None)
            # The script may have changed it in place, and a graph that is being recorded has no values.
            if value._version != version or getattr(module, "is_current_stream_capturing", bool)():
                self.is_known = False
                break
            try:
                self.total += value.item()
            except RuntimeError as error:
                raise DeviceError(error) from None
        return self.total if self.is_known else None

    def is_not_finite(self) -> bool:
        return not math.isfinite(self.total)


@dataclass
class Work:
    """What has happened since an optimizer last stepped, or in a whole step."""

    loss: Loss = field(default_factory=Loss)
    passes: int = 0
    batches: int = 0
    batch_examples: int | None = 0
    data_seconds: float = 0.0
    inputs: int = 0
    input_examples: int | None = 0
    # Signs of an evaluation or a checkpoint.
    pauses: int = 0
    first_backward_at: float | None = None

    def absorb(self, later: Work) -> None:
        """Add the work for another optimizer. Its inputs are the same examples, or are made from them."""
        self.loss.total += later.loss.total
        self.loss.unread += later.loss.unread
        self.loss.is_known &= later.loss.is_known
        self.passes += later.passes
        self.batches += later.batches
        self.batch_examples = add(self.batch_examples, later.batch_examples)
        self.data_seconds += later.data_seconds
        self.pauses += later.pauses

    def examples(self) -> tuple[int | None, str | None]:
        if self.batches and self.batch_examples is not None:
            return self.batch_examples, "loader"
        if self.inputs and self.input_examples is not None:
            return self.input_examples, "model-input"
        return None, None


@dataclass
class Totals:
    """Of the steps of one kind."""

    source: str | None
    has_loader: bool
    steps: int = 0
    last_step: int = 0
    sizes: Counter[int] = field(default_factory=Counter)
    examples: int = 0
    timed_steps: int = 0
    timed_seconds: float = 0.0
    timed_examples: int = 0
    data_seconds: float = 0.0

    def examples_per_step(self) -> int:
        """The usual size, so that an epoch's short last batch does not count. If sizes vary, their mean."""
        size, count = self.sizes.most_common(1)[0]
        return size if 2 * count >= self.steps else round(self.examples / self.steps)


class Speed:
    """Sorts steps into kinds by what happened in them. The most common kind is the training itself.

    A step that also held an evaluation, a checkpoint or a batch fetched ahead is of another kind. Steps are never
    judged by their time: the host runs ahead of a card, and then waits for many steps in one.
    """

    def __init__(self) -> None:
        self.kinds: dict[tuple[object, ...], Totals] = {}
        self.steps = 0
        self.warmup_seconds = 0.0

    def add(self, work: Work, seconds: float, is_timed: bool) -> None:
        self.steps += 1
        if self.steps <= WARM_UP_STEPS:
            self.warmup_seconds += seconds
        examples, source = work.examples()
        # The first step's inputs are not all seen, and its batches may include one for the second step.
        if self.steps == 1 and (source != "loader" or work.batches > work.passes):
            return
        kind = (source, work.batches, work.inputs, work.pauses)
        if kind not in self.kinds:
            if len(self.kinds) >= MAX_KINDS:
                del self.kinds[min(self.kinds, key=lambda it: self.kinds[it].steps)]
            self.kinds[kind] = Totals(source, work.batches > 0)
        totals = self.kinds[kind]
        totals.steps, totals.last_step = totals.steps + 1, self.steps
        if examples is not None:
            totals.examples += examples
            if examples in totals.sizes or len(totals.sizes) < MAX_KINDS:
                totals.sizes[examples] += 1
        if is_timed and self.steps > WARM_UP_STEPS:
            totals.timed_steps += 1
            totals.timed_seconds += seconds
            totals.timed_examples += examples or 0
            totals.data_seconds += work.data_seconds

    def figures(self) -> dict[str, object]:
        usual = max(self.kinds.values(), key=lambda it: (it.steps, it.last_step), default=Totals(None, False))
        figures: dict[str, object] = {
            "warmup_seconds": self.warmup_seconds,
            "timed_steps": usual.timed_steps,
            "timed_seconds": usual.timed_seconds,
        }
        if usual.source:
            figures["examples_from"], figures["examples_per_step"] = usual.source, usual.examples_per_step()
            figures["timed_examples"] = usual.timed_examples
        if usual.has_loader:
            figures["data_seconds"] = usual.data_seconds
        return figures
