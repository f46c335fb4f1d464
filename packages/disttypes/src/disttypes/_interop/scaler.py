"""`GradScaler`: the ranks agree on whether to skip a step, and so they all keep one scale."""

from __future__ import annotations

import types
from typing import Any

import torch
import torch.distributed as dist

from disttypes import _torch
from disttypes._interop import gradients, patching
from disttypes._spec import REPLICATED
from disttypes._tensor import checking, meshes
from disttypes._tensor.typed import Typed, retyped
from disttypes._torch import untyped


def _scale(own: Any, self: torch.amp.GradScaler, outputs: Any) -> Any:
    if isinstance(outputs, (list, tuple)) and any(isinstance(each, Typed) for each in outputs):
        return type(outputs)(_scale(own, self, each) for each in outputs)
    if not isinstance(outputs, Typed) or not self.is_enabled():
        return own(self, outputs)
    scale, spec = own(self, torch.ones((), device=outputs.device)), outputs._type
    factor = retyped(scale, spec.placed(spec.promised(), REPLICATED), outputs._groups)
    if checking.tolerances:
        checking.hold_to_promise(factor, "GradScaler's scale")
    return outputs * factor


def _unscale(
    own: Any, self: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool
) -> Any:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    accounts = gradients.accounts_of(parameters)
    if not any(accounts):
        return own(self, optimizer, inv_scale, found_inf, allow_fp16)
    groups = [group for account in accounts if account for group in account.groups]
    for index, parameter in enumerate(parameters):
        if _torch.is_dtensor(parameter):  # torch's kernel takes no mix of meshes.
            groups += parameter.device_mesh.get_all_groups()
            if parameter.grad is not None:
                local = parameter.grad._local_tensor.detach()
                parameters[index] = local.detach()
                parameters[index].grad = local
    with untyped():
        local_optimizer = types.SimpleNamespace(param_groups=[{"params": parameters}])
        found = own(self, local_optimizer, inv_scale, found_inf, allow_fp16)
    anywhere = sum((each.to(found_inf.device) for each in found.values()), found_inf).clamp(max=1)
    for group in dict.fromkeys(groups):
        anywhere = meshes.to_device_of(group, anywhere)
        dist.all_reduce(anywhere, op=dist.ReduceOp.MAX, group=group)
    return {found_inf.device: anywhere.to(found_inf.device)}


def install() -> None:
    # `scaler.scale(PartialTensor(loss))` finds the method before it makes the first typed tensor.
    patching.wrap_in_place(torch.amp.GradScaler, "scale", _scale)
    patching.wrap(torch.amp.GradScaler, "_unscale_grads_", _unscale)
