"""The `hccl` backend: torch's collectives on `hpu` tensors, with HCCL's limits, carried by gloo.

Each function is the kernel of the `c10d` operator of its name. Arguments that torch releases add at the end are
ignored. All but send and receive have finished when they return.
"""

from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from . import card, settings
from .device import host_view
from .findings import is_called_by, refuse, report

# torch's boxed ProcessGroup, ReduceOp or Work.
Boxed = Any
Kernel = TypeVar("Kernel", bound=Callable[..., object])

# Its type stubs are incomplete.
c10d: Any = torch._C._distributed_c10d

_REDUCE_OPS = {op.value: op for op in dist.ReduceOp.RedOpType.__members__.values()}
_MAPPED = ("SUM", "MIN", "MAX", "PRODUCT")
_library = torch.library.Library("c10d", "IMPL")
_recent = deque[object](maxlen=4)


def _kernel(function: Kernel) -> Kernel:
    _library.impl(function.__name__, _disable_dynamo(function), "HPU")
    return function


def _gloo(group: Boxed) -> Any:
    unboxed = c10d.ProcessGroup.unbox(group)
    if torch.device("hpu") not in unboxed._device_types:
        refuse("wrong-backend", "No backend type associated with device type hpu", 'use backend="hccl"')
    return unboxed._get_backend(torch.device("hpu"))


def _host(tensor: Tensor) -> Tensor:
    if tensor.device.type != "hpu":
        refuse("two-devices", f"hccl was given a tensor on {tensor.device}", 'move it with .to("hpu")')
    return host_view(tensor)


def _bytes(tensor: Tensor) -> Tensor:
    """gloo moves bytes of any type."""
    return _host(tensor).reshape(-1).contiguous().view(torch.uint8)


def _fill(tensor: Tensor, data: Tensor) -> None:
    if tensor.numel():
        _host(tensor).copy_(data.clone().view(tensor.dtype).view(tensor.shape))


def _finish(work: Any) -> None:
    # Kept a while: a gloo thread that freed the tensors would need the interpreter, which may be ending.
    _recent.append(work)
    work.wait()


def done(result: object) -> Boxed:
    future = torch.futures.Future[object]()
    future.set_result(result)
    return c10d._create_work_from_future(future).boxed()


def _reduced(group: Boxed, values: Tensor, boxed_op: Boxed) -> Tensor:
    op = _REDUCE_OPS[torch.ops.hpurun_emulator.reduce_op(boxed_op)]
    # Intel runs fully_shard, which averages.
    if op.name == "AVG" and is_called_by("torch.distributed.fsdp"):
        return _reduce(group, values, dist.ReduceOp.SUM).div_(_gloo(group).size())
    if op.name not in _MAPPED:
        refuse(
            "reduce-op",
            f"Unsupported ReduceOp for HCCL process group: {op.name}",
            "use ReduceOp.SUM; for an average, divide the sum by the world size",
        )
    return _reduce(group, values, op)


def _reduce(group: Boxed, values: Tensor, op: Any) -> Tensor:
    if values.dtype == torch.int16 or values.is_complex():
        refuse("unsupported-dtype", f"hccl cannot reduce {values.dtype}", "convert the tensor to float32 first")
    carried = values.to(torch.bfloat16 if values.dtype == torch.bfloat16 else torch.float32, copy=True).contiguous()
    if settings.IS_FIT:
        return (carried * (_gloo(group).size() if op == dist.ReduceOp.SUM else 1)).to(values.dtype)
    options = c10d.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(op)
    _finish(_gloo(group).allreduce([carried], options))
    if not values.is_floating_point() and bool((carried.abs() >= 2**24).any()):
        report(
            "inexact-reduce",
            "warning",
            "hccl reduces integers as float32, and this result is larger than 2**24, so it loses precision",
            'reduce exact counters as CPU tensors, in a group from new_group(backend="gloo")',
        )
    return carried.to(values.dtype)


