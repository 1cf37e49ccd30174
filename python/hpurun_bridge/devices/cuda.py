"""NVIDIA GPUs."""

import warnings
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hpurun_bridge import models
from hpurun_bridge.devices.base import Adapter
from hpurun_bridge.settings import Settings, UsageError


class Cuda(Adapter):
    backend = "nccl"
    compile_backend = "inductor"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if gpus == 0:
            raise UsageError(
                f"PyTorch {torch.__version__} finds no usable CUDA device",
                "check nvidia-smi, and that torch is a CUDA build; to train on the CPU, pass --device cpu",
            )
        # A launcher may show each rank only its own GPU.
        self.device = torch.device("cuda", settings.local_rank if gpus > 1 else 0)
        torch.cuda.set_device(self.device)
        torch.backends.cudnn.benchmark = True

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def model(self) -> nn.Module:
        model = models.build(self.settings, pool_first=True)
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def distribute(self, model: nn.Module) -> nn.Module:
        return DistributedDataParallel(
            model, device_ids=[self.device], broadcast_buffers=False, gradient_as_bucket_view=True
        )

    def record_graphs(self, model: nn.Module) -> None:
        images = torch.zeros(self.settings.batch_size, 1, 28, 28, device=self.device)
        with self.autocast(), warnings.catch_warnings():
            # PyTorch warns about the streams and the context of its own warm-up passes.
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream|Attempting to run cuBLAS")
            torch.cuda.make_graphed_callables(model, (images,))

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def autocast(self) -> AbstractContextManager[object]:
        settings = self.settings
        return torch.autocast("cuda", torch.bfloat16, enabled=settings.autocast, cache_enabled=not settings.graphs)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()
