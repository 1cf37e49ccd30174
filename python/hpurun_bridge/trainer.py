"""One step, one prediction and access to the tensors. The loop around them is Rust's."""

from contextlib import ExitStack
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from hpurun_bridge import torch_file
from hpurun_bridge.devices import adapter_for
from hpurun_bridge.raw import RawState, from_raw, to_raw
from hpurun_bridge.settings import Settings


class Trainer:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.adapter = adapter_for(settings)
        self.model = self.adapter.model()
        # After the move, since lazy mode replaces the parameters during it.
        self.optimizer = self.adapter.optimizer(self.model)
        if settings.graphs:
            self.adapter.record_graphs(self.model)
        self.trained = self.model
        if settings.world_size > 1:
            dist.init_process_group(self.adapter.backend, rank=settings.rank, world_size=settings.world_size)
            self.trained = self.adapter.distribute(self.model)
        self.tested = self.model
        if settings.mode == "compile":
            self.trained, self.tested = self.compiled(self.trained), self.compiled(self.tested)
        self.loss = torch.zeros(())
        self.without_exchange = ExitStack()
        if settings.world_size > 1:
            self.settle_buckets()

    def compiled(self, model: nn.Module) -> nn.Module:
        return cast(nn.Module, torch.compile(model, backend=self.adapter.compile_backend, dynamic=False))

    def settle_buckets(self) -> None:
        """DDP regroups its gradients after its first pass, and their places decide the order of the sums.

        With that pass spent here, the first step after a resume rounds exactly as it would have without one.
        Rust loads every tensor afterwards.
        """
        fixed_shapes = self.settings.device != "cpu" or self.settings.mode == "compile"
        rows = self.settings.batch_size if fixed_shapes else 1
        self.backward(bytearray(4 * 28 * 28 * rows), bytearray(8 * rows), bytearray(4 * rows))

    def upload(self, values: bytearray, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.adapter.upload(torch.frombuffer(values, dtype=dtype).view(-1, *shape))

    def backward(self, images: bytearray, labels: bytearray, weights: bytearray) -> None:
        self.model.zero_grad()
        with self.adapter.autocast():
            logits = self.trained(self.upload(images, torch.float32, 1, 28, 28))
        losses = functional.cross_entropy(logits.float(), self.upload(labels, torch.int64), reduction="none")
        loss = (losses * self.upload(weights, torch.float32)).sum()
        loss.backward()
        self.loss = loss.detach()
        self.adapter.end_graph()

    def step(self, images: bytearray, labels: bytearray, weights: bytearray, learning_rate: float, seed: int) -> None:
        if not self.model.training:
            self.model.train()
        self.adapter.seed(seed)
        self.backward(images, labels, weights)
        self.optimizer.step(learning_rate)
        self.adapter.end_graph()

    def gradients(self, images: bytearray, labels: bytearray, weights: bytearray) -> RawState:
        self.model.train()
        self.backward(images, labels, weights)
        parameters = self.model.named_parameters()
        return {name: to_raw(parameter.grad) for name, parameter in parameters if parameter.grad is not None}

    def exchange_gradients(self, exchange: bool) -> None:
        self.without_exchange.close()
        if not exchange:
            self.without_exchange.enter_context(cast(DistributedDataParallel, self.trained).no_sync())

    def last_loss(self) -> float:
        return self.loss.item()

    @torch.no_grad()
    def predict(self, images: bytearray) -> bytearray:
        self.model.eval()
        with self.adapter.autocast():
            logits = self.adapter.predict(self.tested, self.upload(images, torch.float32, 1, 28, 28))
        self.adapter.end_graph()
        return to_raw(logits)[1]

    def tensors(self) -> dict[str, Tensor]:
        return {**self.model.state_dict(keep_vars=True), **self.optimizer.state}

    @torch.no_grad()
    def load(self, state: RawState) -> None:
        tensors = self.tensors()
        for name, raw in state.items():
            tensors[name].copy_(from_raw(raw))
        self.synchronize()

    def export(self, names: list[str]) -> RawState:
        tensors = self.tensors()
        return {name: to_raw(tensors[name]) for name in names}

    def read_torch_file(self, path: str) -> tuple[RawState, int]:
        return torch_file.read(self.settings, path)

    def write_torch_file(self, state: RawState, epoch: int, steps: int, learning_rate: float) -> bytes:
        return torch_file.write(self.settings, state, epoch, steps, learning_rate)

    def info(self) -> tuple[str, str]:
        return self.adapter.name(), str(torch.__version__)

    def synchronize(self) -> None:
        self.adapter.synchronize()

    def peak_bytes(self) -> int | None:
        return self.adapter.peak_bytes()

    def close(self) -> None:
        if self.settings.world_size > 1:
            dist.destroy_process_group()
