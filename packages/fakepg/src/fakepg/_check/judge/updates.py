"""lost-update: a parameter has a gradient, and rounding or an omission keeps it from changing."""

import collections
import math
from collections.abc import Collection, Iterator

from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Key
from fakepg._model import Evidence, Finding, text

_FEWEST_UPDATES = 3
_SPACINGS = {"bfloat16": 2**-7, "float16": 2**-10}
"""Between 1 and the next number."""


def judge(layout: Layout, without_gradient: Collection[str]) -> list[Finding]:
    """The gradients of some are only rounding, so that nothing is lost."""
    pieces = collections.defaultdict(list)
    for rank, trace in layout.traces.items():
        for key in trace.courses:
            pieces[key.name].append((rank, key))
    still = {
        name: places
        for name, places in pieces.items()
        if name not in without_gradient and not any(_has_changed(layout, *e) for e in places)
    }
    return [*_by_rounding(layout, still), *_by_omission(layout, still), *_of_average(layout)]


def _has_changed(layout: Layout, rank: int, key: Key) -> bool:
    course, last = layout.traces[rank].courses[key], layout.traces[rank].last.get(key)
    return course.has_changed or last not in (None, course.first.before)


def _by_rounding(layout: Layout, still: dict[str, list[tuple[int, Key]]]) -> Iterator[Finding]:
    lost = {
        name: (rank, key)
        for name, places in still.items()
        for rank, key in places[::-1]
        if layout.piece(rank, key).dtype in _SPACINGS
        and layout.traces[rank].courses[key].pushes >= _FEWEST_UPDATES
    }
    if not lost:
        return
    rank, key = next(iter(lost.values()))
    piece, trace = layout.piece(rank, key), layout.traces[rank]
    spacing = _SPACINGS[piece.dtype] * 2.0 ** (math.frexp(piece.largest)[1] - 1)
    size = f"{piece.dtype} numbers near {piece.largest:.3g} lie {spacing:.2g} apart"
    if rate := dict(trace.courses[key].last.settings).get("lr"):
        size += f", and the learning rate is {float(rate):.2g}"
    cast = trace.casts.get(piece.dtype)
    at = cast or piece.made_at
    yield Finding(
        kind="lost-update",
        severity="warning",
        summary=f"{len(lost)} of {len(layout.parameters)} parameters had a gradient and did not "
        f"change in {text.counted(layout.steps, 'step')}, since their updates round away",
        step=1,
        ranks=tuple(sorted({rank for name in lost for rank, _ in still[name]})),
        parameters=(*lost,),
        evidence=(
            Evidence("parameters", text.names([*lost])),
            Evidence("rounding", size),
            *([Evidence("cast at" if cast else "made at", stack=at)] if at else []),
            Evidence("optimizer", stack=piece.optimizer_made_at),
        ),
        advice="Keep the weights that the optimizer updates in float32, and compute in the lower "
        "precision with autocast or FSDP's `MixedPrecisionPolicy`.",
    )


def _of_average(layout: Layout) -> list[Finding]:
    found = {
        rank: taped.stuck_average
        for rank, trace in layout.traces.items()
        for taped in trace.taped.values()
        if taped.stuck_average
    }
    return [
        Finding(
            kind="lost-update",
            severity="warning",
            summary=f"a running average is kept in {each.dtype}, where a decay of "
            f"{each.decay:.6g} rounds to 1",
            step=1,
            ranks=(*found,),
            evidence=(Evidence("averaged at", stack=each.stack),),
            advice="Its old values never fade. Keep it in float32.",
        )
        for each in [*found.values()][:1]
    ]


def _by_omission(layout: Layout, still: dict[str, list[tuple[int, Key]]]) -> Iterator[Finding]:
    unheld = {key.name for trace in layout.traces.values() for key in trace.unheld}
    unheld -= {parts[0][0].name for parts in layout.parameters.values()}
    # If one of them changes, they are updated in a way that has not been seen.
    if not unheld or not unheld <= still.keys() or layout.steps < 2:
        return
    names = [name for name in still if name in unheld]
    trace = layout.traces[still[names[0]][0][0]]
    lines = (each.optimizer_made_at for each in trace.pieces.values() if each.is_updated)
    yield Finding(
        kind="lost-update",
        severity="warning",
        summary=f"{len(names)} of {len(names) + len(layout.parameters)} parameters have a "
        "gradient, and no optimizer holds them",
        step=1,
        ranks=tuple(sorted({rank for name in names for rank, _ in still[name]})),
        parameters=(*names,),
        evidence=(
            Evidence("parameters", text.names(names)),
            Evidence("optimizer", stack=next(lines, ())),
        ),
        advice="Give them to the optimizer, after any call that replaces them. If they are meant "
        "to be frozen, set `requires_grad` to False, which also saves their gradients' memory.",
    )
