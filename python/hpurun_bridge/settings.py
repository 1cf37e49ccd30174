"""What Rust tells the bridge, and how the bridge reports an error."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Settings:
    model: Literal["cnn", "wide-resnet"]
    device: Literal["hpu", "cuda", "cpu"]
    mode: Literal["lazy", "eager", "compile"]
    autocast: bool
    dropout: bool
    graphs: bool
    batch_size: int
    rank: int
    world_size: int
    local_rank: int


class UsageError(Exception):
    """Something that the user can fix. It is shown without a traceback."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message, fix)