def _exchange(group: Boxed, incoming: Sequence[Tensor | None], outgoing: Sequence[Tensor | None]) -> None:
    """Send each rank its tensor of `outgoing`, and fill `incoming` with what each rank sent."""
    gloo = _gloo(group)
    if len(incoming) != gloo.size() or len(outgoing) != gloo.size():
        raise ValueError(f"the collective needs one tensor for each of the group's {gloo.size()} ranks")
    if settings.IS_FIT:
        own = next((tensor for tensor in outgoing if tensor is not None), None)
        for tensor in incoming:
            if tensor is not None and own is not None and tensor.nbytes == own.nbytes:
                _fill(tensor, _bytes(own))
        return
    parts = [torch.empty(0, dtype=torch.uint8) if tensor is None else _bytes(tensor) for tensor in outgoing]
    sent, expected = [len(part) for part in parts], [0 if tensor is None else tensor.nbytes for tensor in incoming]
    # gloo aborts the process on a message of the wrong size, so the sizes go first.
    announced = torch.empty(gloo.size(), dtype=torch.int64)
    _finish(gloo.alltoall_base(announced, torch.tensor(sent), [], []))
    if announced.tolist() != expected:
        refuse(
            "collective-mismatch",
            f"this rank expects {expected} bytes from the ranks, and they send {announced.tolist()}",
            "give the collective tensors of the same shape and type on every rank, and pad uneven ones",
        )
    received = torch.empty(sum(expected), dtype=torch.uint8)
    _finish(gloo.alltoall_base(received, torch.cat(parts), expected, sent))
    for tensor, data in zip(incoming, received.split(expected), strict=True):
        if tensor is not None:
            _fill(tensor, data)


def _only(group: Boxed, rank: int, tensor: Tensor) -> list[Tensor | None]:
    return [tensor if other == rank else None for other in range(_gloo(group).size())]


def _to_all(group: Boxed, tensor: Tensor | None) -> list[Tensor | None]:
    return [tensor] * int(_gloo(group).size())


def _shares(group: Boxed, tensor: Tensor, rows: Sequence[int] = ()) -> Sequence[Tensor]:
    """Split a tensor between the ranks: by `rows`, or evenly."""
    if rows:
        return tensor.detach().split_with_sizes(list(rows))
    ranks = _gloo(group).size()
    if tensor.numel() % ranks:
        raise ValueError(f"a tensor of {tensor.numel()} elements cannot be split evenly between {ranks} ranks")
    return tensor.detach().view(ranks, tensor.numel() // ranks).unbind()


@_kernel
def broadcast_(tensors: list[Tensor], group: Boxed, root: int, *_: object) -> tuple[list[Tensor], Boxed]:
    sending = tensors[0] if _gloo(group).rank() == root else None
    _exchange(group, _only(group, root, tensors[0]), _to_all(group, sending))
    return tensors, done(tensors)


@_kernel
def allreduce_(tensors: list[Tensor], group: Boxed, op: Boxed, *_: object) -> tuple[list[Tensor], Boxed]:
    for host in map(_host, tensors):
        host.copy_(_reduced(group, host, op))
    return tensors, done(tensors)


@_kernel
def allreduce_coalesced_(tensors: list[Tensor], group: Boxed, op: Boxed, *_: object) -> Boxed:
    return allreduce_(tensors, group, op)[1]


@_kernel
def reduce_(tensors: list[Tensor], group: Boxed, op: Boxed, root: int, *_: object) -> Boxed:
    result = _reduced(group, _host(tensors[0]), op)
    if _gloo(group).rank() == root:
        _host(tensors[0]).copy_(result)
    return done(tensors)


@_kernel
def allgather_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Boxed, *_: object) -> tuple[object, Boxed]:
    _exchange(group, outputs[0], _to_all(group, inputs[0]))
    return outputs, done(outputs[0])


@_kernel
def _allgather_base_(output: Tensor, tensor: Tensor, group: Boxed, *_: object) -> tuple[Tensor, Boxed]:
    _exchange(group, _shares(group, output), _to_all(group, tensor))
    return output, done([output])


