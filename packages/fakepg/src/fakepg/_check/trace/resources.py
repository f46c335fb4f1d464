"""A rank's uses of checkpoints, data loaders and GPUs."""

import array
from dataclasses import dataclass, field
from typing import NamedTuple

from fakepg._check.trace.names import Stack
from fakepg._observe.events import Load


@dataclass(frozen=True, kw_only=True)
class RankLoad(Load):
    stack: Stack
    update: int
    """The next one."""
    is_from_file: bool
    """Whether the rank had read any since its last step."""


class RankSave(NamedTuple):
    """A distributed save, which keeps one rank's copy of each plain tensor."""

    stack: Stack
    step: int
    ranks: tuple[int, ...]
    digests: dict[str, int]
    random_states: frozenset[str]


@dataclass(kw_only=True)
class LoaderPass:
    """The samples that a DataLoader has given in one pass over its data set."""

    number: int
    """Among the passes of the loaders that its line has made, from 1."""
    loader: int
    """Which of those it is."""
    step: int
    workers: int
    """How many take turns, each with a copy of an iterable data set. For any other it is 1."""
    is_plain: bool
    """Whether it gives every rank the whole of its data set."""
    is_shuffled: bool
    started_at: Stack
    loader_made_at: Stack
    sampler_made_at: Stack
    subset_made_at: Stack
    iterated_at: Stack
    """The user's `__iter__` of its sampler or data set."""
    settings: dict[str, object]
    """If its workers persist, the data set's plain attributes that make its samples."""
    contents: "array.array[int]" = field(default_factory=lambda: array.array("I"))
    indices: "array.array[int]" = field(default_factory=lambda: array.array("q"))
    """These two have a digest and an index for each sample."""
    ends: list[int] = field(default_factory=list)
    """Where each batch ends."""
    backwards: int = 0
    """The backward passes that began while its batch was the latest of any loader's."""
    is_whole: bool = False


class Stray(NamedTuple):
    """Memory on a GPU that the rank does not train on."""

    gpu: int
    size: int
    step: int
    stack: Stack
