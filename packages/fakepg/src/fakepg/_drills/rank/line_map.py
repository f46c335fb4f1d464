"""Notes which of the user's lines the main thread runs, and how it first gets to each."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from fakepg._backend import sites
from fakepg._compat import cpython
from fakepg._drills.logbook import Logbook
from fakepg._drills.rank.choices import is_users, users_caller
from fakepg._model import Frame


class LineMap:
    def __init__(self, book: Logbook) -> None:
        self._reached_from = book.reached_from
        self._lines: dict[tuple[str, int, str], Frame] = {}

    def start(self) -> None:
        for frame, _ in traceback.walk_stack(cpython.frame_at()):
            frame.f_trace = self._tracer(frame)
        sys.settrace(lambda frame, *_: self._tracer(frame))

    def stop(self) -> None:
        sys.settrace(None)

    def _tracer(self, frame: FrameType) -> Callable[..., Any] | None:
        if not is_users(frame):
            return None
        before = self._line_of(caller) if (caller := users_caller(frame)) else None

        def step(frame: FrameType, event: str, _: object) -> Callable[..., Any]:
            nonlocal before
            if event == "line":
                self._reached_from.setdefault(line := self._line_of(frame), before)
                before = line
            return step

        return step

    def _line_of(self, frame: FrameType) -> Frame:
        code, number = frame.f_code, frame.f_lineno
        if (key := (code.co_filename, number, code.co_name)) not in self._lines:
            self._lines[key] = sites.frame_at(*key)
        return self._lines[key]
