"""The changes that importing the bridge makes to torch itself."""

import functools
import inspect
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import checkpoints, rehearsal, settings
from .device import generator, graph_generators
from .findings import refuse


def _seed_the_card_too() -> None:
    stock_manual_seed, stock_seed = torch.manual_seed, torch.seed

    @functools.wraps(stock_manual_seed)
    def manual_seed(seed: int) -> torch.Generator:
        graph_generators.clear()
        generator.manual_seed(int(seed))
        return stock_manual_seed(seed)

    @functools.wraps(stock_seed)
    def seed() -> int:
        generator.manual_seed(value := stock_seed())
        return value

    torch.manual_seed, torch.seed = manual_seed, seed
    stock_fork_rng: Any = torch.random.fork_rng

    @functools.wraps(stock_fork_rng)
    def fork_rng(*args: Any, device_type: str = "hpu", **options: Any) -> Any:
        return stock_fork_rng(*args, **options, device_type=device_type)

    torch.random.fork_rng = fork_rng


def _narrow_init_process_group() -> None:
    stock = dist.init_process_group

    @functools.wraps(stock)
    def init_process_group(*args: Any, **options: Any) -> None:
        given = inspect.signature(stock).bind(*args, **options).arguments
        # Later bridges take the argument and drop it. Which release was the first is not known.
        if settings.release_from(1, 22):
            given.pop("device_id", None)
        if "backend" not in given or "device_id" in given:
            refuse(
                "init-process-group",
                "the bridge's init_process_group() requires `backend`, and older releases have no `device_id`",
                'call init_process_group(backend="hccl") without device_id',
                TypeError,
            )
        stock(**{"timeout": timedelta(seconds=1800), **given})

    dist.init_process_group = init_process_group


def _refuse_inductor() -> None:
    stock: Any = torch._TorchCompileInductorWrapper.__call__

    def compile_off_the_card(wrapper: Any, graph: torch.fx.GraphModule, inputs: list[object], **options: Any) -> Any:
        if any(isinstance(value, torch.Tensor) and value.device.type == "hpu" for value in inputs):
            refuse(
                "inductor",
                "torch.compile's default backend, inductor, does not support the HPU",
                'use torch.compile(..., backend="hpu_backend") with --mode compile',
            )
        return stock(wrapper, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_off_the_card  # type: ignore[assignment,method-assign]


def _add_what_intels_torch_has() -> None:
    """Stock torch 2.6 lacks these."""
    activities: Any = torch.profiler.ProfilerActivity
    if not hasattr(activities, "HPU"):
        activities.HPU = activities.CPU
    stock = torch.cuda.current_device

    @functools.wraps(stock)
    def current_device() -> int:
        # Its loader asks CUDA for the device of the thread that pins memory.
        return 0 if sys._getframe(1).f_globals.get("__name__") == "torch.utils.data.dataloader" else stock()

    torch.cuda.current_device = current_device


def _count_backward_passes() -> None:
    stock: Any = torch.Tensor.backward

    @functools.wraps(stock)
    def backward(tensor: torch.Tensor, *args: Any, **options: Any) -> None:
        stock(tensor, *args, **options)
        if tensor.device.type == "hpu":
            rehearsal.backward_pass()

    torch.Tensor.backward = backward  # type: ignore[assignment,method-assign]


def apply() -> None:
    _seed_the_card_too()
    _narrow_init_process_group()
    _refuse_inductor()
    _add_what_intels_torch_has()
    if settings.is_lazy():
        checkpoints.patch()
        _count_backward_passes()
