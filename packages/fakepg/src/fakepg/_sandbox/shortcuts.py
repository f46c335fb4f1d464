"""Lets Python look at its installed libraries without a stop in the tracer.

To import torch is to look at 17,000 paths. While the job has changed no library, the layer cannot
matter to those, and a call that only reads passes the filter if it names the folder `UNSEEN`. The
kernel ignores a call's folder when its path is absolute.

Every Python of the job runs this file as it starts, so it imports little, and nothing of fakepg's.
"""

import importlib.machinery
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

UNSEEN = 0x7FFFFA4E
"""No folder has this descriptor."""


class _Builtin:
    """Like the function of `os` that it replaces, it binds to no class and pickles by its name."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        self._call, self.__wrapped__ = call, real
        self.__module__, self.__name__, self.__doc__ = "os", real.__name__, real.__doc__
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in able:
                able.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__name__)


def take(libraries: Sequence[str], flag: str) -> None:
    """The first byte of the file `flag` is zero until the job changes one of the `libraries`."""
    with open(flag, "rb") as file:
        is_changed = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
    starts = tuple(f"{each}/" for each in libraries)
    # `realpath` asks of each whether it is a link.
    above = {each[:end] for each in starts for end in range(1, len(each)) if each[end] == "/"}
    real_stat, real_lstat = os.stat, os.lstat
    real_read = importlib.machinery.SourceFileLoader.get_data

    def is_library(path: object) -> bool:
        return type(path) is str and path.startswith(starts) and not (".." in path or is_changed[0])

    def stat(path: Any, **options: Any) -> os.stat_result:
        return real_stat(path, **options or ({"dir_fd": UNSEEN} if is_library(path) else {}))

    def lstat(path: Any, **options: Any) -> os.stat_result:
        is_known = is_library(path) or (type(path) is str and path in above and not is_changed[0])
        return real_lstat(path, **options or ({"dir_fd": UNSEEN} if is_known else {}))

    def get_data(loader: Any, path: str) -> bytes:
        if not is_library(path):
            return real_read(loader, path)
        with open(os.open(path, os.O_RDONLY, dir_fd=UNSEEN), "rb", buffering=0) as file:
            return file.read()

    vars(os).update(stat=_Builtin(real_stat, stat), lstat=_Builtin(real_lstat, lstat))
    vars(sys.modules["_frozen_importlib_external"])["_path_stat"] = stat
    importlib.machinery.SourceFileLoader.get_data = get_data  # type: ignore[method-assign,assignment]
