"""What the tape needs to know of a kernel that is about to run."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fakepg._check.rank.entries import BYTE_MOVES, MOVES, SCALES, UNSCALE, Operand
from fakepg._compat import training


@dataclass(kw_only=True, slots=True)
class Launch:
    name: str
    call: Any
    args: Any
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    written: list[Tensor]
    in_backward: bool
    is_recorded: bool
    """Whether autograd records this very kernel."""
    is_followed: bool
    starts_graph: bool
    """These two are as in a `Kernel`."""
    is_blind: bool = field(init=False)
    """Whether it takes only the shapes of its inputs."""
    needs_values: bool = field(init=False)
    """Whether its derivative does."""
    may_edit: bool = field(init=False)
    """Whether it may change a gradient in a way that takes a copy to undo."""

    def __post_init__(self) -> None:
        name, args = self.name, self.args
        self.is_blind = name.endswith("_like") or name.startswith("new_")
        self.needs_values = self.is_followed and name not in MOVES
        is_undoable = name == UNSCALE or (_is_plain_scaling(name, args) and _is_whole(args[0]))
        self.may_edit = not (self.in_backward or self.is_followed or self.is_blind or is_undoable)

    @property
    def moves_bytes(self) -> bool:
        return self.name in BYTE_MOVES and all(each.dtype is torch.uint8 for each in self.tensors)

    def needs_value_of(self, operand: Operand) -> bool:
        """One that it writes has been copied before."""
        if operand.is_written:
            return False
        if (self.name in SCALES or self.name == UNSCALE) and operand.view.shape.numel() == 1:
            return True
        return self.is_followed and not self.is_blind and (self.needs_values or operand.is_data)


def _is_plain_scaling(name: str, args: Any) -> bool:
    return name in SCALES and len(args) == 2 and isinstance(args[1], int | float) and args[1] != 0


def _is_whole(tensor: Any) -> bool:
    """Whether it is all of its storage, and so no part of a gradient."""
    return isinstance(tensor, Tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def factor_of(name: str, args: Any, kwargs: dict[str, Any]) -> float | None:
    """The number by which a kernel multiplies one tensor, if it does."""
    if name != UNSCALE and (name not in SCALES or len(args) != 2 or kwargs.get("rounding_mode")):
        return None
    number = args[-1]
    if isinstance(number, Operand):
        if number.value is None or number.view.shape.numel() != 1:
            return None
        with training.unseen():
            number = number.value.item()
    if isinstance(number, complex):
        return None
    return float(number) if name in ("mul", UNSCALE) else 1 / number if number else None
