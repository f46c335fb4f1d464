"""A recording's lanes. A plan has times. Any other has only the order of each rank's calls."""

import collections

from fakepg._model import text
from fakepg._model.rank_plan import Span
from fakepg._model.recording import Run


def by_rank(run: Run, most_calls: int) -> dict[int, list[Span]]:
    """Without a plan, each rank's last `most_calls` calls, a second each."""
    if run.plan is not None:
        return {rank.rank: list(rank.timeline) for rank in run.plan.ranks}
    counts: collections.Counter[int] = collections.Counter()
    spans: dict[int, collections.deque[Span]] = {}
    for op in run:
        name = f"{op.kind} {text.place(op.source, op.phase)}"
        own = spans.setdefault(op.rank, collections.deque(maxlen=most_calls))
        own.append(Span(str(op.group), name, counts[op.rank], 1))
        counts[op.rank] += 1
    return {rank: list(spans[rank]) for rank in sorted(spans)}
