"""`flex_attention` in plain PyTorch. torch's own has no backward on the CPU."""

import functools
import math
import sys
from typing import Any

import torch

from fakepg._compat import internals
from fakepg._compat.flex import MODULE


def from_all_scores(
    query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        scores = query.to(wide) @ key.to(wide).mT
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        if score_mod is not None:
            scores = _on_each(score_mod, scores.shape, scores)
        if block_mask is not None:
            scores = scores.masked_fill(~_allowed(block_mask, scores.shape), -math.inf)
        most = scores.detach().amax(-1)
        sees_none = most.isneginf()[..., None]  # Such a query gives zeros, and no NaN in backward.
        scores = scores.masked_fill(sees_none, 0)
        output = (scores.softmax(-1) @ value.to(wide)).masked_fill(sees_none, 0).to(query.dtype)
    lse = scores.logsumexp(-1).masked_fill(sees_none[..., 0], -math.inf)
    return output, lse, most


def _on_each(modify: Any, shape: torch.Size, *scores: torch.Tensor) -> torch.Tensor:
    """Call a function of single indices for every batch, head, query and key."""
    for dim in reversed(range(4)):
        mapped = [0 if each == dim else None for each in range(4)]
        modify = torch.vmap(modify, (*[0] * len(scores), *mapped))
    with internals.indexing_by_scalars():
        result: torch.Tensor = modify(*scores, *map(torch.arange, shape))
    return result


def _allowed(block_mask: Any, shape: torch.Size) -> torch.Tensor:
    """Blocks that are not listed are masked, and those that are listed as full are not."""
    lengths = block_mask.shape[-2:]
    is_default = block_mask.BLOCK_SIZE[0] >= 2**30  # Its one block covers any length.
    if not is_default and tuple(lengths) != tuple(shape[-2:]):
        raise ValueError(f"block_mask is for lengths {list(lengths)}, got {list(shape[-2:])}")
    rows, columns = (
        torch.arange(n) // size for n, size in zip(shape[2:], block_mask.BLOCK_SIZE, strict=True)
    )

    def listed(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        is_used = torch.arange(indices.shape[-1]) < counts[..., None]
        blocks = torch.arange(-(-shape[3] // block_mask.BLOCK_SIZE[1]))
        dense = ((indices[..., None] == blocks) & is_used[..., None]).any(-2)
        return dense[..., rows, :][..., columns]

    allowed = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    allowed = allowed & _on_each(block_mask.mask_mod, shape)
    if block_mask.full_kv_num_blocks is not None:
        allowed = allowed | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return allowed


def uncompiled(real: Any) -> Any:
    @functools.wraps(real)
    def compile_(model: Any = None, **options: Any) -> Any:
        flex = sys.modules[MODULE]
        is_flex = model is flex.flex_attention or model is flex.create_block_mask
        return model if is_flex else real(model, **options)

    return compile_
