"""Keeps a parameter's type under FSDP2, which replaces it, and refuses FSDP1, which flattens it.

FSDP2 keeps two tensors for a parameter. The sharded one is a DTensor, which the optimizer sees. The
unsharded one runs forward and backward, and gets the type here, less the axes that FSDP reduces
over itself. A `ShardAccount` carries the kind of its gradient over to the sharded one.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from disttypes import _torch
from disttypes._autograd import exits, ledger, lineage
from disttypes._autograd.ledger import LOCAL, MIXED, UNKNOWN, WHOLE
from disttypes._interop import dtensor, patching
from disttypes._spec import REPLICATED, VARYING, Axes, Axis, Spec, without
from disttypes._tensor import callers, checking, meshes
from disttypes._tensor.meshes import ranks_of
from disttypes._tensor.typed import Groups, Typed, make_plain, retyped, spec_of
from disttypes._torch import untyped

_PACKAGE = "torch.distributed.fsdp"
_ACCOUNT = "_disttypes_account"
# Every FSDPParam. A mark on its DTensor would not last, since `to_empty` swaps that.
_MANAGED: weakref.WeakSet[Any] = weakref.WeakSet()
# The divide factor of each one's last reduction. With None, FSDP has averaged its gradient.
_FACTORS: weakref.WeakKeyDictionary[Any, float | None] = weakref.WeakKeyDictionary()


class ShardAccount(ledger.Account):
    def __init__(self, managed: Any, spec: Spec, groups: Groups) -> None:
        mesh = managed.mesh_info.mesh
        own = _axes_within(mesh, spec, groups)
        super().__init__(spec.placed(own, VARYING), groups, None)
        self.managed: Any = managed
        self.fsdp_axes = own + meshes.resolve(mesh)[0]
        self.is_compared = False
        self._known: Callable[[], object] = lambda: None  # The gradient that the entries describe.

    @property
    def name(self) -> str:
        return str(self.managed._param_fqn or self.managed._module_info.param_name)

    def gradient(self, fill: bool = False) -> torch.Tensor | None:
        parameter = self.managed.sharded_param
        if fill and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return None if parameter.grad is None else parameter.grad._local_tensor.detach()

    def kind(self, axis: Axis) -> str | None:
        if (gradient := self.managed.sharded_param.grad) is None:
            return None
        if gradient._local_tensor is not self._known():
            # It was assigned, as when an optimizer's state is made for a checkpoint.
            differs = [
                checking.difference(gradient._local_tensor, self.group(each))
                for each in self.spec.replicated()
            ]
            for entry, problem in zip(self.entries.values(), differs, strict=True):
                entry.held = UNKNOWN if problem else WHOLE
            self.changed()
        return self.entries[axis.key].held

    def device(self) -> torch.device:
        return torch.device(self.managed.device)  # The shard may be offloaded to the CPU.

    def changed(self) -> None:
        if (gradient := self.managed.sharded_param.grad) is not None:
            self._known = weakref.ref(gradient._local_tensor)

    def unsharded(self) -> Any:
        return getattr(self.managed, "_unsharded_param", None)

    def shares_memory(self, tensor: Any) -> bool:
        return _torch.shares_memory(self.managed.sharded_param._local_tensor, tensor._local_tensor)

    def is_waiting(self) -> bool:
        """Whether FSDP holds a gradient that it has not reduced."""
        with untyped():
            held = getattr(self.unsharded(), "grad", None)
        return held is not None or self.managed.unsharded_accumulated_grad is not None

    def take_arrival(self, is_half_reduced: bool) -> None:
        """FSDP is about to add the unsharded gradient to what it holds. Their kinds must agree."""
        unsharded = self.unsharded()
        if not isinstance(unsharded, Typed) or unsharded.grad is None:
            return
        arriving = ledger.of(unsharded)
        stores = (self.gradient(), self.managed.unsharded_accumulated_grad)
        # From torch 2.16, the accumulated gradient is the unsharded one itself.
        held = [each for each in stores if each is not None and each is not unsharded.grad]
        self.reduced_at = None
        for axis in self.spec.replicated():
            entry, new = self.entries[axis.key], arriving.kind(axis)
            old = self.kind(axis) or (entry.held if held or is_half_reduced else None)
            entry.held, entry.where = ledger.joined({old, new}), arriving.entries[axis.key].where
            if {old, new} == {WHOLE, LOCAL}:
                entry.held = MIXED if is_half_reduced else LOCAL
                arriving.entries[axis.key].held = entry.held
                # A whole gradient counts once in a sum, so only the first rank keeps it.
                for gradient in held if old == WHOLE else [unsharded.grad]:
                    if self.group(axis).rank():
                        gradient.zero_()


def _axes_within(mesh: Any, spec: Spec, groups: Groups) -> Axes:
    ranks, within = ranks_of(mesh), []
    for axis, group in zip(spec.axes, groups, strict=True):
        if ranks_of(group) <= ranks:
            within.append(axis)
        elif len(ranks_of(group) & ranks) > 1:
            raise ValueError(
                f"a parameter has a type over {meshes.describe(group)}, and FSDP shards it over "
                "only some of those ranks. Replicate it over a DeviceMesh that has FSDP's ranks "
                "as a dimension"
            )
    return tuple(within)


def managers() -> dict[int, Any]:
    """FSDP's record of each parameter, by the id of each tensor that stands for the parameter."""
    found = {id(getattr(each, "_unsharded_param", each)): each for each in _MANAGED}
    return found | {id(each.sharded_param): each for each in _MANAGED}


