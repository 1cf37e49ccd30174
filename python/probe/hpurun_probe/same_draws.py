"""For `hpurun compare`: every random draw is made on the host, so that two devices get the same numbers.

A second run of each side also adds noise of the size of rounding. How far that moves it gives the tolerances.
"""

from __future__ import annotations

import functools
import re
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from . import settings
from .batches import tensors_in
from .patching import around

# Operators that add many numbers up, which each device does in its own order.
_SUMS = re.compile(r"mm$|mv$|dot$|matmul|linear|conv|_norm|softmax|attention|rnn|lstm|gru|loss")
# These are marked as random for their dropout, but also do the model's work.
_FUSED = re.compile(r"attention|rnn|lstm|gru")
# In units of the last place. A narrow float is summed in float32, and rounded once.
NOISE = {torch.float64: 32.0, torch.float32: 32.0, torch.bfloat16: 0.5, torch.float16: 0.5}
# Small enough that float16 gradients do not overflow in the first steps, which the scaler would skip.
INITIAL_LOSS_SCALE = 128.0

_noise = torch.Generator()


@functools.cache
def _host_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _mask(
    shape: torch.Size, probability: float | torch.Tensor, generator: torch.Generator | None = None
) -> torch.Tensor:
    """PyTorch's own Bernoulli draws depend on the CPU's maths library."""
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") < probability


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Draws also depend on the layout and the width of the tensor that they fill."""
    tensor = tensor.cpu().contiguous()
    return tensor.float() if tensor.is_floating_point() else tensor


def _draw(operator: Any, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if (generator := options.get("generator")) is not None and generator.device.type != "cpu":
        generator = options["generator"] = _host_generator(generator.initial_seed())
    if name == "native_dropout":
        values, dropped, is_training = args
        if is_training is False:
            return operator(*args)
        mask = _mask(values.shape, 1 - dropped).to(values.device)
        return values * mask * (1 / (1 - dropped) if dropped < 1 else 0), mask
    if name == "bernoulli_":
        probability = tree_map_only(torch.Tensor, _on_host, args[1] if len(args) > 1 else 0.5)
        return args[0].copy_(_mask(args[0].shape, probability, generator))
    first = next(tensors_in(args), None)
    device = options.get("device") or ("cpu" if first is None else first.device)
    if torch.device(device).type == "meta":
        return operator(*args, **options)
    target = args[0] if name.endswith("_") else options.get("out")
    dtype = options.get("dtype") or (None if first is None else first.dtype)
    args, options = tree_map_only(torch.Tensor, _on_host, (args, options))
    if "device" in options:
        options["device"] = torch.device("cpu")
    if options.get("dtype") in NOISE:
        options["dtype"] = torch.float32
    drawn = operator(*args, **options)
    if target is not None:
        return (target if target.shape == drawn.shape else target.resize_(drawn.shape)).copy_(drawn)
    return tree_map_only(torch.Tensor, lambda it: it.to(device, dtype if it.is_floating_point() else None), drawn)


def _with_noise(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in NOISE or type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return tensor
    values = tensor.cpu().to(torch.promote_types(tensor.dtype, torch.float32))
    sizes = values.abs().nan_to_num(0.0, 0.0, 0.0)
    noise = (
        torch.randn(values.shape, generator=_noise, device="cpu") * NOISE[tensor.dtype] * torch.finfo(tensor.dtype).eps
    )
    # The error of a wide sum follows the size of its terms, even where they cancel. An exact zero is exact anywhere.
    if tensor.element_size() > 2:
        sizes = sizes + sizes.mean() * (sizes > 0)
    return tensor.copy_((values + sizes * noise).to(tensor.dtype))


class SameDraws(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = operator.overloadpacket.__name__, dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded in operator.tags and not types and not _FUSED.search(name):
            return _draw(operator, name, args, options)
        result = operator(*args, **options)
        if settings.ADD_ROUNDING_NOISE and _SUMS.search(name) and not operator._schema.is_mutable:
            is_backward = torch._C._current_graph_task_id() != -1
            if is_backward or any(tensor.requires_grad for tensor in tensors_in(args)):
                # A forward operator's other results are counts and workspaces for its backward pass.
                for tensor in list(tensors_in(result))[: None if is_backward else 1]:
                    _with_noise(tensor)
        return result


# PyTorch crashes if it suspends a mode that nothing else refers to.
_MODE = cast(Any, SameDraws)()


def _unfuse_attention_with_dropout() -> None:
    stock = torch.nn.functional.scaled_dot_product_attention

    @functools.wraps(stock)
    def attention(*args: Any, **options: Any) -> torch.Tensor:
        if not options.get("dropout_p", args[4] if len(args) > 4 else 0):
            return stock(*args, **options)
        with sdpa_kernel(SDPBackend.MATH):
            return stock(*args, **options)

    torch.nn.functional.scaled_dot_product_attention = attention


def start(seed: int) -> None:
    def lower_scale(_result: None, scaler: Any, *_: object, **_options: object) -> None:
        scaler._init_scale = min(getattr(scaler, "_init_scale", INITIAL_LOSS_SCALE), INITIAL_LOSS_SCALE)

    torch.default_generator.manual_seed(seed)
    _unfuse_attention_with_dropout()
    around(torch.amp.GradScaler, "__init__", after=lower_scale)  # type: ignore[attr-defined]
    _MODE.__enter__()
