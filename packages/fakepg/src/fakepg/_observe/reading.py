"""Reads a script's tensors without the script, autograd or a stream noticing."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from fakepg._compat import dispatcher, training
from fakepg._device import switch


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """On the host."""
    with training.unseen():
        return switch.peek(training.plain(tensor)).detach().clone()


def numbers(tensor: torch.Tensor) -> NDArray[Any]:
    """This rank's elements in a row, as float32 or float64. They may share the tensor's memory."""
    with training.unseen():
        host = switch.peek(training.plain(tensor)).detach()
        if host.dtype is torch.float32 and host.layout is torch.strided:
            return host.numpy().reshape(-1)
        if host.layout is not torch.strided:
            host = host.to_dense()
        if host.is_complex():
            host = torch.view_as_real(host.resolve_conj())
        is_narrow = host.is_floating_point() and host.dtype != torch.float64
        return (host.float() if is_narrow else host.double()).reshape(-1).numpy()


def is_describable(tensor: torch.Tensor) -> bool:
    """Whether it is a view of plain memory, or wraps one."""
    local = training.plain(tensor)
    is_plain = not dispatcher.has_own_dispatch(type(local)) and local.layout is torch.strided
    is_plain = is_plain and not (local.is_meta or local.is_nested or local.is_quantized)
    return is_plain and training.has_bytes(local)


def is_readable(tensor: torch.Tensor) -> bool:
    """FSDP and ZeRO free the memory under a parameter."""
    with training.unseen():
        local = training.plain(tensor)
        return is_describable(local) and 0 < local.untyped_storage().nbytes() >= _end_of(local)


def _end_of(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * step for size, step in steps)
    return (last + 1) * tensor.itemsize if tensor.numel() else 2**63


def tensors_of_batch(batch: Any) -> list[torch.Tensor]:
    """Those that have rows. A tokenizer's batch is a mapping, and no dict."""
    if isinstance(batch, Mapping):
        batch = [*batch.values()]
    if isinstance(batch, list | tuple):
        return [tensor for each in batch for tensor in tensors_of_batch(each)]
    return (
        [batch] if isinstance(batch, torch.Tensor) and is_describable(batch) and batch.dim() else []
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = [*value.values()]
    return (
        [t for each in value for t in tensors_in(each)] if isinstance(value, list | tuple) else []
    )
