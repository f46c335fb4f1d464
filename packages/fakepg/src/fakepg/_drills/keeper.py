"""Keeps a control run's files as they stand after its saves, and in the middle of one.

The first rank to end the next update decides the moment. Its weights depend on every rank, also
where the optimizer reduces the gradients. So each has ended the save, and none has begun another.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fakepg._model import Frame
from fakepg._sandbox.dry_run import Sandbox

Stack = tuple[Frame, ...]

FIRST_SAVES = 3
"""The files are kept after these, and after each line's first save in and past the first epoch."""
_MOST_SAVES = 8
DETAILED_STEPS = 3
"""After each of those."""


class Saving(NamedTuple):
    """What a rank says of its part in a save."""

    step: int
    stack: Stack
    is_open: bool
    """Whether it has opened the file, and has written nothing yet."""
    is_distributed: bool
    is_late: bool
    """Whether the first epoch is over."""


@dataclass
class Save:
    step: int
    """The one that it follows."""
    stack: Stack
    ranks: set[int]
    began: int
    has_new_line: bool = False
    is_distributed: bool = False
    is_late: bool = False
    files: int | None = None
    """The sandbox's snapshot, once the next update has ended."""
    ended: int = 0
    """This and `began` are in nanoseconds, as files' times are."""
    files_within: int | None = None
    """A snapshot from just after it opened a file, if its line had saved before."""
    opened_at: Stack = ()


class Keeper:
    def __init__(self, sandbox: Sandbox) -> None:
        self.saves: list[Save] = []
        self._sandbox, self._lines = sandbox, dict[tuple[Stack, bool], int]()
        self.services: dict[str, Callable[[int, Any], object]] = {
            "saving": self._saving,
            "step_began": self._step_began,
            "update_ended": self._update_ended,
        }
        """Each takes the rank that asks, and one argument."""

    def _saving(self, rank: int, saving: Saving) -> None:
        step, stack = saving.step, saving.stack
        is_new = self._lines.setdefault((stack, False), step) == step
        is_first_late = saving.is_late and self._lines.setdefault((stack, True), step) == step
        if not self.saves or self.saves[-1].step < step:
            if len(self.saves) >= (_MOST_SAVES if is_new or is_first_late else FIRST_SAVES):
                return
            self.saves.append(Save(step, stack, set(), time.time_ns()))
        save = self.saves[-1]
        save.ranks.add(rank)
        save.has_new_line |= is_new
        save.is_distributed |= saving.is_distributed
        save.is_late |= saving.is_late
        if saving.is_open and not is_new and all(each.files_within is None for each in self.saves):
            save.files_within, save.opened_at = self._sandbox.snapshot(), stack

    def _step_began(self, rank: int, step: int) -> bool:
        """Gives whether the rank is to note the step in detail."""
        return any(0 < step - each.step <= DETAILED_STEPS for each in self.saves)

    def _update_ended(self, rank: int, step: int) -> None:
        for save in self.saves:
            if save.files is None and save.step < step:
                save.ended, save.files = time.time_ns(), self._sandbox.snapshot()
