"""What a rank tells the judges, as plain data.

An update's index counts from 0, and its number from 1.
"""

from dataclasses import dataclass, field

from fakepg._check.sketches import Array
from fakepg._check.trace.events import Access, Arrives, Event, Hears, Started
from fakepg._check.trace.names import Ask, Key, Meeting, Stack, at_line, describe_failure
from fakepg._check.trace.resources import LoaderPass, RankLoad, RankSave, Stray
from fakepg._check.trace.samples import (
    MOST_SKIPPED,
    Course,
    NonFinite,
    Origin,
    Pending,
    Piece,
    Sample,
    UpdateSamples,
)
from fakepg._check.trace.taped import (
    DEVIATES,
    Boundary,
    BufferUse,
    Clip,
    Contraction,
    Exchange,
    Lineage,
    Reduced,
    Route,
    Scaling,
    StuckAverage,
    Swept,
    TapedUpdate,
    TokenWeight,
)

__all__ = [
    "DEVIATES",
    "MOST_SKIPPED",
    "Access",
    "Array",
    "Arrives",
    "Ask",
    "Boundary",
    "BufferUse",
    "Clip",
    "Contraction",
    "Course",
    "Event",
    "Exchange",
    "Hears",
    "Key",
    "Lineage",
    "LoaderPass",
    "Meeting",
    "NonFinite",
    "Origin",
    "Pending",
    "Piece",
    "RankLoad",
    "RankSave",
    "RankTrace",
    "Reduced",
    "Route",
    "Sample",
    "Scaling",
    "Stack",
    "Started",
    "Stray",
    "StuckAverage",
    "Swept",
    "TapedUpdate",
    "TokenWeight",
    "UpdateSamples",
    "at_line",
    "describe_failure",
]


@dataclass
class RankTrace:
    process: int
    pieces: dict[Key, Piece] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    """The step of each update."""
    updates: dict[int, UpdateSamples] = field(default_factory=dict)
    """By index, the first one and those on a tape. The inspector gives all, in blocks."""
    courses: dict[Key, Course] = field(default_factory=dict)
    skipped: int = 0
    """How many updates a `GradScaler` has dropped."""
    unheld: set[Key] = field(default_factory=set)
    """The pieces that had a gradient at the first update, and no optimizer on this rank."""
    non_finite: NonFinite | None = None
    last: dict[Key, int] = field(default_factory=dict)
    """Digests of the pieces at the end."""
    is_cut_short: bool = False
    """By the limit on steps, or by the budget."""
    dtypes: set[str] = field(default_factory=set)
    clips: list[Clip] = field(default_factory=list)
    early_clip: tuple[Clip, float] | None = None
    """The first of gradients that still had the loss scale in them, with that scale."""
    taped: dict[int, TapedUpdate] = field(default_factory=dict)
    """By index."""
    untaped: dict[int, tuple[int, Stack]] = field(default_factory=dict)
    """For each pattern that is on no tape, the first step that had it, and its line."""
    first_replay: int | None = None
    """The first step that was replayed from a CUDA graph."""
    hooks: list[Stack] = field(default_factory=list)
    """The user's hooks that work on gradients in backward, and make no call."""
    loads: list[RankLoad] = field(default_factory=list)
    seeds: dict[str, tuple[str, Stack]] = field(default_factory=dict)
    """By generator, the last seed before the first step."""
    shuffled_at: Stack = ()
    """The last line that has shuffled a list, before any loader gave a batch."""
    scheduled_at: Stack = ()
    """The last line that has stepped a scheduler, after the first update."""
    saves: list[RankSave] = field(default_factory=list)
    step_groups: set[tuple[int, ...]] = field(default_factory=set)
    """Those on which an optimizer has summed tensors itself."""
    has_saved: bool = False
    """In any way."""
    first_save: int | None = None
    """The first step that a save has followed."""
    casts: dict[str, Stack] = field(default_factory=dict)
    """By dtype, the last line that turned a model of float32 into that."""
    passes: list[LoaderPass] = field(default_factory=list)
    gpus: set[str] = field(default_factory=set)
    strays: dict[str, Stray] = field(default_factory=dict)
    """These two name GPUs by their UUIDs."""
    read_files: set[str] = field(default_factory=set)
    written_files: dict[str, Stack] = field(default_factory=dict)
    """Each with its first writer's line. The inspector gives the events that order their uses."""
    lock_files: set[str] = field(default_factory=set)
    unreadable: set[int] = field(default_factory=set)
    """The ids of the trained tensors that are no views of plain memory."""
    not_checked: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Errors of ours."""
    is_whole: bool = True
    """False if one of those has ended all watching. Nothing can then be judged."""
