"""Decides for all ranks of a check which updates go on the tape, and when training stops.

The first rank to ask about an update decides for the others, so no rank waits for another.
"""

import time
from collections.abc import Callable, Sequence

from fakepg._launch.output import has_terminal
from fakepg._model import Config, text
from fakepg._model.turn import Turn

_MOST_TAPED = 16
"""Besides the first updates. Each keeps its activations until the job ends."""
_PROGRESS_SECONDS = 10


class Pace:
    def __init__(self, config: Config, notice: Callable[[str], None]) -> None:
        self._budget = config.budget if config.steps is None else None
        self._notice = notice if has_terminal() else None
        self._taped: set[int] = set()
        self._decided = -1
        self._stop_at: int | None = None
        self._started_at = self._shown_at = self._decided_at = 0.0

    @property
    def seconds(self) -> float:
        """From the first update to the latest."""
        return self._decided_at - self._started_at

    def turn(self, update: int, steps: int, wanted: Sequence[int]) -> Turn:
        """For a rank that has taken `steps` steps, and is about to work toward this update.

        It wants those updates on the tape. If that comes too late, it gets the next that are open.
        """
        if wanted and not self._taped >= {*wanted}:
            delay = max(self._decided + 1 - min(wanted), 0)
            if len(taped := self._taped | {each + delay for each in wanted}) <= _MOST_TAPED:
                self._taped = taped
        if update > self._decided:
            self._decide(update, steps)
        return Turn(update in self._taped, self._stop_at is not None and update >= self._stop_at)

    def _decide(self, update: int, steps: int) -> None:
        self._decided, now = update, time.monotonic()
        if not self._started_at:
            self._started_at = self._shown_at = now
        self._decided_at = now
        seconds = self.seconds
        is_due = self._budget is not None and seconds > self._budget and update not in self._taped
        if is_due and self._stop_at is None:
            self._stop_at = update
        if self._notice and now - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = now
            limit = f", and stops at {self._budget:g} s" if self._budget else ""
            self._notice(f"{text.counted(steps, 'step')} so far. It is at {seconds:.0f} s{limit}")
