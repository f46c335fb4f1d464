"""What the shape of a tape says about a step, with no arithmetic: what goes where."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from fakepg._check import sketches
from fakepg._check.rank.entries import (
    GRADIENT,
    MOVES,
    RECEIVED,
    Departure,
    Kernel,
    Memory,
    Operand,
    Role,
    View,
)
from fakepg._check.rank.sweep import Window, losses_in
from fakepg._check.rank.tape import Tape
from fakepg._check.trace import (
    Contraction,
    Exchange,
    Lineage,
    Meeting,
    Route,
    Scaling,
    Stack,
    TapedUpdate,
)
from fakepg._model import Op

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
_SUMS = ("add", "sub", "sum", "mean")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
"""The place of the first factor."""


def trace(tape: Tape, window: Window) -> TapedUpdate:
    walk = _Walk(tape, window)
    idle = {key for key, view in window.copies.items() if not view.memory.is_weight}
    views = {key: view for key, view in window.views().items() if key not in idle}
    digest = functools.cache(sketches.digest_of)  # A frozen weight is there at each use.
    return TapedUpdate(
        has_values=window.has_values,
        losses=len(losses := losses_in(tape, window)),
        accumulated=sum(each.accumulates for each in losses),
        routes={k: walk.routes[v.memory] for k, v in views.items() if v.memory in walk.routes},
        lineages={key: _lineage(tape, window, *each) for key, each in window.gradients.items()},
        exchanges=walk.exchanges,
        data=tuple(digest(each.value) for _, each in walk.data if each.value is not None),
        data_used_at=walk.data[-1][0] if walk.data else (),
    )


def _is_variable(operand: Operand) -> bool:
    return operand.role is not Role.CONSTANT


def _joined(a: Route | None, b: Route) -> Route:
    if a is None or a is b:
        return b
    return Route(
        b.used_at or a.used_at,
        a.reaches_loss or b.reaches_loss,
        a.is_table or b.is_table,
        a.weights | b.weights,
        a.calls | b.calls,
        a.contractions | b.contractions,
    )


class _Walk:
    """From the losses and the activations that leave the rank, back to the parameters."""

    def __init__(self, tape: Tape, window: Window) -> None:
        self.routes: dict[Memory, Route] = {}
        self.exchanges: dict[Meeting, Exchange] = {}
        self.data: list[tuple[Stack, Operand]] = []
        entries = tape.entries[window.start : window.end]
        self._names = {view.memory: key.name for key, view in window.views().items()}
        for entry in entries:  # Autocast's copy of a weight is that weight.
            if not isinstance(entry, Kernel) or entry.name not in ("_to_copy", "clone"):
                continue
            if name := self._names.get(entry.operands[0].view.memory):
                self._names[entry.outputs[0].memory] = name
        for loss in losses_in(tape, window):
            self.routes[loss.view.memory] = Route(reaches_loss=True)
        for entry in reversed(entries):
            if isinstance(entry, Kernel):
                self._kernel(entry)
            elif isinstance(entry, Departure) and entry.is_forward:
                self._call(entry)

    def _onward(self, outputs: list[View]) -> Route | None:
        found = None
        for view in outputs:
            if route := self.routes.get(view.memory):
                found = _joined(found, route)
        return found

    def _kernel(self, kernel: Kernel) -> None:
        if kernel.is_autograds or not (route := self._onward(kernel.outputs)):
            return
        variables = [*filter(_is_variable, kernel.operands)]
        if kernel.is_followed and variables:
            is_table = kernel.name == "embedding" or (route.is_table and kernel.name == "_to_copy")
            route = replace(route, used_at=kernel.site.stack, is_table=is_table)
            # A batch norm's statistics follow its activations.
            given = [] if "batch_norm" in kernel.name else kernel.operands
            self.data += [(kernel.site.stack, each) for each in given if each.is_data]
        weights = {name for each in variables if (name := self._names.get(each.view.memory))}
        if weights and (first := _PRODUCTS.get(kernel.name)) is not None:
            length, factors = kernel.args[first].view.shape[-1], kernel.args[first : first + 2]
            named = filter(None, (self._names.get(each.view.memory) for each in factors))
            route = replace(
                route, contractions=frozenset(Contraction(n, length, False) for n in named)
            )
        route = replace(route, weights=route.weights | weights) if weights else route
        for operand in variables:
            memory = operand.view.memory
            self.routes[memory] = _joined(self.routes.get(memory), route)

    def _call(self, call: Departure) -> None:
        route = self._onward(call.outputs)
        if not (route or (call.is_activation and not call.outputs)):
            return
        self.exchanges[call.meeting] = Exchange(call.op, call.is_activation, call.digest)
        route = route or Route()
        if call.is_activation and any(view.shape.numel() > 1 for view in call.inputs):
            behind = route.contractions if call.op.kind == "all_gather" else ()
            contractions = frozenset(each._replace(is_after_gather=True) for each in behind)
            route = Route(calls=frozenset([call.meeting]), contractions=contractions)
            for view in call.outputs:
                self.routes.pop(view.memory, None)
        for view in call.inputs:
            self.routes[view.memory] = _joined(self.routes.get(view.memory), route)


def _lineage(tape: Tape, window: Window, view: View, elements: slice, end: int) -> Lineage:
    calls: dict[Op, None] = {}
    scalings: list[Scaling] = []
    edits: list[Stack] = []
    visited: set[int] = set()

    def follow(memory: Memory, bounds: tuple[int, int], before: int, is_alone: bool) -> None:
        """`is_alone` is false once the gradient shares a tensor with those of other parameters."""
        for place, written in _writes(memory, bounds, window.start, before):
            if place in visited:
                return
            visited.add(place)
            entry, (low, high) = tape.entries[place], written.bounds()
            sources: list[View] = []
            if isinstance(entry, Departure):
                calls[entry.op] = None
                sources = entry.inputs
            elif isinstance(entry, Kernel):
                read = [each for each in entry.operands if not _is_overwritten(entry, each)]
                if entry.factor is not None:
                    read = [entry.args[0]]
                    if is_alone and not (entry.is_autograds and entry.made):
                        scalings.append(Scaling(entry.site.stack, entry.factor))
                elif entry.is_autograds and entry.name not in MOVES - {*_SUMS}:
                    read = [each for each in read if each.is_written]
                elif entry.name == _UNSCALE:
                    continue
                elif entry.name not in MOVES or not all(
                    e.flags & (GRADIENT | RECEIVED) for e in read
                ):
                    if (
                        read
                        and not entry.name.endswith("_like")
                        and not entry.name.startswith("new_")
                    ):
                        edits.append(entry.site.stack)
                    read = [each for each in read if each.is_written]
                sources = [each.view for each in read]
            for source in sources:
                if source.memory is not memory:
                    is_same = is_alone and len(sources) == 1
                    follow(source.memory, source.bounds(), place, is_same)
            if (
                all(each.memory is not memory for each in sources)
                and low <= bounds[0]
                and bounds[1] <= high
            ):
                return

    start, stop = view.bounds()
    if elements.stop is not None:
        size = view.dtype.itemsize
        start, stop = start + elements.start * size, start + elements.stop * size
    follow(view.memory, (start, stop), end, True)
    return Lineage(tuple(calls), tuple(scalings), edits[0] if edits else None)


def _is_overwritten(kernel: Kernel, operand: Operand) -> bool:
    is_target = any(operand is each for each in kernel.kwargs.values())
    return operand.is_written and (is_target or kernel.name in ("copy", "zero", "fill"))


def _writes(
    memory: Memory, bounds: tuple[int, int], start: int, end: int
) -> Iterator[tuple[int, View]]:
    """The latest first."""
    for place, view in reversed(memory.writes):
        if start <= place < end:
            low, high = view.bounds()
            if low < bounds[1] and bounds[0] < high:
                yield place, view
