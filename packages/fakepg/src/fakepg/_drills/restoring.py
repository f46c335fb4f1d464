"""Holds the steps of a resumed run against those of the run that went on."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fakepg._check import sketches
from fakepg._check.trace import Array, Key
from fakepg._drills.bench import Trial
from fakepg._drills.logbook import Attempt, Part, StepState, Summary
from fakepg._model import Evidence, text

EXACT = 1e-5
"""A checkpoint holds its numbers as they are. A script may redo some arithmetic on them."""
_ROUNDING = 2**-7
_SAME_AVERAGE = 1e-6

_OTHER_STATE = "another state of the optimizer"
_WEIGHTS = "Load the weights into the model that trains, on every rank."
_ROUNDED = (
    "They come back in 16 bits, so each resume drops their latest small updates. Save them in the "
    "precision in which the optimizer keeps them."
)
_OPTIMIZER = "Save the optimizer's `state_dict()` too, and load it on every rank."
_RATE = (
    "Save the scheduler's `state_dict()` or the number of the step, and restore it after both the "
    "optimizer and the scheduler have been made."
)
_SCALE = "Save and load the `GradScaler`'s `state_dict()`, or each resume skips or spoils steps."
_AVERAGE = "Save the average beside the weights, and restore it. It now starts again."
_DATA = (
    "A resumed job trains on some samples twice, or misses some. Save the epoch and the place in "
    "it, seed the shuffle by the epoch, and skip the batches that were used."
)
_RANDOM = (
    "A resumed job draws other dropout masks or noise, and may repeat those of its first steps. "
    "Save each rank's random state, or seed it by the step."
)
_RANDOM_IN_PART = (
    "Each rank needs its own state of every generator that it draws from: Python's, numpy's, "
    "torch's and its GPU's. Set them last, since building a model draws from them."
)
_OTHER = "Some state that training uses, such as a buffer or a counter, is not in the checkpoint."


@dataclass(frozen=True)
class Loss:
    """Something that a resumed run has not got back."""

    what: str
    """As in "other weights"."""
    step: int
    ranks: tuple[int, ...]
    advice: str
    severity: str = "error"
    parameters: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    part: Part | None = None
    """Whose `state_dict` has it."""
    suspects: tuple[Evidence, ...] = ()
    """Lines that are likelier causes than the save and the load."""


class _Pair(NamedTuple):
    rank: int
    ours: StepState
    """Of the run that went on."""
    theirs: StepState

    @property
    def attempts(self) -> list[Attempt]:
        """Ours, without those that came before the save."""
        scales = [each.loss_scale for each in self.ours.attempts]
        first = self.theirs.attempts[0].loss_scale
        return self.ours.attempts[scales.index(first) if first in scales else 0 :]

    @property
    def is_in_step(self) -> bool:
        """A run that overflows once more is a batch ahead, and so may its schedule be."""
        return len(self.attempts) == len(self.theirs.attempts)


def distance(a: Summary, b: Summary) -> float:
    """As a share of the longer."""
    if a.size != b.size:
        return 1.0
    if not (math.isfinite(a.mass) and math.isfinite(b.mass)):
        return float(math.isfinite(a.mass) != math.isfinite(b.mass))
    longer = max(sketches.length(a.direction), sketches.length(b.direction))
    return sketches.length(a.direction - b.direction) / longer if longer else 0.0


def differing(
    ours: Mapping[Any, Summary], theirs: Mapping[Any, Summary], close: float
) -> dict[Any, float]:
    """Of the tensors that both have."""
    gaps = {key: distance(each, theirs[key]) for key, each in ours.items() if key in theirs}
    return {key: gap for key, gap in gaps.items() if gap > close}


def gradient_gap(ours: StepState, theirs: StepState) -> float:
    """Over the pieces whose weights are equal, since a gradient of zero is all rounding."""
    keys = (ours.gradients.keys() & theirs.gradients.keys()) - {
        *differing(ours.weights, theirs.weights, 0.5)
    }
    if not keys:
        return 0.0
    a, b = (np.concatenate([s.gradients[key].direction for key in keys]) for s in (ours, theirs))
    return distance(Summary(0, float(abs(a).sum()), a), Summary(0, float(abs(b).sum()), b))


def _pairs(control: Trial, resumed: Trial, after: int, index: int) -> list[_Pair]:
    """Those of the resumed run's step with that index."""
    return [
        _Pair(rank, book.steps[after + index], resumed.books[rank].steps[index])
        for rank, book in control.books.items()
        if after + index < len(book.steps)
        and rank in resumed.books
        and index < len(resumed.books[rank].steps)
    ]


def starts_as(control: Trial, resumed: Trial, after: int, index: int = 0) -> bool:
    """Whether the resumed run's step with that index has the control's weights."""
    pairs = [each for each in _pairs(control, resumed, after, index) if each.ours.weights]
    return bool(pairs) and not any(
        differing(ours.weights, theirs.weights, EXACT) or not ours.weights.keys() & theirs.weights
        for _, ours, theirs in pairs
    )


