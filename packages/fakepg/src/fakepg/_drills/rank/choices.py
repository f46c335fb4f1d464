"""Decides whether a rank takes a choice now, and notes the user's lines that follow the first."""

import collections
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from fakepg._backend import sites
from fakepg._compat import cpython
from fakepg._drills.logbook import Line, Logbook
from fakepg._model.variation import Choice, Kind, Place, Variation

MOST_LINES = 50_000
_MOST_TIMES = 256
"""That one choice is taken. A loop that waits for the other side then ends."""


def place_here(kind: Kind, name: str = "") -> Place:
    site = sites.current()
    inner = "".join(f"{file}:{line} " for file, line, _ in site.inner[:1])
    return Place(kind, site.stack[0] if site.stack else None, inner + name)


class Choices:
    def __init__(self, variation: Variation, book: Logbook) -> None:
        self.rank = -1
        self._variation, self._book = variation, book
        self._own: dict[Place, Choice] = {}
        self._times = collections.Counter[Choice]()

    def join(self, rank: int) -> None:
        self.rank = rank
        self._own = {each.place: each for each in self._variation.choices if rank in each.ranks}

    def stop(self) -> None:
        self._own = {}
        if self._book.lines:
            sys.settrace(None)

    def __bool__(self) -> bool:
        return bool(self._own)

    def at(self, place: Place) -> Choice | None:
        return self._own.get(place)

    def of_kind(self, kind: Kind) -> Iterator[Choice]:
        return (each for each in self._own.values() if each.place.kind == kind)

    def take(self, choice: Choice) -> int:
        """How often it has been taken, with this time. With 0, leave things as they are."""
        if self._times[choice] >= _MOST_TIMES:
            return 0
        self._times[choice] += 1
        self._book.applied = [*(each for each in self._book.applied if each != choice), choice]
        if choice.place.kind != "signal":  # Its handler's lines are no branch.
            self.trace_lines()
        return 0 if self._variation.is_pretence else self._times[choice]

    def trace_lines(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if not (self._variation.traces_lines and is_main) or self._book.lines:
            return
        frames = [each for each, _ in traceback.walk_stack(cpython.frame_at()) if is_users(each)]
        for frame in frames:
            frame.f_trace = self._step
        if frames:
            self._step(frames[0], "line", None)
            sys.settrace(lambda frame, *_: self._step if is_users(frame) else None)

    def _step(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            frame = users_caller(frame) or frame
        if event in ("line", "return"):
            code, is_return = frame.f_code, event == "return"
            self._book.lines.append(Line(code.co_filename, frame.f_lineno, code.co_name, is_return))
            if len(self._book.lines) >= MOST_LINES:
                sys.settrace(None)
        return self._step


def users_caller(frame: FrameType) -> FrameType | None:
    callers = (each for each, _ in traceback.walk_stack(frame) if each is not frame)
    return next(filter(is_users, callers), None)


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith("<") and sites.owner(file) == "user"
