"""Notes the state of training at each step."""

import gc
import heapq
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._check.rank.sampling import Sampler
from fakepg._check.rank.sources import generator_states
from fakepg._check.trace import Array
from fakepg._compat import dispatcher, training
from fakepg._drills.logbook import Logbook, StepState, Summary
from fakepg._drills.rank.checkpoints import Checkpoints
from fakepg._drills.rank.inputs import Inputs
from fakepg._drills.rank.loaders import Loaders
from fakepg._model.variation import Variation
from fakepg._observe import reading
from fakepg._observe.events import Subscriber, Update

_LARGEST = 3
_CLOSE = 0.5
_LOW_BITS = 2**13 - 1
"""Those of a float32 that neither type of 16 bits has."""


class States(Subscriber):
    def __init__(
        self,
        variation: Variation,
        book: Logbook,
        sampler: Sampler,
        inputs: Inputs,
        loaders: Loaders,
        checkpoints: Checkpoints,
    ) -> None:
        self._variation, self._book, self._sampler = variation, book, sampler
        self._inputs, self._loaders, self._checkpoints = inputs, loaders, checkpoints
        self._next, self._is_detailed = StepState(()), False

    def backward_started(self, given: training.Pass) -> None:
        if self._inputs.is_outer():
            if not self._next.passes and self._loaders.indices is not None:
                self._next.indices = zlib.crc32(repr(self._loaders.indices).encode())
                self._next.position = self._loaders.position
            self._next.passes += 1

    def unscaled(self, scale: float) -> None:
        self._next.loss_scale = scale

    def update_skipped(self) -> None:
        self._next.dropped, self._next.passes = self._next.attempts, 0

    def update_started(self, update: Update) -> None:
        with dispatcher.no_function_modes():
            tensors = [*filter(reading.is_readable, update.tensors)]
            if update.begins_step:
                self._begin(update.step, tensors)
            self._next = StepState(())
            state, optimizer = self._book.steps[-1], update.optimizer
            for group in optimizer.param_groups if optimizer else ():
                if isinstance(rate := group.get("lr"), Tensor):
                    rate = reading.numbers(rate)[0]
                state.rates += [] if rate is None else [float(rate)]
            for tensor in tensors if self._is_detailed else ():
                self._note(state, tensor, update)

    def _begin(self, step: int, tensors: Sequence[Tensor]) -> None:
        is_wanted = self._checkpoints.begin_step(step)
        self._is_detailed = is_wanted or step <= self._variation.detailed_steps
        self._book.steps.append(state := self._next)
        state.stack, state.inputs = sites.current().stack, self._inputs.signature
        if self._is_detailed:
            state.generators = generator_states()
        if self._variation.seeks_averages:
            largest = heapq.nlargest(_LARGEST, map(training.plain, tensors), Tensor.numel)
            state.largest = {*map(sketches.digest_of, largest)}
            state.copies = [*_copies(largest)] if self._is_detailed else None

    def _note(self, state: StepState, tensor: Tensor, update: Update) -> None:
        values = reading.numbers(tensor)
        state.is_rounded &= values.itemsize == 4 and not (values.view(np.uint32) & _LOW_BITS).any()
        with training.unseen():
            gradient = tensor.grad
        slopes = _numbers(gradient) / update.scale
        held = update.optimizer.state.get(tensor, {}) if update.optimizer else {}
        numbers = {str(name): _numbers(each) for name, each in held.items()}
        for key, elements in self._sampler.pieces_of(tensor).items():
            if key in state.weights:
                continue
            state.weights[key] = _summary(values[elements])
            if slopes.size == values.size:
                state.gradients[key] = _summary(slopes[elements])
            for name, each in numbers.items():
                if each.size:
                    part = each[elements] if each.size == values.size else each
                    state.states[key, name] = _summary(part)


def _numbers(value: object) -> Array:
    if isinstance(value, Tensor) and reading.is_readable(value):
        return reading.numbers(value)
    return np.array([value] if isinstance(value, int | float) else [], np.float64)


def _summary(values: Array) -> Summary:
    return Summary(values.size, float(np.abs(values).sum(dtype=float)), sketches.direction(values))


def _copies(parameters: Sequence[Tensor]) -> Iterator[tuple[int, Summary]]:
    """An average of the weights may be a module, a list or a dict, so every tensor is looked at."""
    for found in (each for each in gc.get_objects() if issubclass(type(each), Tensor)):
        if not reading.is_readable(found):
            continue
        other = training.plain(found)
        for each in parameters:
            if (other.shape, other.dtype) == (each.shape, each.dtype):
                ours, theirs = reading.numbers(each), reading.numbers(other)
                if sketches.length(ours - theirs) < _CLOSE * sketches.length(ours):
                    yield sketches.digest(theirs), _summary(theirs)
