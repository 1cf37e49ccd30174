"""Making and moving tensors."""

import functools
import os
from typing import Any

import torch
from hpurun_emulator.arguments import change
from torch import Tensor
from torch.utils._device import DeviceContext

from ..hpu.tensor_types import DTYPES
from .arguments import on_card

FACTORIES = """
    arange as_tensor empty empty_like empty_strided eye full full_like ones ones_like rand rand_like randint
    randint_like randn randn_like randperm range tensor zeros zeros_like
"""
_HALF = torch.bfloat16 if os.environ.get("PT_HPU_CONVERT_FP16_TO_BF16_FOR_MIGRATION") == "1" else torch.float16


def _stock(name: str) -> Any:
    """torch.compile no longer knows a method once it has been replaced."""
    method = getattr(Tensor, name)
    return torch.compiler.allow_in_graph(lambda *args, **options: method(*args, **options))


_stock_to, _stock_type = _stock("to"), _stock("type")


def _options(options: dict[str, Any]) -> dict[str, Any]:
    if "device" in options:
        options["device"] = on_card(options["device"])
    if options.get("dtype") is torch.float16:
        options["dtype"] = _HALF
    return options


def _redirect_factory(name: str) -> None:
    stock = getattr(torch, name)

    @functools.wraps(stock)
    def factory(*args: Any, **options: Any) -> Any:
        is_for_card = str(on_card(options.get("device"))).startswith("hpu")
        return stock(*args, **(_options(options) if is_for_card else options))

    setattr(torch, name, factory)


def _to(tensor: Tensor, *args: Any, **options: Any) -> Any:
    return _stock_to(tensor, *map(on_card, args[:1]), *args[1:], **_options(options))


def _cuda(tensor: Tensor, device: object = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return tensor.to("hpu", non_blocking=non_blocking, **options)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **options: Any) -> Any:
    if dtype is None:
        return _stock_type(tensor).replace("torch.hpu.", "torch.cuda.")
    module, _, name = (f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else str(dtype)).rpartition(
        "."
    )
    if module in ("torch.cuda", "torch.hpu"):
        return tensor.to("hpu", dtype=DTYPES[name])
    return _stock_type(tensor, dtype, *args, **options)


def _cuda_tensor_type(name: str) -> type:
    def new(_cls: type, *args: object, device: object = None) -> Any:
        return getattr(torch, name)(*args).to("hpu", torch.float32 if name == "DoubleTensor" else DTYPES[name])

    return type(name, (), {"__new__": new, "__module__": "torch.cuda"})


def _load_on_card(given: dict[str, Any]) -> None:
    where = given.get("map_location")
    given["map_location"] = (
        {old: on_card(new) for old, new in where.items()} if isinstance(where, dict) else on_card(where)
    )


def redirect() -> None:
    # torch lists the functions that `with torch.device(...)` affects at its first use, and must find its own.
    torch.utils._device._device_constructors()
    for name in FACTORIES.split():
        _redirect_factory(name)
    for name in DTYPES:
        setattr(torch.cuda, name, _cuda_tensor_type(name))
    for name, value in {
        "to": _to,
        "cuda": _cuda,
        "type": _type,
        "half": lambda tensor, **options: tensor.to(_HALF, **options),
        "is_cuda": property(lambda tensor: tensor.device.type == "hpu"),
    }.items():
        setattr(Tensor, name, value)
    change(DeviceContext, "__init__", lambda given: given.update(device=on_card(given["device"])))
    change(torch, "load", _load_on_card)
