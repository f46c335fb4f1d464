"""Adds the ranks' sketches up to those of whole parameters, with each replica counted once."""

import math

import numpy as np

from fakepg._check import sketches
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Array, Pending, Sample
from fakepg._model.precision import least_precise
from fakepg._model.schema import Signed
from fakepg._model.values import Sketch, Start, Step, Values


def of(layout: Layout) -> Values:
    parameters, named = {}, layout.parameters
    for name, parts in named.items():
        pieces = [layout.piece(ranks[0], key) for key, ranks in parts]
        size, weights = sum(key.size for key, _ in parts), _total([each.start for each in pieces])
        parameters[name] = Start(size, weights or (), all(each.is_constant for each in pieces))
    steps = []
    for index in range(
        min((len(t.updates) for t in layout.traces.values() if t.updates), default=0)
    ):
        ours = {
            rank: trace.updates[index] for rank, trace in layout.traces.items() if trace.updates
        }
        gradients, changes = {}, {}
        for name, parts in named.items():
            samples = [
                [s for r in ranks if (s := ours[r].samples.get(key))] for key, ranks in parts
            ]
            found = [_sketches(each) for each in samples if each]
            gradients[name] = _total([gradient for gradient, _ in found])
            changes[name] = _total([change for _, change in found])
        losses = [step.loss for step in ours.values() if step.loss is not None]
        loss = sum(losses) / len(losses) if losses else math.nan
        known = ({n: s for n, s in each.items() if s is not None} for each in (gradients, changes))
        steps.append(Step(Signed(loss) if abs(loss) < 1e100 else None, *known))
    dtype = least_precise(each for trace in layout.traces.values() for each in trace.dtypes)
    return Values(dtype, parameters, (*steps,))


def _sketches(replicas: list[Sample]) -> tuple[Array | None, Array | None]:
    """Of a shard's gradient and of its change."""
    gradient, change = replicas[0].gradient_sketch, replicas[0].change_sketch
    if isinstance(gradient, Pending):
        terms = [each.gradient_sketch for each in replicas]
        whole = np.mean([each.values for each in terms if isinstance(each, Pending)], axis=0)
        gradient = sketches.sketch(whole, gradient.signs)
        if isinstance(change, Pending):
            change = sketches.sketch(change.values * np.abs(whole), change.signs)
    return gradient, None if isinstance(change, Pending) else change


def _total(parts: list[Array | None]) -> Sketch | None:
    if not (found := [each for each in parts if each is not None]):
        return None
    total = np.sum(found, axis=0)
    return (
        tuple(Signed(float(f"{each:.9g}")) for each in total) if (abs(total) < 1e100).all() else ()
    )
