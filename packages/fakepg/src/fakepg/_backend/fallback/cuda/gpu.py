"""What stands in for a GPU: its streams, its events, and the answers to questions about it."""

import contextlib
import os
import time
from types import SimpleNamespace

from fakepg._compat import linux


class Stream(contextlib.nullcontext[None]):
    """Work on the CPU is done when its call returns, so there is nothing to wait for."""

    cuda_stream = stream_id = priority = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def synchronize(self, *other: object) -> None:
        pass

    wait_event = wait_stream = synchronize

    def record_event(self, event: "Event | None" = None) -> "Event":
        return (event or Event()).record()

    def query(self) -> bool:
        return True


class Event(Stream):
    seconds: float | None = None
    wait = Stream.synchronize

    def record(self, stream: Stream | None = None) -> "Event":
        self.seconds = time.perf_counter()
        return self

    def elapsed_time(self, end_event: "Event") -> float:
        if self.seconds is None or end_event.seconds is None:
            raise RuntimeError("both events must be recorded before elapsed_time")
        return (end_event.seconds - self.seconds) * 1e3


class Gpu:
    """Its memory is the machine's, and what it has allocated is what the process has."""

    name = "CPU (fakepg)"

    def __init__(self) -> None:
        self.index = 0
        self._peak = 0

    def capacity(self) -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def memory(self, which: str, peak: bool) -> int:
        """`which` is "allocated" or "reserved". The peak is the most that has been asked about."""
        resident = linux.resident_memory()
        self._peak = max(self._peak, resident)
        return self._peak if peak else resident

    def reset_peaks(self) -> None:
        self._peak = 0

    def properties(self) -> SimpleNamespace:
        return SimpleNamespace(
            name=self.name,
            total_memory=self.capacity(),
            major=9,
            minor=0,
            multi_processor_count=132,
        )


present = Gpu()
