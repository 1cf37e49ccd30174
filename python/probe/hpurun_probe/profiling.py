"""`run --profile`: a few steps after the warm-up under torch.profiler."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from . import channel, settings
from .work import WARM_UP_STEPS

PROFILED_STEPS = 3
TOP_OPERATORS = 15
TRACE_FILE = "profile.json"


def _bridge_counts() -> dict[str, object] | None:
    """What Intel's bridge has counted since the script began."""
    metrics = sys.modules.get("habana_frameworks.torch.hpu.metrics")
    if not settings.HAS_REAL_GAUDI or metrics is None:
        return None
    compiled, fallbacks = (dict(metrics.metric_global(it).stats()) for it in ("graph_compilation", "cpu_fallback"))
    return {
        "compilations": compiled["TotalNumber"],
        "cpu_fallbacks": fallbacks["TotalNumber"],
        "cpu_fallback_operators": dict(fallbacks.get("FallbackOps", {})),
    }


def _operator(event: Any) -> dict[str, Any]:
    return {
        "name": event.key,
        "calls": event.count,
        "cpu_seconds": event.self_cpu_time_total / 1e6,
        "device_seconds": event.self_device_time_total / 1e6,
    }


class Profiler:
    def __init__(self) -> None:
        self.running: Any = None
        self.steps = 0
        self.operators: list[dict[str, Any]] = []
        # A run that ends sooner is profiled sooner.
        self.start_after = max(1, min(WARM_UP_STEPS, (settings.LAST_STEP or sys.maxsize) - PROFILED_STEPS))

    @property
    def is_running(self) -> bool:
        return self.running is not None

    def on_step(self, steps_done: int, device: str) -> bool:
        """Say whether this took time that is not the script's."""
        if self.is_running:
            self.steps += 1
            if self.steps == PROFILED_STEPS:
                self.finish()
            return True
        # PyTorch runs one profiler at a time, and the script's own comes first.
        if steps_done < self.start_after or self.steps or torch._C._autograd._profiler_enabled():
            return False
        kinds: Any = torch.profiler.ProfilerActivity
        self.running = torch.profiler.profile(activities={kinds.CPU, getattr(kinds, device.upper(), kinds.CPU)})
        self.running.start()
        return True

    def finish(self) -> None:
        running, self.running = self.running, None
        if running is not None:
            running.stop()
            running.export_chrome_trace(os.path.join(settings.RUN_FOLDER, TRACE_FILE))
            operators = map(_operator, running.key_averages())
            self.operators = sorted(operators, key=lambda it: (-it["device_seconds"], -it["cpu_seconds"]))
        if self.steps:
            top = self.operators[:TOP_OPERATORS]
            channel.send("profile", file=TRACE_FILE, steps=self.steps, operators=top, bridge=_bridge_counts())
