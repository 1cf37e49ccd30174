"""What the bridge changes in torch.distributed, and what SyncBatchNorm and FSDP need of a device."""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import settings
from .arguments import change
from .findings import refuse, report


def _narrow_init_process_group(given: dict[str, Any]) -> None:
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
    given.setdefault("timeout", timedelta(seconds=1800))


def _narrow_new_group(given: dict[str, Any]) -> None:
    if extra := sorted(given.keys() - {"ranks", "timeout", "backend", "pg_options"}):
        refuse(
            "new-group",
            f"the bridge's new_group() takes only ranks, timeout, backend and pg_options, and not {extra[0]}",
            f"remove {' and '.join(extra)}, and call new_group() on every rank",
            TypeError,
        )


def _normalize_over_ranks(norm: nn.SyncBatchNorm, values: Tensor) -> Tensor:
    from torch.distributed.nn.functional import all_reduce

    def mean_over_ranks(tensor: Tensor) -> Tensor:
        summed = tensor.sum([0, *range(2, tensor.dim())], keepdim=True)
        return all_reduce(summed, group=group) / count  # type: ignore[no-any-return]

    group = norm.process_group or dist.group.WORLD
    count = torch.full((), values.numel() // norm.num_features, dtype=torch.float32, device=values.device)
    dist.all_reduce(count, group=group)
    mean = mean_over_ranks(values.float())
    variance = mean_over_ranks((values - mean).square())
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        with torch.no_grad():
            norm.num_batches_tracked.add_(1)
            rate: Any = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
            for running, new in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
                running.add_((new.flatten() - running) * rate)
    result = (values - mean) * (variance + norm.eps).rsqrt()
    if norm.affine:
        result = result * norm.weight.view_as(mean) + norm.bias.view_as(mean)
    return result.to(values.dtype)


def _add_sync_batch_norm() -> None:
    """torch has kernels for it on CUDA alone."""
    stock = nn.SyncBatchNorm.forward

    @functools.wraps(stock)
    def forward(norm: nn.SyncBatchNorm, values: Tensor) -> Tensor:
        if not (values.device.type == "hpu" and norm.training and dist.is_initialized()):
            return stock(norm, values)
        if dist.get_world_size(norm.process_group) == 1:
            return super(nn.SyncBatchNorm, norm).forward(values)
        if not (settings.is_lazy() or settings.release_from(1, 23) or settings.IS_FIT):
            refuse(
                "sync-batch-norm",
                "before release 1.23, the bridge has kernels for SyncBatchNorm only in lazy mode",
                "run with --mode lazy, or keep the model's own BatchNorm layers",
            )
        with torch.autocast("hpu", enabled=False):
            return _normalize_over_ranks(norm, values)

    nn.SyncBatchNorm.forward = forward  # type: ignore[assignment,method-assign]


def _let_storage_shrink() -> None:
    """FSDP frees and regains a layer's whole weights in this way."""
    stock: Any = torch.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "hpu":
            return stock(storage, size)
        if settings.is_lazy():
            refuse(
                "fsdp",
                "FSDP resizes a tensor's storage, which lazy mode cannot do",
                "run with --mode eager, on a Gaudi2 (to rehearse: --emulate-generation gaudi2)",
            )
        if settings.GENERATION == 1:
            report(
                "fsdp",
                "warning",
                "Intel supports FSDP from Gaudi2 on, so it may fail on a first-generation card",
                "submit the job with --generation gaudi2, and rehearse with --emulate-generation gaudi2",
            )
        torch.ops.hpurun_emulator.resize_storage(torch.empty(0, dtype=torch.uint8, device="hpu").set_(storage), size)
        return storage

    torch.UntypedStorage.resize_ = resize_  # type: ignore[assignment,method-assign]


def patch() -> None:
    change(dist, "init_process_group", _narrow_init_process_group)
    change(dist, "new_group", _narrow_new_group)
    _add_sync_batch_norm()
    _let_storage_shrink()
