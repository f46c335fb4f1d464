"""A checkpoint without its large tensors' values. Any process of the run can load it.

The file itself only names a pickle in the run's own folder, so no file from elsewhere is unpickled.
"""

import os
import pickle
import re
import uuid
from typing import Any

import torch

from fakepg._compat import dispatcher
from fakepg._shapes.dispatch import ShapesOnly
from fakepg._shapes.storage import MADE_UP, TRUE, block_of

PLACEHOLDER = b"fakepg had no values for this checkpoint. It is number "
LENGTH = len(PLACEHOLDER) + 33
_STALE = (
    "this file is not a checkpoint, but the placeholder that an earlier `fakepg plan` or "
    "`fakepg run --shapes-only` wrote. Delete it"
)


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.is_true = True
        self._storages: list[torch.UntypedStorage] = []  # Kept, so that their ids stay their own.

    def persistent_id(self, tensor: Any) -> Any:
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return None
        if tensor.is_meta or tensor.is_quantized:
            return None
        block, storage = block_of(tensor), tensor.untyped_storage()
        truth = block.truth if block else TRUE
        self.is_true &= truth == TRUE
        self._storages.append(storage)
        values = None
        if block is None or block.is_real:
            with dispatcher.no_dispatch_modes():
                flat = tensor.detach().cpu().resolve_conj().reshape(-1)
                values = pickle.dumps(flat.clone(memory_format=torch.contiguous_format))
        key = (id(storage), tensor.storage_offset(), tensor.stride(), tensor.shape, tensor.dtype)
        return key, tensor.device, tensor.requires_grad, truth, values


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, mode: ShapesOnly, map_location: Any) -> None:
        super().__init__(file)
        self._mode, self._where = mode, map_location
        self._tensors: dict[object, torch.Tensor] = {}

    def persistent_load(self, saved: Any) -> torch.Tensor:
        key, device, requires_grad, truth, values = saved
        if key not in self._tensors:
            tensor = torch.empty(key[-2], dtype=key[-1], device=self._device(device))
            block = None if tensor.is_meta else self._mode.tracked(tensor)
            if block and block.is_real and values is not None:
                with dispatcher.no_dispatch_modes():
                    tensor.copy_(pickle.loads(values).view(key[-2]))
                block.truth = truth
            elif block:
                block.truth = MADE_UP
            self._tensors[key] = tensor.requires_grad_(requires_grad)
        return self._tensors[key]

    def _device(self, saved: torch.device) -> Any:
        if isinstance(self._where, dict):
            return self._where.get(str(saved), saved)
        # A function is nearly always one that leaves each storage on the host.
        return "cpu" if callable(self._where) else saved if self._where is None else self._where


def write(folder: str, saved: Any) -> tuple[bytes, bool]:
    """The placeholder, and whether all of the values are true."""
    name = uuid.uuid4().hex
    with open(os.path.join(folder, name), "wb") as file, dispatcher.no_function_modes():
        (pickler := _Pickler(file)).dump(saved)
    return b"%s%s\n" % (PLACEHOLDER, name.encode()), pickler.is_true


def read(folder: str, start: bytes, mode: ShapesOnly, map_location: Any = None) -> Any:
    name = start.removeprefix(PLACEHOLDER).strip().decode(errors="replace")
    path = os.path.join(folder, name)
    if not (re.fullmatch("[0-9a-f]+", name) and os.path.exists(path)):
        raise RuntimeError(_STALE)
    with open(path, "rb") as file:
        return _Unpickler(file, mode, map_location).load()
