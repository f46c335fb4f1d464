"""Who made the present call: the user's line, an optimizer, or a checkpoint's backward."""

import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

from disttypes import _torch

_NOT_THE_USER = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, _torch.__file__))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line() -> str:
    if torch.compiler.is_dynamo_compiling():
        return "a compiled line"
    for frame in _frames():
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_THE_USER):
            source = linecache.getline(path, frame.f_lineno).strip()
            return f"{os.path.basename(path)}:{frame.f_lineno}" + (source and f" ({source})")
    return "a line of torch"


def optimizer_step() -> bool:
    """Cheaper than `optimizer_steps`, since every typed operator of a step asks."""
    return any(frame.f_code is _torch.OPTIMIZER_STEP for frame in _frames())


def optimizer_steps() -> int:
    """How many optimizers are stepping, one inside the other."""
    frames = (frame for frame in _frames() if frame.f_code is _torch.OPTIMIZER_STEP)
    return len({id(frame.f_locals["args"][0]) for frame in frames})


def within(package: str | tuple[str, ...]) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(package) for frame in _frames())


def reentrant_checkpoint() -> bool:
    """Whether the call comes from the backward of a checkpoint with `use_reentrant=True`."""
    outside = (f for f in _frames() if not f.f_code.co_filename.startswith(_NOT_THE_USER[1]))
    return _torch.backward_pass() >= 0 and next(outside).f_globals.get("__name__") == (
        "torch.utils.checkpoint"
    )
