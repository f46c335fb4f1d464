"""`fakepg diff --values`: where two runs' numbers part, whatever their sizes and layouts."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fakepg._model import text
from fakepg._model.precision import NOISE, least_precise, tolerance
from fakepg._model.values import (
    ABSOLUTE,
    MOMENTS,
    PROJECTIONS,
    SQUARES,
    TOTAL,
    Sketch,
    Start,
    Step,
    Values,
)

_GROWTH = 10
"""Rounding feeds on itself from step to step, by less than this factor. A fault shows as a jump."""
_MOST_TOLERANCE = 0.5
_UPDATES = 3
"""An optimizer that normalises gradients magnifies their rounding by about this much."""
_TURNED = "another direction"
_OTHER_BATCHES = (
    "The batches may differ: gradients point in another direction if the runs draw other data or "
    "other dropout masks in that step."
)
_OTHER_SAMPLES = "The batches differ: in that step, the runs' loaders gave other samples."
_SAME_SAMPLES = (
    "The runs' loaders gave the same samples in that step. Their dropout masks may differ."
)
_TO_RESTORE = {
    "gradients": "A resumed run must restore its place in the data, and its random generators.",
    "changes": "A resumed run must restore the state of its optimizer and of its scheduler.",
}

Pairs = list[tuple[str, str]]


class Difference(NamedTuple):
    exists: bool
    report: str
    step: int | None = None
    """The first in which gradients or updates differ."""


def same_start(a: Values, b: Values) -> Pairs:
    """The two names of each parameter, if the runs start from the same weights. Or else none."""
    pairs = _paired(a, b)
    is_whole = all(v.parameters.keys() == {p[side] for p in pairs} for side, v in enumerate((a, b)))
    return pairs if is_whole and not _started_apart(a, b, pairs) else []


def first_steps(values: Values, count: int) -> Values:
    return Values(values.dtype, values.parameters, values.steps[:count])


def compare(a: Values, b: Values) -> Difference:
    pairs = _paired(a, b)
    if pairs and not _started_apart(a, b, pairs):
        return _compare(a, b, pairs)
    for whole, resumed, names in ((a, b, ("first", "second")), (b, a, ("second", "first"))):
        if not (skipped := _steps_before(resumed, whole)):
            continue
        opening = f"The {names[1]} run resumes from the {names[0]}'s weights after step {skipped}"
        if skipped == len(whole.steps):
            return Difference(
                True, text.report(f"{opening}, its last. They have no step in common.")
            )
        a, b = _after(a, skipped if a is whole else 0), _after(b, skipped if b is whole else 0)
        differs, report, step = _compare(a, b, _paired(a, b), skipped)
        note = text.report(f"{opening}, and steps are numbered as in the {names[0]}.")
        return Difference(differs, f"{report}\n\n{note}", step)
    return _compare(a, b, pairs)


def _started_apart(a: Values, b: Values, pairs: Pairs) -> list[str]:
    close = tolerance([a.dtype, b.dtype])
    return [
        n for n, m in pairs if _distance(a.parameters[n].weights, b.parameters[m].weights) > close
    ]


def _steps_before(resumed: Values, whole: Values) -> int:
    """After how many steps `whole` has the weights that `resumed` starts with, or else 0."""
    if resumed.parameters.keys() == whole.parameters.keys():
        candidates = {name: [name] for name in resumed.parameters}
    else:
        candidates = {
            name: [other for other, each in whole.parameters.items() if each.size == start.size]
            for name, start in resumed.parameters.items()
        }

    def gap(weights: Mapping[str, Sketch]) -> tuple[float, float]:
        """The median decides, so that a parameter that was not loaded does not hide the step."""
        gaps = []
        for name, start in resumed.parameters.items():
            others = [weights.get(other, ())[:MOMENTS] for other in candidates[name]]
            gaps.append(min([1, *(_distance(start.weights[:MOMENTS], each) for each in others)]))
        return statistics.median_high(gaps or [1]), sum(gaps)

    starts = {name: each.weights for name, each in whole.parameters.items()}
    found = [gap(each) for each in (starts, *(step.weights for step in whole.steps))]
    is_close = min(found)[0] <= tolerance([resumed.dtype, whole.dtype])
    return found.index(min(found)) if is_close else 0


def _after(values: Values, skipped: int) -> Values:
    """The rest of a run, with only those sums that do not depend on where it started."""
    parameters = {}
    for name, start in values.parameters.items():
        sums = values.steps[skipped - 1].weights.get(name, ()) if skipped else start.weights
        is_constant = bool(sums) and math.isclose(
            sums[TOTAL] * sums[TOTAL], start.size * sums[SQUARES], rel_tol=1e-8
        )
        parameters[name] = Start(start.size, sums[:MOMENTS], is_constant)
    steps = [
        replace(
            step,
            gradients={name: each[:MOMENTS] for name, each in step.gradients.items()},
            changes=step.updates,
        )
        for step in values.steps[skipped:]
    ]
    return Values(values.dtype, parameters, tuple(steps))


def _compare(a: Values, b: Values, pairs: Pairs, skipped: int = 0) -> Difference:
    """`skipped` steps came before these, in one of the runs."""
    dtype = least_precise([a.dtype, b.dtype])
    close = tolerance([dtype])
    if starts := _started_apart(a, b, pairs):
        headline = f"The runs start from different weights, in {_share(len(starts), pairs)}:"
        advice = (
            "Their steps cannot be compared. Give both the same weights: build the whole model "
            "from one seed before it is split, or load one checkpoint."
        )
        return Difference(
            True, text.report(headline, [f"  {text.plain(text.names(starts), 500)}"], advice)
        )
    alone = [
        f"  only in the {which}: {text.plain(text.names(names), 500)}"
        for which, values, side in (("first", a, 0), ("second", b, 1))
        if (names := sorted(values.parameters.keys() - {pair[side] for pair in pairs}))
    ]
    parts: list[str | list[str]] = ["The runs train different parameters:", alone] if alone else []
    allowed, count, ending = close, 0, ""
    for count, (ours, theirs) in enumerate(zip(a.steps, b.steps, strict=False), start=1):
        sizes = {name: a.parameters[name].size for name, _ in pairs}
        worst = 0.0
        for field, room in (("gradients", allowed), ("changes", _UPDATES * allowed)):
            if skipped and field == "changes" and not (ours.changes and theirs.changes):
                continue  # An older file lacks them.
            errors = _errors(pairs, sizes, getattr(ours, field), getattr(theirs, field), close)
            wrong = [pair for pair in pairs if errors[pair] > min(room, _MOST_TOLERANCE)]
            if wrong and not (allowed == _MOST_TOLERANCE and _is_spike(a, b, pairs, wrong, count)):
                found = _describe(skipped + count, field, ours, theirs, wrong, pairs, errors, room)
                if skipped:
                    found.append(_TO_RESTORE[field])
                return Difference(True, text.report(*parts, *found), skipped + count)
            worst = max(worst, *errors.values(), 0) if field == "gradients" else worst
        allowed = min(max(allowed, _GROWTH * worst), _MOST_TOLERANCE)
        if worst > _MOST_TOLERANCE / 4:
            ending = " By then rounding has grown too large to compare later ones."
            break
    if not ending and len(a.steps) != len(b.steps):
        ending = f" The runs have {len(a.steps):,} and {len(b.steps):,} steps"
        ending += f" after step {skipped}." if skipped else "."
    agree = f"{text.counted(len(pairs), 'parameter')} agree in {text.counted(count, 'step')}"
    return Difference(
        bool(alone),
        text.report(*parts, f"The values of {agree}, within the rounding of {dtype}.{ending}"),
    )


def _is_spike(a: Values, b: Values, pairs: Pairs, wrong: Pairs, step: int) -> bool:
    """Whether a few gradients differ in this step and not in the next, as when a ReLU flips."""
    if len(wrong) > len(pairs) / 10 or step >= min(len(a.steps), len(b.steps)):
        return False
    sizes, close = {n: a.parameters[n].size for n, _ in pairs}, tolerance([a.dtype, b.dtype])
    now, following = (
        _errors(pairs, sizes, a.steps[at].gradients, b.steps[at].gradients, close)
        for at in (step - 1, step)
    )
    return all(following[pair] <= close and now[pair] > _MOST_TOLERANCE for pair in wrong)


def _share(count: int, pairs: Pairs) -> str:
    return f"{count:,} of {text.counted(len(pairs), 'parameter')}"


def _length(sketch: Sketch) -> float:
    return math.sqrt(sketch[SQUARES]) if sketch else 0


def _distance(a: Sketch, b: Sketch, factor: float = 1) -> float:
    """About how far `b` is from `factor` times `a`, as a share of the longer."""
    if not (a and b):
        return 0 if a == b else math.inf
    # Without projections, only the plain sum shows a direction.
    projections = slice(MOMENTS, None) if min(len(a), len(b)) > MOMENTS else slice(TOTAL, MOMENTS)
    ours = [factor * each for each in a[projections]]
    root = math.sqrt(len(ours))
    scale = max(abs(factor) * _length(a), _length(b), math.hypot(*ours) / root)
    mass = max(abs(factor) * a[ABSOLUTE], b[ABSOLUTE])
    if not (scale and mass):
        return 0
    return max(
        math.dist(ours, b[projections]) / root / scale,
        abs(abs(factor) * _length(a) - _length(b))
        / max(abs(factor) * _length(a), _length(b), 1e-300),
        abs(abs(factor) * a[ABSOLUTE] - b[ABSOLUTE]) / mass,
    )


def _paired(a: Values, b: Values) -> Pairs:
    """By name, or by their starting weights, since a pipeline's stages may rename them."""
    close = tolerance([a.dtype, b.dtype])

    def is_alike(name: str, other: str) -> bool:
        ours, theirs = a.parameters[name], b.parameters[other]
        is_like = (ours.size, ours.is_constant) == (theirs.size, theirs.is_constant)
        return is_like and _distance(ours.weights, theirs.weights) <= close

    def gap(pair: tuple[str, str]) -> float:
        ours, theirs = (v.steps[0].gradients.get(n, ()) for v, n in zip((a, b), pair, strict=True))
        return _distance(ours, theirs)

    named = [(name, name) for name in a.parameters if name in b.parameters]
    if a.parameters.keys() == b.parameters.keys() and all(is_alike(*each) for each in named):
        return named
    pairs: Pairs = []
    candidates = [(n, m) for n in a.parameters for m in b.parameters if is_alike(n, m)]
    ours, theirs = set[str](), set[str]()
    for name, other in [
        *sorted(candidates, key=lambda pair: (gap(pair), pair[0] != pair[1])),
        *named,
    ]:
        if name not in ours and other not in theirs:
            pairs.append((name, other))
            ours.add(name)
            theirs.add(other)
    # A tied weight has a copy on each stage that uses it.
    tied = [
        (n, m)
        for n, m in candidates
        if (n in ours) != (m in theirs) and not a.parameters[n].is_constant
    ]
    order = {name: index for index, name in enumerate(a.parameters)}
    return sorted([*pairs, *tied], key=lambda pair: order[pair[0]])


