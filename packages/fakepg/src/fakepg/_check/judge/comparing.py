"""Sorts the gradients of one step into right, wrong and undecided."""

import collections
import functools
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from fakepg._check import sketches
from fakepg._check.judge import blame
from fakepg._check.judge.blame import Comparison, Fit
from fakepg._check.judge.layout import Layout, joined
from fakepg._check.trace import Array, Boundary, Key, Lineage, Sample, Stack, Swept
from fakepg._model.precision import NOISE, tolerance

TOO_SMALL = "it is no larger than its rounding"
ZERO = "it is zero but for rounding, as that of a bias before a norm is"
UNUSED = "the loss does not depend on the tensor that is updated"
_NOISE_MARGIN = 8


@np.errstate(all="ignore")
def compare(
    layout: Layout,
    update: int,
    sweeps: list[dict[int, Swept]],
    may_drift: Collection[str],
    noise: Mapping[tuple[int, Key], float] | None = None,
) -> list[Comparison]:
    """One for each set of ranks that trains a model together. The sweeps add up."""
    true: dict[tuple[int, Key], Array] = {}
    passed: dict[tuple[int, Key], int] = collections.defaultdict(int)
    for swept in sweeps:
        for rank, each in swept.items():
            true |= {(rank, k): true.get((rank, k), 0) + d for k, d in each.directions.items()}
    for rank, each in sweeps[-1].items():
        passed |= {(rank, key): bits for key, bits in each.passed.items()}
    boundaries: dict[int, Boundary] = {
        n: b for s in sweeps[-1].values() for n, b in s.boundaries.items()
    }
    doubts = [*dict.fromkeys(d for swept in sweeps for s in swept.values() for d in s.doubts)]
    close = tolerance(dtype for trace in layout.traces.values() for dtype in trace.dtypes)

    samples = {
        (rank, key): sample
        for rank in sweeps[0]
        for key, sample in layout.traces[rank].updates[update].samples.items()
        if sample.after is not None
    }
    classes = [*_classes(layout, samples, close)]
    counts = {(rank, r.key): len(r.ranks) for r in layout.replicas for rank in r.ranks}

    def fits_of(as_reduced: bool) -> Iterator[Fit]:
        for members in classes:
            total = sum((true[e] for e in members if e in true), np.zeros(sketches.BUCKETS))
            rounding = sum((noise or {}).get(each, 0) for each in members)
            bits = functools.reduce(operator.or_, map(passed.__getitem__, members))
            given = {e: _given(layout, update, *e, samples[e], as_reduced) for e in members}
            shares = ((samples[each].share, given[each][0]) for each in members)
            terms = [share * each for share, each in shares if share and each is not None]
            for rank, key in members:
                found, lineage = given[rank, key]
                alone = true.get((rank, key)) if _may_be_shard(layout, rank, key) else None
                apart = counts.get((rank, key), 1) // len(members) if key.name in may_drift else 1
                found = np.mean(terms, axis=0) if terms else found
                yield Fit(rank, key, found, total, bits, alone, rounding, lineage, max(apart, 1))

    def sorted_of(fits: Iterable[Fit], ranks: tuple[int, ...]) -> Comparison:
        own = [fit for fit in fits if fit.rank in ranks]
        return _sorted(own, len(layout.traces), Comparison(ranks, boundaries, doubts, close))

    links = [*layout.models(by_parameters=True), *([rank for rank, _ in each] for each in classes)]
    fits, found = [*fits_of(as_reduced=False)], []
    for ranks in joined(sweeps[0], links):
        comparison = sorted_of(fits, ranks)
        if changes := _changes(comparison):
            right = {(fit.rank, fit.key) for fit in comparison.right}
            comparison = sorted_of(fits_of(as_reduced=True), ranks)
            # A change that explains nothing has not been left out of what passes.
            if any((fit.rank, fit.key) not in right for fit in comparison.right):
                comparison.changes = changes
        found.append(comparison)
    return found


def _given(
    layout: Layout, update: int, rank: int, key: Key, sample: Sample, as_reduced: bool
) -> tuple[Array | None, Lineage]:
    lineage = layout.traces[rank].taped[update].lineages.get(key, Lineage())
    if as_reduced and lineage.reduced:
        return lineage.reduced.direction, lineage.reduced.lineage
    return sample.direction, lineage