def losses(control: Trial, resumed: Trial, after: int) -> list[Loss]:
    """The first error and the first warning, of a run that resumes after that step."""
    pairs = _pairs(control, resumed, after, 0)
    if (weights := _weights(pairs, after + 1)) and weights.severity == "error":
        return [weights]
    count = _steps_in_step(control, resumed, after)
    found = [weights, _state(pairs, after + 1), *_rates(control, resumed, after, count)]
    found += [_average(control, resumed, after) if count else None, _scale(pairs, after + 1)]
    error = next((each for each in found if each and each.severity == "error"), None)
    warning = next((each for each in found if each and each.severity == "warning"), None)
    for index in range(min(count + 1, resumed.steps)):
        pairs = _pairs(control, resumed, after, index)
        have_parted = not starts_as(control, resumed, after, index)
        warning = warning or _gradients(pairs, after + index + 1, control, resumed, have_parted)
    return [*filter(None, (error, warning))]


def _steps_in_step(control: Trial, resumed: Trial, after: int) -> int:
    for index in range(resumed.steps):
        if not all(each.is_in_step for each in _pairs(control, resumed, after, index)):
            return index
    return resumed.steps


def _weights(pairs: Sequence[_Pair], step: int) -> Loss | None:
    gaps = {rank: differing(ours.weights, theirs.weights, EXACT) for rank, ours, theirs in pairs}
    if not (names := _names(key for each in gaps.values() for key in each)):
        return None
    most = max(gap for each in gaps.values() for gap in each.values())
    row = Evidence("weights", f"{text.names(names)}, by up to {_share(most)}")
    if most < _ROUNDING and all(e.theirs.is_rounded and not e.ours.is_rounded for e in pairs):
        what = "weights with more rounding"
        return Loss(what, step, _ranks(gaps), _ROUNDED, "warning", names, (row,))
    return Loss("other weights", step, _ranks(gaps), _WEIGHTS, parameters=names, evidence=(row,))


def _state(pairs: Sequence[_Pair], step: int) -> Loss | None:
    lost: dict[int, list[tuple[Key, str]]] = {}
    for rank, ours, theirs in pairs:
        missing = (k for k, each in ours.states.items() if k not in theirs.states and each.mass)
        lost[rank] = [key for key in missing if key[0] in theirs.weights]
        lost[rank] += differing(ours.states, theirs.states, EXACT)
    if not (keys := [key for each in lost.values() for key in each]):
        return None
    names, entries = _names(key for key, _ in keys), [*dict.fromkeys(name for _, name in keys)]
    row = Evidence("state", f"{text.names(entries)}, of {text.names(names, 4)}")
    return Loss(_OTHER_STATE, step, _ranks(lost), _OPTIMIZER, "error", names, (row,), "optimizer")


def _rates(control: Trial, resumed: Trial, after: int, count: int) -> Iterator[Loss]:
    for index in range(count):
        found = {
            rank: [(a, b) for a, b in zip(ours.rates, theirs.rates, strict=False) if _apart(a, b)]
            for rank, ours, theirs in _pairs(control, resumed, after, index)
        }
        if ranks := _ranks(found):
            (ours, theirs), *_ = found[ranks[0]]
            row = Evidence("learning rate", f"{theirs:.6g}, where it would have been {ours:.6g}")
            loss = Loss("another learning rate", after + index + 1, ranks, _RATE, part="scheduler")
            book = resumed.books[ranks[0]]
            made = Evidence("scheduler made at", stack=book.scheduler_made_at)
            if book.is_scheduler_late:
                yield replace(loss, evidence=(row,), suspects=(made,))
            else:
                yield replace(loss, evidence=(row, made) if made.stack else (row,))


def _average(control: Trial, resumed: Trial, after: int) -> Loss | None:
    """Each rank may have its own, and resume with that of the rank that saves."""
    later = {each.rank: each for each in _pairs(control, resumed, after, 1)}
    averages, restored = {}, {}
    for rank, ours, theirs in _pairs(control, resumed, after, 0):
        if rank in later and theirs.copies is not None:
            weights = set().union(*(each.largest for each in control.books[rank].steps))
            if _changing(later[rank].ours, ours, weights):
                averages[rank] = _changing(ours, later[rank].ours, weights)
            restored[rank] = _changing(theirs, later[rank].theirs, set())
    lost = [rank for rank, each in averages.items() if not _are_among(each, restored[rank])]
    kept = [each for rank, each in averages.items() if each and rank not in lost]
    if not (ranks := [r for r in lost if not any(_are_among(e, restored[r]) for e in kept)]):
        return None
    severity = "warning" if kept else "error"  # The ranks that have lost theirs may never use it.
    return Loss("another average of the weights", after + 1, (*ranks,), _AVERAGE, severity)


def _changing(state: StepState, other: StepState, weights: set[int]) -> list[Summary]:
    """An average is close to the weights, was never equal to them, and changes in each step.

    The checkpoint that a script has loaded may still hold its values, and never changes.
    """
    left, found = collections.Counter(digest for digest, _ in other.copies or ()), []
    for digest, summary in state.copies or ():
        left[digest] -= 1
        if left[digest] < 0 and digest not in weights:
            found.append(summary)
    return found


