"""Pickles functions by value, with the names of their files."""

import functools
import gc
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch

from fakepg._compat import cuda
from fakepg._device import switch


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Some versions of cloudpickle blank a function's file, and reports consist of its lines.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle knows modules by their exact type, which `torch.ops` does not have.
        if type(value) is not ModuleType and issubclass(type(value), ModuleType):
            return importlib.import_module, (value.__name__,)
        # Only a rank has virtual GPUs. A tensor is rebuilt on its storage's device.
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage) and switch.is_on():
            return cuda.reduce_to_host(value)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


@dataclass(frozen=True)
class Pickled:
    """A function that only the rank which calls it unpickles."""

    data: bytes
    by_value: Sequence[str] = ()
    """Besides `__main__`, the modules whose classes are in the pickle whole."""

    def __call__(self) -> Any:
        function, homes = pickle.loads(self.data), ("__main__", *self.by_value)
        # torch's object collectives and `torch.save` use plain pickle, which finds a class by name.
        for made in gc.get_objects():  # Few, since the template's objects are frozen.
            if issubclass(type(made), type) and (home := made.__module__) in homes:
                module = sys.modules.setdefault(home, _Unimported(home))
                if made.__qualname__.isidentifier() and made.__qualname__ not in vars(module):
                    setattr(module, made.__qualname__, made)
        return function()


class _Unimported(ModuleType):
    """Holds a module's classes that came by value, and imports the module for anything else."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._real, name)

    @functools.cached_property
    def _real(self) -> ModuleType:
        del sys.modules[self.__name__]
        try:
            return importlib.import_module(self.__name__)
        finally:
            sys.modules[self.__name__] = self
