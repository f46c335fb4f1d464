"""The two tensor types."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from disttypes import (
    _checking,
    _collectives,
    _dispatch,
    _dtensor,
    _exits,
    _groups,
    _lineage,
    _reductions,
    _saving,
    _sharded,
    _shortcuts,
)
from disttypes._call import map_results
from disttypes._groups import Group
from disttypes._reductions import Reduction
from disttypes._torch import require_traceable, untyped

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    from disttypes._collectives import Gathered, Pending
    from disttypes._ledger import Ledger


class Typed(torch.Tensor):
    """What the two types share."""

    _group: dist.ProcessGroup
    _reduction: Reduction | None = None
    _ledger: Ledger | None = None
    _gathered: Gathered | None = None
    _descent: _lineage.Lineage | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The group that the type makes its promise about."""
        return self._group

    def to_dtensor(self, mesh: DeviceMesh | None = None) -> DTensor:
        """A `Replicate` or `Partial` DTensor that shares this tensor's memory and graph.

        `mesh` has one dimension, over the ranks of this tensor's group. By default it is made from
        the group.
        """
        return _dtensor.to_dtensor(self, mesh)

    def _promise(self) -> tuple[object, ...]:
        return (self._group, self._reduction)

    def __setattr__(self, name: str, value: Any) -> None:
        # Compiled code assigns three names, and the assignments are replayed after each run of it.
        # They cannot be properties: from torch 2.16, dynamo traces a property's setter.
        if name == "_descent":
            _lineage.record(self, value)
        elif name == "_gets_whole_gradient":
            _lineage.note_whole(self, value)
        elif name == "_gets_local_gradient":
            _lineage.note_local(self, value)
        else:
            object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _saving.reduce(self)

    def __copy__(self) -> Typed:
        return _saving.copy(self, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Typed:
        return _saving.copy(self, memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with untyped():
            shown = repr(self.detach())
            more = f", reduce_op={self._reduction.name}" if isinstance(self, PartialTensor) else ""
            more += ", requires_grad=True" * self.requires_grad
        name = type(self).__name__
        shown = shown.replace("\n", "\n" + " " * (len(name) + 1))
        return f"{name}({shown}, process_group={self._group.group_name!r}{more})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if kwargs or is_dynamo_compiling():
            return _dispatch.dispatch(func, args, kwargs or {})
        return _shortcuts.run(func, args)


class ReplicatedTensor(Typed):
    """A tensor that every rank of `process_group` holds, with the same value.

    Wrapping is the caller's promise, and `validate` checks it. The result shares the memory and the
    autograd graph of `data`, which may also be a number or a list.
    """

    def __new__(cls, data: Any = None, process_group: Group = None) -> ReplicatedTensor:
        group = _groups.resolve(process_group)
        if isinstance(data, PartialTensor):
            raise RuntimeError("a PartialTensor is not replicated yet. Call its reduce()")
        if isinstance(data, ReplicatedTensor):
            if process_group is not None:
                _groups.require_same("ReplicatedTensor", data._group, group)
            return data
        if not isinstance(data, torch.Tensor):
            data = torch.empty(0) if data is None else torch.as_tensor(data)
        result = as_replicated(alias_to_wrap(data), group)
        _exits.enter(result, data)
        if _checking.tolerances:
            _checking.hold_to_promise(result)
        return result

    @staticmethod
    def from_rank(tensor: torch.Tensor, src: int, process_group: Group = None) -> ReplicatedTensor:
        """Broadcast the `tensor` of global rank `src`. The other ranks' only give the device."""
        return _collectives.from_rank(tensor, src, _groups.resolve(process_group))

    def validate(self, rtol: float = 0.0, atol: float = 0.0) -> bool:
        """Return True if every rank holds the first rank's value, or raise ValueError on all."""
        if problem := _checking.difference(self, self._group, rtol, atol):
            raise ValueError(f"this ReplicatedTensor is not replicated: {problem}")
        return True

    def to_local(self) -> torch.Tensor:
        """The same value as a plain tensor, for use with rank-local data. Its backward sums."""
        return _collectives.to_local(self)

    def shard(self, dim: int) -> torch.Tensor:
        """This rank's `torch.chunk` along `dim`, or an empty one. Its backward gathers."""
        return _collectives.shard(self, dim)


class PartialTensor(Typed):
    """The reduction, not done yet, of the `local_shard` of every rank of `process_group`.

    It shares the memory and the autograd graph of `local_shard`.
    """

    _reduction: Reduction

    def __new__(
        cls,
        local_shard: torch.Tensor,
        process_group: Group = None,
        reduce_op: dist.ReduceOp | dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    ) -> PartialTensor:
        if not isinstance(local_shard, torch.Tensor):
            raise TypeError(f"local_shard must be a tensor, got {type(local_shard).__name__}")
        reduction = Reduction(*_reductions.parse(reduce_op))
        group = _groups.resolve(process_group)
        if isinstance(local_shard, Typed) or _collectives.is_scattered(local_shard, group):
            what = type(local_shard).__name__ if isinstance(local_shard, Typed) else "reduced chunk"
            raise RuntimeError(
                f"a PartialTensor of a {what} would be reduced twice. Use the tensor as it is"
                + ", or wrap its to_local() if that is meant" * isinstance(local_shard, Typed)
            )
        if not _reductions.takes(reduction, local_shard.dtype):
            raise ValueError(
                f"{reduction.name} does not reduce {local_shard.dtype}. Cast the tensor first"
            )
        result = as_partial(alias_to_wrap(local_shard), group, reduction)
        result._descent = _lineage.START
        if _checking.tolerances:
            _checking.hold_to_promise(result)
        return result

    @property
    def reduce_op(self) -> dist.ReduceOp | dist.ReduceOp.RedOpType:
        return _reductions.as_reduce_op(self._reduction)

    @overload
    def reduce(self, *, async_op: Literal[False] = False) -> ReplicatedTensor: ...
    @overload
    def reduce(self, *, async_op: Literal[True]) -> Pending[ReplicatedTensor]: ...
    def reduce(self, *, async_op: bool = False) -> Any:
        """The whole value, by one all-reduce. This tensor is not changed."""
        return _collectives.reduce(self, async_op)

    @overload
    def reduce_scatter(self, dim: int, *, async_op: Literal[False] = False) -> torch.Tensor: ...
    @overload
    def reduce_scatter(self, dim: int, *, async_op: Literal[True]) -> Pending[torch.Tensor]: ...
    def reduce_scatter(self, dim: int, *, async_op: bool = False) -> Any:
        """This rank's `torch.chunk` of the whole value, or an empty one, by one reduce-scatter."""
        return _collectives.reduce_scatter(self, dim, async_op)

    def reshard(self, resharding_spec: Any) -> torch.Tensor:
        """The whole value as a ShardedTensor, by one reduce-scatter.

        The placements of the ChunkShardingSpec name each global rank of the group once.
        """
        with untyped():
            return _sharded.reshard(self, resharding_spec)

    def to_local(self) -> torch.Tensor:
        """This rank's local tensor, without communication."""
        return _exits.from_partial(self)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An alias with no type. Its gradient flows back unseen, so the caller must account for it."""
    require_traceable()
    with untyped():
        if tensor.layout is torch.strided:
            return tensor.view_as(tensor)
        return tensor.clone() if tensor.requires_grad else tensor.detach()


def alias_to_wrap(data: torch.Tensor) -> torch.Tensor:
    if type(data).__name__ == "AsyncCollectiveTensor":
        data = data.wait()  # type: ignore[attr-defined]
    if type(data) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(
            f"expected a plain tensor, got a {type(data).__name__}"
            + ". Use disttypes.from_dtensor" * _dtensor.is_dtensor(data)
        )
    return plain(data)


def _retyped(tensor: torch.Tensor, kind: Any, group: dist.ProcessGroup) -> Any:
    typed: Any = tensor
    if is_dynamo_compiling():
        require_traceable()
        typed = tensor.view_as(tensor).as_subclass(kind)
        typed._gathered = typed._reduction = None
        typed._descent = _lineage.START
    else:
        # Far quicker than as_subclass, and it adds no node to the graph.
        typed.__class__ = kind
    typed._group = group
    return typed


def as_replicated(tensor: torch.Tensor, group: dist.ProcessGroup) -> ReplicatedTensor:
    """Give the type to a tensor object that nobody else holds."""
    typed: ReplicatedTensor = _retyped(tensor, ReplicatedTensor, group)
    return typed


def as_partial(
    tensor: torch.Tensor, group: dist.ProcessGroup, reduction: Reduction
) -> PartialTensor:
    """Give the type to a tensor object that nobody else holds."""
    typed: PartialTensor = _retyped(tensor, PartialTensor, group)
    typed._reduction = reduction
    return typed


def all_replicated(result: Any, group: dist.ProcessGroup) -> Any:
    return map_results(lambda t: as_replicated(t, group) if type(t) is torch.Tensor else t, result)
