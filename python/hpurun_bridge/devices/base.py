"""What a device adapter decides."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from hpurun_bridge import optimizers
from hpurun_bridge.settings import Settings


class Adapter(ABC):
    device: torch.device
    backend: str
    """The process group's."""
    compile_backend: str

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def model(self) -> nn.Module:
        """The model, on the device."""

    def optimizer(self, model: nn.Module) -> optimizers.Optimizer:
        return optimizers.TorchOptim(model, self.settings)

    @abstractmethod
    def distribute(self, model: nn.Module) -> nn.Module:
        """The model under DistributedDataParallel."""

    def record_graphs(self, model: nn.Module) -> None:
        """Makes the model replay a recorded graph, for `--graphs`."""
        raise NotImplementedError(f"{self.device.type} does not support --graphs")

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """Copies input to the device without waiting for earlier steps."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seeds the generator that dropout draws from."""

    @abstractmethod
    def autocast(self) -> AbstractContextManager[object]: ...

    def end_graph(self) -> None:  # noqa: B027
        """Called after the backward pass, the optimizer's step and each test batch."""

    def predict(self, model: nn.Module, images: Tensor) -> Tensor:
        logits: Tensor = model(images)
        return logits

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def peak_bytes(self) -> int | None: ...
