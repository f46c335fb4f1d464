"""The mirror rule and the checks on a call, in plain torch.

This is what runs where the C++ core cannot be built, and the oracle that the core is tested
against, so it is written to be read and not to be fast.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from fakepg._model.op import REDUCE_OPS, ROOTED, dtype_name


@dataclass(frozen=True)
class Side:
    """One tensor ("whole"), one that holds a slot for each rank ("packed"), or a list of slots."""

    layout: Literal["whole", "packed", "listed"]
    tensors: Sequence[Tensor]
    splits: Sequence[int] = ()

    def slot_sizes(self, ranks: int) -> list[int]:
        if self.layout != "packed":
            return [tensor.numel() for tensor in self.tensors]
        if self.splits:
            return [rows * self.tensors[0].shape[1:].numel() for rows in self.splits]
        return [self.tensors[0].numel() // ranks] * ranks


Transfer = tuple[Side | None, Side | None]
"""An input and an output. A rank has no input in a receive, and no output in a send."""


@dataclass(frozen=True)
class Arguments:
    """What `Op` is in csrc/op.h."""

    kind: str
    transfers: Sequence[Transfer] = ()
    peer: int | None = None
    reduction: Any = None
    tag: int = 0

    @property
    def reduce_op(self) -> str | None:
        return None if self.reduction is None else REDUCE_OPS[self.reduction.op.value]

    def refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(f"{self.kind}: {reason}")


def check(call: Arguments, rank: int, size: int) -> None:
    if call.peer is not None and not 0 <= call.peer < size:
        role = "root" if call.kind in ROOTED else "peer"
        call.refuse(f"expected a {role} from 0 to {size - 1}, got {call.peer}")
    if call.kind == "recv" and call.peer is None and size == 1:
        call.refuse("a group of 1 has no other rank to receive from")
    if call.tag < 0:
        call.refuse(f"expected a tag of 0 or more, got {call.tag}")
    for transfer in call.transfers:
        sides = {n: side for n, side in zip(("input", "output"), transfer, strict=True) if side}
        for name, side in sides.items():
            _check_slots(call, side, name, size)
        tensors = [tensor for side in sides.values() for tensor in side.tensors]
        for tensor in tensors:
            _check_tensor(call, tensor, tensors[0])
        if call.reduce_op:
            _check_reduction(call, call.reduce_op, tensors[0])
        whole = [side.tensors[0] for side in sides.values() if side.layout == "whole"]
        for name, side in sides.items():
            if whole and side.layout != "whole":
                _check_sizes(call, side, name, whole[0].numel(), rank, size)


def _check_tensor(call: Arguments, tensor: Tensor, first: Tensor) -> None:
    if tensor.dtype != first.dtype:
        expected, actual = dtype_name(first.dtype), dtype_name(tensor.dtype)
        call.refuse(f"expected every tensor to be {expected}, got {actual}")
    if tensor.device != first.device:
        call.refuse(f"expected every tensor on {first.device}, got one on {tensor.device}")
    if tensor.is_sparse and call.kind == "all_reduce":
        return
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        call.refuse(
            f"expected a dense tensor, got {tensor.type()}. "
            "Only all_reduce takes another kind, and only sparse COO"
        )
    span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    held = tensor.untyped_storage().nbytes()
    if tensor.numel() and held < (tensor.storage_offset() + span + 1) * tensor.itemsize:
        call.refuse(
            f"a tensor of shape {list(tensor.shape)} has only {held} bytes of storage. "
            "Allocate it again before the call"
        )


def _check_reduction(call: Arguments, op: str, tensor: Tensor) -> None:
    integral = not (tensor.is_floating_point() or tensor.is_complex())
    if tensor.is_sparse and op != "SUM":
        call.refuse(f"expected ReduceOp.SUM for a sparse tensor, got ReduceOp.{op}")
    for wrong, expected in (
        (op in ("BAND", "BOR", "BXOR") and not integral, "an integer or bool"),
        (tensor.is_complex() and op not in ("SUM", "AVG", "PREMUL_SUM"), "a real"),
        (op == "PREMUL_SUM" and integral, "a floating-point"),
        (op == "AVG" and tensor.dtype == torch.bool, "a numeric"),
        (
            not integral and tensor.itemsize == 1,
            "an integer, or a float of 16 bits or more, as the",
        ),
    ):
        if wrong:
            call.refuse(f"ReduceOp.{op} expected {expected} dtype, got {dtype_name(tensor.dtype)}")


def _check_slots(call: Arguments, side: Side, name: str, size: int) -> None:
    if side.layout == "listed" and len(side.tensors) != size:
        call.refuse(f"expected {size} {name} tensors, one for each rank, got {len(side.tensors)}")
    if side.layout != "packed" or call.kind != "all_to_all":
        return
    if side.tensors[0].dim() == 0:
        call.refuse(f"expected an {name} with rows, got a 0-dim tensor")
    rows, splits = len(side.tensors[0]), side.splits
    if not splits:
        if rows % size:
            call.refuse(
                f"expected the {name}'s rows to divide among {size} ranks, got {rows}. "
                f"Pass {name}_split_sizes"
            )
    elif len(splits) != size:
        call.refuse(f"expected {size} {name} splits, one for each rank, got {len(splits)}")
    elif wrong := [split for split in splits if not 0 <= split <= rows]:
        call.refuse(f"expected {name} splits from 0 to {rows}, got {wrong[0]}")
    elif sum(splits) != rows:
        call.refuse(f"expected the {name} splits to add up to its {rows} rows, got {sum(splits)}")


def _check_sizes(call: Arguments, side: Side, name: str, each: int, rank: int, size: int) -> None:
    if side.layout == "packed":
        if (actual := side.tensors[0].numel()) != each * size:
            call.refuse(
                f"expected an {name} of {each * size} elements ({size} ranks x {each}), "
                f"got {actual}"
            )
        return
    for slot in range(size) if call.kind in ROOTED else [rank]:
        if (actual := side.tensors[slot].numel()) != each:
            call.refuse(f"expected {each} elements in {name} tensor {slot}, got {actual}")


@torch.no_grad()
def answer(call: Arguments, rank: int, size: int, reduces: bool) -> None:
    """Write the outputs of a checked call."""
    for given, output in call.transfers:
        if output is None or call.kind == "broadcast":
            continue
        first = output.tensors[0]
        if first.is_sparse:
            if reduces:
                first.copy_((first.coalesce() * size).coalesce())
            continue

        if given is None:
            own = first.new_zeros(0)
        elif given.layout == "packed":
            sizes = given.slot_sizes(size)
            own = given.tensors[0].reshape(-1).narrow(0, sum(sizes[:rank]), sizes[rank]).clone()
        else:
            own = given.tensors[rank if given.layout == "listed" else 0].reshape(-1).clone()
        if call.reduce_op and reduces:
            own = _reduced(own, call, size)

        sizes = output.slot_sizes(size)
        fitted = {count: _fit(own, count) for count in set(sizes)}
        slots = [fitted[count] for count in sizes]
        values = [torch.cat(slots)] if output.layout == "packed" else slots
        for tensor, value in zip(output.tensors, values, strict=True):
            # An expanded dimension has one location. `.data` leaves the version counter alone.
            once = tuple(slice(1 if step == 0 else None) for step in tensor.stride())
            tensor.data[once] = value.view(tensor.shape)[once]


def _fit(values: Tensor, count: int) -> Tensor:
    if len(values) == 0:
        return values.new_zeros(count)
    return values.repeat(-(-count // len(values)))[:count]


def _reduced(x: Tensor, call: Arguments, size: int) -> Tensor:
    op = call.reduce_op
    if op == "BXOR":
        return x if size % 2 else torch.zeros_like(x)
    if op == "PREMUL_SUM":
        return x * (size * float(call.reduction.__getstate__()[1]))
    if op not in ("SUM", "PRODUCT") or x.dtype == torch.bool:
        return x
    if x.is_floating_point() or x.is_complex():
        return x * size if op == "SUM" else (x.double() ** size).to(x.dtype)
    return (x.long() * size if op == "SUM" else x.long() ** size).to(x.dtype)
