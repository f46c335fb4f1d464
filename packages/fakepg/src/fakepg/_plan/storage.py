"""Tensors without memory.

They are plain tensors, of the virtual GPU or the host, so all of torch treats them as it would real
ones, and views cost nothing. Their storage points into one shared mapping that no planned operator
touches. Code that reads it all the same, such as `numpy()`, gets zeros and does not crash.
"""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fakepg._backend.groups import native_core
from fakepg._compat import dispatcher, linux
from fakepg._plan.allocator import Piece
from fakepg._plan.device import PlannedGpu
from fakepg._plan.memory import Tag
from fakepg._plan.streams import Mark

# Storages start at different addresses, since FSDP and others tell them apart by that.
_SLACK = 2**28


class Block:
    """What the plan knows of a storage. It lives as long as the storage does."""

    __slots__ = (
        "__weakref__",
        "gpu",
        "is_made_up",
        "is_real",
        "on_ready",
        "piece",
        "ready",
        "size",
        "tag",
    )

    def __init__(self, size: int, is_real: bool, is_made_up: bool, tag: Tag) -> None:
        self.size, self.tag = size, tag
        self.is_real = is_real  # Whether it has memory.
        self.is_made_up = is_made_up  # Whether its values are stand-ins.
        self.gpu: PlannedGpu | None = None  # None on the host.
        self.piece: Piece | None = None
        self.ready: Mark | None = None  # When the collective that writes it ends.
        self.on_ready: Callable[[], bool] | None = None  # Tries to give it its true values.

    def move_to(self, gpu: PlannedGpu) -> None:
        if self.gpu is None:
            self.gpu = gpu
            self.resize(self.size)

    def resize(self, size: int) -> None:
        old, self.size, self.piece = self.piece, size, None
        if self.gpu is not None:
            if size:
                self.piece = self.gpu.accounts.allocate(size, self.gpu.stream, self.tag)
            if old is not None:
                self.gpu.accounts.free(old, self.tag)

    def leave_gpu(self) -> None:
        size = self.size
        self.resize(0)
        self.gpu, self.size = None, size

    def __del__(self) -> None:
        self.resize(0)


def block_of(tensor: torch.Tensor) -> Block | None:
    """None for a real tensor on the host."""
    if tensor.layout is not torch.strided:
        return None
    return vars(tensor.untyped_storage()).get("block")


def blocks_of(tensor: Any) -> list[Block]:
    """That of a plain tensor, or of a DTensor's local part, if it has one."""
    with dispatcher.no_function_modes():
        local = dispatcher.local_part(tensor)
        block = block_of(local) if isinstance(local, torch.Tensor) else None
    return [block] if block else []


def resize(real: Any, storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    """`real` resizes a storage that has memory."""
    block = vars(storage).get("block")
    if block is None or block.is_real:
        real(storage, size)
    if block is not None:
        block.resize(size)
    return storage


def attach(tensor: torch.Tensor, block: Block) -> None:
    vars(tensor.untyped_storage())["block"] = block


class Void:
    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []
        self._address = self._size = 0
        self._offsets = (64 * number % _SLACK for number in itertools.count())

    def tensor(
        self,
        size: int,
        shape: Sequence[int],
        stride: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> torch.Tensor:
        tensor = torch.empty(0, dtype=dtype, device=device)
        return tensor.set_(self._storage(size, tensor.device), 0, shape, stride)

    def _storage(self, size: int, device: torch.device) -> Any:
        if size > self._size:
            self._grow(max(size + size // 2, 2**28))
        return native_core().storage_without_memory(
            self._address + next(self._offsets), size, device
        )

    def _grow(self, size: int) -> None:
        try:
            self._mappings.append(linux.address_space(size + _SLACK))
        except (OSError, OverflowError):
            raise MemoryError(
                f"planning a tensor this large needs {size / 2**30:,.0f} GiB of address space, and "
                "no memory. Raise `ulimit -v`"
            ) from None
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mappings[-1]))
        self._size = size
