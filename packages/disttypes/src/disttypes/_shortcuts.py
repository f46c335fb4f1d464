"""Repeats a decision of `_dispatch` for later calls with the same function and argument types.

It covers the calls whose arguments are all typed tensors and structural integers, and which need
nothing but a type on their result. That takes a quarter of the time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from disttypes import _checking, _dispatch, _types
from disttypes._call import Call
from disttypes._reductions import LINEAR
from disttypes._rules import SHAPED_LIKE, TERM
from disttypes._signatures import QUERY, RULES
from disttypes._torch import admit_as_graph_input, untyped


class _Shortcut(NamedTuple):
    first: int  # The position of an operand that has the result's type.
    alike: tuple[int, ...]  # The others of that type.
    factors: tuple[int, ...]  # The replicated operands of a partial result.
    reductions: tuple[str, ...] | None  # Those that it holds for, or None for all.


_KNOWN: dict[tuple[object, ...], _Shortcut] = {}


def remember(call: Call) -> None:
    """Learn from a call that has succeeded."""
    rule, kinds = call.rule, [type(value) for value in call.args]
    replicated = tuple(i for i, kind in enumerate(kinds) if kind is _types.ReplicatedTensor)
    partial = tuple(i for i, kind in enumerate(kinds) if kind is _types.PartialTensor)
    structural = [i for i, kind in enumerate(kinds) if kind is int and i in rule.structure]
    is_covered = len(replicated) + len(partial) + len(structural) == len(kinds)
    if call.kwargs or not rule.simple or not is_covered or rule.name in SHAPED_LIKE:
        return
    if not partial:
        _KNOWN[(call.function, *kinds)] = _Shortcut(replicated[0], replicated[1:], (), None)
    elif rule.linearity and not any(
        role == TERM for i, (_, role) in enumerate(rule.linearity.roles) if i in replicated
    ):
        reductions = None if rule.linearity.moves else LINEAR
        _KNOWN[(call.function, *kinds)] = _Shortcut(partial[0], partial[1:], replicated, reductions)


def forget() -> None:
    _KNOWN.clear()


def run(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    known = _KNOWN.get((function, *map(type, args)))
    if known is None or _checking.tolerances:
        if torch.compiler.is_compiling():  # dynamo is looking at an input.
            admit_as_graph_input(_types.ReplicatedTensor)
            admit_as_graph_input(_types.PartialTensor)
        if (rule := RULES.get(function)) is None or rule.kind is not QUERY:
            return _dispatch.dispatch(function, args, {})
        with untyped():
            return function(*args)
    first, alike, factors, reductions = known
    like = args[first]
    group, reduction = like._group, like._reduction
    holds = reductions is None or reduction[0] in reductions
    for position in alike:
        holds = holds and args[position]._group is group and args[position]._reduction == reduction
    with untyped():
        for position in factors:
            holds = holds and args[position]._group is group and not args[position].requires_grad
        if holds:
            result = function(*args)
            if type(result) is torch.Tensor and (reduction is None or result.dtype is like.dtype):
                typed: Any = result
                typed._group = group
                if reduction is not None:
                    typed._reduction = reduction
                typed.__class__ = type(like)  # Last, since the types have a slow `__setattr__`.
                return typed
            if reduction is None:
                return _types.all_replicated(result, group)
    return _dispatch.dispatch(function, args, {})
