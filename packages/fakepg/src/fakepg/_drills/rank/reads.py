"""Notes the single values that the host reads from tensors, and changes the chosen ones.

A number is changed as it is read, and a truth value as an operator makes it. So all that the script
derives from it, such as a flag that the ranks then add up, agrees with the change.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fakepg._check import sketches
from fakepg._compat import dispatcher, internals, training
from fakepg._drills.logbook import Logbook, Readings
from fakepg._drills.rank.choices import Choices, place_here
from fakepg._model.variation import Choice, Place, Variation
from fakepg._observe import reading
from fakepg._observe.observer import Observer

_READS = frozenset(("item", "tolist", "__float__", "__int__", "__bool__"))
_SETS = frozenset(("unique", "nonzero"))
_SUMS = frozenset(("sum", "count_nonzero"))
_COPIES = frozenset(("float", "double", "long", "int", "to", "type", "cpu", "detach", "clone"))
_RESHAPES = frozenset(("view", "reshape", "flatten", "squeeze", "contiguous", "__getitem__"))
_MOST_READINGS = 64
_FAR = 1e3


class _Mask(NamedTuple):
    """What is known of a tensor of truth values, or of the number of the true ones."""

    basis: int
    """A digest of the values that were tested. Two ranks' masks may be equal, and these not."""
    is_from_floats: bool
    size: int


class Reads:
    def __init__(
        self, variation: Variation, book: Logbook, choices: Choices, observer: Observer
    ) -> None:
        self._is_control, self._book = variation.is_control, book
        self._choices, self._observer = choices, observer
        self._masks = WeakIdKeyDictionary()

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """A collective writes to them."""
        for tensor in tensors:
            self._masks.pop(tensor, None)

    def varied(self, name: str, args: Sequence[Any], result: Any) -> Any:
        """What the script gets for a function's result. Its setup is left alone."""
        if not (self._book.steps and (self._is_control or self._choices)):
            return result
        with self._observer.guarded():
            if name in _READS and type(result) in (float, int, bool):
                return self._read(args[0], result)
            if type(result) is Tensor:
                with dispatcher.no_function_modes():
                    return self._made(name, args, result)
        return result

    def _made(self, name: str, args: Sequence[Any], result: Tensor) -> Tensor:
        if name in _SETS and args and result.dim() and _has_values(result) and _has_values(args[0]):
            return self._found(args[0], result, place_here("set", name))
        if result.dtype is not torch.bool:
            is_kept = name in _SUMS or name in _COPIES or name in _RESHAPES
            if is_kept and args and isinstance(args[0], Tensor) and args[0] in self._masks:
                self._masks[result] = self._masks[args[0]]
            return result
        operands = [each for each in args if isinstance(each, Tensor)]
        if not (operands and _has_values(result)) or not all(map(_has_values, operands)):
            return result
        if result.numel() != 1:
            self._masks[result] = self._mask_of(operands, result.numel())
        elif any(each.dtype is not torch.bool or each.numel() > 1 for each in operands):
            place = place_here("test", name)
            if self._is_control:
                mask = self._mask_of(operands, 1)
                self._note(place, mask, float(reading.numbers(result)[0]))
            elif (choice := self._choices.at(place)) and self._choices.take(choice):
                return torch.full_like(result, choice.side == "true")
        return result

    def _found(self, operand: Tensor, result: Tensor, place: Place) -> Tensor:
        if self._is_control:
            self._note(place, self._mask_of([operand], 0)._replace(is_from_floats=False), 0.0)
        elif len(result) and (choice := self._choices.at(place)) and self._choices.take(choice):
            return result[:-1]
        return result

    def _mask_of(self, operands: Sequence[Tensor], size: int) -> _Mask:
        basis, is_from_floats = 0, False
        for each in operands if self._is_control else ():
            known = self._masks.get(each) if each.dtype is torch.bool else None
            basis = hash((basis, known.basis if known else sketches.digest_of(each)))
            is_from_floats |= known.is_from_floats if known else each.is_floating_point()
        return _Mask(basis, is_from_floats, size)

    def _read(self, tensor: Tensor, value: Any) -> Any:
        with dispatcher.no_function_modes():
            if tensor.dtype is torch.bool or internals.graph_task_id() != -1:
                return value
            mask, is_float = self._masks.get(tensor), tensor.is_floating_point()
        is_number = is_float and type(value) is float and not mask
        place = place_here("number" if is_number else "count")
        if self._is_control:
            basis = mask.basis if mask else sketches.digest_of(tensor)
            self._note(place, _Mask(basis, is_float and not mask, 0), float(value))
        elif (choice := self._choices.at(place)) and (times := self._choices.take(choice)):
            if is_number:
                return _other_number(value, choice, times)
            return type(value)(mask.size if mask and choice.side == "high" else 0)
        return value

    def _note(self, place: Place, mask: _Mask, outcome: float) -> None:
        known = self._book.readings.setdefault(place, Readings())
        known.is_from_floats |= mask.is_from_floats
        if len(known.bases) < _MOST_READINGS:
            known.bases.append(mask.basis)
            known.outcomes.append(outcome)


def _has_values(tensor: Tensor) -> bool:
    is_traced = dispatcher.is_faking() or training.is_transforming()
    return not is_traced and reading.is_readable(tensor)


def _other_number(value: float, choice: Choice, times: int) -> float:
    """It keeps its sign where it can, and gets worse or better each time, as a metric may."""
    if choice.side == "nan":
        return math.nan
    if choice.side == "high":
        return (abs(value) + 1) * _FAR * times
    return value / (_FAR * times) if value > 0 else value * _FAR * times
