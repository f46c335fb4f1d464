"""file-race: two ranks use a file, one writes it, and no communication orders them.

Each rank has a vector clock. Time only puts the events in an order in which they can be replayed.
"""

import bisect
import collections
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Access, Array, Arrives, Meeting, Started
from fakepg._model import Evidence, Finding, text

_VERBS = {"read": "reads", "write": "writes", "update": "writes into", "rename": "renames onto"}


class _Use(NamedTuple):
    rank: int
    access: Access
    clock: Array


def judge(
    layout: Layout, is_waived: Callable[[str], bool]
) -> tuple[list[Finding], list[Finding], int]:
    """Gives the races, those on the files that are waived, and how many files were written."""
    traces = layout.traces
    locks = {path for trace in traces.values() for path in trace.lock_files}
    written = {path for trace in traces.values() for path in trace.written_files} - locks
    users: dict[str, set[int]] = collections.defaultdict(set)
    for rank, trace in traces.items():
        for used in trace.read_files.union(trace.written_files):
            for path in written.intersection(_with_folders(used)):
                users[path].add(rank)
    shared = {path for path, ranks in users.items() if len(ranks) > 1}
    races: dict[bool, dict[object, list[tuple[_Use, _Use]]]] = {False: {}, True: {}}
    for uses in _uses(layout, shared).values() if shared else ():
        for writer, other in _unordered(uses):
            lines = frozenset({writer.access.stack[:1], other.access.stack[:1]})
            path = other.access.path
            by_lines = races[is_waived(path) or is_waived(os.path.relpath(path))]
            by_lines.setdefault(lines, []).append((writer, other))
    standing, waived = ([*map(_finding, each.values())] for each in races.values())
    return standing, waived, len(written)


def _with_folders(path: str) -> Iterator[str]:
    """A folder that is renamed into place takes its files with it."""
    while path != os.path.dirname(path):
        yield path
        path = os.path.dirname(path)


def _uses(layout: Layout, shared: set[str]) -> dict[str, list[_Use]]:
    size = max(traces := layout.traces) + 1
    clocks = {rank: np.zeros(size, np.int64) for rank in traces}
    arrived: dict[Meeting, dict[int, Array]] = collections.defaultdict(dict)
    uses: dict[str, list[_Use]] = collections.defaultdict(list)
    events = ((time, rank, event) for rank, (time, event) in layout.events())
    for _, rank, event in sorted(events, key=lambda each: each[0]):
        if isinstance(event, Access):
            for path in shared.intersection(_with_folders(event.path)):
                clocks[rank] = clocks[rank] + (np.arange(size) == rank)
                uses[path].append(_Use(rank, event, clocks[rank]))
        elif isinstance(event, Arrives):
            arrived[event.meeting][rank] = arrived[None][rank] = clocks[rank]
        elif isinstance(event, Started):
            parents = [clocks[r] for r, each in traces.items() if each.process in event.ancestors]
            clocks[rank] = np.max([clocks[rank], *parents], axis=0)
        else:
            heard = arrived[event.meeting]
            sources = heard.keys() if event.ranks is None else heard.keys() & event.ranks
            clocks[rank] = np.max([clocks[rank], *(heard[each] for each in sources)], axis=0)
    return uses


def _unordered(uses: list[_Use]) -> Iterator[tuple[_Use, _Use]]:
    """Pairs whose first writes. `uses` are in an order that respects their clocks."""
    earlier: dict[int, list[_Use]] = collections.defaultdict(list)
    renamers = {use.rank for use in uses if use.access.how == "rename"}
    for use in uses:
        for rank, theirs in earlier.items():
            known = bisect.bisect(theirs, use.clock[rank], key=lambda each: each.clock[each.rank])
            for other in {each.access: each for each in theirs[known:]}.values():
                pair = sorted([other, use], key=lambda each: (each.access.how == "read", each.rank))
                if _conflicts(pair[0].access, pair[1].access, pair[1].rank in renamers):
                    yield pair[0], pair[1]
        earlier[use.rank].append(use)


def _conflicts(first: Access, second: Access, second_renames: bool) -> bool:
    if first.how == "read" or first.how == second.how == "update":
        return False  # Ranks may each write into their own part of one file.
    if first.how != "rename" or second.how in ("write", "update"):
        return True
    # A file that is renamed into place is whole, which is safe for a cache or a rank that polls.
    if second.is_probed:
        return False
    return not second_renames if second.how == "read" else first.contents != second.contents


def _finding(pairs: list[tuple[_Use, _Use]]) -> Finding:
    writer, other = min(pairs, key=lambda pair: (pair[0].access.path, pair[0].rank, pair[1].rank))
    paths = [*dict.fromkeys(os.path.relpath(each.access.path) for _, each in pairs)]
    is_read = other.access.how == "read"
    doing = f"rank {other.rank} reads a file that rank {writer.rank} writes"
    doing = doing if is_read else f"ranks {writer.rank} and {other.rank} write one file"
    lines = [
        Evidence(f"rank {e.rank} {_VERBS[e.access.how]} it", stack=e.access.stack)
        for e in (other, writer)
    ]
    advice = "Call `dist.barrier()` on every rank between the write and the read."
    return Finding(
        kind="file-race",
        summary=f"{doing}, and no communication orders them",
        ranks=(*sorted({use.rank for pair in pairs for use in pair}),),
        evidence=(Evidence("file", text.names(sorted(paths), 3)), *lines),
        advice="The result depends on which rank is faster. "
        + (advice if is_read else "Write it on one rank only, or put the rank in its name."),
    )
