"""What a tape is made of. It describes memory, so views, copies and writes in place all count."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fakepg._backend.sites import Site
from fakepg._check.trace import Meeting, Stack
from fakepg._model import Op

# What a storage has been given.
ACTIVE = 1  # Something that depends on a parameter, or that came from a call.
COMPUTED = 2  # An activation.
GRADIENT = 4
RECEIVED = 8  # A call's result, or a copy of one.
ATTACHED = 16  # The same, of a tensor that had a graph and that nothing has detached.
MASK = 32  # Dropout's.

MOVES = frozenset(
    {"copy", "clone", "_to_copy", "cat", "stack", "_chunk_cat", "constant_pad_nd", "zero", "fill"}
    | {"split_with_sizes_copy", "repeat", "neg", "add", "sub", "sum", "mean"}
)
"""Operators that are linear in all of their tensors, so their derivatives need no values."""
SCALES = frozenset({"mul", "div", "true_divide"})


class Memory:
    """A storage."""

    __slots__ = ("flags", "is_weight", "saved", "storage", "writes")

    def __init__(self, storage: object) -> None:
        self.storage, self.flags = storage, 0
        self.is_weight = False
        """Whether a model computes with it as a parameter."""
        self.saved: dict[View, torch.Tensor | None] = {}
        """Copies that are up to date."""
        self.writes: list[tuple[int, View]] = []
        """With the writer's place on the tape."""


class View(NamedTuple):
    memory: Memory
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    def bounds(self) -> tuple[int, int]:
        """Its first byte, and the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        end = self.offset + last + 1 if self.shape.numel() else self.offset
        return self.offset * self.dtype.itemsize, end * self.dtype.itemsize

    @property
    def has_derivative(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


class Role(enum.Enum):
    CONSTANT = enum.auto()
    VARIABLE = enum.auto()
    CUT = enum.auto()
    """An activation that was detached and given a new graph. It is a variable if the rank goes on
    to run backward from a gradient, as a pipeline does."""


class Operand(NamedTuple):
    view: View
    device: torch.device
    role: Role
    flags: int
    is_written: bool
    value: torch.Tensor | None

    @property
    def is_data(self) -> bool:
        """Whether it was given to the model, and neither computed nor trained."""
        is_given = self.role is Role.CONSTANT or not self.flags & ACTIVE
        return is_given and not self.flags & (COMPUTED | GRADIENT | MASK)


@dataclass(eq=False, slots=True)
class Kernel:
    name: str
    """With no overload, and as if it were not in place."""
    call: Any
    args: Any
    kwargs: dict[str, Any]
    """These two have an `Operand` for each tensor."""
    operands: list[Operand]
    outputs: list[View]
    made: int
    """How many of the outputs, the last ones, are in new memory."""
    site: Site
    is_followed: bool
    """Whether autograd stands behind it: by its own formula, or by a custom function around it."""
    is_autograds: bool
    """Whether it is part of a backward formula."""
    factor: float | None
    """If it multiplies one tensor by a number."""
    generator: torch.Tensor | None = None
    starts_graph: bool = False
    """Whether it gives a graph to part of a tensor that had none. The rest is then constant."""


@dataclass(eq=False, slots=True)
class Unseen:
    """A kernel of which only the outputs are known."""

    name: str
    stack: Stack
    outputs: list[View]


@dataclass(eq=False, slots=True)
class Departure:
    """A call starts."""

    meeting: Meeting
    op: Op
    inputs: list[View]
    outputs: list[View]
    is_activation: bool
    digest: int | None
    is_forward: bool
    function: "Function | None" = None
    """The innermost custom function that made it, in its forward."""


@dataclass(eq=False, slots=True)
class Arrival:
    """A call has completed. Its sources have all started, which is what lets a sweep end."""

    call: Departure


@dataclass(eq=False, slots=True)
class Function:
    """A custom autograd function has returned."""

    name: str
    stack: Stack
    kernels: range
    """The places of its forward on the tape."""
    inputs: list[View | None]
    outputs: list[View | None]
    calls: list[Op]
    backward_calls: list[Op] = field(default_factory=list)
    is_torchs: bool = False
    reenters: bool = False
    """Whether its backward runs another, as activation checkpointing does."""
    given: list[torch.Tensor | None] | None = None
    returned: list[torch.Tensor | None] | None = None
    """These two are its backward's arguments and results, for its first use on each line."""
    first_use: "Function | None" = None


@dataclass(eq=False, slots=True)
class Loss:
    view: View
    seed: torch.Tensor
    accumulates: bool


@dataclass(eq=False, slots=True)
class WeightsWritten:
    """An optimizer has written these."""

    memories: set[Memory]


Entry = Kernel | Unseen | Departure | Arrival | Function | Loss | WeightsWritten
