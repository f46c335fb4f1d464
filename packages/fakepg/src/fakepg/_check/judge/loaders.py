"""same-data and same-order, from the samples that loaders have given over the whole run."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence

from fakepg._check.judge import repeats
from fakepg._check.judge.layout import Traces
from fakepg._check.trace import LoaderPass, RankTrace, Stack
from fakepg._model import Evidence, Finding, describe_ranks

_FEWEST_SHUFFLED = 8
"""Fewer samples may come in one order by chance."""
_BY_WORKER = (
    "Each worker of a DataLoader has a copy of the iterable data set. In its `__iter__`, give each "
    "its own part, or its own seed, by `torch.utils.data.get_worker_info()`."
)
_BY_RANK = (
    "One pass then trains on a sample several times, and an epoch is that much longer. Give each "
    "rank its own part of the data, by its rank in the whole job."
)
_BY_ORDER = (
    "The ranks have these samples under different indices, so the sampler does not split them. "
    "Build the data set in the same order on every rank: seed its shuffle, and sort its files."
)


def of_training(trace: RankTrace) -> list[LoaderPass]:
    """No backward pass follows the batches of an evaluation, or else a whole round of training."""
    return [
        e for e in trace.passes if max(len(e.ends) - 1, 1) <= 2 * e.backwards <= 32 * len(e.ends)
    ]


def lines_of(source: LoaderPass) -> list[Evidence]:
    """The likeliest cause is first."""
    loader = "no distributed sampler" if source.is_plain else "loader made at"
    lines = {
        "sampler made at": source.sampler_made_at,
        "samples come from": source.iterated_at,
        loader: source.loader_made_at,
    }
    return [Evidence(label, stack=stack) for label, stack in lines.items() if stack]


def same_data(traces: Traces, copies: Sequence[Sequence[tuple[int, ...]]]) -> list[Finding]:
    """`copies` has, for each model, the ranks of each of its copies."""
    found = itertools.chain(_across_workers(traces), *(_across(traces, each) for each in copies))
    return [*itertools.islice(found, 1)]


def _batches(source: LoaderPass, has_indices: bool) -> list[Sequence[Hashable]]:
    """With its index, a sample that a data set has twice is two samples."""
    samples = (
        [*zip(source.indices, source.contents, strict=True)] if has_indices else source.contents
    )
    return [samples[start:end] for start, end in itertools.pairwise([0, *source.ends])]


def _across_workers(traces: Traces) -> Iterator[Finding]:
    for rank, trace in traces.items():
        for source in (each for each in of_training(trace) if each.workers > 1):
            batches = _batches(source, has_indices=False)
            streams = [batches[each :: source.workers] for each in range(source.workers)]
            for repeat in repeats.among(streams, source.is_whole)[:1]:
                who = f"workers {repeat.one} and {repeat.other} of rank {rank}'s loader gave"
                yield _finding(who, repeat, source, (rank,), _BY_WORKER)


def _across(traces: Traces, copies: Sequence[tuple[int, ...]]) -> Iterator[Finding]:
    passes: dict[tuple[Stack, int], dict[int, LoaderPass]] = collections.defaultdict(dict)
    for copy in copies:
        for rank in [each for each in copy if of_training(traces[each])][:1]:
            for source in of_training(traces[rank]):
                passes[source.loader_made_at, source.number][rank] = source
    # Ranks that load one batch may each take a part of it. The tape shows whether they do.
    in_step: set[tuple[Stack, int, int]] = set()
    lines: set[Stack] = set()
    for (line, _), sources in passes.items():
        ranks, streams = [*sources], [_batches(each, True) for each in sources.values()]
        is_early = line not in lines
        lines.add(line)
        for (one, ours), (other, theirs) in itertools.combinations(
            zip(ranks, streams, strict=True), 2
        ):
            if is_early and ours[:1] == theirs[:1]:
                in_step.add((line, one, other))
        are_whole, advice = all(each.is_whole for each in sources.values()), _BY_RANK
        found = repeats.among(streams, are_whole)
        if not found and all(each.is_shuffled for each in sources.values()):
            # A shuffle would put a data set's own duplicates on one rank as often as on two.
            found = repeats.among([_batches(each, False) for each in sources.values()], are_whole)
            advice = _BY_ORDER
        if found := [e for e in found if (line, ranks[e.one], ranks[e.other]) not in in_step]:
            one, other = ranks[found[0].one], ranks[found[0].other]
            who = f"ranks {one} and {other} average their gradients, and trained on"
            all_ranks = sorted({ranks[at] for each in found for at in (each.one, each.other)})
            yield _finding(who, found[0], sources[one], (*all_ranks,), advice)


def _finding(
    who: str, repeat: repeats.Repeat, source: LoaderPass, ranks: tuple[int, ...], advice: str
) -> Finding:
    return Finding(
        kind="same-data",
        summary=f"{who} the same samples within one pass: {repeat.shared:,} of {repeat.total:,}, "
        f"from step {source.step}",
        step=source.step,
        ranks=ranks,
        evidence=(*lines_of(source),),
        advice=advice,
    )


def same_order(traces: Traces) -> list[Finding]:
    found: dict[Stack, dict[int, list[LoaderPass]]] = collections.defaultdict(dict)
    for rank, trace in traces.items():
        by_line = collections.defaultdict(list)
        for source in of_training(trace):
            if source.is_shuffled and len({*source.indices}) >= _FEWEST_SHUFFLED:
                by_line[source.loader_made_at].append(source)
        for line, (first, *later) in by_line.items():
            is_epoch = first.is_whole and first.indices.tolist() != sorted(first.indices)
            if is_epoch and later and all(_begins(first, each) for each in later):
                found[line][rank] = [first, *later]
    return [_of_order(each) for each in found.values()]


def _begins(first: LoaderPass, later: LoaderPass) -> bool:
    """Another data set of the same length, such as the next file's, has other contents.

    So do samples that are augmented, but then the loader is the same one.
    """
    count = len(later.indices)
    is_same = first.loader == later.loader or first.contents[:count] == later.contents
    return is_same and first.indices[:count] == later.indices


def _of_order(by_rank: dict[int, list[LoaderPass]]) -> Finding:
    first, second, *more = next(iter(by_rank.values()))
    return Finding(
        kind="same-order",
        severity="warning",
        summary=f"a shuffled data set came in the same order in all {2 + len(more)} epochs "
        f"({describe_ranks([*by_rank])})",
        step=second.step,
        ranks=(*by_rank,),
        evidence=(Evidence("epoch begins at", stack=second.started_at), *lines_of(first)),
        advice="Every epoch has the same batches. Call `sampler.set_epoch(epoch)` before each, and "
        "do not seed the sampler's generator again.",
    )
