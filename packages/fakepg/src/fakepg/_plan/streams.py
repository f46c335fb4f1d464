"""A stream's time, and the streams that a job on a CPU mesh uses in place of a GPU's."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from fakepg._compat.patching import Patch, by, giving


class Mark(NamedTuple):
    """A moment of a planned run, and the collective that made it no earlier."""

    time: float = 0.0
    cause: Any = None


class Stream:
    mark = Mark()

    def wait(self, mark: Mark, is_main: bool) -> None:
        time, cause = mark
        if cause is not None and cause.needed is None:
            cause.needed = self.mark.time
        if time > self.mark.time:
            if is_main and cause is not None:
                cause.exposed += time - self.mark.time
            self.mark = Mark(time, None if is_main else cause)


class HostStreams(threading.local):
    """The number of the current one. Those of the virtual GPU are positive, and these are not."""

    number = 0


def host_patches(
    current: HostStreams, mark: Callable[[int], Mark], join: Callable[[int, Mark], None]
) -> list[Patch]:
    class Event:
        recorded = Mark()

        def record(self, stream: "HostStream | None" = None) -> "Event":
            self.recorded = mark(stream.number if stream else current.number)
            return self

        def wait(self, stream: "HostStream | None" = None) -> None:
            join(stream.number if stream else current.number, self.recorded)

        def synchronize(self) -> None:
            join(0, self.recorded)

        def query(self) -> bool:
            return True

    class HostStream:
        def __init__(self, priority: int = 0, number: int | None = None) -> None:
            self.number = -id(self) if number is None else number

        def record_event(self) -> Event:
            return Event().record(self)

        def wait_event(self, event: Event) -> None:
            event.wait(self)

        def wait_stream(self, stream: "HostStream") -> None:
            self.wait_event(stream.record_event())

    @contextlib.contextmanager
    def on_stream(stream: HostStream | None) -> Any:
        before, current.number = current.number, stream.number if stream else current.number
        try:
            yield
        finally:
            current.number = before

    reason = "FSDP on a CPU mesh uses these, and they decide what overlaps"
    return [
        Patch("torch.cpu", "Stream", by(HostStream), reason),
        Patch("torch.cpu", "Event", by(Event), reason),
        Patch("torch.cpu", "stream", by(on_stream), reason),
        Patch("torch.cpu", "current_stream", giving(lambda: HostStream(0, current.number)), reason),
    ]
