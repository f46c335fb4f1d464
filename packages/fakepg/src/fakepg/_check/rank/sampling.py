"""Looks at the parameters, their gradients and the optimizer's state, around each update."""

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fakepg._check import sketches
from fakepg._check.trace import (
    Array,
    Key,
    NonFinite,
    Pending,
    Piece,
    RankTrace,
    Sample,
    Stack,
    UpdateSamples,
)
from fakepg._compat import training
from fakepg._model.op import dtype_name
from fakepg._observe import names, reading


@dataclass(frozen=True)
class Held:
    """A tensor that is about to be updated, with what its optimizer has for it."""

    tensor: Tensor
    state: Mapping[str, Any]
    settings: Mapping[str, Any]
    scale: float = 1.0
    """What its gradient has yet to be divided by."""
    optimizer_made_at: Stack = ()


class Sampler:
    def __init__(self, trace: RankTrace, *, compares_ranks: bool, keeps_values: bool) -> None:
        self.made_at = WeakIdKeyDictionary()
        self.models = weakref.WeakSet[torch.nn.Module]()
        """All outermost modules, as of the last tensor that was new."""
        self._trace, self._compares_ranks, self._keeps_values = trace, compares_ranks, keeps_values
        self._parts: dict[int, tuple[Tensor, dict[Key, slice]]] = {}  # By the tensor's id.
        self._copies: dict[Key, weakref.ref[Tensor]] = {}
        self._starts: dict[Key, tuple[Array, Array]] = {}
        self._slopes: dict[Key, Array] = {}
        self._befores: dict[Key, Array] = {}
        self._updated: dict[Key, tuple[int, Stack]] = {}  # The step and line of its last update.

    def pieces_of(self, tensor: Tensor) -> dict[Key, slice]:
        return self._parts[id(tensor)][1]

    def meet(self, held: Sequence[Held], everything: Sequence[Tensor]) -> None:
        """Name those that are new. `everything` is what all optimizers hold."""
        if all(id(each.tensor) in self._parts for each in held):
            return
        tensors = [*{id(t): t for t in (*everything, *(e.tensor for e in held))}.values()]
        holds = {id(each) for each in tensors}
        self._parts = {at: parts for at, parts in self._parts.items() if at in holds}
        unnamed = [each for each in tensors if id(each) not in self._parts]
        self._parts |= {id(each): (each, {}) for each in unnamed}
        self.models = weakref.WeakSet(models := names.outermost_modules())
        for part in names.parts_of(unnamed, tensors, models):
            values = reading.numbers(part.tensor)[part.elements]
            if not values.size:
                continue
            key, is_updated = Key(part.name, values.size, part.is_master), id(part.tensor) in holds
            if is_updated:
                self._parts[id(part.tensor)][1][key] = part.elements
            else:
                self._copies[key] = weakref.ref(part.tensor)
            if key in self._trace.pieces and self._trace.pieces[key].is_updated >= is_updated:
                continue  # The model has been built again, as it is to resume.
            start = None
            if self._keeps_values and is_updated:
                self._starts[key] = (values.copy(), signs := sketches.signs_of(values))
                start = sketches.sketch(values, signs)
            low, high = float(values.min()), float(values.max())
            self._trace.dtypes.add(dtype := dtype_name(part.tensor.dtype))
            self._trace.pieces[key] = Piece(
                dtype=dtype,
                is_constant=low == high and (values.size > 1 or low in (0, 1)),
                is_zero=low == high == 0,
                is_finite=math.isfinite(high - low),
                largest=max(high, -low),
                is_updated=is_updated,
                library=part.library,
                shard=part.shard,
                replicas=part.replicas,
                made_at=self.made_at.get(part.tensor, ()),
                optimizer_made_at=held[0].optimizer_made_at,
                start=start,
            )

    def before(self, update: UpdateSamples, held: Sequence[Held]) -> None:
        if not update.samples:
            self._slopes.clear()
        if self._compares_ranks and not update.samples:
            for key, copy in self.copies().items():
                update.samples[key] = Sample(sketches.digest_of(copy))
                if len(self._trace.steps) == 1 and has_gradient(copy):
                    self._trace.unheld.add(key)
        shown: dict[int, tuple[tuple[str, str], ...]] = {}
        for each in held:
            if not (pieces := self.pieces_of(each.tensor)):
                continue
            with training.unseen():
                gradient = each.tensor.grad
            values = reading.numbers(each.tensor)
            slopes = None if gradient is None else reading.numbers(gradient)
            share = training.pending_share(gradient)
            if id(each.settings) not in shown:
                shown[id(each.settings)] = tuple(_settings(each.settings))
            state = 0
            for tensor in reading.tensors_in(each.state) if self._compares_ranks else ():
                state = sketches.digest(numbers := reading.numbers(tensor), state)
                if numbers.size == values.size and not np.isfinite(numbers).all():
                    self._note_state(pieces)
            for key, elements in pieces.items():
                if key in update.samples and update.samples[key].after is not None:
                    continue  # A second optimizer has it too.
                sample = update.samples[key] = Sample(
                    sketches.digest(values[elements]), share=share
                )
                sample.state, sample.settings = state, shown[id(each.settings)]
                if slopes is None or slopes.size != values.size:
                    continue
                sample.gradient = sketches.digest(slope := slopes[elements])
                if self._compares_ranks:
                    sample.direction = sketches.direction(slope)
                if key in self._starts:
                    term = self._slopes[key] = slope * ((share or 1) / each.scale)
                    self._befores[key] = values[elements].copy()
                    sample.gradient_sketch = self._sketch(key, term, share)

    def _note_state(self, keys: Iterable[Key]) -> None:
        """It is read before an update, so the one before has made it."""
        for key in (each for each in keys if each in self._updated and each in self._trace.courses):
            self._note_non_finite(key, "optimizer state", self._trace.courses[key].last)

    def _note_non_finite(
        self, key: Key, what: Literal["weights", "optimizer state"], sample: Sample
    ) -> None:
        step, stack = self._updated[key]
        if not self._trace.pieces[key].is_finite:
            return
        found = self._trace.non_finite = self._trace.non_finite or NonFinite(step, what, stack)
        if (found.step, found.what) == (step, what):
            found.names[key.name] = None
            direction = sample.direction
            found.is_from_gradient |= direction is not None and not np.isfinite(direction).all()

    def _sketch(self, key: Key, values: Array, share: float | None) -> Array | Pending:
        signs = self._starts[key][1]
        return sketches.sketch(values, signs) if share is None else Pending(values, signs)

    def after(self, update: UpdateSamples, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if pieces := self.pieces_of(tensor):
                values = reading.numbers(tensor)
            for key, elements in pieces.items():
                (sample := update.samples[key]).after = sketches.digest(values[elements])
                self._updated[key] = (update.step, update.stack)
                if self._compares_ranks and not np.isfinite(values[elements]).all():
                    self._note_non_finite(key, "weights", sample)
                if key in self._starts:
                    sample.weights_sketch = sketches.sketch(values[elements], self._starts[key][1])
                if (slope := self._slopes.get(key)) is not None:
                    moved = np.subtract(values[elements], self._befores[key], dtype=np.float64)
                    moved *= np.abs(slope) if sample.share is None else 1
                    sample.update_sketch = self._sketch(key, moved, sample.share)
                    change = np.subtract(values[elements], self._starts[key][0], dtype=np.float64)
                    change *= np.abs(slope) if sample.share is None else 1
                    sample.change_sketch = self._sketch(key, change, sample.share)

    def finish(self) -> None:
        self._trace.last |= {key: sketches.digest_of(t) for key, t in self.copies().items()}
        for tensor, pieces in self._parts.values():
            if pieces and reading.is_readable(tensor):
                values = reading.numbers(tensor)
                self._trace.last |= {k: sketches.digest(values[at]) for k, at in pieces.items()}

    def copies(self) -> dict[Key, Tensor]:
        """The model's parameters that no optimizer of this rank holds."""
        tensors = {key: reference() for key, reference in self._copies.items()}
        return {key: t for key, t in tensors.items() if t is not None and reading.is_readable(t)}


def has_gradient(tensor: Tensor) -> bool:
    """Other than zero."""
    with training.unseen():
        gradient = tensor.grad
    if gradient is None or not reading.is_readable(gradient):
        return False
    return bool(reading.numbers(gradient).any())


def _settings(group: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in group.items():
        if name == "lr" and isinstance(value, torch.Tensor):
            value = float(reading.numbers(value)[0])
        if name == "lr" and isinstance(value, float):
            value = float(value)  # numpy's own has another `repr`.
        elif name == "lr" and not isinstance(value, int):
            continue
        numbers = value if isinstance(value, tuple) else (value,)
        if all(isinstance(each, int | float) for each in numbers):
            yield name, repr(value)
