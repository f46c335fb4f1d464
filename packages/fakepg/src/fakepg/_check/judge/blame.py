"""Says which gradients are the right ones, and what lies between them and the wrong ones."""

import collections
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from fakepg._check import sketches
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Array, Boundary, Key, Lineage, Stack, at_line
from fakepg._model import Evidence, Finding, describe_ranks, text
from fakepg._model.schema import Signed

CLIP_ADVICE = (
    "Each rank took the factor from its own shard, so the update is no longer along the gradient. "
    "Reduce the norm or the overflow flag over all ranks that hold a part of the model, as FSDP's "
    "own `clip_grad_norm_` and `ShardedGradScaler` do."
)
_TWICE = (
    "This call also sums in backward, where every rank already holds the whole gradient. Use one "
    "whose backward does nothing."
)
_BACKWARD = (
    "The gradient that comes back through here is not the derivative of what went forward. Check "
    "what its backward sends, sums or divides by, and on which group."
)
_UNEXPLAINED = (
    "The gradient goes wrong between this line and the loss. Look there for a forward that is run "
    "again with other state, or a saved tensor that is changed through `.data`."
)
_RATIO = "The run shows only a ratio between the two sets, so either may be the wrong one."
_AFTER = (
    "These gradients were summed or scaled otherwise than the rest. Over ranks that hold parts of "
    "one batch, every gradient needs the same sum or the same mean, once."
)


@dataclass(frozen=True, eq=False)
class Fit:
    """A piece's gradient, and the true one of all its replicas together."""

    rank: int
    key: Key
    found: Array | None
    true: Array
    passed: int
    """The boundaries between it and the loss."""
    alone: Array | None
    """Its own true gradient, if it may be a shard after all."""
    noise: float
    """How far rounding has moved the true gradient, if that has been measured."""
    lineage: Lineage
    unreduced_over: int = 1
    """Replicas that are allowed to drift: for how many, this gradient stands alone."""

    def error(self, ratio: float, true: Array) -> float:
        return sketches.length(ratio * true - (0 if self.found is None else self.found))

    @property
    def is_summed_twice(self) -> bool:
        """By two lines, over the same ranks."""
        groups = [op.group.ranks for op in self.lineage.calls if op.reduce_op == "SUM"]
        return len({*groups}) < len(groups)

    @functools.cached_property
    def multiple(self) -> tuple[float, float]:
        """Of the true gradient, and the share that is left over."""
        return (0, 0) if self.found is None else sketches.fit(self.found, self.true)


@dataclass
class Comparison:
    ranks: tuple[int, ...]
    boundaries: dict[int, Boundary]
    doubts: list[str]
    tolerance: float
    ratio: float = 0
    right: list[Fit] = field(default_factory=list)
    wrong: list[Fit] = field(default_factory=list)
    undecided: dict[str, str] = field(default_factory=dict)
    changes: Sequence[Stack] = ()
    """Lines that change gradients, which are judged as they were before."""


def _clusters(fits: Iterable[Fit], close: float) -> list[list[Fit]]:
    """Those that are multiples of their true gradients, by multiple. The largest is first."""
    found: list[list[Fit]] = []
    for fit in sorted((f for f in fits if f.multiple[1] <= close), key=lambda f: f.multiple[0]):
        if not found or not math.isclose(fit.multiple[0], found[-1][0].multiple[0], rel_tol=close):
            found.append([])
        found[-1].append(fit)
    return sorted(found, key=lambda each: -len(each))


def _multiples(wrong: Sequence[Fit], close: float) -> list[list[Fit]]:
    return _clusters((each for each in wrong if each.key.size > 1), close) or _clusters(
        wrong, close
    )


