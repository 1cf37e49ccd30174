"""For `hpurun compare`: each parameter's gradient and change in the first steps, folded into a few signed sums."""

from __future__ import annotations

import functools
import gc
import hashlib
import json
import os
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import settings

TRACE_FILE = "trace.json"
FORMAT = 1
# A prime, so that no row or channel of a tensor falls into one sum.
SUMS = 61
CHUNK = SUMS * 8192
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")


def _signs(name: str, count: int) -> torch.Tensor:
    """The same on every machine and in every release of PyTorch."""
    random = bytearray(hashlib.shake_128(name.encode()).digest(count))
    return (torch.frombuffer(random, dtype=torch.uint8) % 2).double() * 2 - 1


@functools.cache
def _signs_in_chunk() -> torch.Tensor:
    return _signs("elements", CHUNK)


def _sketch(tensor: Any) -> torch.Tensor:
    """A count sketch. It is linear, so the difference of two sketches is the sketch of the difference."""
    sums = torch.zeros(SUMS, dtype=torch.float64, device="cpu")
    if tensor is None:
        return sums
    with _disable_current_modes():
        values = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().cpu().to_dense()
        values = torch.view_as_real(values) if values.is_complex() else values
        for number, chunk in enumerate(values.reshape(-1).split(CHUNK)):
            signed = torch.nn.functional.pad(chunk * _signs_in_chunk()[: len(chunk)], (0, -len(chunk) % SUMS))
            sums += signed.view(-1, SUMS).sum(0) * _signs(str(number), SUMS)
    return sums


def _stored(sketch: torch.Tensor) -> list[float] | None:
    return [float(f"{value:.7g}") for value in sketch.tolist()] if sketch.float().isfinite().all() else None


def _state_dict_names() -> dict[int, str]:
    """Each parameter's name in the outermost module that has it, without the wrappers around that."""
    # `isinstance` would wake the lazy objects of some libraries.
    modules = [it for it in gc.get_objects() if issubclass(type(it), torch.nn.Module) and "_modules" in vars(it)]
    inner = {id(child) for module in modules for child in module.children()}
    roots = [list(module.named_parameters()) for module in modules if id(module) not in inner]
    return {
        id(weight): ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        for root in sorted(roots, key=len)
        for name, weight in root
    }


def _weights(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


class Tracer:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.initial: dict[str, torch.Tensor] = {}
        self.gradients: dict[str, torch.Tensor] = {}
        self.changes: dict[str, torch.Tensor] = {}
        self.steps: list[dict[str, object]] = []
        self.devices: set[str] = set()
        self.optimizers = 0

    def _name(self, weights: list[torch.Tensor]) -> None:
        new = {id(weight): weight for weight in weights if id(weight) not in self.names}
        if not new:
            return
        self.optimizers += 1
        known = _state_dict_names()
        # In the model's order, which an optimizer's groups need not keep.
        for key in [*filter(new.__contains__, known), *(key for key in new if key not in known)]:
            name = known.get(key, "parameter")
            name = name if self.optimizers == 1 else f"{name} (optimizer {self.optimizers})"
            while name in self.initial:
                name += "'"
            self.names[key], self.initial[name] = name, _sketch(new[key])
            self.devices.add(new[key].device.type)

    def before_update(self, optimizer: Any) -> None:
        self._name(_weights(optimizer))
        # A fused optimizer gets its gradients with the scaler's factor still in them.
        scale = getattr(optimizer, "grad_scale", None)
        for weight in _weights(optimizer):
            self.gradients[self.names[id(weight)]] = _sketch(weight.grad) / (1.0 if scale is None else float(scale))

    def after_update(self, optimizer: Any) -> None:
        for weight in _weights(optimizer):
            name = self.names[id(weight)]
            self.changes[name] = _sketch(weight) - self.initial[name]

    def on_step(self, loss: float | None) -> None:
        layers = [
            {"name": name, "gradient": _stored(self.gradients[name]), "weight_change": _stored(self.changes[name])}
            for name in self.initial
            if name in self.changes
        ]
        self.steps.append({"loss": loss, "layers": layers})
        self.changes = {}

    def finish(self) -> None:
        initial = [[name, _stored(sketch)] for name, sketch in self.initial.items()]
        trace = {"format": FORMAT, "devices": sorted(self.devices), "initial_weights": initial, "steps": self.steps}
        with open(os.path.join(settings.RUN_FOLDER, TRACE_FILE), "w") as file:
            json.dump(trace, file)
