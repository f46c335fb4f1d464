"""What stands in for a GPU: its streams, its events, and the answers to questions about it."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from fakepg._compat import linux


class Mark(NamedTuple):
    """A moment of a planned run, and the collective that made it no earlier."""

    time: float = 0.0
    cause: Any = None


class Stream:
    """Work on the CPU is done when its call returns, so only a plan has anything to wait for."""

    cuda_stream = stream_id = priority = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.mark = Mark()

    def wait_event(self, event: "Event") -> None:
        present.join(self, event.mark)

    def wait_stream(self, stream: "Stream") -> None:
        present.join(self, stream.mark)

    def record_event(self, event: "Event | None" = None) -> "Event":
        return (event or Event()).record(self)

    def synchronize(self) -> None:
        present.join(present.main, self.mark)

    def query(self) -> bool:
        return True

    def __enter__(self) -> "Stream":
        present.streams.stack.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        present.streams.stack.pop()


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.mark = Mark()
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> "Event":
        self.mark = (stream or present.stream).mark
        self._seconds = present.seconds(self.mark)
        return self

    def wait(self, stream: Stream | None = None) -> None:
        (stream or present.stream).wait_event(self)

    def synchronize(self) -> None:
        present.join(present.main, self.mark)

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be recorded before elapsed_time")
        return (end_event._seconds - self._seconds) * 1e3


class _Streams(threading.local):
    def __init__(self, main: Stream) -> None:
        self.stack = [main]


class Gpu:
    """Its memory is the machine's, and what it has allocated is what the process has."""

    name = "CPU (fakepg)"

    def __init__(self) -> None:
        self.index = 0
        self.main = Stream()
        self.streams = _Streams(self.main)
        self._peak = 0

    @property
    def stream(self) -> Stream:
        return self.streams.stack[-1]

    def join(self, stream: Stream, mark: Mark) -> None:
        """Make a stream wait for a moment."""

    def seconds(self, mark: Mark) -> float:
        return time.perf_counter()

    def capacity(self) -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def memory(self, which: str, peak: bool) -> int:
        """`which` is "allocated" or "reserved". The peak is the most that has been asked about."""
        resident = linux.resident_memory()
        self._peak = max(self._peak, resident)
        return self._peak if peak else resident

    def reset_peaks(self) -> None:
        self._peak = 0

    def empty_cache(self) -> None:
        pass

    def properties(self) -> SimpleNamespace:
        return SimpleNamespace(
            name=self.name,
            total_memory=self.capacity(),
            major=9,
            minor=0,
            multi_processor_count=132,
        )


present = Gpu()


def on_stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return stream or contextlib.nullcontext()


@contextlib.contextmanager
def using(gpu: Gpu) -> Iterator[None]:
    global present
    before, present = present, gpu
    try:
        yield
    finally:
        present = before
