"""Attention on the CPU, for scripts that expect a GPU's kernels."""

import functools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fakepg._compat import internals


def with_any_kernel(real: Any) -> Any:
    def attend(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.backends.cuda.math_sdp_enabled():
            return real(*args, **kwargs)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return real(*args, **kwargs)

    return attend


@functools.cache
def teach_dtensor() -> None:
    """DTensor knows how to shard each GPU kernel, by batch or by head, and not the CPU's."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    def strategies(outputs: int, tensors: int, *args: Any, **kwargs: Any) -> list[Any]:
        rest = [None] * (len(args) - tensors)
        masks = [Replicate()] * (kwargs.get("attn_mask") is not None)
        return [
            ([each] * outputs, [*[each] * tensors, *rest, *masks])
            for each in [Replicate()] + [Shard(0), Shard(1)] * (not masks)
        ]

    for operator, counts in zip(internals.cpu_attention(), ((2, 3), (3, 6)), strict=True):
        register_sharding(operator)(functools.partial(strategies, *counts))
