"""Whether streams of samples repeat each other within one pass over the data."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

Stream = Sequence[Sequence[Hashable]]
"""Batches of samples."""

_FEWEST = 4
_FEWEST_BY_CHANCE = 16
_NEARLY_ALL = 0.9


class Repeat(NamedTuple):
    one: int
    other: int
    """These two are places among the streams."""
    shared: int
    total: int
    """Of the shorter stream, as far as it counts. Over several passes, of both."""


def among(streams: Sequence[Stream], are_whole: bool) -> list[Repeat]:
    """`are_whole` says that each has ended where its data set did.

    A sampler's padding and a data set's next epoch repeat samples too, but only once there are no
    new ones. Draws with replacement, and duplicates in the data, repeat as often within a stream.
    """
    found = _repeats(_while_new(streams), _FEWEST_BY_CHANCE)
    if found or not (are_whole and min(map(len, streams)) > 1):
        return found
    return _repeats(streams, None)


def over_passes(passes: Sequence[Sequence[Stream]]) -> list[Repeat]:
    """One pass over a small data set may repeat too few samples to rule out chance.

    A sample counts once, so one that the data set has twice does not add up from pass to pass.
    """
    counts = [[*map(_count, _while_new(streams))] for streams in passes]
    twice = [
        {sample for each in stream for sample, count in each.items() if count > 1}
        for stream in zip(*counts, strict=True)
    ]
    found = []
    for one, other in itertools.combinations(range(len(twice)), 2):
        pairs = [(each[one], each[other]) for each in counts]
        shared = set().union(*(ours.keys() & theirs.keys() for ours, theirs in pairs))
        if len(shared) >= _FEWEST_BY_CHANCE + 4 * len(twice[one] | twice[other]):
            total = len(set().union(*itertools.chain.from_iterable(pairs)))
            found.append(Repeat(one, other, len(shared), total))
    return found


def _while_new(streams: Sequence[Stream]) -> list[Stream]:
    """Up to the last batches that bring a new sample, and without them."""
    seen: set[Hashable] = set()
    last_new = 0
    for place, batches in enumerate(itertools.zip_longest(*streams, fillvalue=())):
        before = len(seen)
        seen.update(*batches)
        last_new = place if len(seen) > before else last_new
    return [each[:last_new] for each in streams]


def _count(stream: Stream) -> collections.Counter[Hashable]:
    return collections.Counter(itertools.chain.from_iterable(stream))


def _repeats(streams: Sequence[Stream], fewest: int | None) -> list[Repeat]:
    """With no `fewest`, only streams that are nearly alike count."""
    counts = [*map(_count, streams)]
    found = []
    for (one, ours), (other, theirs) in itertools.combinations(enumerate(counts), 2):
        shared, total = len(ours.keys() & theirs.keys()), min(len(ours), len(theirs))
        within = ours.total() + theirs.total() - len(ours) - len(theirs)
        is_alike = shared >= max(_FEWEST + 4 * within, _NEARLY_ALL * total)
        if is_alike or (fewest is not None and shared >= fewest + 4 * within):
            found.append(Repeat(one, other, shared, total))
    return found
