"""The derivative of the losses with respect to memory, and how one kernel carries it backward."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fakepg._check.rank.entries import Kernel, Memory, Operand, View, with_operands
from fakepg._check.rank.formulas import FORMULAS
from fakepg._compat import dispatcher
from fakepg._observe import reading

_REINTERPRETED = "a tensor whose bytes are also used as another dtype"


class Unfollowable(Exception):
    """The message says what the derivative cannot be taken through."""


class Adjoints:
    """For each storage that the losses depend on, a number for each of its real numbers.

    One that is used with several dtypes has a number for each byte, and an element's is its first.
    """

    def __init__(self) -> None:
        self._rows: dict[Memory, tuple[int, Tensor]] = {}

    def __contains__(self, memory: Memory) -> bool:
        return memory in self._rows

    def drop(self, memory: Memory) -> None:
        self._rows.pop(memory, None)

    def take(self, view: View) -> Tensor | None:
        """What the view's elements have, which they then no longer have. None stands for zeros."""
        if (taken := self.peek(view)) is not None:
            self._window(view).zero_()
        return taken

    def take_last(self, view: View) -> Tensor | None:
        """As `take`, with no copy, where the rest of the memory is dropped."""
        taken = self._read(view, Tensor.contiguous)
        self.drop(view.memory)
        return taken

    def peek(self, view: View) -> Tensor | None:
        return self._read(view, lambda each: each.clone(memory_format=torch.contiguous_format))

    def _read(self, view: View, copy: Callable[[Tensor], Tensor]) -> Tensor | None:
        if view.memory not in self._rows or not view.shape.numel():
            return None
        row = (taken := copy(self._window(view))).numpy().reshape(-1)
        if not (row[:64].any() or row.any()):  # The first few nearly always tell.
            return None
        if view.dtype.is_complex:
            taken = torch.view_as_complex(taken)
        return _as_seen(view, taken)

    def add(self, view: View, adjoint: Tensor) -> None:
        if not view.shape.numel():
            return
        adjoint = _as_seen(view, adjoint.to_dense().reshape(view.shape))
        if view.dtype.is_complex:
            adjoint = torch.view_as_real(adjoint.resolve_conj())
        window = self._window(view)
        if not _may_overlap(view):
            window.add_(adjoint.to(window.dtype))
            return
        row = self._rows[view.memory][1]
        places = torch.arange(len(row), device="cpu").as_strided(
            window.shape, window.stride(), window.storage_offset()
        )
        row.index_add_(0, places.flatten(), adjoint.flatten().to(row.dtype))

    def _window(self, view: View) -> Tensor:
        size = view.dtype.to_real().itemsize if view.has_derivative else view.dtype.itemsize
        if not (view.has_derivative or view.is_bytes):
            raise Unfollowable(_REINTERPRETED)
        unit, row = self._rows.get(view.memory) or (size, _zeros(0, size))
        if unit not in (size, 1):
            by_byte = _zeros(len(row) * unit, 1)
            by_byte[::unit], unit, row = row, 1, by_byte
        if (needed := view.bounds()[1] // unit) > len(row):
            row = torch.cat([row, _zeros(needed - len(row), unit)])
        self._rows[view.memory] = (unit, row)
        step, width = view.dtype.itemsize // unit, size // unit
        shape, stride = [*view.shape], [each * step for each in view.stride]
        if view.dtype.is_complex:
            shape, stride = [*shape, 2], [*stride, width]
        if (
            width > 1
            and row.as_strided([*shape, width - 1], [*stride, 1], view.offset * step + 1).any()
        ):
            raise Unfollowable(_REINTERPRETED)
        return row.as_strided(shape, stride, view.offset * step)


def _as_seen(view: View, values: Tensor) -> Tensor:
    """A view may show its memory conjugated or negated."""
    values = values.conj().resolve_conj() if view.is_conj else values
    return -values if view.is_neg else values


def _zeros(count: int, unit: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float64 if unit == 8 else torch.float32, device="cpu")


def _may_overlap(view: View) -> bool:
    reach = 1
    for step, size in sorted(zip(view.stride, view.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += (size - 1) * step
    return False


def pull_back(
    kernel: Kernel, adjoints: list[Tensor | None], is_variable: Callable[[Operand], bool]
) -> Iterator[tuple[Operand, Tensor]]:
    """The inputs' adjoints, given the outputs'. The kernel runs again, under torch's formula."""
    reached = (
        view for view, each in zip(kernel.outputs, adjoints, strict=True) if each is not None
    )
    moves_bytes = any(view.is_bytes for view in reached)
    if moves_bytes and not all(each.view.is_bytes for each in kernel.operands):
        raise Unfollowable(_REINTERPRETED)
    if kernel.name in ("copy", "clone", "_to_copy"):
        source, (adjoint,) = kernel.args[kernel.name == "copy"], adjoints
        ours, theirs = kernel.outputs[0], source.view if isinstance(source, Operand) else None
        if theirs and (ours.shape, ours.dtype.is_complex) == (
            theirs.shape,
            theirs.dtype.is_complex,
        ):
            if adjoint is not None and is_variable(source):
                yield source, adjoint
            return
    if kernel.factor is not None and not kernel.is_followed:
        source, (adjoint,) = kernel.args[0], adjoints
        if adjoint is not None and is_variable(source):
            yield source, adjoint.sum_to_size(source.view.shape) * kernel.factor
        return

    leaves: dict[int, tuple[Operand, Tensor]] = {}
    built: dict[int, Tensor] = {}

    def build(operand: Operand) -> Tensor:
        if id(operand) not in built:
            view = operand.view
            value = (
                torch.zeros(view.shape, dtype=view.dtype)
                if operand.value is None
                else operand.value
            )
            tensor = value.to(
                operand.device, torch.float32 if moves_bytes else value.dtype, copy=True
            )
            if is_variable(operand):
                leaves[id(operand)] = (operand, tensor.requires_grad_())
            built[id(operand)] = tensor.clone() if operand.is_written else tensor
        return built[id(operand)]

    with torch.enable_grad():
        kwargs = {name: value for name, value in kernel.kwargs.items() if not _is_out(value)}
        call = kernel.call if len(kwargs) == len(kernel.kwargs) else kernel.call.overloadpacket
        args, kwargs = with_operands(kernel.args, kwargs, Operand, build)
        args = _for_backward(kernel.call, args)
        if kernel.generator is not None:
            _restore(kernel.generator, kernel.operands[0].device)
        results = reading.tensors_in(FORMULAS.get(kernel.name, call)(*args, **kwargs))
        in_place = kernel.operands if call is kernel.call else []
        written = [built[id(each)] for each in in_place if each.is_written]
        outputs = written + [each for each in results if all(each is not w for w in written)]
        pairs = [
            (output, adjoint.to(output.dtype).to(output.device).reshape(output.shape))
            for output, adjoint in zip(outputs, adjoints, strict=True)
            if adjoint is not None and output.requires_grad
        ]
        if pairs:
            operands, variables = zip(*leaves.values(), strict=True)
            ends, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(ends, variables, seeds, allow_unused=True)
            for operand, gradient in zip(operands, found, strict=True):
                if gradient is not None:
                    yield operand, reading.copy_of(gradient)


def _for_backward(call: Any, args: Any) -> Any:
    """Attention that ran with no graph, as in a reentrant checkpoint, kept nothing for backward."""
    names = [e.name for e in dispatcher.schema(call).arguments] if hasattr(call, "tags") else []
    pairs = itertools.zip_longest(args, names[: len(args)])
    return [True if name == "compute_log_sumexp" else each for each, name in pairs]


def _is_out(value: Any) -> bool:
    """Autograd has no formula for an overload with `out=`."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Operand) and first.is_written


def _restore(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
