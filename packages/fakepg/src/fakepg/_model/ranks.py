"""Lists of ranks, made short."""

from collections.abc import Sequence


def runs(ranks: Sequence[int]) -> list[range]:
    """The same ranks in the same order, as evenly spaced runs."""
    found: list[range] = []
    start = 0
    while start < len(ranks):
        step = ranks[start + 1] - ranks[start] if start + 1 < len(ranks) else 1
        stop = start + 1
        while stop < len(ranks) and ranks[stop] - ranks[stop - 1] == step:
            stop += 1
        if stop - start < 4 and step != 1:  # Too few to be a pattern.
            stop, step = start + 1, 1
        found.append(range(ranks[start], ranks[stop - 1] + step, step))
        start = stop
    return found


def _describe_run(run: range) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{run[0]}-{run[-1]}" if run.step == 1 else f"{run[0]}, {run[1]}, ..., {run[-1]}"


def describe_ranks(ranks: Sequence[int], most: int = 4) -> str:
    """As "rank 3", "ranks 1-255" or "ranks 0, 8, ..., 120", in at most `most` runs."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    found = runs(ranks)
    words = map(_describe_run, found[:most])
    rest = sum(map(len, found[most:]))
    return f"ranks {', '.join(words)}" + (f" and {rest} more" if rest else "")
