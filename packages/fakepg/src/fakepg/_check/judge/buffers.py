"""replica-drift of buffers and frozen parameters, where the loss depends on them."""

import collections
from collections.abc import Sequence

from fakepg._check.judge.batches import Copies
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import BufferUse
from fakepg._model import Evidence, Finding, describe_ranks, text

_UPDATE = 1
"""The index of the one in which ranks note their buffers."""
_UNSHARED = (
    "The ranks average the gradients of different functions. Seed all ranks alike before they "
    "build the model, or broadcast these from one rank."
)
_UNREDUCED = (
    "Each rank's copy follows its own batches, and a checkpoint keeps one of them. All-reduce "
    "what goes into the change."
)


def judge(layout: Layout, copies: Copies) -> list[Finding]:
    """Ranks are compared if they have the same place in copies of one model."""
    for ranks in (each for models in copies for each in zip(*models, strict=False)):
        if uses := _differing(layout, ranks):
            return [_finding(layout, ranks, uses)]
    return []


def _differing(layout: Layout, ranks: Sequence[int]) -> list[BufferUse]:
    """A student and its teacher have the same names. A cache may grow on one rank alone."""
    found: dict[tuple[str, int], dict[int, list[BufferUse]]] = collections.defaultdict(dict)
    for rank in ranks:
        taped = layout.traces[rank].taped.get(_UPDATE)
        for use in taped.buffers if taped else ():
            found[use.name, use.size].setdefault(rank, []).append(use)
    is_cut_short = any(layout.traces[rank].is_cut_short for rank in ranks)
    return [
        next(iter(uses.values()))[0]
        for uses in found.values()
        if len({*map(len, uses.values())}) == 1
        and len({frozenset(each.digest for each in own) for own in uses.values()}) > 1
        and not _may_be_pooled([*uses.values()], is_cut_short)
    ]


def _may_be_pooled(by_rank: Sequence[Sequence[BufferUse]], is_cut_short: bool) -> bool:
    """A script may let statistics part, and make them equal again once an epoch."""
    lasts = {frozenset(each.last for each in own) for own in by_rank}
    is_unknown = is_cut_short or any(None in each for each in lasts)
    return any(each.changed_at for each in by_rank[0]) and (is_unknown or len(lasts) == 1)


def _finding(layout: Layout, ranks: Sequence[int], uses: Sequence[BufferUse]) -> Finding:
    first, names = uses[0], sorted({each.name for each in uses})
    lines = {"changed at": first.changed_at, "made at": first.made_at, "used at": first.used_at}
    step = layout.step_of(_UPDATE + 1)
    return Finding(
        kind="replica-drift",
        severity="warning",
        summary=f"{describe_ranks(ranks)} compute their losses with other values of "
        f"{text.counted(len(names), 'untrained tensor')} in step {step}",
        step=step,
        ranks=(*ranks,),
        parameters=(*names,),
        evidence=(
            Evidence("tensors", text.names(names)),
            *(Evidence(label, stack=stack) for label, stack in lines.items() if stack),
        ),
        advice=_UNREDUCED if first.changed_at else _UNSHARED,
    )
