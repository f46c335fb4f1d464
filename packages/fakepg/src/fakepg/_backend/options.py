"""The switches of a group, and the guard against collectives."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch.distributed as dist

from fakepg._backend import core
from fakepg._compat import c10d

Reductions = Literal["mirror", "identity"]


@dataclass
class Options:
    """The `pg_options` of a fakepg group. A group made without any copies the default group's."""

    error_on_collective: bool = False
    """Make every collective raise. Sends and receives stay allowed."""

    reductions: Reductions = "mirror"
    """In mirror mode, "identity" leaves reduced values as they are, where N·x would overflow."""

    _timeout = None  # DeviceMesh reads this from any backend's options.

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("error_on_collective", "reductions"):
            raise AttributeError(
                f"expected the option 'error_on_collective' or 'reductions', got {name!r}"
            )
        if name == "reductions" and value not in ("mirror", "identity"):
            raise ValueError(f"expected reductions to be 'mirror' or 'identity', got {value!r}")
        super().__setattr__(name, value)


def options(group: dist.ProcessGroup | None = None) -> Options:
    """The live options of a group, or of the default group. A change holds from the next call."""
    group = group or dist.group.WORLD
    if group is None:
        raise ValueError("there is no default group yet. Call fakepg.init(rank, world_size) first")
    backend = c10d.own_backend(group)
    if backend is None:
        raise ValueError(f"expected a fakepg group, got one of {group.name()}")
    return cast(Options, backend.options)


open_forbidding_blocks: list[object] = []


@contextlib.contextmanager
def forbid_collectives() -> Iterator[None]:
    """Make every collective on a fakepg group raise inside the block, on any thread.

    Sends and receives stay allowed.
    """
    native = core.load().native
    open_forbidding_blocks.append(None)
    if native:
        native.forbid_collectives(1)
    try:
        yield
    finally:
        open_forbidding_blocks.pop()
        if native:
            native.forbid_collectives(-1)
