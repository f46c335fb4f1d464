"""Finds the operator at which a rank's values stop being finite.

On the tape each kernel's result is looked at. In other steps only the loss is, and then what
autograd has saved on the way to it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fakepg._check.rank.entries import RECEIVED, Kernel, Memory, View
from fakepg._check.trace import Origin, Stack
from fakepg._compat import autograd, training
from fakepg._device import switch
from fakepg._observe import reading

_CONSTANTS = ("fill", "full", "masked_fill", "where", "scalar_tensor", "triu", "tril")
"""Their infinities are meant, as in a mask of attention."""


class _Taint(NamedTuple):
    origin: Origin | None
    """None if it has come from another rank, or if it is a constant."""
    is_constant: bool = False


class Origins:
    def __init__(self) -> None:
        self._taints: dict[Memory, _Taint] = {}
        self._kernels: dict[int, tuple[str, Stack]] = {}  # By the number of autograd's node.
        self._before_loss: dict[int, tuple[str, Stack]] = {}  # By how far before the loss's it is.
        self._of_loss: Origin | None = None

    def start_over(self) -> None:
        self._taints, self._kernels, self._of_loss = {}, {}, None

    def of(self, gradients: Iterable[Memory]) -> Origin | None:
        """Where these gradients stopped being finite, if that was on this rank."""
        taints = (self._taints.get(each) for each in gradients)
        return self._of_loss or next((each.origin for each in taints if each and each.origin), None)

    # On the tape.

    def kernel(
        self, kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor], is_recorded: bool
    ) -> None:
        if is_recorded:
            self._kernels.setdefault(autograd.latest_node(), (kernel.name, kernel.site.stack))
        if "empty" not in kernel.name and not all(map(is_finite, outputs)):
            taint = self._inherited(kernel, inputs, outputs) or self._begun(kernel, outputs)
            self._taints |= {each.memory: taint for each in kernel.outputs}

    def _inherited(
        self, kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> _Taint | None:
        found = []
        for tensor, operand in zip(inputs, kernel.operands, strict=False):
            taint = self._taints.get(operand.view.memory)
            if operand.flags & RECEIVED and (operand.is_written or not is_finite(tensor)):
                found.append(taint or _Taint(None))
            elif operand.is_written:
                found += filter(None, [taint])
            elif not is_finite(tensor):
                given = Origin(f"an input of {kernel.name}", kernel.site.stack)
                found.append(taint or (_Taint(given) if _has_nan(tensor) else _Taint(None, True)))
        if faults := [each for each in found if not each.is_constant]:
            return max(faults, key=lambda each: each.origin is not None)
        return found[0] if found and not any(map(_has_nan, outputs)) else None

    def _begun(self, kernel: Kernel, outputs: Sequence[Tensor]) -> _Taint:
        if kernel.name.removesuffix("_like").endswith(_CONSTANTS):
            return _Taint(None, is_constant=not any(map(_has_nan, outputs)))
        if kernel.is_autograds and (forward := self._kernels.get(autograd.running_node())):
            return _Taint(Origin(f"the backward of {forward[0]}", forward[1]))
        return _Taint(Origin(kernel.name, kernel.site.stack))

    def call(self, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        if taint := next(filter(None, (self._taints.get(each.memory) for each in inputs)), None):
            self._taints |= {each.memory: taint for each in outputs}

    # In every step.

    def loss(self, loss: Tensor, value: float, stack: Stack, memory: Memory | None) -> None:
        """Backward is about to start from it, at this line. It has a `memory` on a tape."""
        if (node := loss.grad_fn) is None:
            return
        last = autograd.number_of(node)
        if self._kernels:
            self._before_loss = {last - number: each for number, each in self._kernels.items()}
        if self._of_loss or math.isfinite(value):
            return
        if memory:
            self._of_loss = taint.origin if (taint := self._taints.get(memory)) else None
            return
        first = _first_known(node)
        name = first.name().partition("Backward")[0]
        kernel, lines = self._before_loss.get(last - autograd.number_of(first), ("", stack))
        is_same = kernel.replace("_", "").startswith(name.lower())
        self._of_loss = Origin(kernel, lines, False) if is_same else Origin(name, stack, False)


def _first_known(loss: Any) -> Any:
    """The earliest node whose result is shown not to be finite, by the tensors that are saved."""
    nodes, visited, bad, good = [loss], {loss}, {loss}, set[Any]()
    for node in nodes:
        for tensor, producer in autograd.saved_by(node):
            if reading.is_readable(tensor) and producer is not None:
                (good if is_finite(tensor) else bad).add(producer)
        following = [each for each in autograd.inputs_of(node) if each not in visited]
        nodes += following
        visited.update(following)
    first = min(bad, key=autograd.number_of)
    while _only_passes_on(first):
        suspects = [each for each in autograd.inputs_of(first) if each not in good]
        if len(suspects) != 1 or training.leaf_of(suspects[0]) is not None:
            break
        first = suspects[0]
    return first


def _only_passes_on(node: Any) -> bool:
    """As a sum or a view does, which saves nothing, or a scaling by a plain number."""
    return all(
        producer is None
        and reading.is_readable(each)
        and is_finite(each)
        and reading.numbers(each).all()
        for each, producer in autograd.saved_by(node)
    )


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    with training.unseen():
        host = switch.peek(training.plain(tensor))
        is_plainly_so = host.itemsize > 1 and math.isfinite(host.sum())  # One pass, and no copy.
    return is_plainly_so or bool(np.isfinite(reading.numbers(tensor)).all())


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(np.isnan(reading.numbers(tensor)).any())