def _errors(
    pairs: Pairs,
    sizes: Mapping[str, int],
    a: Mapping[str, Sketch],
    b: Mapping[str, Sketch],
    close: float,
) -> dict[tuple[str, str], float]:
    """Zero for a small one whose error is only the rounding of something that should be zero."""
    zeros: Sketch = (0,) * (MOMENTS + PROJECTIONS)  # type: ignore[assignment]
    both = {(n, m): (a.get(n, zeros), b.get(m, zeros)) for n, m in pairs}
    typical = {
        pair: max(map(_length, each)) / math.sqrt(sizes[pair[0]] or 1)
        for pair, each in both.items()
    }
    # In 16 bits, the sum that should cancel in a bias before a batch norm leaves far more.
    floor = close * NOISE * (10 if close > 0.01 else 1) * max(typical.values(), default=0)
    errors = {pair: _distance(*each) for pair, each in both.items()}
    small = (pair for pair in pairs if typical[pair] <= 5 * floor and errors[pair] < math.inf)
    return errors | {pair: 0 for pair in small if errors[pair] * typical[pair] <= floor}


def _describe(
    step: int,
    field: str,
    a: Step,
    b: Step,
    wrong: Pairs,
    pairs: Pairs,
    errors: Mapping[tuple[str, str], float],
    close: float,
) -> list[str | list[str]]:
    by_words: dict[str, list[str]] = {}
    factors: list[float] = []
    for pair in wrong:
        ours, theirs = getattr(a, field).get(pair[0]), getattr(b, field).get(pair[1])
        words = _TURNED
        if ours == () or theirs == ():
            words = f"not finite in the {'second' if ours else 'first'}"
        elif not (ours and _length(ours) and theirs and _length(theirs)):
            words = f"none in the {'second' if ours and _length(ours) else 'first'}"
        else:
            size = _length(theirs) / _length(ours)
            factor = min((size, -size), key=lambda each: _distance(ours, theirs, each))
            if _distance(ours, theirs, factor) <= close:
                factors.append(factor)
                words = _in_words(
                    next(f for f in factors if math.isclose(f, factor, rel_tol=close)), field, close
                )
        by_words.setdefault(words, []).append(pair[0] if pair[0] == pair[1] else " = ".join(pair))
    what = "gradients" if field == "gradients" else "updates, but not the gradients,"
    most = max(errors[pair] for pair in wrong)
    by = f", by up to {most:.1%}" if not factors and most < 1 else ""
    rows = [
        f"  {words}\n    {text.plain(text.names(names), 500)}" for words, names in by_words.items()
    ]
    losses = ["none" if each.loss is None else f"{each.loss:.6g}" for each in (a, b)]
    return [
        f"The runs first differ in step {step}: the {what} of {_share(len(wrong), pairs)}{by}. "
        "Against the first run's, the second's are:",
        rows,
        f"In that step the loss is {losses[0]} in the first run, and {losses[1]} in the second.",
        _about_batches(a, b) if field == "gradients" and _TURNED in by_words else "",
        _about_rates(a, b) if field == "changes" else "",
    ]


def _about_batches(a: Step, b: Step) -> str:
    if a.samples is None or b.samples is None:
        return _OTHER_BATCHES
    return _SAME_SAMPLES if a.samples == b.samples else _OTHER_SAMPLES


def _about_rates(a: Step, b: Step) -> str:
    if not (a.rates and b.rates):
        return ""
    ours, theirs = (text.names([f"{rate:.6g}" for rate in each.rates], 4) for each in (a, b))
    if ours == theirs:
        return f"The learning rate is {ours} in both."
    return f"The learning rates differ: {ours} in the first run, and {theirs} in the second."


def _in_words(factor: float, field: str, close: float) -> str:
    count = max(abs(factor), 1 / abs(factor))
    is_whole = round(count) > 1 and math.isclose(count, round(count), rel_tol=close)
    guess = ""
    if field == "changes":
        guess = ": another learning rate?"
    elif is_whole and factor > 0:
        guess = (
            ": summed where a mean was meant?"
            if factor > 1
            else ": averaged where a sum was meant?"
        )
    return f"{factor:.2f} times{guess}" if abs(factor) >= 0.1 else f"{factor:.3g} times{guess}"
