"""The file of `--save-model` and `--checkpoint`: Intel's dict of `model`, `optimizer` and `epoch`."""

import io
from collections.abc import Mapping

import torch

from hpurun_bridge import models, optimizers
from hpurun_bridge.raw import RawState, from_raw, to_raw
from hpurun_bridge.settings import Settings, UsageError

COUNTER = "num_batches_tracked"


def write(settings: Settings, state: RawState, epoch: int, steps: int, learning_rate: float) -> bytes:
    """Goes through a standard model and optimizer on the CPU, so that the file loads anywhere."""
    model = models.build(settings)
    standard = optimizers.TorchOptim(model, settings, steps)
    standard.optimizer.param_groups[0]["lr"] = learning_rate
    for name, tensor in {**model.state_dict(), **standard.state}.items():
        tensor.copy_(torch.tensor(steps) if name.endswith(COUNTER) else from_raw(state[name]))
    file = io.BytesIO()
    saved = {"model": model.state_dict(), "optimizer": standard.optimizer.state_dict(), "epoch": epoch}
    # In lazy mode the Habana bridge would choose protocol 4, which weights_only=True cannot read.
    torch.save(saved, file, pickle_protocol=2)
    return file.getvalue()


def read(settings: Settings, path: str) -> tuple[RawState, int]:
    """Also takes a bare state dict, and names with the prefixes that DDP and torch.compile add."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(saved, Mapping):
            raise TypeError(f"it contains a {type(saved).__name__}")
        state = {
            name.removeprefix("_orig_mod.").removeprefix("module."): to_raw(tensor)
            for name, tensor in saved.get("model", saved).items()
            if not name.endswith(COUNTER)
        }
        parameters = [name for name, _ in models.build(settings).named_parameters()]
        saved_state = saved.get("optimizer", {}).get("state", {})
        for index, name in enumerate(parameters):
            for slot in optimizers.slots_of(settings):
                if slot in saved_state.get(index, ()):
                    state[optimizers.slot_name(slot, name)] = to_raw(saved_state[index][slot])
        epoch = int(saved.get("epoch", 0))
        if not 0 <= epoch < 2**31:
            raise ValueError(f"its epoch is {epoch}")
    # A damaged file can make the unpickler raise anything.
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise UsageError(
            f"{path} cannot be read as a saved model: {reason}",
            "pass a file written by --save-model, or by torch.save(..., pickle_protocol=2) of state dicts",
        ) from error
    return state, epoch
