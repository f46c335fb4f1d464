"""The table of host versions, by the name of the aten operator that each replaces."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Replacement(NamedTuple):
    function: Callable[..., Any]
    way: Literal["replaced", "replaced if narrow"]


REPLACEMENTS: dict[str, Replacement] = {}


def replaces(*names: str, if_narrow: bool = False) -> Callable[[Function], Function]:
    """With `if_narrow`, the CPU's own kernel serves unless a dtype is a float of 16 bits."""

    def add(function: Function) -> Function:
        way: Any = "replaced if narrow" if if_narrow else "replaced"
        REPLACEMENTS.update(dict.fromkeys(names, Replacement(function, way)))
        return function

    return add
