"""Says which later updates belong on the tape: those that do something that no taped one did.

That is known only once an update is over. So the next ones are taped, in case the change lasts,
and then the one that is due if it recurs at a fixed interval.
"""

import collections
from collections.abc import Hashable

from fakepg._check.trace import Key, RankTrace, Stack, UpdateSamples
from fakepg._model import Op

MOST_FIRST_UPDATES = 6
_MOST_TRIES = 3


class Novelty:
    def __init__(self, trace: RankTrace) -> None:
        self._trace = trace
        self._lines: set[Hashable] = set()
        self._calls = collections.Counter[Hashable]()
        self._has_had_backward = False
        self._taped: set[int] = set()
        self._pushed: set[Key] = set()  # Those that have had a gradient other than zero on a tape.
        self._missed: dict[Hashable, list[int]] = {}  # By what was new, the updates that had it.

    def backward_started(self, stack: Stack) -> None:
        self._lines.add(stack)
        self._has_had_backward = True

    def call_started(self, op: Op, has_graph: bool) -> None:
        """For a call that carries more than one floating-point number."""
        call = (op.kind, op.group.ranks, op.reduce_op, op.stack)
        if op.phase or has_graph:  # How many there are depends on buckets and microbatches.
            self._lines.add(call)
        elif self._has_had_backward:
            self._calls[call] += 1

    def pattern(self, stack: Stack) -> int:
        """A digest of the lines and calls that have led to an update at this line."""
        found = hash((stack, frozenset(self._lines), frozenset(self._calls.items())))
        self.start_over()
        return found

    def start_over(self) -> None:
        self._lines, self._has_had_backward = set(), False
        self._calls.clear()

    def wanted(self, index: int, update: UpdateSamples, is_taped: bool) -> tuple[int, ...]:
        """The updates to tape, now that this one is over."""
        if update.is_replayed:
            self._trace.first_replay = self._trace.first_replay or update.step
            return ()
        pushed = {key for key, sample in update.samples.items() if sample.is_pushed}
        if is_taped:
            self._taped.add(update.pattern)
            self._pushed |= pushed
            self._trace.untaped.pop(update.pattern, None)
            return (index + 1,) if self._is_behind_zeros(index, update) else ()
        if update.pattern not in self._taped:
            self._trace.untaped.setdefault(update.pattern, (update.step, update.stack))
        elif pushed <= self._pushed:
            return ()
        earlier = self._missed.setdefault(update.pattern, [])
        if len(earlier) == _MOST_TRIES or index in earlier:
            return ()
        earlier.append(index)
        due = 2 * index - earlier[-2] if len(earlier) > 1 else 0
        # Where an optimizer has copies of its own, it takes the update before to check one.
        last = max(due, index + 2)
        return (last - 1, last)

    def _is_behind_zeros(self, index: int, update: UpdateSamples) -> bool:
        """Whether a gradient is still zero, while some parameter that started at zero still was."""
        graded = {k: sample for k, sample in update.samples.items() if sample.gradient is not None}
        if index + 1 >= MOST_FIRST_UPDATES or graded.keys() <= self._pushed:
            return False
        courses, pieces = self._trace.courses, self._trace.pieces
        return any(
            pieces[key].is_zero and (key not in courses or courses[key].first.before == each.before)
            for key, each in graded.items()
        )
