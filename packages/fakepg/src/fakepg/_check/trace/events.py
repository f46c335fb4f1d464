"""A rank's uses of files, and the events that order them against other ranks'."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from fakepg._check.trace.names import Meeting, Stack


class Access(NamedTuple):
    path: str
    how: Literal["read", "write", "update", "rename"]
    """An update writes into a file without emptying it."""
    stack: Stack
    is_probed: bool = False
    """Whether the rank had asked if the file exists."""
    contents: Hashable = None
    """A digest of what a rename put there."""


class Arrives(NamedTuple):
    meeting: Meeting


class Hears(NamedTuple):
    """The host goes on only now that these ranks have arrived at the meeting. For either, None
    stands for any."""

    meeting: Meeting
    ranks: tuple[int, ...] | None


class Started(NamedTuple):
    """A process has begun, and so comes after all that its ancestors have done so far."""

    ancestors: tuple[int, ...]


Event = tuple[int, Access | Arrives | Hears | Started]
"""With its time on a clock that all ranks share."""
