"""Watches a script for what a Gaudi would refuse, and for what would make it slow there."""

import contextlib
import os
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import card, idle_card, settings
from .device import memory, native
from .findings import Place, here, refuse, report

# A correct script meets new shapes in its first step, its evaluation, and the last short batch of each.
NEW_SHAPES = 6
NEW_SHAPES_WITHIN_STEPS = 50
STEPS_IN_A_ROW_WITH_SYNC = 5
PASSES_IN_ONE_GRAPH = 5
BATCHES_IN_ONE_GRAPH = 10

_IN_TRAINING = "after loss.backward() and after optimizer.step()"


@dataclass
class _Progress:
    step: int = 0
    mark_steps: int = 0
    unmarked_passes: int = 0
    batches_since_flush: int = 0
    open_captures: int = 0


class _Moment(NamedTuple):
    step: int
    mark_steps: int


set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame  # type: ignore[attr-defined]

_progress = _Progress()
_optimizers = weakref.WeakKeyDictionary[torch.optim.Optimizer, _Moment]()
# For each line: the recent steps in which it was the first to meet a new shape.
_new_shapes = defaultdict[Place | None, list[int]](list)
# For each line that waits for the card: the last step in which it did, and how many steps in a row.
_syncs: dict[Place | None, tuple[int, int]] = {}


def _flush() -> None:
    native.hpurun_flush()
    _progress.batches_since_flush = 0


def mark_step() -> None:
    _flush()
    native.hpurun_next_step()
    _progress.mark_steps += 1
    _progress.unmarked_passes = 0


def _no_mark_step(span: str, when: str) -> None:
    report(
        "no-mark-step",
        "warning",
        f"lazy mode, and {span} without mark_step(): operations accumulate in one large graph",
        f"call habana_frameworks.torch.core.mark_step() {when}",
    )


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Mark the code that an HPU graph would record. Recording starts and ends a graph."""
    _flush()
    _progress.open_captures += 1
    try:
        yield
    finally:
        _progress.open_captures -= 1
        _flush()


def refuse_graphs(prefix: str = "", error: type[Exception] = RuntimeError) -> NoReturn:
    refuse(
        "hpu-graphs-in-eager-mode",
        f"{prefix}HPU graphs exist only in lazy mode, and this run is in eager mode",
        'use --mode lazy (PT_HPU_LAZY_MODE=1), or replace the graphs with torch.compile(backend="hpu_backend")',
        error,
    )


def is_capturing() -> bool:
    return _progress.open_captures > 0


def host_sync(_detail: str = "") -> None:
    if _is_called_by("hpurun_probe.guard", "hpurun_probe.same_draws"):
        return
    _flush()
    if is_capturing():
        report(
            "sync-in-hpu-graph",
            "warning",
            "a value is read back inside an HPU graph; a replay skips this Python code and its branches",
            "move the line out of the graphed code, or use torch.where in place of an `if` on a tensor",
        )
    place, step = here(), _progress.step
    last, in_a_row = _syncs.get(place, (-2, 0))
    if step == last:
        return
    in_a_row = in_a_row + 1 if step == last + 1 else 1
    _syncs[place] = step, in_a_row
    if in_a_row == STEPS_IN_A_ROW_WITH_SYNC:
        report(
            "host-sync",
            "warning",
            "the host waits for the card on every training step (.item(), .cpu(), print, or `if` on a tensor)",
            "accumulate the values on the card (total += loss.detach()), and read them only when you log",
        )


@_disable_dynamo  # type: ignore[untyped-decorator]
def _count_step(optimizer: torch.optim.Optimizer) -> None:
    if not any(weight.device.type == "hpu" for group in optimizer.param_groups for weight in group["params"]):
        return
    native.hpurun_next_step()
    last = _optimizers.get(optimizer)
    # Several optimizers may share a training step: a new one has begun when one of them comes round again.
    if last and last.step == _progress.step:
        _progress.step += 1
    if last and last.mark_steps == _progress.mark_steps and settings.is_lazy():
        _no_mark_step("a whole training step", _IN_TRAINING)
    _optimizers[optimizer] = _Moment(_progress.step, _progress.mark_steps)


def backward_pass() -> None:
    """Count a pass in lazy mode, for the loops that update their weights without an optimizer."""
    _progress.unmarked_passes += 1
    if _progress.unmarked_passes == PASSES_IN_ONE_GRAPH and not _optimizers:
        _no_mark_step(f"{PASSES_IN_ONE_GRAPH} backward passes", _IN_TRAINING)


def _optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _count_step(optimizer)


def _batch(_detail: str) -> None:
    native.hpurun_next_step()
    _progress.batches_since_flush += 1
    # A training loop is told at its optimizer or its backward pass instead.
    if settings.is_lazy() and _progress.batches_since_flush == BATCHES_IN_ONE_GRAPH and not _progress.unmarked_passes:
        _no_mark_step(f"{BATCHES_IN_ONE_GRAPH} batches", "once for each batch, in evaluation too")


def _is_called_by(*modules: str) -> bool:
    return any(frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_printing() -> bool:
    """torch formats a tensor with operations of its own, which are not the script's."""
    return _is_called_by("torch._tensor_str")


