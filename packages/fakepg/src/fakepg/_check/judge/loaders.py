"""same-data and same-order, from the samples that loaders have given over the whole run."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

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
    "Build the data set in the same order on every rank: seed its shuffle or split, and sort its "
    "files."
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
    lines: dict[Stack, dict[int, dict[int, LoaderPass]]] = collections.defaultdict(dict)
    for copy in copies:
        for rank in [each for each in copy if of_training(traces[each])][:1]:
            for source in of_training(traces[rank]):
                lines[source.loader_made_at].setdefault(source.number, {})[rank] = source
    for by_number in lines.values():
        passes = [*by_number.values()]
        # Ranks that load one batch may each take a part of it. The tape shows whether they do.
        firsts = {rank: _batches(each, True)[:1] for rank, each in passes[0].items()}
        in_step = {(a, b) for a, b in itertools.combinations(firsts, 2) if firsts[a] == firsts[b]}
        choices = [[each] for each in passes]
        if len(alike := [each for each in passes if each.keys() == passes[0].keys()]) > 1:
            choices.append(alike)
        for chosen in choices:
            ranks, (found, is_by_order) = [*chosen[0]], _repeats(chosen)
            if found := [e for e in found if (ranks[e.one], ranks[e.other]) not in in_step]:
                one, other = ranks[found[0].one], ranks[found[0].other]
                who = f"ranks {one} and {other} average their gradients, and trained on"
                all_ranks = sorted({ranks[at] for each in found for at in (each.one, each.other)})
                source = chosen[0][one]
                finding = _finding(who, found[0], source, (*all_ranks,), _BY_RANK)
                yield _by_order(finding, source, traces[one]) if is_by_order else finding


def _repeats(passes: Sequence[dict[int, LoaderPass]]) -> tuple[list[repeats.Repeat], bool]:
    """Also gives whether the ranks have those samples under different indices."""
    sources = [source for each in passes for source in each.values()]

    def look(has_indices: bool) -> list[repeats.Repeat]:
        streams = [[_batches(source, has_indices) for source in each.values()] for each in passes]
        if len(passes) > 1:
            return repeats.over_passes(streams)
        return repeats.among(streams[0], all(each.is_whole for each in sources))

    if (found := look(True)) or not all(each.is_shuffled for each in sources):
        return found, False
    # A shuffle would put a data set's own duplicates on one rank as often as on two.
    return look(False), True


def _by_order(finding: Finding, source: LoaderPass, trace: RankTrace) -> Finding:
    lines = {"shuffled at": trace.shuffled_at, "subset made at": source.subset_made_at}
    rows = [*(Evidence(label, stack=stack) for label, stack in lines.items()), *finding.evidence]
    return replace(finding, evidence=tuple(each for each in rows if each.stack), advice=_BY_ORDER)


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
    return [*map(_of_order, found.values()), *itertools.islice(_of_kept_workers(traces), 1)]


def _of_kept_workers(traces: Traces) -> Iterator[Finding]:
    for rank, trace in traces.items():
        firsts: dict[tuple[Stack, int], LoaderPass] = {}
        for later in (each for each in of_training(trace) if each.settings):
            first = firsts.setdefault((later.loader_made_at, later.loader), later)
            changed = [
                name for name, now in later.settings.items() if first.settings.get(name) != now
            ]
            if changed and _has_same_samples(first, later):
                yield Finding(
                    kind="same-order",
                    severity="warning",
                    summary=f"a loader's persistent workers do not see the data set's new "
                    f"`{changed[0]}`, and give the first epoch's samples again",
                    step=later.step,
                    ranks=(rank,),
                    evidence=(
                        Evidence("loader made at", stack=later.loader_made_at),
                        Evidence("epoch begins at", stack=later.started_at),
                    ),
                    advice="Each has its own copy of the data set, from the first epoch. Keep the "
                    "value in a tensor in shared memory, or turn `persistent_workers` off.",
                )


def _has_same_samples(first: LoaderPass, later: LoaderPass) -> bool:
    """Under each index that both have, or at each place in a stream."""
    ours, theirs = (
        dict(zip(e.indices, e.contents, strict=True) if any(e.indices) else enumerate(e.contents))
        for e in (first, later)
    )
    both = ours.keys() & theirs.keys()
    return len(both) >= _FEWEST_SHUFFLED and all(ours[each] == theirs[each] for each in both)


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
