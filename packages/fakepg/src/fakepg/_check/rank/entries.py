"""What a tape is made of. It describes memory, so views, copies and writes in place all count."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from fakepg._backend.sites import Site
from fakepg._check.rank.draws import Draws
from fakepg._check.trace import Array, Key, Meeting, Stack
from fakepg._model import Op

# What a storage has been given.
ACTIVE = 1  # Something that depends on a parameter, or that came from a call.
COMPUTED = 2  # An activation.
GRADIENT = 4
RECEIVED = 8  # A call's result, or a copy of one.
ATTACHED = 16  # The same, of a tensor that had a graph and that nothing has detached.
MASK = 32  # Dropout's.
INPUT = 64  # Data that asks for a gradient, as for a gradient penalty.

MOVES = frozenset(
    {"copy", "clone", "_to_copy", "cat", "stack", "_chunk_cat", "constant_pad_nd", "zero", "fill"}
    | {"split_with_sizes_copy", "repeat", "neg", "add", "sub", "sum", "mean"}
)
"""Operators that are linear in all of their tensors, so their derivatives need no values."""
SCALES = frozenset({"mul", "div", "true_divide"})
UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
BYTE_MOVES = frozenset({"copy", "clone", "_to_copy", "cat", "split_with_sizes_copy"})
"""FSDP moves parameters of several dtypes as bytes, with these."""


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

    @property
    def is_bytes(self) -> bool:
        """Then it may be another dtype's."""
        return self.dtype is torch.uint8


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
        is_given = self.role is Role.CONSTANT or self.flags & (ACTIVE | INPUT) != ACTIVE
        return is_given and not self.flags & (COMPUTED | GRADIENT | MASK)


def with_operands(
    args: Sequence[Any], kwargs: Mapping[str, Any], kind: type, replace: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An operator's arguments, with each value of this kind replaced, also within lists."""

    def visit(value: Any) -> Any:
        if isinstance(value, kind):
            return replace(value)
        return [*map(visit, value)] if isinstance(value, list | tuple) else value

    return [*map(visit, args)], {name: visit(value) for name, value in kwargs.items()}


class Mark(NamedTuple):
    """A parameter's gradient, as a kernel found it."""

    view: View
    value: torch.Tensor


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
    gradients: dict[int, Mark] = field(default_factory=dict)
    """By their parameters' ids, those that it may change between backward and the step."""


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
    inputs: list[Operand | None]
    outputs: list[View | None]
    calls: list[Op]
    backward_calls: list[Op] = field(default_factory=list)
    is_torchs: bool = False
    reenters: bool = False
    """Whether its backward runs another, as activation checkpointing does."""
    given: list[torch.Tensor | None] = field(default_factory=list)
    returned: list[torch.Tensor | None] = field(default_factory=list)
    """These two are its backward's arguments and results, summed over the passes."""
    backward_at: Stack = ()
    results: dict[torch.Size, list[Array]] = field(default_factory=dict)
    """The directions of its outputs, if it was given a function that it may run again."""
    recomputation_error: float = 0.0
    """As a share of those outputs."""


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


class Entries(Protocol):
    entries: list[Entry]
    continues: bool
    """Whether the rank has run backward from a gradient that it received or worked out."""
    draws: Draws


class Gradient(NamedTuple):
    """A piece's gradient, as an optimizer took it."""

    view: View
    elements: slice
    end: int
    """The length of the tape at that time."""
    parameter: int
    """Its id."""


@dataclass(frozen=True)
class Window:
    """An update's stretch of a tape, and its pieces."""

    tape: Entries
    start: int
    end: int
    has_values: bool
    is_first: bool
    copies: dict[Key, View]
    """The model's parameters that no optimizer of this rank holds."""
    stale: set[Memory]
    """The gradients that were not zero when its first backward pass began."""
    pieces: dict[Key, tuple[View, slice]] = field(default_factory=dict)
    gradients: dict[Key, Gradient] = field(default_factory=dict)

    def views(self) -> dict[Key, View]:
        return self.copies | {key: view for key, (view, _) in self.pieces.items()}

    def losses(self) -> list[Loss]:
        """A loss from which backward runs twice, for inputs and then for weights, counts once.

        Those that are least likely to count for the step are first.
        """
        found = (e for e in self.tape.entries[self.start : self.end] if isinstance(e, Loss))
        return sorted({e.view: e for e in found}.values(), key=lambda each: each.accumulates)
