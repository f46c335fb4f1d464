"""Holds a custom autograd function's backward against its forward."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._check.rank.adjoints import Adjoints, Unfollowable
from fakepg._check.rank.entries import Entry, Function, Kernel, Operand, View
from fakepg._check.trace import Array, Boundary, Stack, at_line
from fakepg._compat import training
from fakepg._observe import reading

_LEAST_MISTAKE = 0.25
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "clamp", "hardtanh", "heaviside")
"""The beginnings of the names of operators that a straight-through estimator passes over."""


@dataclass(frozen=True)
class Deviation:
    """How the backward of a function that makes no call differs from its derivative.

    There is one too where its forward has no derivative that can be worked out.
    """

    is_by_ranks: bool = False
    """By a number of ranks. It is then held to its derivative all the same."""
    mistake: float = 0
    """By what share, if that is large and its forward shows no reason for it."""


def name_of(function: Function) -> str:
    return f"{function.name}{at_line(function.stack)}"


def first_line(backward: Any) -> Stack:
    """Of its body, past any decorator."""
    code = getattr(inspect.unwrap(backward), "__code__", None)
    if code is None or sites.owner(code.co_filename) == "machinery":
        return ()
    lines = (line for *_, line in code.co_lines() if line and line > code.co_firstlineno)
    return (sites.frame_at(code.co_filename, next(lines, code.co_firstlineno), code.co_name),)


def boundary(function: Function) -> Boundary:
    both = (function.calls, function.backward_calls)
    calls, name = [op for each in both for op in each], f"{function.name}, a custom function"
    if calls and not function.reenters:
        name = f'{calls[0].kind} on "{calls[0].group}", in {function.name}'
    sums = all(any(op.kind == "all_reduce" for op in each) for each in both)
    return Boundary(name, function.stack, bool(calls), sums, backward_at=function.backward_at)


def recomputation_error(function: Function, outputs: Sequence[Any]) -> float:
    """Of the output that is nearest to one of the first forward's. It is 0 if none can be."""
    errors = []
    for output in outputs:
        if isinstance(output, Tensor) and reading.is_describable(output):
            again = _direction(output)
            for first in function.results.get(training.plain(output).shape, ()):
                errors.append(sketches.length(again - first) / (sketches.length(first) or 1))
    return min(errors, default=0.0)


def ratio(function: Function, adjoints: Adjoints, close: float) -> float | None:
    """How many times the gradient that its backward was given the true one is, if any."""
    trues, givens = [], []
    for view, given in itertools.zip_longest(function.outputs, function.given):
        true = adjoints.peek(view) if view and view.has_derivative else None
        if true is not None and (given is None or given.numel() != true.numel()):
            return None
        if given is not None:
            givens.append(_direction(given))
            trues.append(np.zeros(sketches.BUCKETS) if true is None else _direction(true))
    if not (givens and 0 < sketches.length(expected := np.concatenate(givens)) < np.inf):
        return None
    found, left = sketches.fit(np.concatenate(trues), expected)
    return found if found and left <= close else None


def returned(
    function: Function, is_variable: Callable[[Operand], bool]
) -> Iterator[tuple[View, Tensor]]:
    """What its backward gave for each input, in at least float32."""
    for operand, gradient in zip(function.inputs, function.returned, strict=False):
        if operand and gradient is not None and is_variable(operand):
            if not operand.view.has_derivative or operand.view.shape != gradient.shape:
                raise Unfollowable(name_of(function))
            yield operand.view, gradient.to(torch.promote_types(gradient.dtype, torch.float32))


def deviation(
    function: Function,
    entries: Sequence[Entry],
    pairs: Sequence[tuple[Array, Array]],
    world_size: int,
    close: float,
) -> Deviation | None:
    """`pairs` has, for each input, what the backward returned and what it should have."""
    errors, is_by_ranks = [], True
    for found, expected in pairs:
        if (error := sketches.length(found - expected)) > close / 2 * sketches.length(expected):
            factor, left = sketches.fit(found, expected) if expected.any() else (0, 1)
            is_by_ranks &= left <= close and sketches.is_by_ranks(factor, world_size, close)
            errors.append(error / (sketches.length(expected) or np.inf))
    if not errors:
        return None
    is_mistake = max(errors) > _LEAST_MISTAKE and not _has_reason(function, entries, pairs)
    return Deviation(is_by_ranks, max(errors) if is_mistake else 0)


def _has_reason(
    function: Function, entries: Sequence[Entry], pairs: Sequence[tuple[Array, Array]]
) -> bool:
    """Whether the forward has steps, ignores an input, or is there only for its backward."""
    kernels = [each for each in entries if isinstance(each, Kernel)]
    dtypes = {view.dtype for each in kernels for view in each.outputs}
    givens = [reading.numbers(each) for each in function.given if each is not None]
    return (
        any(not dtype.is_floating_point or dtype.itemsize == 1 for dtype in dtypes)
        or any(each.name.startswith(_STEPS) for each in kernels)
        or any(not expected.any() for _, expected in pairs)
        or any(np.array_equal(expected, given) for _, expected in pairs for given in givens)
    )


def _direction(tensor: Tensor) -> Array:
    return sketches.direction(reading.numbers(tensor))
