"""Parameters that differ over an axis, along which tokens travel to them by `all_to_all`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from disttypes import _torch
from disttypes._autograd import nodes, wraps
from disttypes._autograd.ledger import LOCAL, WHOLE, Account
from disttypes._interop import fsdp
from disttypes._spec import REPLICATED, VARYING, Axis, Spec
from disttypes._tensor import meshes
from disttypes._tensor.meshes import ranks_of
from disttypes._tensor.typed import Typed

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def local_shard(parameter: DTensor) -> torch.Tensor:
    """This rank's part of a DTensor parameter, as a plain tensor for use with rank-local data.

    Backward sends nothing. Where the parameter is replicated, its gradient is `Partial` until
    `reduce_gradients` sums it.
    """
    if not _torch.is_dtensor(parameter):
        raise TypeError(f"expected a DTensor, got {type(parameter).__name__}. Use it as it is")
    from torch.distributed.tensor import Partial

    if any(each.is_partial() for each in parameter.placements):
        raise ValueError("this DTensor is partial, so it has no shard yet. Redistribute it first")
    placements = [Partial() if each.is_replicate() else each for each in parameter.placements]
    return parameter.to_local(grad_placements=placements)


class DTensorAccount(Account):
    """It is read from the placements of the gradient, so it need not be kept."""

    def __init__(self, parameter: Any) -> None:
        axes, groups = meshes.resolve(parameter.device_mesh)
        placed = [REPLICATED if each.is_replicate() else VARYING for each in parameter.placements]
        super().__init__(Spec(axes, tuple(placed)), groups, None)
        self._parameter = parameter

    def gradient(self, fill: bool = False) -> torch.Tensor | None:
        if fill and self._parameter.grad is None:
            self._parameter.grad = torch.zeros_like(self._parameter)
        gradient = self._parameter.grad
        return None if gradient is None else wraps.alias_to_wrap(gradient.to_local().detach())

    def kind(self, axis: Axis) -> str | None:
        if (gradient := self._parameter.grad) is None:
            return None
        if (placement := gradient.placements[self.spec.position(axis)]).is_replicate():
            return WHOLE
        return LOCAL if placement.is_partial("sum") else None  # DTensor sees to any other.

    def device(self) -> torch.device:
        return torch.device(self._parameter.device)

    def changed(self) -> None:
        parameter, gradient = self._parameter, self._parameter.grad
        pairs = zip(parameter.placements, gradient.placements, strict=True)
        parameter.grad = type(gradient).from_local(
            self.gradient(),
            gradient.device_mesh,
            [own if own.is_replicate() and new.is_partial("sum") else new for own, new in pairs],
            shape=gradient.shape,
            stride=gradient.stride(),
        )


def accounts_of(parameters: Iterable[torch.Tensor]) -> list[Account | None]:
    """Of each DTensor that is replicated on some axis. FSDP reduces its own."""
    managers = fsdp.managers()
    return [
        DTensorAccount(each) if _has_replicas(each) and id(each) not in managers else None
        for each in parameters
    ]


def _has_replicas(parameter: Any) -> bool:
    return _torch.is_dtensor(parameter) and any(p.is_replicate() for p in parameter.placements)


def require_one_divisor(parameters: Iterable[torch.Tensor]) -> None:
    """An expert's gradient has the terms of the whole expert axis, which FSDP does not count."""
    divisors = fsdp.divisors()
    for name, ranks in nodes.EXCHANGED.values():
        dense = {
            divisor
            for each, divisor in divisors.items()
            if each.sharded_param.grad is not None
            if len(ranks) > 1 and ranks <= ranks_of(each.mesh_info.mesh)
        }
        managers = fsdp.managers() if len(dense) == 1 else {}
        for parameter in parameters if managers else ():
            managed = managers.get(id(parameter))
            own = divisors.get(managed, 1)
            if own not in dense and _is_expert(parameter, managed, ranks):
                raise RuntimeError(
                    f"FSDP divides the gradients of other parameters by {min(dense):g}, and that "
                    f"of the expert parameter of shape {list(parameter.shape)} is divided by "
                    f"{own:g}, though all_to_all has brought it the tokens of every rank of "
                    f"{name!r}. Give the experts to fully_shard, and call "
                    f"set_gradient_divide_factor({min(dense):g}) on them. Or set that factor to 1 "
                    "on every FSDP module, and average the loss"
                )


def _is_expert(parameter: Any, managed: Any, ranks: frozenset[int]) -> bool:
    if parameter.grad is None:
        return False
    if managed is not None:
        return not ranks <= ranks_of(managed.mesh_info.mesh)
    if _torch.is_dtensor(parameter):
        account: Any = DTensorAccount(parameter)
        spec, groups = account.spec, account.groups
    elif isinstance(parameter, Typed):
        spec, groups = parameter._type, parameter._groups
    else:
        return False
    pairs = zip(spec.placements, groups, strict=True)
    return any(placement == VARYING and ranks_of(group) == ranks for placement, group in pairs)
