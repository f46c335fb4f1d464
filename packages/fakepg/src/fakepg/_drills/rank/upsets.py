"""Sends a rank its signal, and sets its clock ahead."""

import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fakepg._backend import sites
from fakepg._compat import cpython
from fakepg._compat.patching import Patch, Unbound
from fakepg._drills.logbook import Logbook, Readings
from fakepg._drills.rank.choices import Choices
from fakepg._model import Frame
from fakepg._model.variation import Place, Variation
from fakepg._observe.events import Subscriber, Update

SIGNALS = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP", "SIGXCPU")
"""Those by which schedulers warn of an end."""
CLOCK = Place("clock")
_SECONDS_A_STEP = 10**7


class Upsets(Subscriber):
    def __init__(self, variation: Variation, book: Logbook, choices: Choices) -> None:
        self._is_control, self._book, self._choices = variation.is_control, book, choices
        self._is_ahead = False

    def patches(self) -> list[Patch]:
        why, names = "Each rank has a clock of its own", ("time", "monotonic", "perf_counter")
        return [
            Patch("time", " ".join(names), functools.partial(self._clock, 1), why),
            Patch("time", "_ns ".join([*names, ""]), functools.partial(self._clock, 10**9), why),
        ]

    def _clock(self, units: int, real: Callable[[], Any]) -> Any:
        """Only the user's own lines see the change. A library's timeouts stay as they are."""

        def now() -> Any:
            steps = len(self._book.steps)
            if not steps or sites.owner(cpython.frame_at(1).f_code.co_filename) != "user":
                return real()
            if self._is_control:
                self._book.readings.setdefault(CLOCK, Readings())
            elif (choice := self._choices.at(CLOCK)) and self._choices.take(choice):
                self._is_ahead = True
            return real() + steps * _SECONDS_A_STEP * units if self._is_ahead else real()

        return Unbound(now)

    def update_ended(self, update: Update) -> None:
        if self._is_control and update.step == 1:
            self._book.handlers = dict(_handlers())

    def deliver(self) -> None:
        """Call this between two steps, where an error of the handler's reaches the script."""
        if threading.current_thread() is not threading.main_thread():
            return
        for choice in [*self._choices.of_kind("signal")]:
            if choice.at == len(self._book.steps) and choice not in self._book.applied:
                if self._choices.take(choice):
                    self._book.is_in_handler = True
                    signal.raise_signal(signal.Signals[choice.place.inner])
                    self._book.is_in_handler = False
                self._choices.trace_lines()


def _handlers() -> Iterator[tuple[str, Frame | None]]:
    for name in SIGNALS:
        handler = signal.getsignal(signal.Signals[name])
        if callable(handler) and handler is not signal.default_int_handler:
            yield name, _start_of(handler)


def _start_of(handler: Any) -> Frame | None:
    code = getattr(inspect.unwrap(getattr(handler, "func", handler)), "__code__", None)
    return sites.frame_at(code.co_filename, code.co_firstlineno, code.co_name) if code else None
