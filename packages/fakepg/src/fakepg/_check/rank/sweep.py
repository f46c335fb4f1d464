"""Goes backward over a tape, and gives the true gradient of the sum of all ranks' losses.

Each rank's memory is a variable of its own, so every call has one exact adjoint: that of an
all-reduce is an all-reduce, that of a send a receive. The ranks sweep together. A rank sends a
call's adjoints where the call completed, and needs its peers' where the call started. A call
completes only after its sources have started it, so no two sweeps wait for each other.
"""

import collections
import contextlib
import functools
import operator
from collections.abc import Collection, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fakepg._check import sketches
from fakepg._check.rank import functions, token_weights
from fakepg._check.rank.adjoints import Adjoints, Unfollowable, pull_back
from fakepg._check.rank.entries import (
    ACTIVE,
    COMPUTED,
    MOVES,
    Arrival,
    Departure,
    Entries,
    Function,
    Kernel,
    Loss,
    Memory,
    Operand,
    Role,
    Unseen,
    View,
    WeightsWritten,
    Window,
)
from fakepg._check.rank.functions import Deviation
from fakepg._check.trace import DEVIATES, Array, Boundary, Key, Meeting, Swept, TokenWeight, at_line
from fakepg._model import Op
from fakepg._observe import reading

_SLOTTED_OUTPUTS = ("all_gather", "gather", "all_to_all")
_SLOTTED_INPUTS = ("reduce_scatter", "scatter", "all_to_all")


class Message(NamedTuple):
    meeting: Meeting
    sender: int
    receiver: int
    adjoints: list[Array | None]
    passed: int


def sources_of(op: Op) -> Sequence[int]:
    """The ranks whose inputs a rank's result depends on."""
    if op.kind == "recv":
        return () if op.peer is None else (op.peer,)
    if op.kind == "send" or (op.kind == "broadcast" and op.root == op.rank):
        return ()
    if op.kind in ("reduce", "gather"):
        return op.group.ranks if op.root == op.rank else ()
    return op.group.ranks if op.root is None else (op.root,)


def promises(window: Window) -> list[tuple[Meeting, int]]:
    """The messages that a sweep will send, and to which ranks."""
    calls = (each.call for each in window.tape.entries[: window.end] if isinstance(each, Arrival))
    return [(c.meeting, rank) for c in calls if _carries(c) for rank in sources_of(c.op)]


def _carries(call: Departure) -> bool:
    return any(view.has_derivative or view.is_bytes for view in call.outputs)


