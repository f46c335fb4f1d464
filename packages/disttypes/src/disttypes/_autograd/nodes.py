"""The autograd functions of the collectives. Each works on plain tensors, over one axis."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from disttypes._autograd.exits import begin_backward
from disttypes._spec import Axes, Axis, Placement
from disttypes._tensor import checking, chunks, exchanges, reductions
from disttypes._tensor.chunks import Chunks
from disttypes._tensor.exchanges import Exchange
from disttypes._tensor.meshes import ranks_of
from disttypes._torch import Function

Gradients = tuple[torch.Tensor | None, ...]

# Each group over which an all-to-all has sent gradients, with its axis's name and its ranks.
EXCHANGED = weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[str, frozenset[int]]]()


class Reduced(Function):
    """Forward: the result of a reduction. Backward: gathers it if scattered, and takes a share."""

    @staticmethod
    def forward(
        ctx: Any,
        local: torch.Tensor,
        result: torch.Tensor,
        axis: Axis,
        group: dist.ProcessGroup,
        reduction: Placement,
        pieces: Chunks | None,
    ) -> torch.Tensor:
        ctx.axes, ctx.group, ctx.reduction, ctx.pieces = (axis,), group, reduction, pieces
        ctx.save_for_backward(*[local] * reductions.needs_input(reduction))
        # Returned as it is, an argument could not change in place.
        return result.clone() if is_dynamo_compiling() else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        begin_backward(*ctx.axes)
        if ctx.pieces is not None:
            gradient = chunks.gather(gradient, ctx.pieces, ctx.group)
        share = reductions.local_gradient(gradient, ctx.saved_tensors, ctx.reduction, ctx.group)
        return share, None, None, None, None, None


class ToLocal(Function):
    """Forward: a replicated value. Backward: all-reduce, or reduce-scatter if it was gathered."""

    @staticmethod
    def forward(
        ctx: Any,
        source: torch.Tensor,
        value: torch.Tensor,
        axis: Axis,
        group: dist.ProcessGroup,
        pieces: Chunks | None,
    ) -> torch.Tensor:
        ctx.axes, ctx.group, ctx.pieces, ctx.sums = (axis,), group, pieces, True
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        begin_backward(*ctx.axes)
        group, pieces = ctx.group, ctx.pieces
        if pieces is None:
            total = reductions.reduced_copy(gradient.to_dense(), dist.ReduceOp.SUM, group)
        else:
            buffer, _ = chunks.start_reduce_scatter(
                gradient, dist.ReduceOp.SUM, pieces, group, False
            )
            total = chunks.finish_reduce_scatter(buffer, pieces, group)
        return total, None, None, None, None


class AllGather(Function):
    """Forward: all-gather. Backward: this rank's chunk."""

    @staticmethod
    def forward(
        ctx: Any, piece: torch.Tensor, axis: Axis, group: dist.ProcessGroup, pieces: Chunks
    ) -> torch.Tensor:
        ctx.axes, ctx.group, ctx.pieces = (axis,), group, pieces
        return chunks.gather(piece, pieces, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        begin_backward(*ctx.axes)
        return chunks.own(gradient, ctx.pieces, ctx.group), None, None, None


class Shard(Function):
    """Forward: this rank's chunk. Backward: all-gather."""

    @staticmethod
    def forward(
        ctx: Any, whole: torch.Tensor, axis: Axis, group: dist.ProcessGroup, pieces: Chunks
    ) -> torch.Tensor:
        ctx.axes, ctx.group, ctx.pieces = (axis,), group, pieces
        return chunks.own(whole, pieces, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        begin_backward(*ctx.axes)
        return chunks.gather(gradient, ctx.pieces, ctx.group), None, None, None


class AllToAll(Function):
    """Forward: all-to-all. Backward: the all-to-all that returns each piece."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, axis: Axis, group: dist.ProcessGroup, exchange: Exchange
    ) -> torch.Tensor:
        ctx.axes, ctx.group, ctx.exchange = (axis,), group, exchange
        return exchanges.run(tensor, exchange, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        begin_backward(*ctx.axes)
        if not is_dynamo_compiling() and ctx.group not in EXCHANGED:
            EXCHANGED[ctx.group] = ctx.axes[0].name, frozenset(ranks_of(ctx.group))
        return exchanges.run(gradient, ctx.exchange.reversed(), ctx.group), None, None, None


class Broadcast(Function):
    """Forward: broadcast. Backward: the gradient on the source, and zeros elsewhere."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, axis: Axis, group: dist.ProcessGroup, src: int
    ) -> torch.Tensor:
        ctx.axes, ctx.shape = (axis,), None if dist.get_rank() == src else tensor.shape
        if tensor.is_meta:
            return tensor.clone()
        shape, dtype = checking.layout_on(src, tensor, group)
        # Mirror mode leaves a broadcast's buffer as it is, so start from this rank's value.
        fits = (shape, dtype) == (tensor.shape, tensor.dtype)
        result = (
            tensor.clone(memory_format=torch.contiguous_format)
            if fits
            else tensor.new_empty(shape, dtype=dtype)
        )
        dist.broadcast(checking.as_bytes(result), src=src, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        begin_backward(*ctx.axes)
        return gradient if ctx.shape is None else gradient.new_zeros(ctx.shape), None, None, None


class Term(Function):
    """Forward: the tensor, or zeros in its place. Backward: the gradient, scaled."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, axes: Axes, keep: bool, scale: float
    ) -> torch.Tensor:
        ctx.axes, ctx.scale = axes, scale
        return tensor.view_as(tensor) if keep else torch.zeros_like(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        return gradient if ctx.scale == 1 else gradient * ctx.scale, None, None, None
