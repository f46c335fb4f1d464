"""The dispatch mode that accounts for each operator in place of running it.

Small tensors keep real memory, and an operator whose tensors are all real is really run. That keeps
meshes, counters and indices true. Where a small result comes from a tensor without memory, it is
filled with a stand-in, so that the script can go on to compare and print it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fakepg._backend.groups import native_core
from fakepg._compat import dispatcher as private
from fakepg._compat import internals
from fakepg._compat.dispatcher import Operator
from fakepg._device import switch
from fakepg._device.kernels import REPLACEMENTS
from fakepg._model import PlanError
from fakepg._plan import kernels
from fakepg._plan.device import PlannedGpu
from fakepg._plan.memory import ACTIVATIONS, Tag
from fakepg._plan.storage import Block, Void, attach, block_of

# The most bytes that stay real, by (is on the GPU, is floating point).
_MOST_REAL = {
    (True, True): 2**12,
    (True, False): 2**20,
    (False, True): 2**20,
    (False, False): 2**26,
}
_HOST = torch.device("cpu")
_RESHAPES = {
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "set_",
    "record_stream",
    "is_pinned",
}
_MADE_OF_OTHERS = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")
_TRUE_BY_DEFAULT = ("all", "equal", "allclose")


class _Output(NamedTuple):
    size: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Outcome(NamedTuple):
    """What an operator does with arguments of some shapes."""

    result: Any  # With an `_Output` for each new tensor, and a `_Given` for each argument.
    outputs: tuple[_Output, ...]
    written: tuple[int, ...]  # Indices among the tensor arguments.
    grown: tuple[tuple[int, _Output], ...]  # Those that it resizes.
    seconds: float
    flops: float


class _Given(NamedTuple):
    at: int


class Accounting(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, gpu: PlannedGpu, has_host: bool, note: Callable[[str], None]) -> None:
        """Without `has_host`, the host's tensors count as the GPU's until there is one on it."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.gpu, self.has_host, self._note = gpu, has_host, note
        self.has_used_gpu = False
        self._host_blocks = weakref.WeakSet[Block]()  # Those that count as the GPU's.
        self.module = self.label = ""
        self.is_on = True
        self._void = Void()
        self._outcomes: dict[object, _Outcome] = {}
        self._forward: list[Tag] = []  # Allocated since the last backward pass.
        self.last_pass = -1  # The number of the latest backward pass.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or private.is_faking():
            return func(*args, **kwargs)
        if private.is_higher_order(func):
            return self._higher_order(func, args, kwargs)
        if types and any(map(private.has_own_dispatch, types)):
            if args and type(args[0]) is list and private.is_foreach_of_dtensors(func, args[0]):
                with private.entered(self):
                    if (
                        result := private.foreach_locally(func, args, kwargs)
                    ) is not NotImplemented:
                        return result
            return NotImplemented  # A DTensor comes back here with its local tensors.
        way = _way_of(func)
        if way == "view":
            return func(*args, **kwargs)
        if way == "parts" or (way == "parts on the host" and not args[0].is_cuda):
            with private.entered(self):
                return private.run_kernel(func, args, kwargs)
        with private.no_function_modes():
            if way == "fresh":
                if args[0].is_cuda:
                    self.tracked(args[0])
                return func(*args, **kwargs)
            if way == "collective":  # The backend tells `Collectives` of it.
                return func(*args, **kwargs)
            tensors: list[torch.Tensor] = []
            key = (func, _key(args, tensors), _key(tuple(kwargs.items()), tensors))
            device = kwargs.get("device") or _device_of(tensors)
            if device.type == "meta":
                return func(*args, **kwargs)
            return self._operator(func, args, kwargs, tensors, key, device)

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.name() != "run_dtensor_rng_op":  # That one only moves the generator's offset.
            raise PlanError(f"the higher-order operator {func.name()} cannot be planned")
        with private.entered(self):
            return args[2](*args[3:], **kwargs)

    def _is_counted(self, device: torch.device) -> bool:
        if device.type == "cuda" and not self.has_used_gpu:
            self.has_used_gpu = self.has_host = True
            for block in list(self._host_blocks):
                block.leave_gpu()
            self.gpu.accounts.start_over()
        return device.type == "cuda" or not self.has_host

    def _is_small(self, output: _Output, device: torch.device) -> bool:
        is_fractional = output.dtype.is_floating_point or output.dtype.is_complex
        on_gpu = device.type == "cuda" or not (self.has_host or switch.is_on())
        return output.size <= _MOST_REAL[on_gpu, is_fractional]

    def wait_for(self, blocks: list[Block | None]) -> None:
        """Make the current stream wait for the collectives that write these."""
        gpu = self.gpu
        for block in blocks:
            if block is not None and block.ready is not None:
                gpu.join(gpu.stream, block.ready)
                if block.on_ready is not None:
                    fetch, block.on_ready = block.on_ready, None
                    block.is_made_up = not fetch()
                if gpu.stream is gpu.main:
                    block.ready = None

    def tracked(self, tensor: torch.Tensor) -> Block:
        if (block := block_of(tensor)) is None:
            block = self._block(tensor.untyped_storage().nbytes(), True, False, tensor.device)
            attach(tensor, block)
        return block

    def _operator(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: list[torch.Tensor],
        key: Any,
        device: torch.device,
    ) -> Any:
        blocks = [block_of(tensor) for tensor in tensors]
        self.wait_for(blocks)
        known = [block for block in blocks if block is not None]
        is_real = all(block.is_real for block in known)
        is_made_up = any(block.is_made_up for block in known)

        if _depends_on_values(func, args):
            if is_made_up:
                self._note(f"{_name_of(func)} gave a stand-in")
            if is_real:
                return self._adopted(func(*args, **kwargs), tensors, device, is_made_up)
            if torch.Tag.data_dependent_output in func.tags:
                return _stand_in(func, tensors[0].dtype)
        if any(tensor.layout is not torch.strided for tensor in tensors):
            if is_real:
                return func(*args, **kwargs)
            raise PlanError(f"{func} has a sparse tensor, and those cannot be planned")
        try:
            outcome = self._outcomes.get(key)
        except TypeError:  # An argument has no hash.
            key = outcome = None
        if outcome is None:
            outcome = self._outcomes[key] = self._work_out(func, args, kwargs)
        if self._is_counted(device):
            self._count(outcome)

        is_small = all(self._is_small(each, device) for each in outcome.outputs)
        is_small = is_small and all(self._is_small(each, device) for _, each in outcome.grown)
        for index in outcome.written:
            if is_made_up or not (is_real and is_small):
                self.tracked(tensors[index]).is_made_up = True
        if is_real and is_small:
            return self._adopted(func(*args, **kwargs), tensors, device, is_made_up)
        for index, output in outcome.grown:
            tensors[index].set_(self._new(func, output, device))  # type: ignore[call-overload]
        return self._built(outcome.result, func, tensors, device)

    def _count(self, outcome: _Outcome) -> None:
        now = internals.graph_task_id()
        if now != -1 and now != self.last_pass:  # What forward has kept for this pass.
            self.last_pass, self.label = now, "other"
            for tag in self._forward:
                if tag.is_live:
                    tag.mark(ACTIVATIONS)
            self._forward.clear()
        is_repeat = now != -1 and torch.is_grad_enabled()
        label = "recompute" if is_repeat else "backward" if now != -1 else self.label
        if outcome.seconds:
            self.gpu.compute(outcome.seconds, 0 if is_repeat else outcome.flops, label)

    def _block(self, size: int, is_real: bool, is_made_up: bool, device: torch.device) -> Block:
        tag = Tag(self.module)
        if internals.graph_task_id() != -1:
            if torch.is_grad_enabled():
                tag.mark(ACTIVATIONS)
        elif self.label != "other":
            self._forward.append(tag)
        block = Block(size, is_real, is_made_up, tag)
        if self._is_counted(device):
            block.move_to(self.gpu)
            if not self.has_host:
                self._host_blocks.add(block)
        return block

    def _adopted(
        self, result: Any, given: list[torch.Tensor], device: torch.device, is_made_up: bool
    ) -> Any:
        """Account for the real tensors that an operator has made."""
        for tensor in private.tree_leaves(result) if self._is_counted(device) or is_made_up else ():
            is_new = isinstance(tensor, torch.Tensor) and not any(tensor is each for each in given)
            if is_new and tensor.layout is torch.strided and block_of(tensor) is None:
                attach(
                    tensor, self._block(tensor.untyped_storage().nbytes(), True, is_made_up, device)
                )
        return result

    def _built(
        self, result: Any, func: Any, tensors: list[torch.Tensor], device: torch.device
    ) -> Any:
        if type(result) is _Output:
            return self._new(func, result, device)
        if type(result) is _Given:
            return tensors[result.at]
        if isinstance(result, list | tuple):
            return type(result)([self._built(each, func, tensors, device) for each in result])
        return result

    def _new(self, func: Any, output: _Output, device: torch.device) -> torch.Tensor:
        size, shape, stride, dtype = output
        if is_real := self._is_small(output, device):
            tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
            tensor.as_strided((size // dtype.itemsize,), (1,)).fill_(_stand_in(func, dtype))
        else:
            tensor = self._void.tensor(*output, device)
        attach(tensor, self._block(size, is_real, True, device))
        return tensor

    def _work_out(self, func: Any, args: Any, kwargs: Any) -> _Outcome:
        private.check_devices(native_core().device, func, args, kwargs)
        given: list[torch.Tensor] = []
        is_cuda = bool(args) and getattr(args[0], "is_cuda", False)

        def meta(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                given.append(
                    torch.empty_strided(
                        value.shape, value.stride(), dtype=value.dtype, device="meta"
                    )
                )
                return given[-1]
            if isinstance(value, torch.Generator):
                return None
            return torch.device("meta") if isinstance(value, torch.device) else value

        args, kwargs = private.tree_map(meta, (args, kwargs))
        kwargs.pop("pin_memory", None)  # The meta device has no pinned memory.
        if func.overloadpacket.__name__ == "_pin_memory" and not is_cuda:
            func, args = torch.ops.aten.clone.default, args[:1]
        schema = private.schema(func)
        if not given and any(argument.name == "device" for argument in schema.arguments):
            kwargs["device"] = torch.device("meta")
        positions = {id(tensor): index for index, tensor in enumerate(given)}
        targets = [
            tensor
            for at, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
            for tensor in private.tree_leaves(
                args[at] if at < len(args) else kwargs.get(argument.name)
            )
            if tensor is not None
        ]
        shapes = [tensor.shape for tensor in targets]
        try:
            # One that only writes lists, as an optimizer's do, has nothing to work out.
            result = func(*args, **kwargs) if schema.returns or "out" in kwargs else None
        except NotImplementedError as error:
            raise PlanError(
                f"the result of {func} cannot be worked out from shapes alone, so it cannot be "
                f"planned. torch says: {str(error).partition('.')[0]}"
            ) from None
        made = [
            t for t in private.tree_leaves(result) if torch.is_tensor(t) and id(t) not in positions
        ]
        seconds, flops = kernels.cost(
            func, args, kwargs, result, given, made + targets, self.gpu.cluster
        )

        def described(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return _Given(positions[id(value)]) if id(value) in positions else _output(value)

        return _Outcome(
            private.tree_map(described, result),
            tuple(map(_output, made)),
            tuple(positions[id(tensor)] for tensor in targets),
            tuple(
                (positions[id(t)], _output(t))
                for t, old in zip(targets, shapes, strict=True)
                if t.shape != old
            ),
            seconds,
            flops,
        )


def _output(meta: torch.Tensor) -> _Output:
    last = sum((length - 1) * step for length, step in zip(meta.shape, meta.stride(), strict=True))
    size = (last + 1) * meta.element_size() if meta.numel() else 0
    return _Output(size, meta.shape, meta.stride(), meta.dtype)


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    """Where an operator runs. A kernel on the GPU may take indices or a number from the host."""
    if tensors and tensors[0].is_meta:
        return tensors[0].device
    return next((each.device for each in tensors if each.is_cuda), _HOST)


def _key(values: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """All that an operator's result and cost can depend on. It also collects the tensors."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            is_strided = value.layout is torch.strided
            key.append((value.shape, is_strided and value.stride(), value.dtype, value.device))
        elif isinstance(value, list | tuple):
            key.append(_key(value, tensors))
        else:
            key.append((type(value), value))
    return tuple(key)


@functools.cache
def _way_of(operator: Operator) -> str:
    name = operator.overloadpacket.__name__
    if operator.namespace == "c10d":
        return "collective"
    if operator.namespace in _MADE_OF_OTHERS:
        return "view" if name == "wait_tensor" else "parts"
    if name == "lift_fresh":  # `torch.tensor` has made this one unseen.
        return "fresh"
    reshapes = torch.Tag.inplace_view in operator.tags and not name.startswith("resize")
    if (
        operator.is_view
        or reshapes
        or name in _RESHAPES
        or operator.namespace in ("profiler", "prim")
    ):
        return "view"
    # In inference mode, operators come here before they are decomposed.
    if not private.is_composite(operator):
        return "operator"
    return "parts on the host" if name in REPLACEMENTS else "parts"


@functools.cache
def _may_depend_on_values(operator: Operator) -> bool:
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


def _depends_on_values(operator: Operator, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return _may_depend_on_values(operator)


def _name_of(operator: Operator) -> str:
    name = operator.overloadpacket.__name__
    return "item()" if name == "_local_scalar_dense" else str(name)


def _stand_in(operator: Operator, dtype: torch.dtype) -> float:
    """One is finite and can divide, zero is a valid index, and checks for trouble find none."""
    if operator.overloadpacket.__name__ in _TRUE_BY_DEFAULT:
        return True
    return 1.0 if dtype.is_floating_point else False if dtype is torch.bool else 0
