"""How long an operator takes: its FLOPs and its bytes, against the GPU's roofline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from fakepg._compat.dispatcher import Operator, schema
from fakepg._plan.cluster import Cluster

_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# These never read what they write, or their first operand.
_OVERWRITE = ("copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_", "_foreach_zero_")
# These touch about as much as they give, however large their operands are.
_PICK = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_FILL = ("nll_loss_backward",)


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    total = 0
    for tensor in tensors:
        size = tensor.element_size()
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else min(length, 1)  # An expanded dimension is read once.
        total += size
    return total


def _attention_flops(operator: Operator, args: Any, kwargs: Any) -> float:
    given = dict(zip((each.name for each in schema(operator).arguments), args, strict=False))
    query, key, is_backward = given["query"], given["key"], "backward" in operator.__name__
    is_causal = (given | kwargs).get("is_causal", False)
    # Forward has two products. Backward has five, one of which repeats forward's.
    return float(query.numel() * key.shape[-2] * (10 if is_backward else 4) / (1 + is_causal))


def _peak(dtype: torch.dtype, name: str, cluster: Cluster) -> float:
    if dtype.itemsize <= 2:
        return cluster.gpu_float8 if dtype.itemsize == 1 else cluster.gpu_bfloat16
    backend = torch.backends.cudnn.conv if "conv" in name else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    is_tf32 = dtype is torch.float32 and backend.fp32_precision == "tf32"
    return cluster.gpu_tf32 if is_tf32 else cluster.gpu_float32


def cost(
    operator: Operator,
    args: Any,
    kwargs: Any,
    result: Any,
    read: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    cluster: Cluster,
) -> tuple[float, float]:
    """Its seconds, and the FLOPs that count towards MFU."""
    name = operator.overloadpacket.__name__
    if name in _FREE:
        return 0.0, 0.0
    traffic = _bytes(written) * (2 if name in _PICK else 1)
    if name in _OVERWRITE or operator.__name__.endswith("out"):
        traffic += _bytes(read) - _bytes(written)
    elif not (name in _PICK + _FILL or name.endswith("_like") or name.startswith("new_")):
        traffic += _bytes(read)

    flops = useful = 0.0
    efficiency = cluster.efficiency_matmul
    if name.startswith("_scaled_dot_product_"):
        flops, efficiency = _attention_flops(operator, args, kwargs), cluster.efficiency_attention
        useful = flops * (0.8 if name.endswith("backward") else 1)
    elif (formula := flop_registry.get(operator.overloadpacket)) is not None:
        flops = useful = formula(*args, **kwargs, out_val=result)
    dtypes = [tensor.dtype for tensor in read if tensor.is_floating_point()]
    narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.int8)
    computing = flops / (efficiency * _peak(narrowest, name, cluster))
    moving = traffic / (cluster.gpu_memory_bandwidth * cluster.efficiency_memory)
    return max(computing, moving, cluster.gpu_kernel_latency), useful
