"""Streams and events. Work has always finished here, and times are the host's."""

import contextlib
import time
from collections.abc import Iterator

import torch
from hpurun_emulator import rehearsal

__all__ = ["Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"]


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._timed = enable_timing
        self._time: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        rehearsal.host_sync()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._timed and end_event._timed) or self._time is None or end_event._time is None:
            raise RuntimeError("both events must be created with enable_timing=True, and recorded")
        return (end_event._time - self._time) * 1000


class Stream(torch.Stream):
    def __new__(cls, device: object = None, priority: int = 0) -> "Stream":
        return super().__new__(cls, "hpu")  # type: ignore[return-value]

    def __init__(self, device: object = None, priority: int = 0) -> None:
        pass

    def wait_event(self, event: Event) -> None:  # type: ignore[override]
        pass

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        rehearsal.host_sync()


def current_stream(device: object = None) -> Stream:
    return Stream()


default_stream = current_stream


def set_stream(stream: Stream) -> None:
    pass


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    yield
