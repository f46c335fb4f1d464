"""What a payload looks like without its data, and the header that carries that."""

import enum
import json
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

HEADER_BYTES = 8192
_FORMAT = 1
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_SCALARS = {kind.__name__: kind for kind in (type(None), bool, int, float, str)}


class Auto(enum.Enum):
    AUTO = "AUTO"

    def __repr__(self) -> str:
        return "pipecomm.AUTO"


AUTO = Auto.AUTO
"""In place of a shape: receive whatever was sent. It needs `negotiate=True`."""

Shape = Sequence[int] | Sequence[Sequence[int] | None] | Auto | None
Dtype = torch.dtype | Sequence[torch.dtype | None] | None

# ("tensor",), (a scalar's type, its value), ("list" or "tuple", *items), or ("dict", *keys and
# values in turn).
Tree = tuple[Any, ...]
TENSOR: Tree = ("tensor",)
_NONE: Tree = ("NoneType", None)


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name}{list(self.shape)}" + " with grad" * self.requires_grad


class Layout(NamedTuple):
    tree: Tree
    specs: tuple[Spec, ...]

    def __str__(self) -> str:
        return str(build(self.tree, [_Shown(spec) for spec in self.specs]))


class _Shown(str):
    __repr__ = str.__str__


def flatten(payload: object) -> tuple[Tree, list[torch.Tensor]]:
    if isinstance(payload, torch.Tensor):
        return TENSOR, [payload]
    tensors: list[torch.Tensor] = []
    return _tree_of(payload, tensors), tensors


def _tree_of(value: object, tensors: list[torch.Tensor]) -> Tree:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return TENSOR
    if isinstance(value, (list, tuple)):
        kind = "list" if isinstance(value, list) else "tuple"
        return (kind, *[_tree_of(item, tensors) for item in value])
    if isinstance(value, Mapping):
        return ("dict", *[_tree_of(item, tensors) for pair in value.items() for item in pair])
    if type(value) in _SCALARS.values():
        return (type(value).__name__, value)
    raise TypeError(
        f"cannot send a {type(value).__name__}. A payload is made of tensors, lists, tuples, "
        "dicts, numbers, strings and None"
    )


def layout_of(tree: Tree, tensors: Sequence[torch.Tensor]) -> Layout:
    return Layout(tree, tuple([Spec(t.shape, t.dtype, t.requires_grad) for t in tensors]))


def build(tree: Tree, tensors: Sequence[Any]) -> Any:
    return tensors[0] if tree == TENSOR else _built(tree, iter(tensors))


def _built(tree: Tree, tensors: Iterator[Any]) -> Any:
    kind, *rest = tree
    if kind == "tensor":
        return next(tensors)
    if kind in _SCALARS:
        return rest[0]
    items = [_built(item, tensors) for item in rest]
    if kind == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    return items if kind == "list" else tuple(items)


def is_flat(tree: Tree) -> bool:
    """Whether a receiver can describe it with shapes alone."""
    return tree == TENSOR or (tree[0] in ("list", "tuple") and {*tree[1:]} <= {TENSOR, _NONE})


def expected(shape: Any, dtype: Any) -> Layout:
    """The layout that a receiver describes with one shape, or a list of them."""
    if type(shape) is torch.Size and type(dtype) is torch.dtype:
        return Layout(TENSOR, (Spec(shape, dtype),))
    if not isinstance(shape, (list, tuple)):
        raise TypeError(
            f"a shape is a torch.Size, a tuple or list of ints, or a list of those; got {shape!r}"
        )
    dtypes = dtype if isinstance(dtype, (list, tuple)) else None
    if shape == [] and dtypes is None:
        raise ValueError("the shape [] is ambiguous. Pass () for a scalar, or None for nothing")
    is_many = shape == [] or any(item is None or isinstance(item, (list, tuple)) for item in shape)
    shapes = shape if is_many else [shape]
    if dtypes is not None and len(dtypes) != len(shapes):
        raise ValueError(
            f"expected one dtype, or one for each of {len(shapes)} shapes; got {dtype}"
        )
    pairs = zip(shapes, dtypes or [dtype] * len(shapes), strict=True)
    specs = tuple(_spec(each, kind) for each, kind in pairs if each is not None)
    tree = ("list", *(_NONE if each is None else TENSOR for each in shapes))
    return Layout(tree if is_many else TENSOR, specs)


