"""wrong-gradient: holds the gradients that the optimizers got against the true ones.

Averaging, loss scaling and clipping multiply all of a model's gradients alike. So a gradient is
right if it is the same multiple of the true one as the others are.
"""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fakepg._check import sketches
from fakepg._check.judge import (
    blame,
    later_steps,
    local_functions,
    recomputation,
    sweeping,
    token_weights,
)
from fakepg._check.judge.blame import Comparison
from fakepg._check.judge.comparing import TOO_SMALL, UNUSED, ZERO, compare
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import DEVIATES, Ask, Swept, at_line, describe_failure
from fakepg._model import Config, Finding, describe_ranks, text

MOST_UNCHECKED = 0.1
"""The share of the trained parameters, by count, past which a job cannot pass."""
_MOST_LOSSES_APART = 32
_OTHER_SCALE = 0.7
_ROUNDING = (TOO_SMALL, ZERO)
_CHANGED = "What the script does to gradients{}. They are checked as they were before that."
_TRUSTED = f"The backward of {{}}: it {DEVIATES}. It is taken as it is."


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    right: set[str] = field(default_factory=set)
    reasons: dict[str, str] = field(default_factory=dict)
    """By parameter, why it is not known to be right."""
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Errors of ours."""
    warnings: list[Finding] = field(default_factory=list)
    steps: dict[int, None] = field(default_factory=dict)
    """Those in which a gradient was found right or wrong."""
    gaps: list[later_steps.Gap] = field(default_factory=list)


class _Attempt(NamedTuple):
    comparisons: list[Comparison]
    swept: dict[int, Swept]
    note: str = ""

    @property
    def open(self) -> tuple[int, int]:
        """How many parameters are undecided, but for rounding, or wrong; and how many undecided."""
        reasons = (why for each in self.comparisons for why in each.undecided.values())
        undecided = sum(why not in _ROUNDING for why in reasons)
        wrong = {fit.key.name for each in self.comparisons for fit in each.wrong}
        return undecided + len(wrong), undecided


def without(layout: Layout, missing: Sequence[int]) -> Verdict:
    """The true gradient is that of all ranks' losses, so it cannot be had without some of them."""
    why = f"it depends on {describe_ranks(missing)}"
    return Verdict(reasons={parts[0][0].name: why for parts in layout.parameters.values()})


def judge(
    layout: Layout, ask: Ask, config: Config, explained: Collection[str], may_drift: Collection[str]
) -> Verdict:
    """Another finding has `explained` some parameters. The drift of others is waived."""
    verdict, names = Verdict(), {parts[0][0].name for parts in layout.parameters.values()}
    settled, blamed, kinds = {*explained}, {*explained}, later_steps.Kinds(layout)
    # Where optimizers update copies, or other ranks' parameters, only a later step shows how.
    pieces = [
        (key, layout.piece(rank, key)) for key, ranks in layout.holders.items() for rank in ranks
    ]
    is_direct = all(piece.is_updated or key.name not in names for key, piece in pieces)
    is_direct = is_direct and not any(key.is_master for key, _ in pieces)
    for update in layout.taped:
        traces = [trace for trace in layout.traces.values() if update in trace.taped]
        if not is_direct and any(trace.taped[update].is_first for trace in traces):
            continue
        pattern = tuple(trace.updates[update].pattern for trace in traces)
        unsettled = names - blamed
        if pattern in kinds:
            unsettled -= settled - {*kinds.open_in(pattern)}
        if not unsettled:
            continue
        if not any(trace.taped[update].losses for trace in traces):
            undecided = dict.fromkeys(unsettled, "no backward pass starts from a loss")
            verdict.reasons |= undecided
            kinds.note(pattern, update, undecided)
            continue
        try:
            attempt = _best(layout, ask, update, may_drift)
        except sweeping.Stuck:
            undecided = dict.fromkeys(unsettled, "the ranks' tapes do not fit together")
            verdict.reasons |= undecided
            kinds.note(pattern, update, undecided)
            break
        except Exception as error:  # The other judges' findings stand.
            verdict.failures.append(describe_failure(error))
            verdict.reasons |= dict.fromkeys(unsettled, "the sweep failed")
            break
        undecided = _add(layout, update, verdict, attempt, unsettled)
        verdict.reasons |= undecided
        kinds.note(pattern, update, {n: w for n, w in undecided.items() if w not in _ROUNDING})
        blamed |= (wrong := {name for each in verdict.findings for name in each.parameters})
        settled |= verdict.right | blamed
        settled |= {name for name, why in verdict.reasons.items() if why in _ROUNDING}
        if not all(config.waives("wrong-gradient", name) for name in wrong):
            # Only those that a start of zeros has hidden so far can show anything more.
            hidden = {name for name, why in verdict.reasons.items() if why == UNUSED} - settled
            if not hidden:
                break
            settled = names - hidden
    verdict.right -= blamed
    if all(config.waives("wrong-gradient", n) for e in verdict.findings for n in e.parameters):
        verdict.gaps = kinds.gaps(verdict.right)
    unknown = "no step of it is on the tape"
    if not is_direct and len(layout.taped) == 1:
        unknown = "it takes a second step to see how the optimizer's tensors reach the model"
    left = sorted(names - verdict.right - blamed)
    verdict.reasons = {n: verdict.reasons.get(n) or unknown for n in left}
    verdict.findings = blame.merged(verdict.findings)
    return verdict


