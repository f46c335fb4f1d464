"""What the shape of a tape says about a step, with no arithmetic: what goes where."""

import functools
from dataclasses import replace

from fakepg._check import sketches
from fakepg._check.rank import averages, lineage
from fakepg._check.rank.entries import (
    Departure,
    Function,
    Kernel,
    Memory,
    Operand,
    Role,
    View,
    Window,
)
from fakepg._check.trace import (
    BufferUse,
    Contraction,
    Exchange,
    Meeting,
    Route,
    Stack,
    TapedUpdate,
    UpdateSamples,
)

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
"""The place of the first factor."""


def trace(
    window: Window, update: UpdateSamples, buffers: tuple[BufferUse, ...], world_size: int
) -> TapedUpdate:
    walk = _Walk(window)
    idle = {key for key, view in window.copies.items() if not view.memory.is_weight}
    views = {key: view for key, view in window.views().items() if key not in idle}
    digest = functools.cache(sketches.digest_of)  # A frozen weight is there at each use.
    gradients, redrawn = window.gradients.items(), window.tape.draws.redrawn
    return TapedUpdate(
        has_values=window.has_values,
        is_first=window.is_first,
        stale=frozenset(
            key for key, each in gradients if each.view.memory in window.stale and not key.is_master
        ),
        redrawn=next((at for place, at in redrawn if window.start <= place < window.end), None),
        losses=len(losses := window.losses()),
        accumulated=sum(each.accumulates for each in losses),
        routes={k: walk.routes[v.memory] for k, v in views.items() if v.memory in walk.routes},
        lineages={
            key: lineage.of(window, each, update.samples[key].direction, world_size)
            for key, each in gradients
        },
        exchanges=walk.exchanges,
        data=tuple(digest(each.value) for _, each in walk.data if each.value is not None),
        data_used_at=walk.data[-1][0] if walk.data else (),
        buffers=buffers,
        stuck_average=averages.stuck_in(window),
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
        a.is_behind_a_copy or b.is_behind_a_copy,
        a.weights | b.weights,
        a.calls | b.calls,
        a.contractions | b.contractions,
    )


class _Walk:
    """From the losses and the activations that leave the rank, back to the parameters."""

    def __init__(self, window: Window) -> None:
        self.routes: dict[Memory, Route] = {}
        self.exchanges: dict[Meeting, Exchange] = {}
        self.data: list[tuple[Stack, Operand]] = []
        entries = window.tape.entries[window.start : window.end]
        self._names = {view.memory: key.name for key, view in window.views().items()}
        for entry in entries:  # Autocast's copy of a weight is that weight.
            if not isinstance(entry, Kernel) or entry.name not in ("_to_copy", "clone"):
                continue
            if name := self._names.get(entry.operands[0].view.memory):
                self._names[entry.outputs[0].memory] = name
        losses = window.losses()  # A script may also work a gradient out only to look at it.
        for loss in [each for each in losses if each.accumulates] or losses:
            self.routes[loss.view.memory] = Route(reaches_loss=True)
        for entry in reversed(entries):
            if isinstance(entry, Kernel):
                self._kernel(entry)
            elif isinstance(entry, Departure) and entry.is_forward:
                self._call(entry)
            elif isinstance(entry, Function) and entry.backward_calls and not entry.calls:
                for memory in self.routes.keys() & {each.memory for each in entry.outputs if each}:
                    self.routes[memory] = replace(self.routes[memory], is_behind_a_copy=True)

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
