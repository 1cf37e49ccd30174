"""What becomes of an argument that names a GPU."""

from typing import Any

import torch


def on_card(device: Any) -> Any:
    """A GPU, by name or number, becomes this process's card."""
    is_number = isinstance(device, int) and not isinstance(device, bool)
    is_name = isinstance(device, (str, torch.device))  # torch.compile cannot trace `|`
    is_cuda = is_name and str(device).startswith("cuda")
    return "hpu" if is_number or is_cuda else device
