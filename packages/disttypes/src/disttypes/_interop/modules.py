"""Makes a module's parameters replicated, and keeps them so wherever torch replaces them."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from disttypes import _torch
from disttypes._autograd import collectives
from disttypes._interop import dtensor, fsdp, patching
from disttypes._spec import without
from disttypes._tensor import checking, first_use, meshes
from disttypes._tensor.meshes import AxisChoice, Group, ranks_of
from disttypes._tensor.typed import Typed, group_on, make_plain, retyped, spec_of
from disttypes._torch import untyped

M = TypeVar("M", bound=nn.Module)


def replicate(module: M, process_group: Group = None, *, axis: AxisChoice = None) -> M:
    """Replace every parameter of `module` by a replicated one, with the first rank's value.

    On a mesh, it is replicated on `axis`, or on every axis, and keeps what it was on the others.
    Tied parameters stay tied, and buffers stay plain. Call it before making the optimizer.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
    mesh = meshes.resolve(None)[1][0] if process_group is None else process_group
    first_use.run_deferred()  # A DTensor gets its type without becoming a typed tensor.
    managers = fsdp.managers()
    made = {
        id(old): _replicated(old, mesh, axis, managers.get(id(old))) for old in module.parameters()
    }
    for child in module.modules():
        for name, old in list(child.named_parameters(recurse=False, remove_duplicate=False)):
            if made.get(id(old), old) is not old:
                setattr(child, name, made[id(old)])
    return module


def _replicated(old: Any, mesh: Group, choice: AxisChoice, managed: Any) -> Any:
    if managed is not None:
        fsdp.replicate(managed, meshes.locate("replicate", None, mesh, choice))
        return old
    located = meshes.locate("replicate", old, mesh, choice)
    if _torch.is_dtensor(old):
        value = dtensor.replicated_further(old, mesh, located)
        return old if value is old else nn.Parameter(value, old.requires_grad)
    if spec_of(old).partial() or not (isinstance(old, Typed) or type(old) is nn.Parameter):
        raise TypeError(f"replicate takes plain parameters, got a {type(old).__name__}")
    if not (axes := without(located.axes, located.spec.replicated())):
        return old
    value = collectives.broadcast(old.detach(), located._replace(axes=axes), [0] * len(axes))
    return nn.Parameter(value, old.requires_grad)


def adopted(value: torch.Tensor, like: Typed, what: str) -> Any:
    """An alias of `value` with the type of `like`, once the ranks have compared it."""
    with untyped():
        alias = value.detach()
    checking.require_equal(
        alias if like.is_meta or alias.is_meta else alias.to(like.device),
        checking.replicas(like._type, like._groups),
        f"{what} must be replicated{{over}}, and is not: {{problem}}. Load the same on every rank",
    )
    return retyped(alias, like._type, like._groups)


def _load(
    own: Any, self: nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
) -> Any:
    for name, old in (*self._parameters.items(), *self._buffers.items()):
        if not isinstance(old, Typed) or old._type.partial():
            continue
        value = state_dict.get(prefix + name)
        is_plain = type(value) in (torch.Tensor, nn.Parameter)
        # A pickled tensor has the default group, unless it was loaded into another.
        is_other = isinstance(value, Typed) and not value._type.implies(old._type)
        if is_plain or (is_other and not spec_of(value).partial()):
            state_dict[prefix + name] = adopted(value, old, repr(prefix + name))  # type: ignore[arg-type]
    return own(self, state_dict, prefix, *args, **kwargs)


def _to_empty(own: Any, self: nn.Module, *, device: Any, recurse: bool = True) -> Any:
    """Uninitialised memory differs by rank, so a typed tensor gets zeros."""
    if not any(isinstance(each, Typed) for each in (*self.parameters(), *self.buffers())):
        return own(self, device=device, recurse=recurse)

    def empty(tensor: torch.Tensor) -> torch.Tensor:
        make = torch.zeros_like if isinstance(tensor, Typed) else torch.empty_like
        return make(tensor, device=device)

    return self._apply(empty, recurse=recurse)


def _apply(own: Any, self: nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Casts and moves go through this, and so do libraries' own conversions."""
    if not any(isinstance(each, Typed) for each in self._parameters.values()):
        return own(self, fn, *args, **kwargs)

    def guarded(tensor: torch.Tensor) -> Any:
        if not spec_of(made := fn(tensor)).implies(spec_of(tensor)):
            raise RuntimeError(
                f"this conversion of a {type(self).__name__} would lose the type of a parameter. "
                "Call disttypes.replicate after it"
            )
        return made

    return own(self, guarded, *args, **kwargs)


def _guard_replacement(module: nn.Module, name: str, new: Any) -> None:
    old = module._parameters.get(name)
    if not isinstance(old, Typed) or spec_of(new).implies(old._type) or fsdp.is_calling():
        return
    lost = [axis for axis in old._type.promised() if spec_of(new).on(axis) != old._type.on(axis)]
    if _torch.is_dtensor(new):
        make_plain(new._local_tensor)
        spanned = ranks_of(new.device_mesh)
        if not (lost := [a for a in lost if not ranks_of(group_on(old, a)) <= spanned]):
            return  # The DTensor's placements have taken over.
    raise RuntimeError(
        f"{type(module).__name__}.{name} has a type{old._type.over(lost[0])}, which the "
        f"{type(new).__name__} that replaces it would lose. Call disttypes.replicate after this "
        f"change, or wrap the new value in ReplicatedTensor. To drop the type, `del module.{name}` "
        "first"
    )


def install() -> None:
    patching.wrap(nn.Module, "_load_from_state_dict", _load)
    patching.wrap(nn.Module, "_apply", _apply)
    patching.wrap(nn.Module, "to_empty", _to_empty)
    register_module_parameter_registration_hook(_guard_replacement)