def averages_over(parameters: Iterable[torch.Tensor]) -> list[set[int]]:
    """The ranks of each mesh over which FSDP averages the gradient of one of the parameters."""
    found = managers()
    own = [found[id(each)] for each in parameters if id(each) in found]
    averaged = {each.mesh_info.mesh for each in own if _FACTORS.get(each, 1) is None}
    return [ranks_of(mesh) for mesh in averaged]


def divisors() -> dict[Any, float]:
    """What FSDP has divided the sum of each one's gradients by."""
    return {each: factor or each.mesh_info.mesh.size() for each, factor in _FACTORS.items()}


def is_calling() -> bool:
    return callers.within(_PACKAGE)


def accounts() -> list[ShardAccount]:
    return [account for each in _MANAGED if (account := account_of(each))]


def account_of(managed: Any) -> ShardAccount | None:
    return getattr(managed, _ACCOUNT, None)


def replicate(managed: Any, located: meshes.Located) -> None:
    """Give a type to a parameter that FSDP has already, and the first rank's value."""
    parameter, (spec, groups, axes) = managed.sharded_param, located
    new = without(axes, _axes_within(parameter.device_mesh, spec, groups))
    if new and managed.is_dtensor:
        raise ValueError(
            f"FSDP has a DTensor that is not on {[axis.name for axis in new]}. Distribute it over "
            "those dimensions too, before fully_shard"
        )
    for axis in () if parameter.is_meta else new:
        local = parameter._local_tensor.detach()
        sent = local.to(managed.device)
        torch.distributed.broadcast(sent, group=located.group(axis), group_src=0)
        local.copy_(sent)
    if not managed.is_dtensor:
        before = account_of(managed)
        kept = before.spec.replicated() if before else ()
        if before and without(before.spec.axes, spec.axes):
            spec, groups = before.spec, before.groups
        spec = spec.placed(kept + axes, REPLICATED)
        if before is None or not before.spec.implies(spec.placed(before.fsdp_axes, VARYING)):
            setattr(managed, _ACCOUNT, ShardAccount(managed, spec, groups))


def _manage(
    own: Any, self: Any, param: Any, module_info: Any, mesh_info: Any, *args: Any, **kwargs: Any
) -> None:
    if spec_of(param).partial():
        raise ValueError("FSDP cannot shard a parameter that is a PartialTensor. Reduce it first")
    if isinstance(param, Typed):
        _axes_within(mesh_info.mesh, param._type, param._groups)
    elif _torch.is_dtensor(param) and not getattr(mesh_info, "is_spmd_mesh", False):
        smaller = dtensor.narrowed(param, ranks_of(mesh_info.mesh))
        param = param if smaller is param else torch.nn.Parameter(smaller, param.requires_grad)
    with untyped():
        own(self, param, module_info, mesh_info, *args, **kwargs)
    _MANAGED.add(self)
    if isinstance(param, Typed):
        setattr(self, _ACCOUNT, ShardAccount(self, param._type, param._groups))


