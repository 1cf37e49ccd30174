"""Loads the compiled `hpu` device into torch."""

import ctypes
import os
import weakref

import torch

from . import build, settings


class Memory(ctypes.Structure):
    """The allocator's live counters."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("limit", "in_use", "peak", "allocations", "frees", "largest"))


# The card's random numbers are a stream of their own, as on a Gaudi.
generator = torch.Generator()
generator.seed()
# A compiled graph has another, which it seeds from the CPU's on its first run and after torch.manual_seed.
graph_generators = weakref.WeakKeyDictionary[object, torch.Generator]()

# These calls are too short to be worth releasing the interpreter's lock.
native = ctypes.PyDLL(str(build.ensure_library()))
native.hpurun_start.argtypes = (ctypes.c_bool, ctypes.c_int64, ctypes.c_void_p)
native.hpurun_start.restype = ctypes.POINTER(Memory)
memory: Memory = native.hpurun_start(
    settings.is_lazy(),
    settings.CARD_MEMORY,
    generator._cdata,  # type: ignore[attr-defined]
).contents
if os.environ.get("PT_HPU_ERROR_HANDLER", "1").lower() not in ("0", "false"):
    native.hpurun_take_sigint()

# Backward passes then run on the script's thread, where its line can be found, and share its thread pool.
torch.autograd.set_multithreading_enabled(False)


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor on the same memory."""
    view: torch.Tensor = torch.ops.hpurun_emulator.on_host(tensor.detach())
    return view