def _middle(cluster: Sequence[Fit]) -> float:
    return cluster[len(cluster) // 2].multiple[0]


def _union(fits: Iterable[Fit]) -> int:
    return functools.reduce(operator.or_, (each.passed for each in fits), 0)


def ratios(fits: Sequence[Fit], comparison: Comparison, world_size: int) -> list[float]:
    """The multiples that the right ones may have, the likeliest first.

    An error spreads away from the loss. So the right ones are in front of a boundary that all the
    rest are behind, or else they are not summed twice, or else they are the most.
    """
    telling = [each for each in fits if each.key.size > 2]  # Fewer are a multiple of any others.
    clusters = _clusters((each for each in telling if each.multiple[0] > 0), comparison.tolerance)

    def is_in_front(cluster: list[Fit]) -> bool:
        rest = (each.passed for each in {*telling} - {*cluster})
        return bool(functools.reduce(operator.and_, rest, ~_union(cluster)))

    clusters.sort(key=lambda each: (not is_in_front(each), each[0].is_summed_twice))
    found = [*map(_middle, clusters)]
    if len(clusters) != 1:
        return found
    # A scalar, such as a temperature, may be all that lies in front of a call.
    calls = sum(1 << n for n, boundary in comparison.boundaries.items() if boundary.communicates)
    are_behind = all(each.passed & calls for each in telling)
    scalars = (each.multiple[0] for each in fits if are_behind and not each.passed & calls)
    close = comparison.tolerance
    return [*(e for e in scalars if sketches.is_by_ranks(e / found[0], world_size, close)), *found]


def explain(layout: Layout, update: int, comparison: Comparison) -> tuple[Finding | None, str]:
    """A finding, or why the wrong gradients may be what the script means."""
    right, wrong, close = comparison.right, comparison.wrong, comparison.tolerance

    if any(fit.key in layout.traces[fit.rank].taped[update].stale for fit in wrong):
        return None, "it still has an earlier step's gradient in it"
    edits = [edit for fit in wrong if (edit := fit.lineage.edit) is not None]
    hooks = [stack for fit in wrong for stack in layout.traces[fit.rank].hooks]
    doubts = [*comparison.doubts, *(f"a hook{at_line(stack)} may change it" for stack in hooks[:1])]
    edited = f"the script changes it{at_line(edits[0])}" if edits else ""
    wrong = [fit for fit in wrong if fit.lineage.edit is None]
    if not (right and wrong):
        if wrong and not doubts and (function := _witnessed(comparison, wrong)):
            about = Evidence("called at", function.name, function.stack)
            lines = [*_backward_of(function), about]
            return _finding(
                layout, update, comparison, wrong, lines, _advice(function, None)
            ), edited
        return None, edited or next(iter(doubts), "no parameter's is a multiple of the true one")

    clusters = _multiples(wrong, close)
    leading = clusters[0] if clusters else wrong
    factor = _middle(leading) / comparison.ratio if clusters else None
    is_by_ranks = sketches.is_by_ranks(factor or 0, len(layout.traces), close)
    culprit = _culprit(comparison, wrong)
    scaled = _scaling_between(leading[0].lineage, right[0].lineage, factor, close)

    if scaled is not None and not {f.rank for f in leading} & {f.rank for f in right}:
        lines, advice = [Evidence("scaled at", stack=scaled)], CLIP_ADVICE
    elif scaled is not None:
        if not is_by_ranks:
            return None, f"the script scales it by {factor:.3g} against the others{at_line(scaled)}"
        lines, advice = [Evidence("scaled at", stack=scaled)], _AFTER
    elif doubts and not is_by_ranks:
        return None, doubts[0]
    elif culprit and (culprit.communicates or is_by_ranks):
        lines = [Evidence("between them", culprit.name, culprit.stack), *_backward_of(culprit)]
        advice = _advice(culprit, factor)
    elif culprit and culprit.is_doubtful:
        return None, f"it depends on the backward of {culprit.name}{at_line(culprit.stack)}"
    elif hooks or all(each.found is None for each in wrong):
        return None, next(iter(doubts), "the loss depends on it, and it is None at the step")
    else:
        ours, theirs = leading[0].lineage.calls, {op.stack for op in right[0].lineage.calls}
        calls = sorted(ours, key=lambda op: op.stack in theirs)[:2]
        calls = calls if factor or {op.stack for op in ours} != theirs else []
        lines = [Evidence("reduced by", f'{op.kind} on "{op.group}"', op.stack) for op in calls]
        routes = filter(None, (layout.route(each.rank, each.key) for each in leading))
        nearest = min(routes, key=lambda each: len(each.weights), default=None)  # To the loss.
        lines += [Evidence("used at", stack=nearest.used_at)] if nearest else []
        advice = _AFTER if calls or factor else _UNEXPLAINED
        if factor and not leading[0].is_summed_twice:
            return _only_a_ratio(_finding(layout, update, comparison, wrong, lines, advice)), edited
    return _finding(layout, update, comparison, wrong, lines, advice), edited


def _only_a_ratio(finding: Finding) -> Finding:
    """Nothing shows which of the two sets of parameters is at fault."""
    labels = {"wrong": "these", "right": "the others"}
    return replace(
        finding,
        summary=f"{finding.summary}, if the others are right",
        evidence=tuple(replace(e, label=labels.get(e.label, e.label)) for e in finding.evidence),
        advice=f"{_RATIO} {finding.advice}",
    )


def _backward_of(function: Boundary) -> list[Evidence]:
    return [Evidence("its backward", stack=function.backward_at)] if function.backward_at else []


def _advice(culprit: Boundary, factor: float | None) -> str:
    return _TWICE if culprit.sums_in_backward and (factor is None or factor > 1) else _BACKWARD


def _witnessed(comparison: Comparison, wrong: Sequence[Fit]) -> Boundary | None:
    """Where no parameter is right: the last function on the way back that is given a right
    gradient, if it makes a call and no rank weights its own."""
    by_line = collections.defaultdict(set)
    for fit in wrong:
        by_line[fit.key.name].add(tuple(round(each.factor, 9) for each in fit.lineage.scalings))
    if any(len(each) > 1 for each in by_line.values()):
        return None
    passed = _union(wrong)
    suspects = [
        each
        for number, each in sorted(comparison.boundaries.items())
        if passed >> number & 1 and each.is_reached_right and each.communicates
    ]
    return suspects[-1] if suspects else None


def _finding(
    layout: Layout,
    update: int,
    comparison: Comparison,
    wrong: Sequence[Fit],
    lines: Sequence[Evidence],
    advice: str,
) -> Finding:
    clusters = _multiples(wrong, comparison.tolerance) if comparison.right else []
    leading = clusters[0] if clusters else wrong
    factor = _middle(leading) / comparison.ratio if clusters else None
    names, rights = (_names(each) for each in (wrong, comparison.right))
    ranks = sorted({each.rank for each in wrong})
    step = layout.step_of(update + 1)
    total = len({*names, *rights, *comparison.undecided})
    is_uniform = factor is not None and all(
        each.multiple[1] <= comparison.tolerance
        and math.isclose(each.multiple[0], _middle(leading), rel_tol=2 * comparison.tolerance)
        for each in wrong
    )
    what = f"{factor:.2f} times their gradient" if is_uniform else "a wrong gradient"
    rows = [Evidence("wrong", text.names(names))]
    if not is_uniform:
        rows += [
            Evidence(f"{_middle(c) / comparison.ratio:.2f} times", text.names(_names(c)))
            for c in clusters[:3]
        ]
    if others := [name for name in rights if name not in names]:
        rows.append(Evidence("right", text.names(others)))
    return Finding(
        kind="wrong-gradient",
        summary=f"{len(names)} of {total} parameters get {what}, in step {step} "
        f"({describe_ranks(ranks)})",
        step=step,
        ranks=(*ranks,),
        parameters=(*names,),
        factor=None if factor is None else Signed(factor),
        evidence=(*rows, *lines),
        advice=advice,
    )


def merged(findings: Sequence[Finding]) -> list[Finding]:
    """Ranks that train apart may each have the same fault, and a later step may show more of it."""
    found: dict[object, Finding] = {}
    for each in findings:
        earlier = (at for at, e in found.items() if e.source == each.source and e.step != each.step)
        known = found.setdefault(at := next(earlier, (each.parameters, each.source)), each)
        more = [name for name in each.parameters if name not in known.parameters]
        rows = [Evidence(f"in step {each.step} also", text.names(more))] if more else []
        found[at] = replace(
            known,
            ranks=(*sorted({*known.ranks, *each.ranks}),),
            parameters=(*known.parameters, *more),
            evidence=(*known.evidence, *rows),
        )
    return [*found.values()]


def _names(fits: Iterable[Fit]) -> list[str]:
    return [*dict.fromkeys(each.key.name for each in fits)]


def _culprit(comparison: Comparison, wrong: Sequence[Fit]) -> Boundary | None:
    """Of the boundaries that no right gradient has passed, the one that most wrong ones have."""
    suspects = _union(wrong) & ~_union(comparison.right)

    def rank(number: int) -> tuple[int, bool, bool, int]:
        boundary = comparison.boundaries[number]
        behind = {each.key.name for each in wrong if each.passed >> number & 1}
        return len(behind), boundary.is_doubtful, boundary.communicates, -number

    numbers = [number for number in comparison.boundaries if suspects >> number & 1]
    return comparison.boundaries[max(numbers, key=rank)] if numbers else None


def _scaling_between(
    wrong: Lineage, right: Lineage, factor: float | None, close: float
) -> Stack | None:
    """The line whose multiplications account for the factor, if there is one."""
    by_line: dict[Stack, float] = {}
    for lineage, power in ((wrong, 1), (right, -1)):
        for stack, each in lineage.scalings:
            by_line[stack] = by_line.get(stack, 1) * (each**power if each else 0)
    if not (factor and math.isclose(math.prod(by_line.values()), factor, rel_tol=close)):
        return None
    return max(by_line, key=lambda stack: abs(math.log(abs(by_line[stack]))), default=None)
