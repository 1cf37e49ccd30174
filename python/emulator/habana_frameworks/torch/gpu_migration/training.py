"""Mixed precision, attention, process groups, loaders and torch.compile."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from hpurun_emulator.arguments import change
from hpurun_emulator.findings import refuse
from torch import Tensor, nn

from ..hpex.kernels import FusedSDPA


def _autocast(given: dict[str, Any]) -> None:
    if given["device_type"] == "cuda":
        given.update(device_type="hpu", dtype=torch.bfloat16)


def _backend(given: dict[str, Any]) -> None:
    if given.get("backend") in (None, "nccl"):
        given["backend"] = "hccl"
    given.pop("device_id", None)


def _new_group(given: dict[str, Any]) -> None:
    if given.get("backend"):
        given["backend"] = given["backend"].replace("nccl", "hccl").replace("cuda", "hpu")
    for name in ("use_local_synchronization", "group_desc"):
        given.pop(name, None)


def _compile(given: dict[str, Any]) -> None:
    if given.get("backend", "inductor") == "inductor":
        given["backend"] = "hpu_backend"


def _pin_for_the_card(given: dict[str, Any]) -> None:
    if given.get("pin_memory") and torch.__version__ < "2.7":
        given["pin_memory_device"] = given.get("pin_memory_device") or "hpu"


def _no_data_parallel(*_args: object, **_options: object) -> NoReturn:
    refuse(
        "data-parallel",
        "DataParallel is currently not supported on HPU: a process can use only one card",
        "use DistributedDataParallel with `hpurun run -n N`; for one card, remove the wrapper",
        NotImplementedError,
    )


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return FusedSDPA.apply(query, key, value, attn_mask, dropout_p, is_causal, scale)


def redirect() -> None:
    # As Intel's does: TorchScript cannot read the redirected functions.
    torch.jit._state.disable()
    nn.functional.scaled_dot_product_attention = _fused_attention
    change(torch.autocast, "__init__", _autocast)
    change(torch.cuda.amp.GradScaler, "__init__", lambda given: given.update(enabled=False))
    change(torch.utils.data.DataLoader, "__init__", _pin_for_the_card)
    change(torch, "compile", _compile)
    change(dist, "init_process_group", _backend)
    change(dist, "new_group", _new_group)
    change(dist, "barrier", lambda given: given.pop("device_ids", None))
    change(
        nn.parallel.DistributedDataParallel, "__init__", lambda given: given.update(device_ids=None, output_device=None)
    )
    nn.DataParallel.__init__ = _no_data_parallel  # type: ignore[method-assign]
    stock = dist.get_backend
    vars(dist).update(
        get_backend=functools.wraps(stock)(lambda group=None: stock(group).replace("hccl", "nccl")),
        is_nccl_available=lambda: True,
    )
