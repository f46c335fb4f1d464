"""Puts a custom autograd function on the tape, with what its backward is given and returns."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._check.rank import functions
from fakepg._check.rank.entries import Departure, Function, Operand, View
from fakepg._check.rank.tape import Tape
from fakepg._compat import dispatcher, training
from fakepg._observe import reading
from fakepg._observe.reading import is_describable


def apply(tape: Tape, kind: Any, run: Callable[[], Any], args: Any) -> Any:
    """Apply a custom autograd function."""
    given = [each for each in args if isinstance(each, Tensor)]
    start, inputs = len(tape.entries), [_input_if_any(tape, each) for each in given]
    with tape.region(given) as is_recorded:
        result = run()
    results = result if isinstance(result, tuple) else (result,)
    with dispatcher.no_function_modes():
        nodes = [each.grad_fn for each in results if isinstance(each, Tensor)]
    if not is_recorded or (node := next(filter(None, nodes), None)) is None:
        return result
    with dispatcher.no_function_modes():
        tape.recorded((), result)
    made = [each for each in tape.entries[start:] if isinstance(each, Departure)]
    calls = [each.op for each in made]
    outputs, stack = [_view_if_any(tape, each) for each in results], sites.current().stack
    entry = Function(kind.__name__, stack, range(start, len(tape.entries)), inputs, outputs, calls)
    entry.is_torchs, entry.backward_at = (
        training.is_torchs(kind),
        functions.first_line(kind.backward),
    )
    for call in made:
        call.function = call.function or entry
    for output in results if any(map(callable, args)) and not entry.is_torchs else ():
        if (view := _view_if_any(tape, output)) and view.has_derivative:
            direction = sketches.direction(reading.numbers(output))
            entry.results.setdefault(view.shape, []).append(direction)

    def before(given: Sequence[Tensor | None]) -> None:
        tape.in_backward_of.append(entry)
        if not entry.is_torchs:
            entry.given = _summed(tape, entry.given, given)

    def after(returned: Sequence[Tensor | None], _: object) -> None:
        tape.in_backward_of.pop()
        if not (entry.is_torchs or calls or entry.backward_calls or entry.reenters):
            entry.returned = _summed(tape, entry.returned, returned)

    node.register_prehook(before)
    node.register_hook(after)
    tape.entries.append(entry)
    return result


def _summed(
    tape: Tape, earlier: list[Tensor | None], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    found = [tape.copy(each) if _view_if_any(tape, each) else None for each in gradients]  # type: ignore[arg-type]
    with training.unseen():
        pairs = itertools.zip_longest(earlier, found)
        return [b if a is None else a if b is None else a + b for a, b in pairs]


def operator_started(tape: Tape) -> None:
    """Any, also a view. The last one of a backward is the nearest that is known to its end."""
    if tape.in_backward_of and (function := tape.in_backward_of[-1]).calls:
        stack = sites.current().stack
        if stack != tape.backward_stack:
            own = (at for at, frame in enumerate(stack) if frame.function == "backward")
            function.backward_at = stack[next(own, 0) :]  # Past the functions that it calls.


def _view_if_any(tape: Tape, value: object) -> View | None:
    return tape.view(value) if isinstance(value, Tensor) and is_describable(value) else None


def _input_if_any(tape: Tape, tensor: Tensor) -> Operand | None:
    if not (view := _view_if_any(tape, tensor)):
        return None
    with dispatcher.no_function_modes():
        role = tape.role(tensor, view.memory)
        return Operand(view, tensor.device, role, view.memory.flags, False, None)
