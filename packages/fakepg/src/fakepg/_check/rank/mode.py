"""The dispatch mode that shows a rank's kernels to the tape, in the steps that are taped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fakepg._check.rank import applications
from fakepg._check.rank.tape import Tape
from fakepg._compat import dispatcher, internals, training
from fakepg._model.op import dtype_name
from fakepg._observe import reading
from fakepg._observe.reading import is_describable

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm")


class Watcher(Protocol):
    dtypes: set[str]

    def around(self, work: Callable[[], Any], watch: Callable[[Callable[..., Any]], Any]) -> Any:
        """Do the job's `work` once, inside `watch`, and keep that one's errors out of the job."""

    def taping(self, tensors: list[Tensor]) -> Tape | None:
        """The tape for a kernel of these tensors, if it is to be on one."""

    def writing(self, written: list[Tensor], run: Callable[[], Any]) -> Any:
        """Run a kernel that writes these."""

    def guarded(self, work: Callable[[], Any]) -> Any:
        """Do something to the tape. If that fails, the tape ends and the script goes on."""


class _Kind(NamedTuple):
    name: str
    writes: tuple[tuple[int, str], ...]
    """The place and the name of each argument that it writes."""
    is_inert: bool
    """Whether it moves no values, or is a call, which the backend reports."""
    is_compound: bool
    """Whether it is to be seen as the operators that its own code calls."""


@functools.cache
def _kind_of(operator: Any) -> _Kind:
    schema = dispatcher.schema(operator)
    space, _, name = schema.name.partition("::")
    is_written = [bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments]
    writes = tuple((at, each.name) for at, each in enumerate(schema.arguments) if is_written[at])
    is_inert = space in ("c10d", "profiler", "prim") or name in ("record_stream", "wait_tensor")
    may_copy = operator.is_view and dispatcher.is_composite(operator)  # As `reshape` may.
    is_view = (operator.is_view and not may_copy) or torch.Tag.inplace_view in operator.tags
    is_inert, is_compound = is_inert or is_view, space != "aten" or may_copy
    return _Kind(name.removesuffix("_"), writes, is_inert, is_compound)


class Mode(dispatcher.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_on = True
        self._watcher = watcher
        self._is_subclass_next = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_subclass_next:
            self._is_subclass_next = False
            return NotImplemented
        work = functools.partial(func, *args, **(kwargs := kwargs or {}))
        with dispatcher.no_function_modes():
            if not self.is_on or dispatcher.is_faking():
                return work()
            return self._watcher.around(work, functools.partial(self._watch, func, args, kwargs))

    def _watch(self, func: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        tensors = reading.tensors_in((args, kwargs))
        if dispatcher.is_higher_order(func):
            is_forward = internals.graph_task_id() == -1 and self._watcher.taping(tensors)
            if is_forward and (dense := training.dense_form(func)):
                with dispatcher.entered(self):
                    return run(lambda: dense(*args, **kwargs))
            return self._unseen(func.name(), tensors, run())
        kind = _kind_of(func)
        if kind.name in _PRODUCTS:
            self._watcher.dtypes.add(dtype_name(tensors[-1].dtype))
        places = (args[at] if at < len(args) else kwargs.get(name) for at, name in kind.writes)
        written = [] if kind.is_inert else reading.tensors_in([*places])
        taped = functools.partial(self._taped, func, kind, args, kwargs, tensors, written, run)
        return self._watcher.writing(written, taped) if written else taped()

    def _unseen(self, name: str, tensors: list[Tensor], result: Any) -> Any:
        if tape := self._watcher.taping(tensors):
            self._watcher.guarded(lambda: tape.unseen(name, tensors, result))
        return result

    def _taped(
        self,
        func: Any,
        kind: _Kind,
        args: Any,
        kwargs: Any,
        tensors: Any,
        written: list[Tensor],
        run: Callable[..., Any],
    ) -> Any:
        if not (tape := self._watcher.taping(tensors)):
            return run()
        applications.operator_started(tape)
        if any(dispatcher.has_own_dispatch(type(each)) for each in tensors):
            # To detach a parameter, as `state_dict` does, is not to compute with it.
            region = tape.region(tensors, is_subclass=True, computes=kind.name != "detach")
            with region, dispatcher.entered(self):
                self._is_subclass_next = True
                return run()
        if not all(map(is_describable, tensors)):
            return self._unseen(kind.name, tensors, run())
        if kind.is_inert:
            if kind.name == "detach" and torch.is_grad_enabled():
                tape.detached(args[0])
            return run()
        if kind.is_compound and tensors:
            on_gpu = max(tensors, key=lambda each: each.is_cuda)
            with tape.region(tensors, is_subclass=True), dispatcher.entered(self):
                return run(lambda: training.run_kernel_of(func, on_gpu, args, kwargs))
        parts = _parts(func, kind, args, kwargs, written)
        ends = self._watcher.guarded(lambda: [tape.kernel(*each) for each in parts])
        result = run()
        self._watcher.guarded(lambda: [finish(result) for finish in ends])
        return result


def _parts(func: Any, kind: _Kind, args: Any, kwargs: Any, written: list[Tensor]) -> list[Any]:
    """A foreach operator that works in place is one kernel for each of its tensors."""
    name = kind.name.removeprefix("_foreach_")
    if name == kind.name or not written or not hasattr(torch.ops.aten, f"{name}_"):
        return [(kind.name, func, args, kwargs, written)]
    each = getattr(torch.ops.aten, f"{name}_")
    rows = (
        [a[at] if isinstance(a, list | tuple) else a for a in args] for at in range(len(written))
    )
    return [(name, each, row, kwargs, row[:1]) for row in rows]
