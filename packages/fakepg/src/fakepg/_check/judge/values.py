"""Adds the ranks' sketches up to those of whole parameters, with each replica counted once."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from fakepg._check import sketches
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Array, Pending, Sample, UpdateSamples
from fakepg._model.precision import least_precise
from fakepg._model.schema import Signed
from fakepg._model.values import MOMENTS, Sketch, Start, Step, Values


class _Sketches(NamedTuple):
    """Of one shard in one step."""

    gradient: Array | None
    change: Array | None
    update: Array | None
    weights: Array | None


def of(layout: Layout) -> Values:
    parameters, named = {}, layout.parameters
    for name, parts in named.items():
        pieces = [layout.piece(ranks[0], key) for key, ranks in parts]
        size, weights = sum(key.size for key, _ in parts), _total([each.start for each in pieces])
        parameters[name] = Start(size, weights or (), all(each.is_constant for each in pieces))
    steps = []
    ranks_that_step = [rank for rank, trace in layout.traces.items() if trace.steps]
    for ours in layout.updates(ranks_that_step):
        if len(ours) < len(ranks_that_step):
            break
        found: dict[str, list[_Sketches]] = {}
        for name, parts in named.items():
            samples = [
                [s for r in ranks if (s := ours[r].samples.get(key))] for key, ranks in parts
            ]
            found[name] = [_sketches(each) for each in samples if each]
        losses = [step.loss for step in ours.values() if step.loss is not None]
        loss = sum(losses) / len(losses) if losses else math.nan
        steps.append(
            Step(
                loss=Signed(loss) if abs(loss) < 1e100 else None,
                gradients=_totals(found, lambda shard: shard.gradient),
                changes=_totals(found, lambda shard: shard.change),
                weights=_totals(found, lambda shard: shard.weights, MOMENTS),
                updates=_totals(found, lambda shard: shard.update, MOMENTS),
                rates=_rates(ours.values()),
                samples=_samples(ours.values()),
            )
        )
    dtype = least_precise(each for trace in layout.traces.values() for each in trace.dtypes)
    return Values(dtype, parameters, (*steps,))


def _rates(updates: Collection[UpdateSamples]) -> tuple[Signed, ...]:
    settings = {sample.settings for each in updates for sample in each.samples.values()}
    rates = {float(value) for each in settings for name, value in each if name == "lr"}
    return tuple(Signed(each) for each in sorted(rates) if abs(each) < 1e100)


def _samples(updates: Collection[UpdateSamples]) -> int | None:
    loaded = sorted({sample for each in updates for sample in each.loaded})
    return sketches.digest(np.array(loaded, "<i8")) if loaded else None


def _sketches(replicas: list[Sample]) -> _Sketches:
    first = replicas[0]
    gradient, whole = first.gradient_sketch, None
    if isinstance(gradient, Pending):
        terms = [each.gradient_sketch for each in replicas]
        whole = np.mean([each.values for each in terms if isinstance(each, Pending)], axis=0)
        gradient = sketches.sketch(whole, gradient.signs)

    def settled(change: Array | Pending | None) -> Array | None:
        if not isinstance(change, Pending):
            return change
        if whole is None:
            return None
        return sketches.sketch(change.values * np.abs(whole), change.signs)

    change, update = settled(first.change_sketch), settled(first.update_sketch)
    return _Sketches(gradient, change, update, first.weights_sketch)


def _totals(
    shards: dict[str, list[_Sketches]],
    choose: Callable[[_Sketches], Array | None],
    length: int | None = None,
) -> dict[str, Sketch]:
    totals = {name: _total([choose(each) for each in parts]) for name, parts in shards.items()}
    return {name: total[:length] for name, total in totals.items() if total is not None}


def _total(parts: list[Array | None]) -> Sketch | None:
    if not (found := [each for each in parts if each is not None]):
        return None
    total = np.sum(found, axis=0)
    return (
        tuple(Signed(float(f"{each:.9g}")) for each in total) if (abs(total) < 1e100).all() else ()
    )