def _spec(shape: Any, dtype: object) -> Spec:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"a shape is made of ints, got {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative size, got {shape!r}. Use pipecomm.AUTO")
    return Spec(sizes, dtype or torch.float32)


class Header(NamedTuple):
    """What a rank says to one peer before any data moves."""

    sends: tuple[Layout, ...]
    receives: int = 0
    parts: int = 1  # Into how many parts it splits the tensors whose size divides.


HEADER = Spec((HEADER_BYTES,), torch.uint8)


def encode(header: Header) -> torch.Tensor:
    """JSON, padded with spaces. Its size is fixed, since a receive must know it."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    sends = [
        [tree, [[shape, names[dtype], int(grad)] for shape, dtype, grad in specs]]
        for tree, specs in header.sends
    ]
    text = json.dumps([_FORMAT, sends, header.receives, header.parts], separators=(",", ":"))
    if len(text) > HEADER_BYTES:
        raise ValueError(
            f"describing this payload takes {len(text):,} bytes, and the limit is "
            f"{HEADER_BYTES:,}. Send it in several calls, or put long lists of numbers into tensors"
        )
    return torch.frombuffer(bytearray(text.ljust(HEADER_BYTES), "ascii"), dtype=torch.uint8)


def decode(data: torch.Tensor, sender: int) -> Header:
    raw = bytearray(HEADER_BYTES)
    torch.frombuffer(raw, dtype=torch.uint8).copy_(data)
    try:
        version, sends, receives, parts = json.loads(raw)
        header = Header(
            tuple(_read_layout(*each) for each in sends), _count(receives), _count(parts)
        )
        if version == _FORMAT and parts:
            return header
    except (ValueError, TypeError, KeyError, RuntimeError):
        pass
    if not any(raw):
        raise nothing_from(sender)
    raise RuntimeError(
        f"rank {sender} sent something that is not a header of format {_FORMAT}. Use the same "
        "version of pipecomm on both ends, and make no other sends on the group in between"
    )


def nothing_from(sender: int) -> RuntimeError:
    return RuntimeError(
        f"no shapes came from rank {sender}. On a backend that plays one rank alone, such as "
        "fakepg's mirror mode, give a Pipeline its output_like, and a Communicator its shapes"
    )


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(value)
    return value


def _read_layout(tree: Any, specs: Any) -> Layout:
    read = [Spec(tuple(map(_count, s)), _DTYPES[name], bool(grad)) for s, name, grad in specs]
    for shape, dtype, requires_grad in read:
        is_fractional = dtype.is_floating_point or dtype.is_complex
        if math.prod(filter(None, shape)) >= 2**56 or (requires_grad and not is_fractional):
            raise ValueError(specs)
    layout = Layout(_read_tree(tree), tuple(read))
    if _tensors_in(layout.tree) != len(read):
        raise ValueError(specs)
    return layout


def _tensors_in(tree: Tree) -> int:
    kind, *rest = tree
    if kind == "dict":
        fresh_tensors = iter(object, None)  # Endless, and no two are equal.
        keys = {_built(key, fresh_tensors) for key in rest[::2]}
        if 2 * len(keys) != len(rest):
            raise ValueError(tree)  # A key repeats, or has no value.
    return sum(map(_tensors_in, rest)) if kind in ("list", "tuple", "dict") else kind == "tensor"


def _read_tree(tree: Any) -> Tree:
    kind, *rest = tree
    if kind in ("list", "tuple", "dict"):
        return (kind, *map(_read_tree, rest))
    if [type(each) for each in rest] != ([] if kind == "tensor" else [_SCALARS[kind]]):
        raise ValueError(tree)
    return (kind, *rest)
