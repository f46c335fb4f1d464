"""What the records of a trace are named and placed by."""

import os
import traceback
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from fakepg._model import Frame

Stack = tuple[Frame, ...]
Meeting = Hashable
"""Names a call, alike on all of its ranks."""
Ask = Callable[[str, Mapping[int, tuple[Any, ...]]], dict[int, Any]]
"""Calls a method of some ranks' inspectors, each with its arguments. A dead rank gives nothing."""


def describe_failure(error: BaseException) -> str:
    """An error of ours on one line, with its place."""
    last = traceback.extract_tb(error.__traceback__)[-1:]
    where = "".join(f" (at {os.path.basename(each.filename)}:{each.lineno})" for each in last)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}{where}"


def at_line(stack: Stack) -> str:
    return f" at {stack[0]}" if stack else ""


class Key(NamedTuple):
    """Names a piece: one rank's elements of one parameter."""

    name: str
    size: int
    is_master: bool = False
    """Whether it is an optimizer's own copy, which the model does not compute with."""
