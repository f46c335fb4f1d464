"""The parameters, their gradients and their optimizers, around each update."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fakepg._check import sketches
from fakepg._check.sketches import Array
from fakepg._check.trace.names import Key, Stack

MOST_SKIPPED = 40
"""After so many updates in a row, `GradScaler` has cut its scale by 10^12, and will never step."""


@dataclass(frozen=True, kw_only=True)
class Piece:
    dtype: str
    is_constant: bool
    """Whether it started with all of its elements equal."""
    is_zero: bool
    is_finite: bool
    largest: float
    """These three are of its start too."""
    is_updated: bool
    """Whether an optimizer of this rank holds it."""
    library: str = ""
    """What has said how it is laid out, such as "DDP"."""
    shard: Hashable = None
    """Pieces whose shards differ are not replicas."""
    replicas: tuple[int, ...] = ()
    """Ranks that the library expects to hold the same values."""
    made_at: Stack = ()
    optimizer_made_at: Stack = ()
    start: Array | None = None
    """Its `Sketch`, if values are recorded."""


class Pending(NamedTuple):
    """What cannot be sketched until the ranks' terms of a gradient are added up."""

    values: Array
    signs: Array


@dataclass(slots=True)
class Sample:
    """A piece in one update. The integers are digests."""

    before: int
    after: int | None = None
    state: int | None = None
    settings: tuple[tuple[str, str], ...] = ()
    gradient: int | None = None
    direction: Array | None = None
    """A random projection of the gradient, by the places of its elements."""
    share: float | None = None
    """Where the ranks have yet to add their gradients up, the whole is this times their mean."""
    gradient_sketch: Array | Pending | None = None
    change_sketch: Array | Pending | None = None
    update_sketch: Array | Pending | None = None
    weights_sketch: Array | None = None

    @property
    def is_pushed(self) -> bool:
        """Whether it has a gradient other than zero."""
        return self.direction is not None and bool(self.direction.any())

    def is_along(self, other: "Sample", tolerance: float) -> bool:
        """Whether the two gradients are equal, or multiples, or terms of one sum."""
        if self.gradient == other.gradient or (self.share and other.share):
            return True
        ours, theirs = self.direction, other.direction
        if ours is None or theirs is None or not ((ours != 0).sum() > 1 and theirs.any()):
            return False
        return sketches.fit(ours, theirs)[1] <= tolerance


@dataclass
class UpdateSamples:
    """The updates that one set of gradients has made."""

    step: int
    stack: Stack
    samples: dict[Key, Sample] = field(default_factory=dict)
    loss: float | None = None
    most_exchanged: int = 0
    """The most numbers in one call, outside backward, between the last step and this."""
    pattern: int = 0
    """A digest of the lines and calls that led to it. It means nothing on another rank."""
    is_replayed: bool = False
    """Whether its backward pass ran only inside a CUDA graph."""
    generators: dict[str, int] = field(default_factory=dict)
    loaded: frozenset[int] = frozenset()
    """If values are recorded, the samples that loaders have given since the last update."""


@dataclass(slots=True)
class Course:
    """A piece over all of its updates."""

    first: Sample
    last: Sample
    befores: int = 0
    afters: int = 0
    """These two are digests of those of each sample."""
    has_changed: bool = False
    is_trained: bool = False
    """Whether it has ever had a gradient."""
    pushed: Sample | None = None
    """The first with a gradient other than zero."""
    pushes: int = 0
    """How many had such a gradient, and a learning rate."""


class Origin(NamedTuple):
    """Where values stopped being finite."""

    operator: str
    stack: Stack
    is_exact: bool = True
    """If not, an earlier operator may have passed them on."""


@dataclass
class NonFinite:
    """The first update that left weights or an optimizer's state infinite or NaN.

    Or else the first of those that a `GradScaler` has skipped without end, for their gradients.
    """

    step: int
    what: Literal["weights", "optimizer state", "gradients"]
    stack: Stack
    names: dict[str, None] = field(default_factory=dict)
    is_from_gradient: bool = False
    origin: Origin | None = None
