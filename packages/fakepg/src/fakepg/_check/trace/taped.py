"""What the tape of a step shows, and what a sweep over it gives."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from fakepg._check.sketches import Array
from fakepg._check.trace.names import Key, Meeting, Stack
from fakepg._model import Op

DEVIATES = (
    "is not the derivative of torch's operators in its forward, as happens with a Triton kernel, a "
    "straight-through estimator or a mistake"
)


class Scaling(NamedTuple):
    """A line multiplied gradients by a factor."""

    stack: Stack
    factor: float


class Clip(NamedTuple):
    update: int
    scaling: Scaling
    precision: float
    verb: str


@dataclass(frozen=True)
class Lineage:
    """What was done to a gradient on its way from autograd to the optimizer."""

    calls: tuple[Op, ...] = ()
    scalings: tuple[Scaling, ...] = ()
    edit: Stack | None = None
    """A line that changed it in another way, as clipping by value does."""
    reduced: "Reduced | None" = None


class Reduced(NamedTuple):
    """A gradient as the ranks had reduced it, before the script clipped or masked it."""

    direction: Array
    lineage: Lineage
    changed_at: Stack


class Contraction(NamedTuple):
    weight: str
    length: int
    is_after_gather: bool


@dataclass(frozen=True)
class Route:
    """Where the effect of a piece goes in the forward pass, until it leaves the rank."""

    used_at: Stack = ()
    reaches_loss: bool = False
    is_table: bool = False
    """Whether an embedding looks rows up in it."""
    is_behind_a_copy: bool = False
    """Whether a function lies on it that makes a call only in backward, as before shards."""
    weights: frozenset[str] = frozenset()
    calls: frozenset[Meeting] = frozenset()
    contractions: frozenset[Contraction] = frozenset()
    """The first matmuls with a weight that it goes into, here or behind an all-gather."""


class Exchange(NamedTuple):
    """A call on the tape."""

    op: Op
    is_activation: bool
    digest: int | None
    """Of an activation that this rank put in."""


class BufferUse(NamedTuple):
    """A buffer or a frozen parameter, as a kernel that leads to the loss has found it."""

    name: str
    size: int
    digest: int
    last: int | None
    """The digest at the job's end, if it is still there."""
    used_at: Stack
    made_at: Stack
    changed_at: Stack


class StuckAverage(NamedTuple):
    stack: Stack
    dtype: str
    decay: float


@dataclass(frozen=True)
class TapedUpdate:
    """What the tape says of one update."""

    has_values: bool
    is_first: bool
    """Whether the update before it is on no tape."""
    stale: frozenset[Key]
    """The pieces whose gradient still had an earlier update's in it."""
    redrawn: Stack | None
    """A line that drew other random numbers when its forward ran again."""
    losses: int
    accumulated: int
    """How many of them were given to `backward`, and not to `torch.autograd.grad`."""
    routes: dict[Key, Route]
    lineages: dict[Key, Lineage]
    exchanges: dict[Meeting, Exchange]
    """Those of the forward pass."""
    data: tuple[int, ...]
    """Digests of all that went into the model and was neither computed nor a parameter."""
    data_used_at: Stack
    buffers: tuple[BufferUse, ...]
    stuck_average: StuckAverage | None


@dataclass(frozen=True)
class Boundary:
    """A call or a custom function that a true gradient has passed through."""

    name: str
    stack: Stack
    communicates: bool
    sums_in_backward: bool = False
    is_doubtful: bool = False
    """Its backward is not known to be the derivative of its forward, and may not be meant to be."""
    is_reached_right: bool = False
    """Whether the gradient that its backward was given is a multiple of the true one."""
    is_recomputed_otherwise: bool = False
    backward_at: Stack = ()


class TokenWeight(NamedTuple):
    """A kernel of the loss has weighted each of `count` terms alike."""

    kernel: Hashable
    """The same for that kernel in each microbatch, and on each rank."""
    stack: Stack
    count: int  # type: ignore[assignment]
    weight: float


@dataclass(frozen=True)
class Swept:
    """A rank's part of the true gradient. A set of boundaries has a bit for each."""

    directions: dict[Key, Array]
    passed: dict[Key, int]
    boundaries: dict[int, Boundary]
    doubts: tuple[str, ...]
    trusted: tuple[str, ...]
    """The custom functions whose own backward has been used."""
    deviates: dict[str, bool]
    """Of those that make no call, whether their backward is not shown to be their derivative."""
    mistakes: dict[str, tuple[Boundary, float]]
    """Of the trusted ones, those that have no visible reason to deviate, and by what share."""
    weights: tuple[TokenWeight, ...]
