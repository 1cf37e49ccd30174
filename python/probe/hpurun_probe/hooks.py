"""Turns what PyTorch does into steps: its optimizers, backward passes, loaders and models."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import batches, guard, stacks
from .guard import hook
from .inputs import Inputs
from .patching import around
from .reporter import Reporter
from .work import Work, add

_OPTIMIZER_FILE = Optimizer.__init__.__code__.co_filename


def _steps_under_way() -> int:
    """More than one if an optimizer wraps another. Unlike a counter, the stack is right after an exception."""
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        count += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == _OPTIMIZER_FILE
        frame = frame.f_back
    return count


def _first_weight(optimizer: Any) -> torch.Tensor | None:
    return next((weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]), None)


class Steps:
    """A step is complete when every optimizer has stepped, or when one of them steps again.

    Optimizers are known by their first weight, so one that replaces another is the same.
    """

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.inputs = Inputs(self)
        self.reset()

    def reset(self) -> None:
        self.work = Work()
        # The work of a step that still waits for other optimizers, and the ones that have stepped in it.
        self.open: Work | None = None
        self.stepped: set[int] = set()
        self.reporter: Reporter | None = None
        self.started = self.fetch_started = perf_counter()
        self.updates = self.updates_before_scaler = self.passes_in_update = 0
        self.updating: weakref.ref[Optimizer] | None = None
        # The result of GradScaler.scale(), and the loss that it came from.
        self.scaled: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None
        self.evaluated: weakref.ref[torch.nn.Module] | None = None

    def on_new_optimizer(self, _result: None, optimizer: Optimizer, *_: object, **_options: object) -> None:
        self.optimizers.add(optimizer)
        self.started = perf_counter()

    def before_update(self, optimizer: Optimizer, *_: object) -> None:
        if _steps_under_way() > 1:
            return
        if self.reporter is None:
            self.reporter = Reporter(self.started)
            self.reporter.at_exit(self.finish)
        if id(_first_weight(optimizer)) in self.stepped:
            self.close()
        self.updating, self.passes_in_update = weakref.ref(optimizer), 0
        if self.reporter.tracer:
            self.reporter.tracer.before_update(optimizer)

    def after_update(self, optimizer: Optimizer, *_: object) -> None:
        weight = _first_weight(optimizer)
        self.stepped.add(id(weight))
        if _steps_under_way() > 1 or self.reporter is None or not guard.is_on:
            return
        self.updates, self.updating = self.updates + 1, None
        work, self.work = self.work, Work()
        self.evaluated = self.scaled = None
        self.reporter.on_optimizer(optimizer, weight, work)
        if self.reporter.tracer:
            self.reporter.tracer.after_update(optimizer)
        if self.open is None:
            self.open = work
        else:
            self.open.absorb(work)
        if all(id(_first_weight(other)) in self.stepped for other in self.optimizers):
            self.close()

    def close(self) -> None:
        work, self.open = self.open, None
        self.stepped.clear()
        if work and self.reporter:
            self.reporter.on_step(work)

    def finish(self) -> None:
        self.close()
        if self.reporter:
            self.reporter.finish()

    def on_scale(self, scaled: object, _scaler: object, outputs: object) -> None:
        if isinstance(scaled, torch.Tensor) and isinstance(outputs, torch.Tensor) and scaled is not outputs:
            self.scaled = weakref.ref(scaled), outputs.detach()

    def before_scaler_step(self, *_: object, **_options: object) -> None:
        self.updates_before_scaler = self.updates

    def after_scaler_step(self, _result: object, _scaler: object, optimizer: Any, *_: object, **_more: object) -> None:
        """A step that the scaler skips counts, as it does for the script."""
        if self.updates == self.updates_before_scaler:
            self.before_update(optimizer)
            self.after_update(optimizer)

    def before_backward(self, tensors: Any, grad_tensors: Any = None, *_: object, **_options: object) -> None:
        # Activation checkpointing starts passes inside a pass.
        if torch._C._current_graph_task_id() != -1:
            return
        if self.updating and _steps_under_way():
            self.passes_in_update += 1
            # L-BFGS evaluates its closure many times.
            if self.passes_in_update > 1:
                return
        work = self.work
        work.passes += 1
        work.first_backward_at = work.first_backward_at or perf_counter()
        scaled, self.scaled = self.scaled, None
        if scaled and scaled[0]() is tensors:
            work.loss.add(scaled[1])
        elif scaled or grad_tensors is not None or not isinstance(tensors, (torch.Tensor, list, tuple)):
            work.loss.is_known = False
        else:
            for loss in batches.tensors_in(tensors):
                work.loss.add(loss)

    def after_backward(self, *_: object, **_options: object) -> None:
        if torch._C._current_graph_task_id() != -1:
            return
        if self.reporter and self.reporter.tracer and self.updating and self.passes_in_update == 1:
            self.reporter.tracer.before_update(self.updating())
        if not any(work and work.batches and work.batch_examples for work in (self.work, self.open)):
            self.inputs.watch()

    def before_fetch(self, *_: object) -> None:
        self.fetch_started = perf_counter()

    def after_new_iterator(self, *_: object) -> None:
        self.work.data_seconds += self.waited()

    def after_fetch(self, batch: object, iterator: object) -> None:
        seconds, size, work = self.waited(), batches.size_of_batch(batch, iterator), self.work
        evaluated = self.evaluated() if self.evaluated else None
        if not torch.is_grad_enabled() or (evaluated is not None and not evaluated.training):
            work.pauses += 1
            return
        work.batches += 1
        work.batch_examples = add(work.batch_examples, size)
        work.data_seconds += seconds
        if size is not None:
            self.inputs.stop_watching()

    def waited(self) -> float:
        """Training does not wait for a thread that fetches ahead."""
        is_main = threading.current_thread() is threading.main_thread()
        return perf_counter() - self.fetch_started if is_main else 0.0

    def on_eval(self, module: torch.nn.Module) -> None:
        self.evaluated = weakref.ref(module)
        self.on_pause()

    def on_pause(self, *_: object, **_options: object) -> None:
        self.work.pauses += 1


def _install() -> None:
    steps = Steps()
    os.register_at_fork(after_in_child=steps.reset)
    register_optimizer_step_pre_hook(hook(steps.before_update))
    register_optimizer_step_post_hook(hook(steps.after_update))
    scaler = torch.amp.GradScaler  # type: ignore[attr-defined]
    for owner, name, before, after in (
        (Optimizer, "__init__", None, steps.on_new_optimizer),
        (torch.autograd, "backward", steps.before_backward, steps.after_backward),
        (scaler, "scale", None, steps.on_scale),
        (scaler, "step", steps.before_scaler_step, steps.after_scaler_step),
        (torch.utils.data.DataLoader, "__iter__", steps.before_fetch, steps.after_new_iterator),
        (_BaseDataLoaderIter, "__next__", steps.before_fetch, steps.after_fetch),
        (_BaseDataLoaderIter, "_next_index", None, batches.on_indices),
        # Code that was compiled without the hook would be compiled again with it.
        (torch, "compile", steps.inputs.watch, None),
        (torch.nn.Module, "eval", steps.on_eval, None),
        (torch.serialization, "_open_zipfile_writer", steps.on_pause, None),
    ):
        probed = around(owner, name, before and hook(before), after and hook(after))
    if torch.distributed.is_available():
        on_group = hook(lambda group: None if group is None else stacks.name_rank(group.rank()))
        around(torch.distributed.distributed_c10d, "_update_default_pg", on_group)
    guard.never_compile(probed)
    # PyTorch breaks the graph inside every step() anyway, so the wrapper that calls the hooks can stay in Python.
    guard.never_compile(Optimizer.profile_hook_step(print))
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")


def start() -> None:
    guard.attempt(_install)
