"""Stands between the traced code and the modules that are not cut, and gives each call one node."""

import collections
import contextlib
import enum
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from pipecomm import _torch, _zeros
from pipecomm._calls import Call, SplitError, Tap, Template, first_line, taken_apart, tapped
from pipecomm._losses import added_losses

_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, bytes, enum.Enum)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_HOOKS = (torch.Tensor.register_hook, torch.Tensor.retain_grad)

Place = tuple[str, int]  # A module, and which call of it.


class TraceAgain(Exception):
    """This pass has added to the `Needs`."""


@dataclass
class Needs:
    """What the earlier passes of a trace have found."""

    on_zeros: set[type] = field(default_factory=set)  # The kinds of module that need values.
    without_noise: set[type] = field(default_factory=set)  # Those of them that raise on noise.
    taps: set[tuple[Place, Tap]] = field(default_factory=set)

    def runs_on_zeros(self, module: nn.Module) -> bool:
        return _own_class(module) in self.on_zeros


def _own_class(module: nn.Module) -> type:
    """The one that it had before `keep_whole`."""
    return type(module).__mro__[1]


@dataclass
class Recording:
    needs: Needs
    is_noisy: bool  # Whether noise stands in for the zeros.
    calls: list[Call] = field(default_factory=list)
    outputs: list[list[torch.Tensor]] = field(default_factory=list)
    result: Template | None = None
    is_between_modules: bool = False
    seen: set[Any] = field(default_factory=set)  # Autograd nodes.
    anchor: Any = None
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    # By id, the tensors that modules have made out of the trace's sight, and what stands for them.
    inner: dict[int, tuple[torch.Tensor, Place, Tap]] = field(default_factory=dict)
    traced: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    has_new_taps: bool = False
    # The numbers of the autograd nodes that each module has made, and one that the trace has met.
    nodes: list[tuple[range, str]] = field(default_factory=list)
    leaked_by: str | None = None
    # The module in whose run on zeros each storage was made.
    made_up: weakref.WeakKeyDictionary[Any, str] = field(default_factory=weakref.WeakKeyDictionary)
    is_on_zeros: bool = False
    # The attributes that such a run has given a Python value, each with its module's id.
    made_up_attributes: set[tuple[int, str]] = field(default_factory=set)

    def in_trace(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or what stands for it in the graph if it has leaked out of a module."""
        if id(tensor) in self.traced:
            return self.traced[id(tensor)][1]
        if id(tensor) not in self.inner:
            storage = _torch.storage_of(tensor) if self.made_up else None
            if storage is not None and storage in self.made_up:
                raise put_aside(self.made_up[storage])
            number = _torch.node_number(tensor)
            made_by = (name for numbers, name in self.nodes if number in numbers)
            self.leaked_by = next(made_by, self.leaked_by)
            return tensor
        self.needs.taps.add(self.inner[id(tensor)][1:])
        self.has_new_taps = True  # The rest of this pass only looks for more of them.
        self.traced[id(tensor)] = tensor, self.node([tensor], [], [])[0]
        return self.traced[id(tensor)][1]

    def with_traced(self, value: Any) -> Any:
        """It is the same object unless it has a tensor that has leaked."""
        tensors = (t for t in _torch.pytree.tree_leaves(value) if isinstance(t, torch.Tensor))
        if all(self.in_trace(each) is each for each in tensors):
            return value
        return _torch.pytree.tree_map_only(torch.Tensor, self.in_trace, value)

    def node(
        self, like: list[torch.Tensor], tensors: list[torch.Tensor], sizes: list[torch.SymInt]
    ) -> list[torch.Tensor]:
        self.outputs.append(like)
        was_between, self.is_between_modules = self.is_between_modules, False
        outputs: list[torch.Tensor] = CALL(len(self.outputs) - 1, tensors, sizes, self.anchor)
        self.is_between_modules = was_between
        self.seen.update(each.grad_fn for each in outputs)
        return outputs


active = threading.local()


@torch.library.custom_op("pipecomm::call_module", mutates_args=())
def _call_module(
    index: int, tensors: list[torch.Tensor], sizes: list[int], anchor: torch.Tensor
) -> list[torch.Tensor]:
    """`anchor` requires grad, and stands for the module's weights."""
    raise RuntimeError("only a stage from pipecomm.split can run this operator")


@_call_module.register_fake
def _(index: int, *_: Any) -> list[torch.Tensor]:
    outputs = active.recording.outputs[index]
    return [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in outputs]


CALL = torch.ops.pipecomm.call_module.default
fx.node.has_side_effect(CALL)


def require_constants(template: Template, what: str) -> None:
    for leaf in template.leaves:
        if not isinstance(leaf, _CONSTANTS):
            raise SplitError(
                f"{what} a {type(leaf).__name__}, and split can follow only tensors, numbers, "
                "strings, None and containers of those. To turn off the cache of a Hugging Face "
                'model, pass kwargs={"use_cache": False}'
            )


def require_plain_backward(recording: Recording, tensors: Sequence[torch.Tensor]) -> None:
    """A trace has a custom function's forward, and would silently lose its backward."""
    nodes = [tensor.grad_fn for tensor in tensors]
    while nodes:
        if (node := nodes.pop()) is not None and node not in recording.seen:
            recording.seen.add(node)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                raise SplitError(
                    f"a module that is cut applies {type(node).__name__.removesuffix('Backward')}, "
                    "a custom autograd function, whose backward a trace loses. Apply it inside a "
                    "module that is not cut"
                )
            nodes += [child for child, _ in node.next_functions]


class BetweenModules(TorchFunctionMode):
    """Sees each operation of the traced code."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        # By id: draws from [0, 1), and their comparisons that are false whatever is drawn.
        self._draws: dict[int, torch.Tensor] = {}
        self._false: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._recording.is_between_modules:
            return func(*args, **(kwargs or {}))
        if func in _HOOKS:
            raise SplitError(
                f"a module that is cut calls {func.__name__} on a tensor, which a trace loses. "
                "Call it inside a module that is not cut"
            )
        # LayerDrop that is turned off still branches on `torch.rand([]) < 0`.
        if func is torch.Tensor.__bool__ and id(args[0]) in self._false:
            return False
        args, kwargs = self._recording.with_traced((args, kwargs or {}))
        result = _torch.call_traced(func, args, kwargs)
        if func is torch.rand:
            self._draws[id(result)] = result
        elif func is torch.Tensor.lt and id(args[0]) in self._draws and _is_zero(args[1]):
            self._false[id(result)] = result
        return result


def _is_zero(value: object) -> bool:
    return isinstance(value, (int, float)) and value == 0


def random_state() -> tuple[Any, Any]:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and numpy.random.get_state()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random_state()
    try:
        yield
    finally:
        random.setstate(python)
        if numpy is not None:
            sys.modules["numpy"].random.set_state(numpy)


def _run(
    recording: Recording, module: nn.Module, name: str, call: Callable[..., Any], given: Any
) -> tuple[Any, dict[Tap, torch.Tensor]]:
    """Run a module for the shapes of its results. Also gives all that could leak out of it."""
    first = _torch.next_node_number()
    recording.is_on_zeros = is_on_zeros = recording.needs.runs_on_zeros(module)
    recording.is_between_modules = False

    def mark(tensor: torch.Tensor) -> None:
        if (storage := _torch.storage_of(tensor)) is not None:
            recording.made_up[storage] = name

    is_noisy = recording.is_noisy and _own_class(module) not in recording.needs.without_noise
    arguments: Any = contextlib.nullcontext(given)
    if is_on_zeros:
        arguments = _zeros.in_place_of(module, given, mark, is_noisy)
    try:
        with (
            _torch.untraced(),
            random_state_kept(),
            arguments as (args, kwargs),
            added_losses(),
            tapped(module, dict(module.named_modules())) as inner,
        ):
            returned = call(*args, **kwargs)
            if not is_on_zeros and _torch.has_read_values():
                raise TraceAgain
    except Exception as error:
        if not is_on_zeros:
            recording.needs.on_zeros.add(_own_class(module))
            raise TraceAgain from None
        if is_noisy:
            recording.needs.without_noise.add(_own_class(module))
            raise TraceAgain from None
        raise SplitError(
            f"{name} runs neither on tensors without data nor on zeros, and split needs the shapes "
            f"of its results: {first_line(error)}. Check the example, or write the stages by hand"
        ) from error
    recording.is_between_modules, recording.is_on_zeros = True, False
    recording.nodes.append((range(first, _torch.next_node_number()), name))
    if is_on_zeros:
        (ours, zeros, _), (theirs, tensors, _) = taken_apart((args, kwargs)), taken_apart(given)
        if ours.spec != theirs.spec:
            raise _changes_its_arguments(name)
        for zero, tensor in zip(zeros, tensors, strict=True):  # A hook may have kept an argument.
            recording.traced[id(zero)] = zero, tensor
    return returned, inner


def put_aside(name: str) -> SplitError:
    return SplitError(
        f"{name} puts a tensor aside, as in a list, and the code between the modules uses it. Have "
        "the module return that tensor or keep it in an attribute. If it is a loss, give it to "
        "pipecomm.add_loss"
    )


def _changes_its_arguments(name: str) -> SplitError:
    return SplitError(f"{name} changes a list or a dict that it is given. Return it instead")


def _record(module: nn.Module, name: str, call: Callable[..., Any], given: Any) -> Any:
    recording: Recording = active.recording
    arguments, tensors, sizes = taken_apart(given := recording.with_traced(given))
    require_constants(arguments, f"{name} is given")
    require_plain_backward(recording, tensors)
    returned, inner = _run(recording, module, name, call, given)
    after, tensors_after, _ = taken_apart(given)
    if after != arguments or list(map(id, tensors_after)) != list(map(id, tensors)):
        raise _changes_its_arguments(name)
    result, own, _ = taken_apart(_torch.pytree.tree_map_only(torch.SymInt, int, returned))
    require_constants(result, f"{name} returns")

    place = (name, recording.counts[name])
    recording.counts[name] += 1
    taps = tuple(tap for tap in inner if (place, tap) in recording.needs.taps)
    like, shapes = (made := [*own, *(inner[tap] for tap in taps)]), None
    if recording.needs.runs_on_zeros(module):
        with _torch.untraced():
            like, shapes = _zeros.shaped(made, tensors, sizes)
    recording.calls.append(Call(name, arguments, result, taps, shapes))
    outputs = recording.node(like, tensors, sizes)
    for tap, tensor in inner.items():
        if not any(tensor is each for each in tensors):
            recording.inner.setdefault(id(tensor), (tensor, place, tap))
    pairs = zip(made, outputs, strict=True)
    recording.traced.update(
        (id(old), (old, new)) for old, new in pairs if id(old) in recording.inner
    )
    return result.filled(outputs)


def keep_whole(module: nn.Module, name: str) -> None:
    kind = type(module)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not active.recording.is_between_modules:
            return kind.__call__(self, *args, **kwargs)
        return _record(self, name, kind.__call__.__get__(self), (args, kwargs))

    def assign(self: nn.Module, attribute: str, value: Any) -> None:
        recording = getattr(active, "recording", None)
        if recording and recording.is_on_zeros:
            leaves = _torch.pytree.tree_leaves(value)
            if not (leaves and all(isinstance(each, torch.Tensor) for each in leaves)):
                recording.made_up_attributes.add((id(self), attribute))
        kind.__setattr__(self, attribute, value)

    def read(self: nn.Module, attribute: str) -> Any:
        recording = getattr(active, "recording", None)
        if (
            recording
            and recording.is_between_modules
            and (id(self), attribute) in recording.made_up_attributes
        ):
            raise SplitError(
                f"{name} keeps a Python value in {attribute}, which may depend on its data, and "
                "the code between the modules reads it. Keep a tensor there, or return one"
            )
        return kind.__getattribute__(self, attribute)

    methods = {"__call__": call, "__setattr__": assign, "__getattribute__": read}
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    module.__class__ = type(kind)(kind.__name__, (kind,), methods | names)  # type: ignore[misc]
