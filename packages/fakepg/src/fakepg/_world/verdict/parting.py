"""Finds the first call at which ranks' paths parted. That is usually the bug; the hang is later."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from fakepg._backend import sites
from fakepg._model import Frame, Group
from fakepg._rank.snapshot import History, Pending, Stack
from fakepg._world.verdict.rank_view import RankView


@dataclass(frozen=True)
class Parting:
    group: Group
    call: int
    """Its number in the group, from 1."""
    stacks: dict[int, Stack]
    """By rank, for the ranks that made a call of that number."""
    agreed_at: Stack
    """Where the call before it was made."""
    before_the_fault: bool


def find(views: Sequence[RankView], fault: Pending | None, call: int | None) -> Parting | None:
    """By the user's lines, or where those show no earlier parting, by their libraries' too."""
    found = _find(views, fault, call, lambda history: history)
    if found and found.before_the_fault:
        return found
    deeper = _find(views, fault, call, _with_libraries)
    return deeper if deeper and deeper.before_the_fault else found


def _with_libraries(history: History) -> History:
    stacks = [
        (*(Frame(*line, "") for line in inner if sites.owner(line[0]) == "library"), *stack)
        for stack, inner in zip(history.stacks, history.inners, strict=True)
    ]
    return dataclasses.replace(history, stacks=tuple(stacks))


def _find(
    views: Sequence[RankView],
    fault: Pending | None,
    call: int | None,
    read: Callable[[History], History],
) -> Parting | None:
    """Look on the fault's group, whose disputed `call` may be known, and then on the others."""
    groups: dict[object, dict[int, History]] = collections.defaultdict(dict)
    for view in views:
        for history in map(read, view.snapshot.histories if view.snapshot else ()):
            groups[history.group.name, history.group.ranks, history.is_nccl][view.rank] = history

    own = None
    if fault and (
        histories := groups.pop((fault.op.group.name, fault.op.group.ranks, fault.is_nccl), None)
    ):
        own = _on_group(histories, fault.op.group, call)
        if own and own.before_the_fault:
            return own
    for histories in groups.values():
        other = _on_group(histories, next(iter(histories.values())).group, None)
        if other and other.before_the_fault:
            return other
    return own


def _on_group(histories: dict[int, History], group: Group, disputed: int | None) -> Parting | None:
    start = max(history.forgotten for history in histories.values())
    classes = collections.Counter((h.forgotten, h.steps, h.stacks) for h in histories.values())
    paths = [
        [stacks[step] for step in steps[start - forgotten : disputed and disputed - forgotten]]
        for (forgotten, steps, stacks), _ in classes.most_common(8)
    ]
    found = []
    for other in paths[1:]:
        index = first_difference(*_comparable(paths[0], other), last_is_fault=bool(disputed))
        if index is not None:
            end = min(len(paths[0]), len(other)) - bool(disputed)
            found.append((index, index < end))
    if not found:
        return None
    index, before_the_fault = min(found)
    stacks = {
        rank: history.stacks[history.steps[position]]
        for rank, history in histories.items()
        if 0 <= (position := start + index - history.forgotten) < len(history.steps)
    }
    agreed_at = paths[0][index - 1] if index else ()
    return Parting(group, start + index + 1, stacks, agreed_at, before_the_fault)


def _comparable(a: list[Stack], b: list[Stack]) -> tuple[list[int], list[int]]:
    """Numbers for the stacks, less any outer frames in which the two ranks never agree."""
    ours, theirs = ({id(stack): stack for stack in path} for path in (a, b))
    most = max(map(len, (ours | theirs).values()), default=0)
    depths = range(most, 0, -1)
    shared = (
        d for d in depths if {s[:d] for s in ours.values()} & {s[:d] for s in theirs.values()}
    )
    depth = next(shared, most)
    numbers: dict[Stack, int] = {}
    by_id = {key: numbers.setdefault(s[:depth], len(numbers)) for key, s in (ours | theirs).items()}
    return [by_id[id(stack)] for stack in a], [by_id[id(stack)] for stack in b]


def first_difference(
    a: Sequence[Hashable], b: Sequence[Hashable], last_is_fault: bool = False
) -> int | None:
    """The index from which two paths have been out of step ever since.

    Ranks may reach one collective from different lines on purpose. Then either each line belongs
    to one rank alone, or the ranks take turns and have soon made each call equally often.
    """
    only_a, only_b = set(a) - set(b), set(b) - set(a)
    surplus: dict[Hashable, int] = {}
    since = 0
    for index, (ours, theirs) in enumerate(zip(a, b, strict=False)):
        if ours == theirs or (ours in only_a and theirs in only_b):
            continue
        since = since if surplus else index
        for line, change in ((ours, 1), (theirs, -1)):
            if total := surplus.pop(line, 0) + change:
                surplus[line] = total
    if surplus:
        return since
    if len(a) != len(b):
        return min(len(a), len(b))
    return len(a) - 1 if last_is_fault and a and a[-1] != b[-1] else None
