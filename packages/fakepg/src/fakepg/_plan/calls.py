"""What a plan changes above the dispatcher: where tensors go, and which kernels a GPU would use."""

import copy
import os
from collections.abc import Callable
from concurrent.futures import Future
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from fakepg._compat import dispatcher, internals
from fakepg._compat.patching import Patch, by, giving
from fakepg._device import flex, gpu
from fakepg._device.mode import CudaOnCpu
from fakepg._plan import fused
from fakepg._plan.dispatch import Accounting
from fakepg._plan.storage import Block, block_of

_HOST = torch.device("cpu")  # Known by its identity, from `Module.to("cpu")` to each tensor's `to`.
_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__repr__)


def blocks_of(tensor: Any) -> list[Block]:
    """That of a plain tensor, or of a DTensor's local part, if it has one."""
    with dispatcher.no_function_modes():
        local = dispatcher.local_part(tensor)
        block = block_of(local) if isinstance(local, torch.Tensor) else None
    return [block] if block else []


class Placing(CudaOnCpu):
    """A tensor is on the host if it asks for "cpu" by name, or for no device.

    Every `cuda` device has become a `torch.device` of the CPU by now. So has `x.device`.
    """

    def __init__(self, accounting: Accounting, note: Callable[[str], None]) -> None:
        super().__init__()
        self._accounting, self._note = accounting, note

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is torch.Tensor.cpu:
            func, args = torch.Tensor.to, (args[0], "cpu")
        if func is internals.parse_to and (args[0] if args else kwargs.get("device")) == "cpu":
            return (_HOST, *func(*args, **kwargs)[1:])
        device = kwargs.get("device")
        if func is torch.Tensor.to:
            device = args[1] if args[1:] and isinstance(args[1], str | torch.device) else device
            device = "cpu" if device is _HOST else device
            is_on_gpu = any(block.gpu for block in blocks_of(args[0]))
            if device is not None and is_on_gpu == (device == "cpu") and len(args) < 5:
                kwargs = {**kwargs, "copy": self._accounting.has_host}
        elif (
            device is None and func in dispatcher.FACTORIES and not dispatcher.has_default_device()
        ):
            device = "cpu"
        elif func in _READS and any(block.is_made_up for block in blocks_of(args[0])):
            self._note(f"{func.__name__.strip('_')}() gave stand-ins")
        elif func is F.rms_norm or func is torch.rms_norm:
            return fused.rms_norm(*args, **kwargs)
        elif func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            if not kwargs["inplace"]:
                return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask is of bytes.
        elif args and type(args[0]) is list and dispatcher.is_foreach_of_dtensors(func, args[0]):
            return dispatcher.foreach_locally(func, args, kwargs)
        if device is None:
            return func(*args, **kwargs)
        before, self._accounting.placing = self._accounting.placing, device != "cpu"
        try:
            return func(*args, **kwargs)
        finally:
            self._accounting.placing = before


class _Chunks:
    """`torch.chunk`, followed by empty tensors. It makes only the chunks that are asked for."""

    def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._dim = tensor, dim
        self._width = -(-tensor.shape[dim] // num_chunks)

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * self._width
        if (left := self._tensor.shape[self._dim] - start) <= 0 < index:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(left, self._width))


def _of_storage(with_block: Callable[..., Any]) -> Callable[[Any], Any]:
    def replace(real: Any) -> Any:
        def method(storage: Any, *args: Any) -> Any:
            block = vars(storage).get("block")
            if block is None or block.is_real:
                result = real(storage, *args)
                if block is not None and args:
                    block.resize(*args)
                return result
            return with_block(storage, block, *args)

        return method

    return replace


def _resize(storage: Any, block: Block, size: int) -> Any:
    block.resize(size)
    return storage


def patches(note: Callable[[str], None]) -> list[Patch]:
    saved: dict[str, Any] = {}

    def save(real: Any) -> Any:
        def skip(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(f, str | os.PathLike) and not hasattr(f, "name"):
                return real(obj, f, *args, **kwargs)  # Pickle itself saves to memory in this way.
            note("a checkpoint was not written")
            if isinstance(f, str | os.PathLike):
                saved[os.path.abspath(f)] = dispatcher.tree_map(_on_host, obj)
            return None

        return skip

    def load(real: Any) -> Any:
        def recall(f: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(f, str | os.PathLike) and os.path.abspath(f) in saved:
                return copy.copy(saved[os.path.abspath(f)])
            return real(f, *args, **kwargs)

        return recall

    def unwritten(*args: object, **kwargs: object) -> Future[None]:
        note("a checkpoint was not written")
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def compile_(model: Any = None, **options: object) -> Any:
        note("torch.compile is planned as eager code, which needs more time and memory")
        return (lambda function: function) if model is None else model

    streams = "FSDP on a CPU mesh uses these, and they decide what overlaps"
    frees = "FSDP frees a parameter by resizing its storage to zero, and later asks its size"
    scores = "A GPU keeps no matrix of scores"
    foreach = "On a GPU, optimizers default to foreach, which needs more memory"
    flex_attention = flex.replacement(fused.flex_attention(note))
    return [
        Patch("torch.cpu", "Stream", by(gpu.Stream), streams),
        Patch("torch.cpu", "Event", by(gpu.Event), streams),
        Patch("torch.cpu", "stream", by(gpu.on_stream), streams),
        Patch("torch.cpu", "current_stream", giving(lambda: gpu.present.stream), streams),
        Patch("torch:UntypedStorage", "resize_", _of_storage(_resize), frees),
        Patch("torch:UntypedStorage", "size nbytes", _of_storage(lambda _, b: b.size), frees),
        Patch("torch.nn.functional", "scaled_dot_product_attention", fused.attention, scores),
        Patch(flex.MODULE, "flex_attention", by(flex_attention), scores),
        Patch(flex.MODULE, "create_block_mask", by(fused.create_block_mask), scores),
        Patch(*dispatcher.FOREACH_DEVICES, giving(lambda: ["cpu"]), foreach),
        Patch(*dispatcher.FSDP_CHUNKS, by(_Chunks), "It makes a tensor for each rank, to use two"),
        Patch("torch", "compile", by(compile_), "A compiled kernel would touch the memory"),
        Patch("torch", "save", save, "A plan writes no checkpoint"),
        Patch("torch", "load", load, "A script may load what it has saved"),
        Patch("torch.distributed.checkpoint", "save async_save", by(unwritten), "The same"),
        *[Patch("safetensors.torch", "save_file", by(unwritten), "The same")]
        * bool(find_spec("safetensors")),
    ]


def _on_host(value: Any) -> Any:
    """A copy that does not keep the GPU's memory alive."""
    return value.detach().to("cpu") if type(value) in (torch.Tensor, torch.nn.Parameter) else value
