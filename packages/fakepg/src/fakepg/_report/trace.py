"""A trace in Chrome's JSON format, which Perfetto opens."""

import collections
import itertools
import json
from typing import Any

from fakepg._model import Run, Span, text
from fakepg._model.rank_plan import KINDS

MOST_CALLS = 100_000


def spans_by_rank(run: Run, most_calls: int) -> dict[int, list[Span]]:
    """A plan has times. Any other run gives each rank's last `most_calls` calls, a second each."""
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


def trace(run: Run) -> str:
    # Times are in microseconds. Without a plan, a call is shown as lasting one.
    scale = 1 if run.plan is None else 1e6
    ranks = {each.rank: each for each in run.plan.ranks} if run.plan else {}
    events: list[dict[str, Any]] = []

    numbers = itertools.count(1)  # Processes and threads share them, and Perfetto keeps 0.

    def name(what: str, value: str, **place: int) -> None:
        events.append({"ph": "M", "name": f"{what}_name", "args": {"name": value}, **place})

    for rank, spans in spans_by_rank(run, MOST_CALLS).items():
        process, shift = next(numbers), 0.0
        name("process", f"rank {rank}", pid=process)
        if plan := ranks.get(rank):
            # Memory is for the whole run, and the spans are for its last step.
            shift = max((plan.memory[-1].time if plan.memory else 0) - plan.step_seconds, 0)
            for time, reserved, allocated in plan.memory:
                sizes = {"reserved": reserved, **dict(zip(KINDS, allocated, strict=True))}
                events.append(
                    {"ph": "C", "name": "bytes", "pid": process, "ts": time * scale, "args": sizes}
                )
        # Slices on one track must not overlap, so a lane has as many tracks as it needs.
        tracks: dict[str, list[list[int]]] = {}
        for lane, label, start, seconds in spans:
            begin, end = (round((shift + t) * scale * 1000) for t in (start, start + seconds))
            own = tracks.setdefault(lane, [])
            if (track := next((each for each in own if each[1] <= begin + 1), None)) is None:
                own.append(track := [next(numbers), 0])
                name("thread", lane, pid=process, tid=track[0])
            begin, track[1] = max(begin, track[1]), max(end, track[1])
            place = {"pid": process, "tid": track[0], "ts": begin / 1000}
            events.append(
                {"ph": "X", "name": label, "dur": max(track[1] - begin, 0) / 1000, **place}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
