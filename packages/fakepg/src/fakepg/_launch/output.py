"""Passes on what ranks print, a line at a time, labelled by rank."""

import codecs
import os
import re
import sys
import time
from collections.abc import Collection, Sequence

_PATIENCE = 0.2
"""Seconds before the start of a line is shown without its end, as for a prompt."""
_LINE_START = re.compile(r"\n(?=[^\r])|\r(?!\n)")


def has_terminal() -> bool:
    """Whether someone is there to press Ctrl-C."""
    return os.isatty(0)


class Screen:
    def __init__(
        self, world_size: int, shown: Collection[int] | None, labels: Sequence[str] = ()
    ) -> None:
        self.size = world_size
        self.debugged: int | None = None
        """The rank that has the terminal. Its output is always shown, at once and as it is."""
        self.is_silent = False
        """Whether fakepg's own notices are left out too."""
        self._width = len(str(world_size - 1))
        self._shown, self._labels = shown, labels
        self._unfinished: dict[str, int] = {}  # The rank whose line each stream is in.

    def show(self, stream: str, rank: int, text: str) -> None:
        if rank == self.debugged:
            self._write(stream, text)
        elif text and (self._shown is None or rank in self._shown):
            label = self._labels[rank] if self._labels else f"[rank {rank:>{self._width}}] "
            owner = self._unfinished.pop(stream, None)
            start = "" if owner in (rank, None) else "\n"
            # A progress bar starts with a return, and so with a label of its own.
            start += label if owner != rank and not text.startswith("\r") else ""
            self._write(stream, start + _LINE_START.sub(lambda found: found[0] + label, text))
            if not text.endswith("\n"):
                self._unfinished[stream] = rank

    def finish_lines(self) -> None:
        while self._unfinished:
            self._write(self._unfinished.popitem()[0], "\n")

    def notice(self, text: str) -> None:
        if not self.is_silent:
            self.finish_lines()
            self._write("stderr", f"fakepg: {text}\n")

    def _write(self, stream: str, text: str) -> None:
        target = getattr(sys, stream)  # Whatever pytest or a notebook has put there.
        if target is not None:
            encoding = getattr(target, "encoding", None) or "utf-8"
            target.write(text.encode(encoding, "backslashreplace").decode(encoding))
            target.flush()


class Pipe:
    """One rank's stdout or stderr."""

    def __init__(self, descriptor: int, screen: Screen, stream: str, rank: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.open = True
        self.held = ""
        self._held_since = 0.0
        self._screen, self._stream, self._rank = screen, stream, rank
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def read(self) -> bool:
        """Pass on the whole lines of one read. False if there was nothing to read."""
        try:
            data = os.read(self.descriptor, 2**16)
        except BlockingIOError:
            return False
        self.open = bool(data)
        lines, end, rest = (self.held + self._decoder.decode(data, not data)).rpartition("\n")
        if end or not self.held:
            self._held_since = time.monotonic()
        self.held = rest
        self._screen.show(self._stream, self._rank, lines + end)
        self.release(now=not data or self._rank == self._screen.debugged)
        return self.open

    def release(self, now: bool) -> None:
        if self.held and (now or time.monotonic() - self._held_since > _PATIENCE):
            self._screen.show(self._stream, self._rank, self.held)
            self.held = ""