def _reset(own: Any, self: Any) -> None:
    own(self)
    if account := account_of(self):
        account.is_compared = False


def _type_unsharded(own: Any, self: Any) -> None:
    own(self)
    if (account := account_of(self)) is None or not account.spec.promised():
        return
    unsharded = self._unsharded_param
    if spec_of(unsharded) != account.spec:
        make_plain(unsharded)
        retyped(unsharded, account.spec, account.groups)._is_param = True
    if not account.is_compared or checking.tolerances:
        # Nothing guards the writes into the DTensor that initialise or load it.
        checking.require_equal(
            unsharded,
            checking.replicas(account.spec, account.groups),
            f"parameter {account.name!r} is not replicated{{over}} under FSDP: {{problem}}. After "
            "you initialise it, call disttypes.replicate again, which takes the first rank's value",
        )
        account.is_compared = True


def _post_backward(own: Any, self: Any, *unused: Any) -> None:
    for each in self.fsdp_params:
        _FACTORS[each] = self.gradient_divide_factor
    typed = [account for each in self.fsdp_params if (account := account_of(each))]
    if not typed:
        own(self, *unused)
        return
    with untyped(), torch.no_grad():
        for account in typed:
            for axis in account.fsdp_axes if self.gradient_divide_factor is None else ():
                if exits.is_loss_whole(axis) and account.managed.mesh_info.mesh.size() > 1:
                    raise RuntimeError(
                        f"the loss is reduced over {axis.name!r}, and FSDP averages the gradient "
                        f"of {account.name!r} over those ranks again. Call backward on this rank's "
                        "own loss, or call set_gradient_divide_factor(1) on every FSDP module"
                    )
            account.take_arrival(self._partial_reduce_output is not None)
        own(self, *unused)
    for account in typed:
        account.changed()


def _hook_inputs(own: Any, self: Any, args: Any, kwargs: Any) -> Any:
    """FSDP passes all inputs through one autograd node. A walk must not take that for a mix."""
    new = own(self, args, kwargs)
    pairs = zip(_torch.leaves((args, kwargs)), _torch.leaves(new), strict=False)
    sources = {id(made): old for old, made in pairs if made is not old and isinstance(old, Typed)}

    def linked(tensor: Typed) -> Typed:
        if (source := sources.get(id(tensor))) is None:
            return tensor
        alias: Any = tensor.view_as(tensor)
        lineage.record(alias, tuple((a.key, (source,), False) for a in source._type.promised()))
        return alias  # type: ignore[no-any-return]

    return _torch.map_only(Typed, linked, new) if sources else new


def _refuse_flattening(own: Any, self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    params = list(params)
    if any(isinstance(each, Typed) for each in params):
        raise TypeError(
            "FullyShardedDataParallel would flatten a replicated parameter, and lose its type. Use "
            "fully_shard, or name the parameter in ignored_states"
        )
    own(self, params, *args, **kwargs)


def _patch_parameters(module: Any) -> None:
    patching.wrap(module.FSDPParam, "__init__", _manage)
    patching.wrap(module.FSDPParam, "reset_sharded_param", _reset)
    patching.wrap(module.FSDPParam, "init_unsharded_param", _type_unsharded)


def _patch_groups(module: Any) -> None:
    patching.wrap(module.FSDPParamGroup, "post_backward", _post_backward)
    patching.wrap(module.FSDPParamGroup, "_register_post_backward_hook", _hook_inputs)


def _sharded_so_far() -> Iterator[Any]:
    """Every FSDPParam of the process."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in list(registry._module_state_mapping.values()) if registry else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:  # An older torch has at most one.
            groups = [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            yield from group.fsdp_params


def install() -> None:
    _MANAGED.update(_sharded_so_far())
    patching.when_imported(f"{_PACKAGE}._fully_shard._fsdp_param", _patch_parameters)
    patching.when_imported(f"{_PACKAGE}._fully_shard._fsdp_param_group", _patch_groups)
    patching.when_imported(
        f"{_PACKAGE}._flat_param",
        lambda module: patching.wrap(module.FlatParamHandle, "__init__", _refuse_flattening),
    )
