"""Attention that keeps no matrix of scores on the card, as Intel's fused kernel does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import settings
from .device import generator, host_view


@contextlib.contextmanager
def _on_the_host(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[], device_type="hpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(seed)
        yield


def _count(q: Tensor, k: Tensor, v: Tensor, passes: int) -> None:
    from .fit import work

    work.on_card.add_products(passes * q.shape[:-1].numel() * k.size(-2) * (q.size(-1) + v.size(-1)), q.dtype)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, attend: Any) -> Tensor:
        context.save_for_backward(q, k, v, mask)
        context.attend, result = attend, q.new_empty(*q.shape[:-1], v.size(-1))
        if settings.IS_FIT:
            _count(q, k, v, passes=1)
            return result
        # The backward pass must drop the same scores.
        context.seed = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
        with _on_the_host(context.seed):
            host_view(result).copy_(attend(*_in_float32(q, k, v, mask)))
        return result

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask = context.saved_tensors
        gradients = [torch.empty_like(tensor) for tensor in (q, k, v)]
        if settings.IS_FIT:
            _count(q, k, v, passes=2)
            return *gradients, None, None
        with _on_the_host(context.seed), torch.enable_grad():
            *inputs, host_mask = _in_float32(q, k, v, mask)
            result = context.attend(*(tensor.requires_grad_() for tensor in inputs), host_mask)
            for gradient, found in zip(
                gradients, torch.autograd.grad(result, inputs, host_view(slope).float()), strict=True
            ):
                host_view(gradient).copy_(found)
        return *gradients, None, None


def _in_float32(*tensors: Tensor | None) -> list[Any]:
    return [it if it is None else host_view(it).float() if it.is_floating_point() else host_view(it) for it in tensors]
