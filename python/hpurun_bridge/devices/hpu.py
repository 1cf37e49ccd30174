"""Intel Gaudi cards. The mode and this rank's card were set in the environment before Python started."""

from contextlib import AbstractContextManager

import habana_frameworks.torch.core as htcore
import habana_frameworks.torch.distributed.hccl  # noqa: F401  (registers the backend)
import torch
from habana_frameworks.torch import hpu
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hpurun_bridge import models
from hpurun_bridge.devices.base import Adapter
from hpurun_bridge.settings import Settings, UsageError


class Hpu(Adapter):
    backend = "hccl"
    compile_backend = "hpu_backend"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not hpu.is_available():
            raise UsageError("the Habana bridge finds no usable card", "run `hpurun check` in this container")
        # A process has one card, the one that HLS_MODULE_ID names, so there is no index.
        self.device = torch.device("hpu")

    def name(self) -> str:
        return str(hpu.get_device_name())

    def model(self) -> nn.Module:
        return models.build(self.settings).to(self.device)

    def distribute(self, model: nn.Module) -> nn.Module:
        return DistributedDataParallel(model, bucket_cap_mb=100, broadcast_buffers=False, gradient_as_bucket_view=True)

    def record_graphs(self, model: nn.Module) -> None:
        from habana_frameworks.torch.hpu.graphs import ModuleCacher  # exists only in lazy mode

        ModuleCacher(max_graphs=2)(model)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def seed(self, seed: int) -> None:
        if self.settings.mode == "compile":
            # Compiled graphs take their seeds from the CPU's generator, and take new ones only after this call.
            torch.manual_seed(seed)
        else:
            hpu.random.manual_seed(seed)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast("hpu", dtype=torch.bfloat16, enabled=self.settings.autocast)

    def end_graph(self) -> None:
        if self.settings.mode == "lazy":
            htcore.mark_step()

    def synchronize(self) -> None:
        hpu.synchronize()

    def peak_bytes(self) -> int:
        return int(hpu.max_memory_allocated())
