"""Products with scales, or with a wider result than their operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fakepg._device.kernels.table import replaces


def _widening(product: Callable[..., Tensor]) -> None:
    @replaces(f"{product.__name__}.dtype")
    def run(*args: Any, **kwargs: Any) -> Tensor:
        *operands, dtype = args
        return product(*(each.float() for each in operands), **kwargs).to(dtype)

    @replaces(f"{product.__name__}.dtype_out")
    def run_into(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = run(*args, **kwargs)
        return out.resize_(result.shape).copy_(result)


for _product in (torch.mm, torch.bmm, torch.addmm, torch.baddbmm):
    _widening(_product)


def _scaled(x: Tensor, scale: Tensor, other: int) -> Tensor:
    """`scale` is for the whole matrix, for each line along `other`, or for blocks of 128."""
    if scale.numel() == 1:
        return x.float() * scale.reshape(())
    if scale.dim() == 2 and scale.dtype is torch.float32:
        for dim, (length, count) in enumerate(zip(x.shape, scale.shape, strict=True)):
            if count not in (1, length) and count == -(-length // 128):
                scale = scale.repeat_interleave(128, dim).narrow(dim, 0, length)
        if scale.shape[other] == x.shape[other] or scale.shape[1 - other] == x.shape[1 - other]:
            return x.float() * scale
    raise RuntimeError(
        f"Invalid scaling configuration: {scale.dtype} scales of shape {list(scale.shape)} for a "
        f"matrix of shape {list(x.shape)}. The virtual GPU takes float32 scales for a whole "
        "tensor, for its rows, or for blocks of 128"
    )


@replaces("_scaled_mm")
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if a.shape[1] % 16 or b.shape[1] % 16:
        raise RuntimeError(f"mat2 shape ({b.shape[0]}x{b.shape[1]}) must be divisible by 16")
    if (a.shape[0] > 1 and a.stride(1) != 1) or b.stride(0) != 1:
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported by cuBLASLt"
        )
    if a.dtype is b.dtype is torch.float8_e5m2:
        raise RuntimeError("Multiplication of two Float8_e5m2 matrices is not supported")
    result, dtype = _scaled(a, scale_a, 0) @ _scaled(b, scale_b, 1), dtype or a.dtype
    if bias is not None:
        result += bias
    if dtype.itemsize == 1:  # cuBLAS scales and saturates only a float8 result.
        most = torch.finfo(dtype).max
        result = (result if scale_result is None else result * scale_result).clamp(-most, most)
    return result.to(dtype)