def _changes(comparison: Comparison) -> list[Stack]:
    """The lines at which the script has changed gradients, if that may be why some are not right.

    Not so where whole ranks have been scaled against others, which is a fault of its own.
    """
    wrong, right = comparison.wrong, comparison.right
    is_edited = any(each.lineage.edit is not None for each in wrong)
    is_by_rank = right and not is_edited and not {f.rank for f in wrong} & {f.rank for f in right}
    if not wrong or is_by_rank:
        return []
    reduced = filter(None, (fit.lineage.reduced for fit in (*wrong, *right)))
    return [*dict.fromkeys(each.changed_at for each in reduced)]


def _may_be_shard(layout: Layout, rank: int, key: Key) -> bool:
    """Shards that start equal and get equal inputs stay equal, and look like replicas."""
    route = layout.route(rank, key)
    return bool(route and not route.reaches_loss and all(map(layout.is_symmetric, route.calls)))


def _classes(
    layout: Layout, samples: Mapping[tuple[int, Key], Sample], close: float
) -> Iterator[list[tuple[int, Key]]]:
    """The pieces that are one variable in this step: replicas that are given the same gradient,
    and tied weights, which may have other names."""
    members = [*samples]
    places = {member: index for index, member in enumerate(members)}
    links: dict[object, list[int]] = collections.defaultdict(list)
    for replicas in layout.replicas:
        leaders: list[Sample] = []
        for member in filter(
            samples.__contains__, ((rank, replicas.key) for rank in replicas.ranks)
        ):
            sample = samples[member]
            leader = next((each for each in leaders if sample.is_along(each, close / 10)), sample)
            leaders += [sample] * (leader is sample)
            links[id(leader)].append(places[member])
    for (rank, key), sample in samples.items():
        is_moved = sample.direction is not None and sample.direction.any()
        if is_moved and layout.is_reduced(rank, key) and not layout.piece(rank, key).is_constant:
            links[sample.before, sample.gradient].append(places[rank, key])
    for indices in joined(range(len(members)), links.values()):
        yield [members[index] for index in indices]


def _sorted(fits: list[Fit], world_size: int, into: Comparison) -> Comparison:
    """Into right, wrong and undecided."""
    usable, close = [], into.tolerance
    for fit in fits:
        if not (
            np.isfinite(fit.true).all() and (fit.found is None or np.isfinite(fit.found).all())
        ):
            into.undecided[fit.key.name] = "it is not finite"
        elif not fit.true.any():
            into.undecided[fit.key.name] = next(iter(into.doubts), UNUSED)
        else:
            usable.append(fit)
    floor = (
        close * NOISE * max((sketches.length(f.true) / f.key.size**0.5 for f in usable), default=0)
    )

    def least(fit: Fit) -> float:
        """A difference that rounding cannot have made."""
        return max(floor * math.sqrt(fit.key.size), _NOISE_MARGIN * fit.noise)

    large = [f for f in usable if sketches.length(f.true) > least(f)]
    reduced = [fit for fit in large if fit.unreduced_over == 1]
    ratios = blame.ratios(reduced, into, world_size) or blame.ratios(large, into, world_size)

    def is_right(fit: Fit, ratio: float) -> bool:
        """Beside gradients that are averaged, one that is not reduced is larger by a count."""
        most = fit.unreduced_over if reduced else 1
        counts = (count for count in range(1, most + 1) if not most % count)
        return any(_is_right(fit, ratio * count, close) for count in counts)

    # Parameters of one or two elements cannot show which are wrong, but can show that none is.
    tried = ratios or [fit.multiple[0] for fit in large if fit.multiple[0] > 0]
    fitting = (each for each in tried if all(is_right(fit, each) for fit in large))
    into.ratio = next(fitting, ratios[0] if ratios else 0)
    for fit in usable:
        if is_right(fit, into.ratio):
            into.right.append(fit)
        elif into.ratio and fit.error(into.ratio, fit.true) <= into.ratio * least(fit):
            is_zero = sketches.length(fit.true) <= _NOISE_MARGIN * fit.noise
            into.undecided[fit.key.name] = ZERO if is_zero else TOO_SMALL
        else:
            into.wrong.append(fit)
    return into


def _is_right(fit: Fit, ratio: float, close: float) -> bool:
    trues = [each for each in (fit.true, fit.alone) if each is not None and ratio]
    return any(fit.error(ratio, each) <= close * ratio * sketches.length(each) for each in trues)
