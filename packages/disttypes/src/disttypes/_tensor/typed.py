"""Gives a tensor a type, and takes it away. Nothing here accounts for gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from disttypes._spec import PLAIN, Axis, Spec
from disttypes._tensor import first_use
from disttypes._torch import require_traceable, untyped

Groups = tuple[dist.ProcessGroup, ...]

# The class for a spec, by whether it is partial on any axis. Each enters itself.
CLASSES: dict[bool, type[Typed]] = {}
FIELDS = ("_type", "_groups", "_ledger", "_gathered")


class Typed(torch.Tensor):
    _type: Spec  # Not `_spec`, by which some code tells a DTensor.
    _groups: Groups  # One for each axis of the spec.
    # These belong to the autograd layer.
    _ledger: Any = None
    _gathered: Any = None
    _descent: Any = None
    _uses: Any = ()

    def __init_subclass__(cls, is_partial: bool | None = None) -> None:
        if is_partial is not None:
            CLASSES[is_partial] = cls


def spec_of(value: object) -> Spec:
    return value._type if isinstance(value, Typed) else PLAIN


def group_on(tensor: Typed, axis: Axis) -> dist.ProcessGroup:
    return tensor._groups[tensor._type.position(axis)]


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An alias with no type. Its gradient flows back unseen, so the caller must account for it."""
    require_traceable()
    with untyped():
        if tensor.layout is torch.strided:
            return tensor.view_as(tensor)
        return tensor.clone() if tensor.requires_grad else tensor.detach()


def retyped(tensor: torch.Tensor, spec: Spec, groups: Groups) -> Any:
    """Give a type to this very tensor object. It stays plain if the spec promises nothing."""
    if not spec.promised():
        return tensor
    first_use.run_deferred()
    kind = CLASSES[bool(spec.partial())]
    typed: Any = tensor
    if is_dynamo_compiling():
        require_traceable()
        typed = tensor.view_as(tensor).as_subclass(kind)
        typed._gathered, typed._descent = None, ()
    else:
        # Far quicker than as_subclass, and it adds no node to the graph.
        typed.__class__ = kind
    typed._type, typed._groups = spec, groups
    return typed


def make_plain(tensor: torch.Tensor) -> None:
    """Take the type from this very tensor object."""
    if isinstance(tensor, Typed):
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]
        for name in FIELDS:
            vars(tensor).pop(name, None)
