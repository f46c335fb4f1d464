"""Tells whether processes are at work, from the processor time of each and of its descendants."""

import time
from collections.abc import Collection
from typing import NamedTuple

from fakepg._compat import linux

_BUSY = 0.1
"""Of the time that a process could have had."""
_TICKS = 0.02
"""Seconds by which the kernel's account may be off."""


class Activity(NamedTuple):
    busy: set[int]
    with_busy_children: set[int]


class Idleness:
    def __init__(self) -> None:
        self.processes: dict[int, linux.ProcessEntry] = {}
        """At the last look."""
        self._used: dict[int, tuple[float, float]] = {}
        self._looked = self._since = 0.0
        self._state = object()

    def look(self, roots: Collection[int]) -> Activity | None:
        """What these processes have done since the last look. None at the first."""
        self.processes, now, earlier = linux.processes(), time.monotonic(), self._used
        least = _BUSY * (now - self._looked) * min(1, linux.usable_cores() / max(len(roots), 1))
        self._used, self._looked = {root: self._seconds_of(root) for root in roots}, now
        if not earlier:
            return None
        found = Activity(set(), set())
        for root, (whole, children) in self._used.items():
            whole_before, children_before = earlier.get(root, (0, 0))
            if whole - whole_before > least + _TICKS:
                found.busy.add(root)
            if children - children_before > least + _TICKS:
                found.with_busy_children.add(root)
        return found

    def _seconds_of(self, root: int) -> tuple[float, float]:
        used = [self.processes[each].seconds for each in linux.family(root, self.processes)]
        return sum(used), sum(used[1:])

    def is_due(self) -> bool:
        """Whether enough time has passed for another look to tell anything."""
        return time.monotonic() - self._looked > 0.5

    def seconds(self, root: int, state: object) -> float:
        """For how long the root's family has been the same and idle, and `state` unchanged."""
        activity = self.look([root])
        state = (state, linux.family(root, self.processes))
        if not activity or activity.busy or state != self._state:
            self._state, self._since = state, self._looked
        return self._looked - self._since
