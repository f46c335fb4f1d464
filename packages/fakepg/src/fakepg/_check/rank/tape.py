"""Writes down some of a rank's steps: every kernel, call, custom function and loss.

Autograd knows one rank, and takes a custom function's backward on trust. The tape has what really
ran, so that `sweep` can work out the true gradient across ranks. It keeps one thing of autograd's:
an input that has no graph is a constant, so a `detach` in a loss means what it says.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fakepg._backend import sites
from fakepg._backend.listeners import Call
from fakepg._check import sketches
from fakepg._check.rank import functions
from fakepg._check.rank.buffers import Buffers
from fakepg._check.rank.draws import Draws, generator_state
from fakepg._check.rank.edits import Edits
from fakepg._check.rank.entries import (
    ACTIVE,
    ATTACHED,
    COMPUTED,
    GRADIENT,
    INPUT,
    MASK,
    MOVES,
    RECEIVED,
    Arrival,
    Departure,
    Entry,
    Function,
    Kernel,
    Loss,
    Mark,
    Memory,
    Operand,
    Role,
    Unseen,
    View,
    WeightsWritten,
    with_operands,
)
from fakepg._check.rank.launches import Launch, factor_of
from fakepg._check.rank.non_finite import Origins
from fakepg._check.trace import Meeting, Stack
from fakepg._compat import internals, training
from fakepg._model import Op
from fakepg._observe import reading
from fakepg._observe.reading import is_describable

MOST_ENTRIES = 500_000
"""At about a kibibyte each."""


class TapeFull(Exception):
    """A stated limit, and no failure."""


class Tape:
    def __init__(
        self, room: int, trained: Callable[[], Iterable[Tensor]], origins: Origins
    ) -> None:
        """Once the values that it has saved take more than `room` bytes, it saves no more."""
        self.entries: list[Entry] = []
        self.continues = False
        self.hooks: dict[tuple[str, str], Stack] = {}
        """By file and name, the functions that have run kernels in backward, as hooks do."""
        self.room, self.draws = room, Draws()
        self.buffers: Buffers | None = None
        """While it is to hear of each kernel's operands."""
        self._memories: dict[int, Memory] = {}
        self._regions: list[dict[Memory, Role]] = []
        self._subclass_depth = 0
        self._pending: dict[int, Departure] = {}
        self.backward_stack: Stack = ()
        self.in_backward_of: list[Function] = []
        """The custom functions whose backward is running, the innermost last."""
        self._keeps_graph = False
        self._scalars: collections.deque[Tensor] = collections.deque(maxlen=1024)
        self._edits, self._origins = Edits(trained, self.view, self._kept), origins

    def view(self, tensor: Tensor) -> View:
        tensor = training.plain(tensor)
        if (memory := self._memories.get(address := training.storage_of(tensor))) is None:
            memory = self._memories[address] = Memory(training.weak_storage(tensor))
        shape, offset = tensor.shape, int(tensor.storage_offset())
        return View(
            memory, tensor.dtype, shape, tensor.stride(), offset, tensor.is_conj(), tensor.is_neg()
        )

    def _add(self, entry: Entry, written: Sequence[View] = ()) -> None:
        for view in written:
            view.memory.saved = {}
            view.memory.writes.append((len(self.entries), view))
        self.entries.append(entry)
        if len(self.entries) > MOST_ENTRIES:
            raise TapeFull(f"more than {MOST_ENTRIES:,} kernels ran before it")

    def copy(self, tensor: Tensor) -> Tensor | None:
        self.room -= training.plain(tensor).nbytes
        return reading.copy_of(tensor) if self.room >= 0 else None

    def role(self, tensor: Tensor, memory: Memory) -> Role:
        """As autograd sees an input of something that it records."""
        if not tensor.requires_grad:
            return Role.VARIABLE if memory.flags & ATTACHED else Role.CONSTANT
        is_cut = tensor.is_leaf and memory.flags & (COMPUTED | RECEIVED) == COMPUTED
        return Role.CUT if is_cut else Role.VARIABLE

    def _note(self, tensor: Tensor) -> View:
        view = self.view(tensor)
        if tensor.requires_grad:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            is_input = not (view.memory.flags & ACTIVE or training.is_parameter(tensor))
            view.memory.flags = ACTIVE | (0 if is_parameter else view.memory.flags)
            view.memory.flags |= INPUT if is_input and tensor.is_leaf else 0
        return view

    @contextlib.contextmanager
    def region(
        self, tensors: Sequence[Tensor], is_subclass: bool = False, computes: bool = True
    ) -> Iterator[bool]:
        """Around a custom function or an operator of a subclass: its kernels are not autograd's.

        Gives whether autograd records the whole.
        """
        strided = [each for each in tensors if is_describable(each)]
        roles: dict[Memory, Role] = {}
        for tensor in strided:
            if roles.get(memory := self._note(tensor).memory) is not Role.VARIABLE:
                roles[memory] = self.role(tensor, memory)
        if is_recorded := self._is_recorded(tensors):
            self._regions.append(roles)
            self.recorded(strided if computes else (), None)
        self._subclass_depth += is_subclass
        try:
            yield is_recorded
        finally:
            self._subclass_depth -= is_subclass
            del self._regions[len(self._regions) - is_recorded :]

    def _is_recorded(self, tensors: Sequence[Tensor]) -> bool:
        if self._subclass_depth or not torch.is_grad_enabled():
            return False
        views = (self.view(each) for each in tensors if is_describable(each))
        return any(t.requires_grad for t in tensors) or any(
            v.memory.flags & ATTACHED for v in views
        )

    def kernel(self, name: str, call: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """Before a kernel. Gives the function to call with its result."""
        tensors = reading.tensors_in((args, kwargs))
        in_backward, is_recorded = internals.graph_task_id() != -1, self._is_recorded(tensors)
        is_followed = is_recorded or bool(self._regions)
        launch = Launch(
            name=name,
            call=call,
            args=args,
            kwargs=kwargs,
            tensors=tensors,
            written=written,
            in_backward=in_backward,
            is_recorded=is_recorded,
            is_followed=is_followed and (self._keeps_graph or not in_backward),
            starts_graph=is_recorded and any(not each.requires_grad for each in written),
        )
        operands = {id(tensor): self._operand(launch, tensor) for tensor in tensors}
        is_random = torch.Tag.nondeterministic_seeded in getattr(call, "tags", ())
        generator = generator_state(tensors[0].device) if is_random and tensors else None
        changed = [each for each in operands.values() if each.is_written and launch.may_edit]
        marks = self._edits.marks(changed)
        return functools.partial(self._finish, launch, operands, generator, marks)

    def _operand(self, launch: Launch, tensor: Tensor) -> Operand:
        view, is_written = self._note(tensor), any(tensor is each for each in launch.written)
        if launch.is_blind or not (view.has_derivative or launch.moves_bytes):
            role = Role.CONSTANT
        elif launch.is_recorded:
            role = self.role(tensor, view.memory)
        elif launch.needs_values and not view.memory.flags & ACTIVE:
            role = Role.CONSTANT
        else:
            role = next(filter(None, (r.get(view.memory) for r in self._regions)), Role.VARIABLE)
        value = self.copy(tensor) if is_written and launch.needs_values else None
        flags = 0 if launch.is_blind else view.memory.flags
        return Operand(view, tensor.device, role, flags, is_written, value)

    def _finish(
        self,
        launch: Launch,
        described: dict[int, Operand],
        generator: Tensor | None,
        marks: dict[int, Mark],
        result: Any,
    ) -> None:
        name, tensors, in_backward = launch.name, launch.tensors, launch.in_backward
        known = {each.view.memory for each in described.values()}
        results = {self.view(t): t for t in reading.tensors_in(result) if is_describable(t)}
        made = [view for view in results if view.memory not in known]
        if not (outputs := [*map(self.view, launch.written), *made]):
            return
        for tensor in tensors:  # After the kernel, which has waited for their bytes.
            if launch.needs_value_of(operand := described[id(tensor)]):
                described[id(tensor)] = operand._replace(value=self._saved(tensor, operand.view))
        operands, site = [*described.values()], sites.current()
        if self.buffers and not (in_backward or launch.is_blind):
            self.buffers.read(operands)
        if launch.may_edit and made:
            marks |= self._edits.marks([e for e in operands if e.view.shape == made[0].shape])
        args, kwargs = with_operands(launch.args, launch.kwargs, Tensor, lambda t: described[id(t)])
        entry = Kernel(
            name=name,
            call=launch.call,
            args=args,
            kwargs=kwargs,
            operands=operands,
            outputs=outputs,
            made=len(made),
            site=site,
            is_followed=launch.is_followed,
            is_autograds=in_backward and not self._note_hook(site.stack),
            factor=factor_of(name, args, kwargs),
            generator=generator if launch.needs_values else None,
            starts_graph=launch.starts_graph,
            gradients=marks,
        )
        if launch.is_followed or in_backward or any(each.flags & GRADIENT for each in operands):
            inputs = [*{id(each): each for each in tensors}.values()]
            given = [*launch.written, *map(results.__getitem__, made)]
            self._origins.kernel(entry, inputs, given, launch.is_recorded)
        is_forward = not in_backward or (torch.is_grad_enabled() and not self._keeps_graph)
        if generator is not None and is_forward:
            states = (generator, generator_state(tensors[0].device))
            place = len(self.entries) if in_backward else None
            self.draws.note((name, outputs[0].shape), site.stack, states, place)
        self._spread(entry, in_backward)
        if launch.is_recorded:
            self.recorded(tensors, result)
            if name == "clone" and (tensors[0].is_conj() or tensors[0].is_neg()):
                made[0].memory.flags |= ATTACHED  # torch makes this copy behind autograd's back.
        self._add(entry, outputs)

    def _note_hook(self, stack: Stack) -> bool:
        """Gives whether a kernel in backward at this line is a hook's, and no formula's."""
        if stack in ((), self.backward_stack) or self.in_backward_of or torch.is_grad_enabled():
            return False
        if sites.owner(stack[0].file) == "user":
            self.hooks.setdefault((stack[0].file, stack[0].function), stack)
        return True

    def recorded(self, inputs: Sequence[Tensor], result: Any) -> None:
        for tensor in inputs:
            self.view(tensor).memory.is_weight |= tensor.requires_grad and training.is_parameter(
                tensor
            )
        self._scalars += (each for each in reading.tensors_in(result) if each.numel() == 1)

    def tensor_behind(self, start: Any) -> Any:
        """Backward may start from a loss's edge in the graph, which does not lead to its value."""
        scalars = reversed(self._scalars) if isinstance(start, GradientEdge) else ()
        return next((each for each in scalars if each.grad_fn is start.node), start)

    def _saved(self, tensor: Tensor, view: View) -> Tensor | None:
        # A batch may be filled again through numpy, which the tape does not see.
        if not (view.memory.flags & ACTIVE or training.is_parameter(tensor)):
            return self.copy(tensor)
        return self._kept(tensor, view)

    def _kept(self, tensor: Tensor, view: View) -> Tensor | None:
        """One copy serves until the memory is written."""
        if view not in view.memory.saved:
            view.memory.saved[view] = self.copy(tensor)
        return view.memory.saved[view]

    def _spread(self, kernel: Kernel, in_backward: bool) -> None:
        flags = functools.reduce(int.__or__, (each.flags for each in kernel.operands), 0)
        if kernel.name not in MOVES and kernel.factor is None:
            flags &= ACTIVE | COMPUTED | GRADIENT
            flags |= COMPUTED if flags & ACTIVE and kernel.is_followed else 0
        flags |= MASK if kernel.name == "bernoulli" else 0
        flags |= GRADIENT if in_backward and not kernel.is_followed else 0
        for view in kernel.outputs:
            view.memory.flags |= flags
            for region in self._regions:
                region.pop(view.memory, None)

    def unseen(self, name: str, tensors: Sequence[Tensor], result: Any) -> None:
        """A kernel has run that the tape cannot describe, such as one of sparse tensors."""
        outputs = [self.view(each) for each in reading.tensors_in(result) if is_describable(each)]
        if self._regions or self._is_recorded(tensors):
            for view in outputs:
                view.memory.flags |= ACTIVE | COMPUTED
            self._add(Unseen(name, sites.current().stack, outputs))

    def detached(self, tensor: Tensor) -> None:
        self.view(tensor).memory.flags &= ~ATTACHED

    def backward(self, losses: Sequence[tuple[Tensor, Tensor]], given: training.Pass) -> None:
        """A backward pass starts, from these losses with these gradients."""
        if internals.graph_task_id() != -1:
            for function in self.in_backward_of[-1:]:
                function.reenters = True
                function.recomputation_error = functions.recomputation_error(
                    function, given.tensors
                )
            return
        self._edits.backward_started()
        self.backward_stack, self._keeps_graph = sites.current().stack, given.create_graph
        self.continues |= len(losses) < len(given.tensors) and not given.create_graph
        for loss, seed in losses:
            self._add(Loss(self.view(loss), reading.copy_of(seed), given.accumulate_grad))

    def is_gradient(self, tensor: Tensor) -> bool:
        return bool(self.view(tensor).memory.flags & (GRADIENT | RECEIVED))

    def started(self, meeting: Meeting, call: Call, op: Op) -> None:
        in_backward = internals.graph_task_id() != -1
        if not all(map(is_describable, (*call.inputs, *call.outputs))):
            return
        inputs, outputs = [*map(self._note, call.inputs)], [*map(self.view, call.outputs)]
        if op.kind == "broadcast" and op.root == op.rank:
            outputs = []
        flags = functools.reduce(int.__or__, (each.memory.flags for each in inputs), 0)
        is_activation = bool(flags & COMPUTED) or op.kind == "recv"
        is_forward = not in_backward and (bool(self._regions) or not flags & GRADIENT)
        digest = None
        if is_activation and is_forward and op.kind not in ("send", "recv") and call.inputs:
            digest = sketches.digest_of(call.inputs[0])
        is_attached = not self._regions and self._is_recorded(call.inputs)
        for view in outputs:
            view.memory.flags |= flags & GRADIENT | ACTIVE | RECEIVED
            view.memory.flags |= COMPUTED * is_activation | ATTACHED * is_attached
        entry = self._pending[call.number] = Departure(
            meeting, op, inputs, outputs, is_activation, digest, is_forward
        )
        for function in self.in_backward_of[-1:]:
            function.backward_calls.append(op)
        self._origins.call(inputs, outputs)
        self._add(entry, outputs)

    def completed(self, number: int) -> None:
        if call := self._pending.pop(number, None):
            self.entries.append(Arrival(call))

    def updated(self, tensors: Sequence[Tensor]) -> None:
        memories = {self.view(each).memory for each in tensors}
        for memory in memories:
            memory.flags, memory.saved = ACTIVE, {}
        self._scalars.clear()
        self._edits.updated()
        self.entries.append(WeightsWritten(memories))