class Sweep:
    def __init__(
        self, tape: Entries, rank: int, world_size: int, close: float, trusts: Collection[str] = ()
    ) -> None:
        """Gradients are equal if they differ by less than the share `close`.

        A function's own backward is used if it is among `trusts`, and differs from its derivative.
        """
        self._trusts = trusts
        self.outbox: list[Message] = []
        self.inbox: dict[Meeting, list[Message]] = {}
        self._tape, self._rank, self._world_size = tape, rank, world_size
        self._adjoints = Adjoints()
        self._passed: dict[Memory, int] = {}
        self._boundaries: dict[int, Boundary] = {}
        self._copied: set[Memory] = set()
        self._doubts: dict[str, None] = {}
        self._close, self._trusted = close, dict[str, None]()
        self._deviations: dict[str, Deviation | None] = {}
        self._mistakes: dict[str, tuple[Boundary, float]] = {}
        self._weights: list[TokenWeight] = []
        self._averages = collections.Counter[Hashable]()  # In this microbatch, by line.

    def run(
        self,
        window: Window,
        losses: Collection[Loss],
        scale: float,
        expected: Mapping[Meeting, int],
    ) -> Generator[None, None, Swept]:
        """Yields while a call lacks some of the `expected` number of messages."""
        entries, directions, passed = self._tape.entries[: window.end], {}, {}
        waiting: dict[Memory, dict[View, list[tuple[Key, slice]]]] = {}
        for key, (view, elements) in window.pieces.items():
            waiting.setdefault(view.memory, {}).setdefault(view, []).append((key, elements))
        updates = (each for each in entries[: window.start] if isinstance(each, WeightsWritten))
        updated = {memory for each in updates for memory in each.memories}

        def collect(memories: Collection[Memory]) -> None:
            """The pieces in these were last written here, so this is what the optimizer moves."""
            for memory in [each for each in memories if each in self._adjoints]:
                for view, pieces in waiting.pop(memory, {}).items():
                    if (adjoint := self._adjoints.take(view)) is not None:
                        row = reading.numbers(adjoint)
                        directions.update({k: sketches.direction(row[at]) for k, at in pieces})
                        passed.update({key: self._passed.get(memory, 0) for key, _ in pieces})

        left_out = range(0)
        for place, entry in reversed([*enumerate(entries)]):
            if place in left_out:
                continue
            if isinstance(entry, Departure):
                while len(self.inbox.get(entry.meeting, ())) < expected.get(entry.meeting, 0):
                    yield
            with self._doubting(entry):
                if isinstance(entry, Kernel | Arrival):
                    written = entry.outputs if isinstance(entry, Kernel) else entry.call.outputs
                    collect({view.memory for view in written} - updated)
                if isinstance(entry, Kernel):
                    self._kernel(entry)
                elif isinstance(entry, Unseen):
                    self._unseen(entry)
                elif isinstance(entry, Arrival) and _carries(entry.call):
                    self._send(entry.call)
                elif isinstance(entry, Departure):
                    self._receive(entry)
                elif isinstance(entry, Function):
                    left_out = entry.kernels if self._function(entry) else left_out
                elif isinstance(entry, Loss) and entry in losses:
                    self._averages.clear()
                    # The ranks' terms add up, and must not overflow where the script's did not.
                    self._adjoints.add(entry.view, entry.seed.double() * scale / self._world_size)
                elif isinstance(entry, WeightsWritten):
                    collect(entry.memories)
                    for memory in entry.memories:
                        self._adjoints.drop(memory)
        collect([*waiting])
        return Swept(
            directions=directions,
            passed=passed,
            boundaries=self._boundaries,
            doubts=(*self._doubts,),
            trusted=(*self._trusted,),
            deviates={n: bool(e and not e.is_by_ranks) for n, e in self._deviations.items()},
            mistakes=self._mistakes,
            weights=(*self._weights,),
        )

    @contextlib.contextmanager
    def _doubting(self, entry: object) -> Iterator[None]:
        try:
            yield
        except Unfollowable as error:
            self._doubts[f"the true gradient cannot be followed through {error}"] = None
        except (RuntimeError, ValueError, TypeError) as error:
            if not isinstance(entry, Kernel):
                raise
            what = f"{entry.name}{at_line(entry.site.stack)} ({str(error).splitlines()[0][:80]})"
            self._doubts[f"the true gradient cannot be followed through {what}"] = None

    def _is_variable(self, operand: Operand) -> bool:
        return operand.role is Role.VARIABLE or (operand.role is Role.CUT and self._tape.continues)

    def _kernel(self, kernel: Kernel) -> None:
        if not any(view.memory in self._adjoints for view in kernel.outputs):
            return
        is_exact = kernel.is_followed or kernel.name in MOVES or kernel.factor is not None
        if not is_exact and any(
            each.is_written and each.flags & ACTIVE for each in kernel.operands[:1]
        ):
            return  # As for autograd, a change in place under `no_grad` lets the gradient through.
        is_one_new_tensor = kernel.made == len(kernel.outputs) == 1
        take = self._adjoints.take_last if is_one_new_tensor else self._adjoints.take
        adjoints, passed = [*map(take, kernel.outputs)], 0
        for index, view in enumerate(kernel.outputs):
            passed |= self._passed.get(view.memory, 0)
            if kernel.starts_graph or index >= len(kernel.outputs) - kernel.made:
                self._adjoints.drop(view.memory)
        if all(each is None for each in adjoints):
            return
        if weighed := token_weights.of(kernel, adjoints[0]):
            self._averages[line := (kernel.name, kernel.site.stack)] += 1
            self._weights.append(TokenWeight((line, self._averages[line]), line[1], *weighed))
        where = at_line(kernel.site.stack)
        if "empty" in kernel.name and kernel.is_followed:
            raise Unfollowable(f"a kernel that is not one of torch's operators{where}")
        if not (variables := [*filter(self._is_variable, kernel.operands)]):
            return
        if not is_exact:
            if any(each.flags & COMPUTED for each in variables):
                raise Unfollowable(f"{kernel.name}{where}, which autograd does not see")
            return
        # A copy of a model, such as a teacher, has parameters of its own.
        is_copying = not kernel.is_followed and any(
            view.memory.is_weight or view.memory in self._copied for view in kernel.outputs
        )
        for operand, adjoint in pull_back(kernel, adjoints, self._is_variable):
            memory = operand.view.memory
            if not (is_copying and memory.is_weight and not operand.is_written):
                self._add(operand.view, adjoint, passed)
                self._copied |= {memory} if is_copying else set()

    def _add(self, view: View, adjoint: Tensor, passed: int) -> None:
        self._adjoints.add(view, adjoint)
        self._passed[view.memory] = self._passed.get(view.memory, 0) | passed

    def _bit(self, boundary: Boundary) -> int:
        number = len(self._boundaries) * self._world_size + self._rank
        self._boundaries[number] = boundary
        return 1 << number

    def _function(self, function: Function) -> bool:
        """Gives whether its own backward has been used, so that its kernels are to be left out."""
        reached = {v.memory for v in function.outputs if v and v.memory in self._adjoints}
        name, deviation = functions.name_of(function), self._deviation(function)
        if not reached or (function.is_torchs and not function.backward_calls):
            return False
        ratio = functions.ratio(function, self._adjoints, self._close)
        is_recomputed_otherwise = function.recomputation_error > self._close
        is_doubtful = function.reenters and not is_recomputed_otherwise
        boundary = replace(
            functions.boundary(function),
            is_doubtful=is_doubtful or bool(deviation),
            is_reached_right=ratio is not None,
            is_recomputed_otherwise=is_recomputed_otherwise,
        )
        bit = self._bit(boundary)
        for memory in reached:
            self._passed[memory] = self._passed.get(memory, 0) | bit
        if deviation and ratio and name in self._trusts:
            self._trusted[name] = None
            if deviation.mistake:
                self._mistakes[name] = (boundary, deviation.mistake)
            self._use_own_backward(function, ratio, reached)
            return True
        if is_doubtful:
            self._doubts[f"the backward of {name} may not be the derivative of its forward"] = None
        elif deviation:
            self._doubts[f"the backward of {name} {DEVIATES}"] = None
        return False

    def _use_own_backward(self, function: Function, ratio: float, reached: set[Memory]) -> None:
        """A backward is linear, so it need not run again."""
        passed = functools.reduce(operator.or_, (self._passed[each] for each in reached))
        for view in (each for each in function.outputs if each and each.has_derivative):
            self._adjoints.take(view)
        for view, gradient in functions.returned(function, self._is_variable):
            self._add(view, gradient * ratio, passed)

    def _deviation(self, function: Function) -> Deviation | None:
        """Of one that makes no call. Its first use on a line that has a gradient decides."""
        if not function.returned:
            return None
        name, given = functions.name_of(function), function.given
        if name not in self._deviations and any(e is not None and e.any() for e in given):
            alone = Sweep(self._tape, self._rank, self._world_size, self._close)
            self._deviations[name] = alone._derive(function)
        return self._deviations.get(name)

    def _derive(self, function: Function) -> Deviation | None:
        for view, given in zip(function.outputs, function.given, strict=False):
            if view and view.has_derivative and given is not None:
                self._adjoints.add(view, given)
        entries = self._tape.entries[function.kernels.start : function.kernels.stop]
        for entry in reversed(entries):
            with self._doubting(entry):
                if isinstance(entry, Kernel):
                    self._kernel(entry)
                elif isinstance(entry, Unseen):
                    self._unseen(entry)
        if self._doubts:
            return Deviation()
        totals: dict[View, Array] = {}  # A tensor may be given twice.
        for view, gradient in functions.returned(function, self._is_variable):
            totals[view] = totals.get(view, 0) + reading.numbers(gradient)
        pairs = []
        for view, total in totals.items():
            true = self._adjoints.take(view)
            pairs.append((total, 0 * total if true is None else reading.numbers(true)))
        return functions.deviation(function, entries, pairs, self._world_size, self._close)

    def _unseen(self, entry: Unseen) -> None:
        if any(view.memory in self._adjoints for view in entry.outputs):
            raise Unfollowable(f"{entry.name}{at_line(entry.stack)}")

    def _send(self, call: Departure) -> None:
        op, rows = call.op, list[Tensor | None]([None] * len(call.outputs))
        function, ratio = call.function, None
        with self._doubting(call):
            # A function may have returned the call's outputs before the call completed.
            if function and function.given and not function.is_torchs:
                ratio = functions.ratio(function, self._adjoints, self._close)
            rows = [*map(self._adjoints.take, call.outputs)]
        passed = 0
        for view in call.outputs:
            passed |= self._passed.get(view.memory, 0)
        if any(row is not None for row in rows):
            if op.kind == "recv" and op.peer is None:
                self._doubts["the true gradient cannot follow a receive from any source"] = None
            if function and not function.reenters:
                boundary = functions.boundary(function)
                passed |= self._bit(replace(boundary, is_reached_right=ratio is not None))
            elif call.is_activation:
                passed |= self._bit(Boundary(f'{op.kind} on "{op.group}"', op.stack, True))
        for source in sources_of(op):
            parts = rows
            if op.kind in _SLOTTED_OUTPUTS:
                slots = _slots(op, call.outputs, op.output_splits, op.group.ranks.index(source))
                parts = [None if (r := rows[at]) is None else r.flatten()[cut] for at, cut in slots]
            arrays = [None if each is None else reading.numbers(each) for each in parts]
            self.outbox.append(Message(call.meeting, self._rank, source, arrays, passed))

    def _receive(self, call: Departure) -> None:
        op, totals, passed, largest = call.op, dict[int, Tensor](), 0, 0.0
        for message in self.inbox.pop(call.meeting, ()):
            slots = [(at, slice(None)) for at in range(len(call.inputs))]
            if op.kind in _SLOTTED_INPUTS:
                slots = _slots(
                    op, call.inputs, op.input_splits, op.group.ranks.index(message.sender)
                )
            for (at, cut), array in zip(slots, message.adjoints, strict=False):
                if array is not None and (
                    call.inputs[at].has_derivative or call.inputs[at].is_bytes
                ):
                    row = torch.zeros(
                        call.inputs[at].shape.numel(), dtype=torch.float64, device="cpu"
                    )
                    part = totals.setdefault(at, row)[cut]
                    part += torch.from_numpy(array[: len(part)])
                    passed, largest = passed | message.passed, max(largest, sketches.length(array))
        for at, total in totals.items():
            if op.reduce_op in (None, "SUM", "AVG"):
                self._add(
                    call.inputs[at], total / (op.group.size if op.reduce_op == "AVG" else 1), passed
                )
            elif total.norm() > 0.05 * largest:  # That of the maximum in a softmax cancels.
                raise Unfollowable(f"a reduction by {op.reduce_op}{at_line(op.stack)}")


def _slots(
    op: Op, views: Sequence[View], splits: Sequence[int], member: int
) -> list[tuple[int, slice]]:
    """The tensors that have a member's slot, and its elements in each."""
    if len(views) > len(op.dtypes):
        return [(member, slice(None))]
    found = []
    for at, view in enumerate(views):
        rows = splits or [1] * op.group.size
        unit = view.shape.numel() // (sum(rows) or 1)
        found.append((at, slice(sum(rows[:member]) * unit, sum(rows[: member + 1]) * unit)))
    return found
