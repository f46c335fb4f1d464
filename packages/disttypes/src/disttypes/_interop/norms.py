"""The true norm for `clip_grad_norm_`: each replica counts once, and so does each shard."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from disttypes import _torch
from disttypes._autograd.ledger import Account
from disttypes._interop import fsdp, gradients, patching
from disttypes._rules import partial
from disttypes._spec import REPLICATED, Axis, Spec
from disttypes._tensor import checking, meshes
from disttypes._tensor.meshes import ranks_of
from disttypes._tensor.typed import Groups, Typed, plain, retyped, spec_of
from disttypes._torch import untyped


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _under_fsdp() -> dict[int, fsdp.ShardAccount]:
    return {id(account.managed.sharded_param.grad): account for account in fsdp.accounts()}


def _types_of(tensors: list[Any]) -> list[tuple[Spec, Groups] | None]:
    accounts, types = _under_fsdp(), []
    for tensor in tensors:
        if account := accounts.get(id(tensor)):
            gradients.require_whole(account, f"parameter {account.name!r}")
        for axis in spec_of(tensor).partial():
            reason = "the norm of a sum is not the sum of the norms"
            raise RuntimeError(partial.refusal("get_total_norm", tensor._type, axis, reason))
        own = (tensor._type, tensor._groups) if isinstance(tensor, Typed) else None
        types.append((account.spec, account.groups) if account else own)
    return types


class _Layouts:
    """Finds the groups over which a tensor is split, on the axes that any of the tensors has."""

    def __init__(self, types: list[tuple[Spec, Groups] | None]) -> None:
        self.axes: dict[dist.ProcessGroup, Axis] = {}
        for spec, groups in filter(None, types):
            self.axes |= dict(zip(groups, spec.axes, strict=True))
        self._ranks: dict[object, set[int]] = {}
        self._in_ddp = {
            id(parameter.grad): ddp.process_group
            for ddp in gradients.DDPS
            for parameter in ddp.parameters()
        }

    def ranks(self, group: Any) -> set[int]:
        if group not in self._ranks:
            self._ranks[group] = ranks_of(group)
        return self._ranks[group]

    def local(self, tensor: Any, kind: tuple[Spec, Groups] | None) -> tuple[torch.Tensor, Groups]:
        """This rank's part of a tensor, and the groups whose ranks have the other parts."""
        known: list[Any] = []
        split: list[dist.ProcessGroup] = []
        if id(tensor) in self._in_ddp:
            known.append(self._in_ddp[id(tensor)])
        if _torch.is_dtensor(tensor):
            from torch.distributed.tensor import Replicate

            mesh, summed = tensor.device_mesh, [each.is_partial() for each in tensor.placements]
            placed = [
                Replicate() if s else p for s, p in zip(summed, tensor.placements, strict=True)
            ]
            known.append(mesh)
            split += [mesh.get_group(i) for i, each in enumerate(placed) if not each.is_replicate()]
            tensor = (tensor.redistribute(mesh, placed) if any(summed) else tensor).to_local()
        if kind is not None:
            known += [kind[1][kind[0].position(axis)] for axis in kind[0].replicated()]
        for group, axis in self.axes.items():
            shared = [len(self.ranks(group) & self.ranks(each)) for each in known]
            if group.size() in (1, *shared):
                continue
            if max(shared, default=1) > 1:
                raise RuntimeError(
                    f"the norm is not decided: some gradients have a type over {axis.name!r}, and "
                    "others are laid out over only some of its ranks. Make all with one DeviceMesh"
                )
            split.append(group)
            known.append(group)
            if checking.tolerances and kind is None:
                _require_shards(tensor, group, axis)
        return plain(tensor), tuple(split)


def _require_shards(tensor: torch.Tensor, group: dist.ProcessGroup, axis: Axis) -> None:
    if not checking.difference(tensor, group) and tensor.numel() > 1 and tensor.any():
        raise ValueError(
            f"a gradient of shape {list(tensor.shape)} has no type, so its norm counts as that of "
            f"a shard over {axis.name!r}, but every rank there has the same. If its parameter is "
            "replicated, say so with disttypes.replicate"
        )