def _add(
    layout: Layout, update: int, verdict: Verdict, attempt: _Attempt, unsettled: set[str]
) -> dict[str, str]:
    """Gives why each parameter that is not right in this update is undecided."""
    step, right, unsure = layout.step_of(update + 1), set[str](), set[str]()
    swept, undecided = attempt.swept, dict[str, str]()
    for each in attempt.comparisons:
        is_weighed = any(warning.kind == "uneven-weights" for warning in verdict.warnings)
        if each.right and not each.wrong and not is_weighed:
            verdict.warnings += token_weights.judge(swept, each.ranks, step)
        each.wrong = [fit for fit in each.wrong if fit.key.name in unsettled]
        finding, reason = recomputation.judge(layout, update, each), ""
        if each.wrong and not finding:
            finding, reason = blame.explain(layout, update, each)
        verdict.findings += filter(None, [finding])
        wrong = {fit.key.name for fit in each.wrong}
        undecided |= dict.fromkeys(wrong - {*(finding.parameters if finding else ())}, reason)
        undecided |= each.undecided
        right, unsure = right | {fit.key.name for fit in each.right}, unsure | wrong
        verdict.steps |= {step: None} if each.right or finding else {}
        verdict.notes += [_CHANGED.format(at_line(stack)) for stack in each.changes]
    verdict.right |= (right := right - unsure)
    verdict.notes += filter(None, [attempt.note])
    verdict.notes += [_TRUSTED.format(name) for each in swept.values() for name in each.trusted]
    known = {warning.source for warning in verdict.warnings}
    verdict.warnings += [e for e in local_functions.judge(swept, step) if e.source not in known]
    return {name: why for name, why in undecided.items() if name not in right}


def _best(layout: Layout, ask: Ask, update: int, may_drift: Collection[str]) -> _Attempt:
    """A local function's own backward is used only if that decides more than its derivative does.

    It may hand on gradients that other backward passes of the step have worked out.
    """
    best = _attempt(layout, ask, update, may_drift, frozenset())
    if any(best.open) and (trusts := sweeping.deviating(best.swept)):
        return min(best, _attempt(layout, ask, update, may_drift, trusts), key=lambda e: e.open)
    return best


def _attempt(
    layout: Layout, ask: Ask, update: int, may_drift: Collection[str], trusts: frozenset[str]
) -> _Attempt:
    """Not every backward pass has to count: a script may warm up, or have a loss for each model."""
    counts = {r: e.taped[update].losses for r, e in layout.traces.items() if update in e.taped}
    every = dict.fromkeys(counts, slice(None))
    first = sweeping.sweep(ask, update, every, trusts)
    best = compare(layout, update, [first], may_drift)
    small = {name for each in best for name, why in each.undecided.items() if why == TOO_SMALL}
    if (
        not any(each.wrong for each in best)
        and len(small) <= MOST_UNCHECKED * len(layout.parameters) / 2
    ):
        return _Attempt(best, first)
    # The same sweep at another scale rounds otherwise, which shows how much of a gradient is noise.
    again = sweeping.sweep(ask, update, every, trusts, _OTHER_SCALE)
    noise = {
        (rank, key): sketches.length(direction - again[rank].directions.get(key, 0) / _OTHER_SCALE)
        for rank, swept in first.items()
        for key, direction in swept.directions.items()
    }
    best = compare(layout, update, [first], may_drift, noise)
    if not any(each.wrong for each in best):
        return _Attempt(best, first)
    for sweeps, note in _other_losses(layout, ask, update, counts, trusts):
        found = compare(layout, update, sweeps, may_drift, noise)
        if not any(each.wrong for each in found) and any(each.right for each in found):
            return _Attempt(found, sweeps[-1], note)
    return _Attempt(best, first)


def _other_losses(
    layout: Layout, ask: Ask, update: int, counts: Mapping[int, int], trusts: frozenset[str]
) -> Iterator[tuple[list[dict[int, Swept]], str]]:
    last = max((layout.stages[rank] for rank, count in counts.items() if count), default=0)
    if any(count and layout.stages[rank] < last for rank, count in counts.items()):
        # A stage may go on from a gradient that it receives by making a loss of it.
        losses = {rank: slice(None if layout.stages[rank] == last else 0) for rank in counts}
        yield [sweeping.sweep(ask, update, losses, trusts)], ""
    sweeps, most = [], max(counts.values())
    accumulated = max(layout.traces[rank].taped[update].accumulated for rank in counts)
    for index in range(most if 1 < most <= _MOST_LOSSES_APART else 0):
        sweeps.append(
            sweeping.sweep(ask, update, dict.fromkeys(counts, slice(index, index + 1)), trusts)
        )
        step = layout.step_of(update + 1)
        note = f"Whether step {step} was meant to use only {{}} of its {most} backward passes."
        if len(sweeps) < most:
            yield sweeps, "" if len(sweeps) == accumulated else note.format(len(sweeps))
        if len(sweeps) > 1:
            yield sweeps[-1:], note.format(1)


def reasons_in(verdict: Verdict) -> list[str]:
    by_reason = collections.defaultdict(list)
    for name, reason in verdict.reasons.items():
        by_reason[reason].append(name)
    lines = [f"The gradient of {text.names(names, 4)}: {why}." for why, names in by_reason.items()]
    return [*lines, *dict.fromkeys(verdict.notes)]