def _new_shape(_detail: str) -> None:
    if _is_printing():
        return
    place = here()
    recent = [step for step in _new_shapes[place][-NEW_SHAPES:] if step > _progress.step - NEW_SHAPES_WITHIN_STEPS]
    _new_shapes[place] = [*recent, _progress.step]
    if len(_new_shapes[place]) >= NEW_SHAPES:
        report(
            "changing-shapes",
            "warning",
            "tensor shapes keep changing from step to step, and a Gaudi compiles a graph for each new one",
            "pad inputs to one size or a few, and use torch.where in place of masks, nonzero() and unique()",
        )


def _float64(_detail: str) -> None:
    if not _is_printing():
        report(
            "float64",
            "warning",
            "a float64 tensor on the HPU: a Gaudi stores it as float32, while the emulator keeps full precision",
            "use .float() (NumPy's default type is float64), and do what needs float64 on the CPU",
        )


def _small_float(dtype: str) -> None:
    if settings.GENERATION == 1:
        refuse(
            "unsupported-dtype",
            f"first-generation Gaudi does not support {dtype}",
            "use torch.bfloat16, which needs no gradient scaler",
        )


def _int64(_detail: str) -> None:
    native_int64 = settings.GENERATION > 1 and not settings.is_lazy()
    if not (settings.flag("PT_ENABLE_INT64_SUPPORT") if "PT_ENABLE_INT64_SUPPORT" in os.environ else native_int64):
        report(
            "int64-range",
            "warning",
            "an int64 tensor has values that do not fit in 32 bits, but this Gaudi stores only 32 bits",
            "keep such values on the CPU, or set PT_ENABLE_INT64_SUPPORT=1",
        )


def _two_devices(which: str) -> None:
    refuse(
        "two-devices",
        f"Expected all tensors to be on the same device, but found at least two devices: {which}, and others on hpu:0",
        'move the model and each batch with .to("hpu"), and give new tensors device="hpu"',
    )


def _device_index(device: str) -> None:
    report(
        "device-index",
        "warning",
        f'"{device}" does not select a card: a process uses only one, and its tensors are on hpu:0',
        'use torch.device("hpu") on every rank',
    )


def _out_of_memory(size: str) -> None:
    refuse(
        "out-of-memory",
        f"{int(size) >> 20} MiB more would not fit on the card: {memory.in_use >> 20} of {memory.limit >> 20} are used",
        "lower the batch size, or use bfloat16",
    )


_HANDLERS: dict[str, Callable[[str], None]] = {
    "acquire": lambda _detail: card.acquire(),
    "backward": idle_card.backward_on_card,
    "batch": _batch,
    "device-index": _device_index,
    "float64": _float64,
    "int64": _int64,
    "new-shape": _new_shape,
    "out-of-memory": _out_of_memory,
    "small-float": _small_float,
    "sync": host_sync,
    "two-devices": _two_devices,
}


def observe(event: str, detail: str) -> None:
    """Take an event from the device."""
    # Inside a compiled function, torch would otherwise try to compile the observer too.
    tracer = set_eval_frame(None)
    try:
        _HANDLERS[event](detail)
    finally:
        set_eval_frame(tracer)


def start() -> None:
    torch.library.impl("hpurun_emulator::observe", "cpu", observe)
    register_optimizer_step_post_hook(_optimizer_step)
    idle_card.watch()
