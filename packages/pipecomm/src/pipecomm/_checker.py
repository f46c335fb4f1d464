"""`check`: proves that a schedule runs, and measures it."""

import contextlib
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipecomm import _drawing, _lowering, _matching, _timeline, _work
from pipecomm._actions import BACKWARD, FORWARD, INPUT, WEIGHT, Action, Batch, Schedule


@dataclass(frozen=True)
class Report:
    """What `check` found. `print` draws it. Times take transfers to be instant."""

    time: float
    """From the first action's start to the last one's end."""
    bubble: float
    """The fraction of that time for which the ranks are idle."""
    peak_activations: tuple[int, ...]
    """For each rank, the most microbatches of its stages that await their backward pass."""
    stages: tuple[tuple[int, ...], ...]
    """For each rank, its stages."""
    program: Schedule = field(repr=False)
    """The schedule with its sends and receives."""
    _ends: dict[Action, float] = field(repr=False)
    _costs: dict[str, float] = field(repr=False)

    def spans(self, rank: int) -> list[tuple[float, float, Action]]:
        """The start and the end of each of a rank's actions."""
        actions = [item for item in self.program[rank] if isinstance(item, Action)]
        return [(self._ends[a] - self._costs[a.kind], self._ends[a], a) for a in actions]

    def __str__(self) -> str:
        return _drawing.text(self._chart())

    def svg(self) -> str:
        return _drawing.svg(self._chart())

    def _chart(self) -> _drawing.Chart:
        peak = max(self.peak_activations)
        caption = f"time {self.time:g}, bubble {self.bubble:.1%}, peak activations {peak}"
        spans = [self.spans(rank) for rank in range(len(self.stages))]
        return _drawing.Chart(spans, self.stages, self.time, caption)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A check makes many tuples and no cycles. Looking for them would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def check(
    schedule: Schedule,
    *,
    forward: float = 1,
    backward_input: float = 1,
    backward_weight: float = 1,
) -> Report:
    """Prove that under NCCL's rules each send meets its receive, and nothing deadlocks.

    Raises DeadlockError with the cycle, or ScheduleError for any other fault. The keywords are the
    times of a stage's passes, and a whole backward takes the sum of its parts.
    """
    costs = {FORWARD: forward, INPUT: backward_input, WEIGHT: backward_weight}
    if not all(0 < cost < math.inf for cost in costs.values()):
        raise ValueError(f"the time of each pass must be positive, got {costs}")
    costs[BACKWARD] = backward_input + backward_weight
    work = _work.survey(schedule)
    ends = _timeline.ends(work, costs)
    if any(type(item) is Batch for items in schedule for item in items):
        program: Schedule = [list(items) for items in schedule]
        _matching.prove(program)
        _matching.require_data_flow(program, work)
    else:
        program = _lowering.with_communication(work, ends)
        _matching.prove(program)
    time = max(ends.values(), default=0.0)
    busy = sum(costs[kind] for kind, _, _ in ends)
    ranks = range(len(schedule))
    return Report(
        time,
        1 - busy / (time * len(ranks)) if time else 0.0,
        tuple(_timeline.peak_activations(actions, work.trains) for actions in work.actions),
        tuple(tuple(s for s, owner in enumerate(work.owners) if owner == rank) for rank in ranks),
        program,
        ends,
        costs,
    )
