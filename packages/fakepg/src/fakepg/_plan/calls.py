"""What a plan changes above the dispatcher: compilers, checkpoints, and reads of stand-ins."""

import copy
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from importlib.util import find_spec
from typing import Any

import torch

from fakepg._compat import dispatcher, flex
from fakepg._compat.patching import Patch, by
from fakepg._plan import fused, storage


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


def _planned_size(real: Any) -> Any:
    return lambda of: block.size if (block := vars(of).get("block")) else real(of)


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

    def noted(real: Any) -> Any:
        @functools.wraps(real)
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if any(block.is_made_up for block in storage.blocks_of(tensor)):
                note(f"{real.__name__.strip('_')}() gave stand-ins")
            return real(tensor, *args, **kwargs)

        return read

    def resize(real: Any) -> Any:
        return lambda of, size: real(of, size) if of.is_cuda else storage.resize(real, of, size)

    frees = "FSDP frees a parameter by resizing its storage to zero, and later asks its size"
    scores = "A GPU keeps no matrix of scores"
    flex_attention = flex.replacement(fused.flex_attention(note))
    return [
        Patch("torch:Tensor", "tolist numpy __repr__", noted, "They go past the dispatcher"),
        Patch("torch:UntypedStorage", "resize_", resize, frees),
        Patch("torch:UntypedStorage", "size nbytes", _planned_size, frees),
        Patch(flex.MODULE, "flex_attention", by(flex_attention), scores),
        Patch(flex.MODULE, "create_block_mask", by(fused.create_block_mask), scores),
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
