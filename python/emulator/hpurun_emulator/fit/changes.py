"""Changes that might make a script fit, made from outside it, so that their effect can be measured."""

import contextlib
import functools
import sys
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ..arguments import change
from . import models, ranks

# The changes that found something to change.
made: set[str] = set()


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _blocks(model: nn.Module) -> list[nn.Module]:
    """Return the repeated layers: the innermost lists of like modules that are made of modules with weights."""
    found: list[nn.Module] = []
    for child in model.children():
        found += _blocks(child)
    layers = [child for child in model.children() if any(map(_size, child.children()))]
    is_list = isinstance(model, nn.ModuleList | nn.Sequential) and len({type(it) for it in layers}) < len(layers)
    return layers if is_list and 2 * sum(map(_size, found)) <= _size(model) else found


def _autocast() -> None:
    open_contexts = contextlib.ExitStack()

    def enter(_module: nn.Module, _args: object) -> None:
        if len(models.running) == 1 and not models.is_in_backward():
            made.add("autocast")
            open_contexts.enter_context(torch.autocast("hpu", torch.bfloat16))

    def leave(_module: nn.Module, _args: object, result: object) -> object:
        if models.running or models.is_in_backward():
            return None
        open_contexts.close()
        # The script's loss comes after this, and autocast would compute it in float32.
        return tree_map_only(torch.Tensor, lambda it: it.float() if it.dtype == torch.bfloat16 else it, result)

    register_module_forward_pre_hook(enter)
    register_module_forward_hook(leave)  # type: ignore[arg-type]


def _checkpointing() -> None:
    seen = weakref.WeakSet[nn.Module]()

    def enter(model: nn.Module, _args: object) -> None:
        if len(models.running) > 1 or models.is_in_backward() or model in seen:
            return
        seen.add(model)
        # transformers' models must also turn their cache off.
        if own := next((it for it in model.modules() if getattr(it, "supports_gradient_checkpointing", False)), None):
            made.add("checkpointing")
            own.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
            return
        for block in _blocks(model):
            made.add("checkpointing")
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    register_module_forward_pre_hook(enter)


def _shard(model: nn.Module, in_bfloat16: bool) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    ranks.ensure_group()
    # accelerate would refuse to put the shards in DDP, which here does nothing.
    if accelerator := sys.modules.get("accelerate.accelerator"):
        vars(accelerator)["model_has_dtensor"] = lambda _model: False
    # Autocast alone would keep a whole copy of every layer until the end of the pass.
    policy = MixedPrecisionPolicy(torch.bfloat16 if in_bfloat16 else None)
    for module in (*_blocks(model), model):
        fully_shard(module, mp_policy=policy)


def _as_the_model_moves(wanted: list[str]) -> None:
    stock: Any = nn.Module._apply
    moving: list[nn.Module] = []

    @functools.wraps(stock)
    def apply(model: nn.Module, convert: Any, *args: Any, **options: Any) -> Any:
        moving.append(model)
        try:
            is_on_host = len(moving) == 1 and any(weight.device.type != "hpu" for weight in model.parameters())
            if is_on_host and convert(torch.empty(0)).device.type == "hpu":
                if "bfloat16" in wanted and any(weight.dtype == torch.float32 for weight in model.parameters()):
                    made.add("bfloat16")
                    model.bfloat16()
                if "sharding" in wanted:
                    made.add("sharding")
                    _shard(model, "autocast" in wanted)
            return stock(model, convert, *args, **options)
        finally:
            moving.pop()

    nn.Module._apply = apply  # type: ignore[assignment,method-assign]


def _without_ddp() -> None:
    def hold(wrapper: nn.Module, module: nn.Module, *_args: object, **_options: object) -> None:
        nn.Module.__init__(wrapper)
        wrapper.module, vars(wrapper)["require_backward_grad_sync"] = module, True

    for name, replacement in {
        "__init__": hold,
        "forward": lambda wrapper, *args, **options: wrapper.module(*args, **options),
        "train": nn.Module.train,
        "register_comm_hook": lambda *_args, **_options: None,
    }.items():
        setattr(nn.parallel.DistributedDataParallel, name, replacement)


def _batch_size(size: int) -> None:
    def limit(given: dict[str, Any]) -> None:
        if (given.get("batch_size") or 0) > size:
            made.add("batch")
            given["batch_size"] = size

    change(DataLoader, "__init__", limit)


def make(wanted: list[str], batch_size: int | None) -> None:
    if "autocast" in wanted or "bfloat16" in wanted:
        _autocast()
    if "checkpointing" in wanted:
        _checkpointing()
    if "bfloat16" in wanted or "sharding" in wanted:
        _as_the_model_moves(wanted)
    if "sharding" in wanted:
        _without_ddp()
    if batch_size:
        _batch_size(batch_size)