def _are_among(sought: Sequence[Summary], found: Sequence[Summary]) -> bool:
    return all(any(distance(a, b) <= _SAME_AVERAGE for b in found) for a in sought)


def _scale(pairs: Sequence[_Pair], step: int) -> Loss | None:
    firsts = {e.rank: (e.attempts[0].loss_scale, e.theirs.attempts[0].loss_scale) for e in pairs}
    found = {rank: (ours, theirs) for rank, (ours, theirs) in firsts.items() if ours != theirs}
    if not found or None in (scales := next(iter(found.values()))):
        return None
    row = Evidence("loss scale", f"{scales[1]:g}, where it would have been {scales[0]:g}")
    what, ranks = "another loss scale", (*found,)
    return Loss(what, step, ranks, _SCALE, "warning", evidence=(row,), part="scaler")


def _gradients(
    pairs: Sequence[_Pair], step: int, control: Trial, resumed: Trial, have_weights_parted: bool
) -> Loss | None:
    """With equal weights, other gradients come from other data or other random numbers."""
    causes = collections.defaultdict(list)
    for pair in pairs:
        rank, ours, theirs = pair
        is_comparable = ours.gradients and theirs.gradients and not have_weights_parted
        has_turned = is_comparable and gradient_gap(ours, theirs) > control.close
        has_drawn = bool(ours.generators and theirs.generators) and (
            ours.generators != theirs.generators
        )
        has_other_inputs = ours.inputs != theirs.inputs
        if pair.attempts[0].indices != theirs.attempts[0].indices:
            causes["data"].append(rank)
        elif has_other_inputs and has_turned:
            is_from_loader = control.books[rank].has_loader and ours.indices is None
            causes["random" if has_drawn and not is_from_loader else "data"].append(rank)
        elif has_turned:
            causes["random" if has_drawn else "other"].append(rank)
    if ranks := causes.get("data"):
        rows = _other_position(next(each for each in pairs if each.rank == ranks[0]))
        return Loss("other data", step, (*ranks,), _DATA, "warning", suspects=(*rows,))
    if ranks := causes.get("random"):
        loss = Loss("other random numbers", step, (*ranks,), _RANDOM, "warning")
        if stack := resumed.books[ranks[0]].random_set_at:
            row = Evidence("random state set at", stack=stack)
            return replace(loss, advice=_RANDOM_IN_PART, suspects=(row,))
        return loss
    if ranks := causes.get("other"):
        return Loss("other gradients", step, (*ranks,), _OTHER, "warning")
    return None


def _other_position(pair: _Pair) -> Iterator[Evidence]:
    if not ((ours := pair.ours.position) and (theirs := pair.theirs.position)):
        return
    if theirs.epoch is not None and ours.epoch not in (None, theirs.epoch):
        about = f"{theirs.epoch}, where it would have been {ours.epoch}"
        yield Evidence("sampler's epoch", about, theirs.epoch_set_at)
    if ours.number != theirs.number:
        about = f"number {theirs.number} of its pass, where it would have been {ours.number}"
        yield Evidence("batch", about, theirs.loop_at)


def losses_at_another_size(ours: Trial, theirs: Trial) -> list[Loss]:
    """Of two resumed runs. A tensor's mean size is the same however it is split and copied."""
    ranks = (*theirs.books,)
    before, now = _means(ours), _means(theirs)
    # A parameter may have lost its state altogether.
    now = {(name, entry): 0.0 for name, entry in before if (name, "") in now} | now
    wrong = [k for k in before if k in now and not math.isclose(before[k], now[k], rel_tol=1e-3)]
    weights = [key for key in wrong if not key[1]]
    if not (names := (*dict.fromkeys(name for name, _ in weights or wrong),)):
        return []
    what, advice = ("other weights", _WEIGHTS) if weights else (_OTHER_STATE, _OPTIMIZER)
    row = Evidence("differs in", text.names(names))
    return [Loss(what, 0, ranks, advice, parameters=names, evidence=(row,))]


def _means(trial: Trial) -> dict[tuple[str, str], float]:
    """By a parameter's name and an entry of its state, which is empty for its weights."""
    totals: dict[tuple[str, str], Array] = collections.defaultdict(lambda: np.zeros(2))
    for state in (book.steps[0] for book in trial.books.values() if book.steps):
        weights = {(key, ""): each for key, each in state.weights.items()}
        for (key, entry), each in (weights | state.states).items():
            if (
                each.size == key.size > 1
            ):  # Other state, such as a factored one, follows the shards.
                totals[key.name, entry] += (each.mass, each.size)
    return {key: mass / size for key, (mass, size) in totals.items()}


def _apart(a: float, b: float) -> bool:
    return not math.isclose(a, b, rel_tol=EXACT, abs_tol=1e-15)


def _names(keys: Iterator[Key]) -> tuple[str, ...]:
    return (*dict.fromkeys(key.name for key in keys),)


def _ranks(found: Mapping[int, object]) -> tuple[int, ...]:
    return tuple(rank for rank, each in found.items() if each)


def _share(gap: float) -> str:
    return f"{gap:.0%}" if gap > 0.02 else f"{gap * 100:.2g}%"