@_kernel
def allgather_into_tensor_coalesced_(outputs: list[Tensor], inputs: list[Tensor], group: Boxed, *_: object) -> Boxed:
    for output, tensor in zip(outputs, inputs, strict=True):
        _allgather_base_(output, tensor, group)
    return done(outputs)


@_kernel
def reduce_scatter_(
    outputs: list[Tensor], inputs: list[list[Tensor]], group: Boxed, op: Boxed, *_: object
) -> tuple[list[Tensor], Boxed]:
    results = [_reduced(group, _host(tensor), op) for tensor in inputs[0]]
    _host(outputs[0]).copy_(results[_gloo(group).rank()].view(outputs[0].shape))
    return outputs, done(outputs)


@_kernel
def _reduce_scatter_base_(output: Tensor, tensor: Tensor, group: Boxed, op: Boxed, *_: object) -> tuple[Tensor, Boxed]:
    return output, reduce_scatter_([output], [list(_shares(group, tensor))], group, op)[1]


@_kernel
def reduce_scatter_tensor_coalesced_(
    outputs: list[Tensor], inputs: list[Tensor], group: Boxed, op: Boxed, *_: object
) -> Boxed:
    for output, tensor in zip(outputs, inputs, strict=True):
        _reduce_scatter_base_(output, tensor, group, op)
    return done(outputs)


@_kernel
def gather_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Boxed, root: int, *_: object) -> Boxed:
    incoming = outputs[0] if _gloo(group).rank() == root else _to_all(group, None)
    _exchange(group, incoming, _only(group, root, inputs[0]))
    return done(outputs[0] if outputs else [])


@_kernel
def scatter_(
    outputs: list[Tensor], inputs: list[list[Tensor]], group: Boxed, root: int, *_: object
) -> tuple[list[Tensor], Boxed]:
    outgoing = inputs[0] if _gloo(group).rank() == root else _to_all(group, None)
    _exchange(group, _only(group, root, outputs[0]), outgoing)
    return outputs, done(outputs)


@_kernel
def alltoall_(outputs: list[Tensor], inputs: list[Tensor], group: Boxed, *_: object) -> tuple[list[Tensor], Boxed]:
    _exchange(group, outputs, inputs)
    return outputs, done(outputs)


@_kernel
def alltoall_base_(
    output: Tensor, tensor: Tensor, group: Boxed, output_rows: list[int], input_rows: list[int], *_: object
) -> Boxed:
    _exchange(group, _shares(group, output, output_rows), _shares(group, tensor, input_rows))
    return done([output])


@_kernel
def send(tensors: list[Tensor], group: Boxed, destination: int, tag: int) -> Boxed:
    return _gloo(group).send([_host(tensors[0]).contiguous()], destination, tag).boxed()


@_kernel
def recv_(tensors: list[Tensor], group: Boxed, source: int, tag: int) -> Boxed:
    return _gloo(group).recv([_host(tensors[0])], source, tag).boxed()


@_kernel
def barrier(_tensor: Tensor, group: Boxed, *_: object) -> Boxed:
    # torch makes the tensor on the accelerator, even for a group that only has gloo.
    unboxed = c10d.ProcessGroup.unbox(group)
    _finish(unboxed._get_backend(unboxed._device_types[0]).barrier())
    return done([])


@_kernel
def recv_any_source_(*_: object) -> NoReturn:
    refuse("unsupported-collective", "hccl cannot receive from any source", "pass src to recv()")


@_kernel
def allgather_coalesced_(*_: object) -> NoReturn:
    refuse("unsupported-collective", "hccl does not support all_gather_coalesced", "call all_gather() for each tensor")


def fake_group(_store: object, rank: int, size: int, _timeout: timedelta) -> Any:
    """Return a backend that talks to nobody."""
    return getattr(c10d.FakeProcessGroup, "_create_internal", c10d.FakeProcessGroup)(rank, size)


def _create(store: object, rank: int, size: int, timeout: timedelta) -> Any:
    card.acquire()
    return (fake_group if settings.IS_FIT else c10d.ProcessGroupGloo)(store, rank, size, timeout)


def register() -> None:
    dist.Backend.register_backend("hccl", _create, devices=["hpu"])
