"""Adadelta for `cnn` and plain SGD for `wide-resnet`: torch's own, and leaner twins for the CPU."""

from typing import Protocol

import torch
from torch import Tensor, nn

from hpurun_bridge.settings import Settings

ADADELTA_SLOTS = ("square_avg", "acc_delta")
RHO = 0.9
EPSILON = 1e-6


class Optimizer(Protocol):
    state: dict[str, Tensor]
    """Its tensors, by their names in a checkpoint."""

    def step(self, learning_rate: float) -> None: ...


def slots_of(settings: Settings) -> tuple[str, ...]:
    return ADADELTA_SLOTS if settings.model == "cnn" else ()


def slot_name(slot: str, parameter: str) -> str:
    return f"optimizer.{slot}.{parameter}"


def initial_state(model: nn.Module, settings: Settings) -> dict[str, Tensor]:
    return {
        slot_name(slot, name): torch.zeros_like(parameter)
        for name, parameter in model.named_parameters()
        for slot in slots_of(settings)
    }


class TorchOptim:
    def __init__(self, model: nn.Module, settings: Settings, steps: int = 0) -> None:
        self.state = initial_state(model, settings)
        self.optimizer: torch.optim.Optimizer
        if not self.state:
            self.optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
            return
        self.optimizer = torch.optim.Adadelta(model.parameters(), rho=RHO, eps=EPSILON)
        for name, parameter in model.named_parameters():
            slots = {slot: self.state[slot_name(slot, name)] for slot in ADADELTA_SLOTS}
            self.optimizer.state[parameter] = {"step": torch.tensor(float(steps)), **slots}

    def step(self, learning_rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()


class InPlace:
    """The same updates in fewer passes over memory, and without the seconds that torch.optim takes to import."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.state = initial_state(model, settings)
        self.parameters = dict(model.named_parameters())
        self.scratch = {name: torch.empty_like(tensor) for name, tensor in self.parameters.items() if self.state}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for name, parameter in self.parameters.items():
            change = parameter.grad
            assert change is not None
            if self.state:
                square_avg, acc_delta = (self.state[slot_name(slot, name)] for slot in ADADELTA_SLOTS)
                scale = self.scratch[name]
                square_avg.mul_(RHO).addcmul_(change, change, value=1 - RHO)
                torch.add(square_avg, EPSILON, out=scale)
                change.mul_(torch.div(acc_delta + EPSILON, scale, out=scale).sqrt_())
                acc_delta.mul_(RHO).addcmul_(change, change, value=1 - RHO)
            parameter.sub_(change, alpha=learning_rate)
