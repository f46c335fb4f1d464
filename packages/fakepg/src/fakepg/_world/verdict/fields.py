"""Which field of a disputed call differs."""

import math
from collections.abc import Callable, Mapping

from fakepg._model import Op


def _sizes(op: Op) -> object:
    if op.kind == "all_to_all":
        return None
    shapes = op.output_shapes if op.kind == "scatter" else op.input_shapes or op.output_shapes
    return tuple(map(math.prod, shapes))


_FIELDS: dict[str, Callable[[Op], object]] = {
    "kind": lambda op: "send" if op.kind == "recv" else op.kind,
    "dtype": lambda op: frozenset(op.dtypes),
    "root": lambda op: op.root,
    "reduce op": lambda op: op.reduce_op,
    "tag": lambda op: op.tag,
    "size": _sizes,
}


def differing_field(ops: Mapping[int, Op], is_nccl: bool) -> str:
    for field, read in _FIELDS.items():
        if len(set(map(read, ops.values()))) > 1:
            return field
    kind = next(iter(ops.values())).kind
    if is_nccl and kind in ("send", "recv", "broadcast", "all_reduce", "reduce"):
        return "layout"
    return "splits" if kind == "all_to_all" else "size"


def detail(op: Op, field: str) -> str:
    """The field's value, where a row would not show it otherwise."""
    if field == "root":
        return f"root {op.root}"
    if field == "reduce op":
        return str(op.reduce_op)
    return "tag 0" if field == "tag" and not op.tag else ""


def _slots(shapes: tuple[tuple[int, ...], ...], splits: tuple[int, ...], size: int) -> list[int]:
    if len(shapes) == size and not splits:
        return list(map(math.prod, shapes))
    if splits:
        return [rows * math.prod(shapes[0][1:]) for rows in splits]
    return [math.prod(shapes[0]) // size] * size


def wrong_split(ops: Mapping[int, Op]) -> str | None:
    """The first pair of ranks in an all_to_all that disagree on what passes between them."""
    group = next(iter(ops.values())).group
    index = {rank: index for index, rank in enumerate(group.ranks)}
    takes = {op.rank: _slots(op.output_shapes, op.output_splits, group.size) for op in ops.values()}
    for op in ops.values():
        gives = _slots(op.input_shapes, op.input_splits, group.size)
        for other, taken in takes.items():
            if (given := gives[index[other]]) != taken[index[op.rank]]:
                sent = f"Rank {op.rank} sends {given} elements to rank {other}"
                return f"{sent}, which expects {taken[index[op.rank]]}."
    return None