def _total_norm(
    own: Any,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    tensors = _listed(tensors)
    if torch.compiler.is_dynamo_compiling() or not any(types := _types_of(tensors)):
        return own(tensors, norm_type, error_if_nonfinite, foreach)
    layouts, order = _Layouts(types), float(norm_type)
    by_split: dict[Groups, list[torch.Tensor]] = {}
    for tensor, kind in zip(tensors, types, strict=True):
        local, split = layouts.local(tensor, kind)
        by_split.setdefault(split, []).append(local)
    if order == 0 and any(by_split):
        raise ValueError("norm_type=0 counts tensors, which shards cannot do. Use another norm")
    norms = []
    for split, parts in by_split.items():
        # A shard may be empty, and then has no infinity norm.
        filled = [each for each in parts if each.numel()]
        neutral = parts[0].new_full((), 0 if order >= 0 else torch.inf).real
        norm = own(filled, order, False, foreach) if filled else neutral
        for group in split:  # A gather serves every order of norm, and keeps NaN.
            mine = meshes.to_device_of(group, norm.float() if norm.itemsize < 4 else norm)
            _torch.all_gather_single(all_ := mine.new_empty(group.size()), mine[None], group=group)
            norm = torch.linalg.vector_norm(all_, order).to(norm)
        norms.append(norm)
    total = norms[0]
    if len(norms) > 1 or error_if_nonfinite:
        total = own([each[None] for each in norms], order or 1.0, error_if_nonfinite, False)
    axes = tuple(layouts.axes.values())
    return retyped(total, Spec(axes, (REPLICATED,) * len(axes)), tuple(layouts.axes))


def _clip(
    own: Any, parameters: Any, max_norm: float, total_norm: Any, foreach: bool | None = None
) -> None:
    parameters = _listed(parameters)
    if torch.compiler.is_dynamo_compiling():
        own(parameters, max_norm, total_norm, foreach)
        return
    accounts = _require_whole(parameters)
    if not accounts and not isinstance(total_norm, Typed):
        own(parameters, max_norm, total_norm, foreach)
        return
    for axis in spec_of(total_norm).partial():
        reason = "each rank would clip by its own term"
        raise RuntimeError(partial.refusal("clip_grads_with_norm_", total_norm._type, axis, reason))
    unproven: dict[dist.ProcessGroup, str] = {}
    for account in accounts:
        for axis in account.spec.replicated():
            if spec_of(total_norm).on(axis) != REPLICATED or checking.tolerances:
                unproven[account.group(axis)] = account.spec.over(axis)
    total = total_norm.full_tensor() if _torch.is_dtensor(total_norm) else plain(total_norm)
    checking.require_equal(
        total,
        [(over, group) for group, over in unproven.items()],
        "total_norm must be the same on all ranks that hold a replicated parameter{over}, and is "
        "not: {problem}. Take it from torch.nn.utils.get_total_norm",
    )
    by_mesh: dict[object, list[torch.Tensor]] = {}
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    for alike in by_mesh.values():
        with untyped():
            own(alike, max_norm, total, foreach)


def _clip_values(own: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
    parameters = _listed(parameters)
    if not torch.compiler.is_dynamo_compiling():
        _require_whole(parameters)
    own(parameters, *args, **kwargs)


def _require_whole(parameters: list[Any]) -> list[Account]:
    accounts = gradients.accounts_of(parameters)
    for parameter, account in zip(parameters, accounts, strict=True):
        if account is not None:
            gradients.require_whole(account, f"parameter of shape {list(parameter.shape)}")
    return [account for account in accounts if account is not None]


def install() -> None:
    patching.wrap_in_place(torch.nn.utils, "clip_grad_value_", _clip_values)
    patching.wrap_in_place(torch.nn.utils, "get_total_norm", _total_norm)
    patching.wrap_in_place(torch.nn.utils, "clip_grads_with_norm_", _clip)
