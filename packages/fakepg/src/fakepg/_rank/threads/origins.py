"""Remembers the user's line that gave each helper thread its work."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from fakepg._backend import sites
from fakepg._compat.patching import Patch
from fakepg._rank.snapshot import Stack

_origins = weakref.WeakKeyDictionary[threading.Thread, Stack]()


def current() -> Stack:
    return _origins.get(threading.current_thread(), ()) if _origins else ()


def _here() -> Stack:
    stack = sites.current().stack
    return stack if sites.is_users(stack) else current() or stack


def _noting_start(real: Any) -> Any:
    @functools.wraps(real)
    def start(thread: threading.Thread) -> None:
        _origins[thread] = _here()
        real(thread)

    return start


def _noting_submit(real: Any) -> Any:
    def run(origin: Stack, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _origins[threading.current_thread()] = origin
        return task(*args, **kwargs)

    @functools.wraps(real)
    def submit(pool: object, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return real(pool, run, _here(), task, *args, **kwargs)

    return submit


PATCHES = [
    Patch("threading:Thread", "start", _noting_start, "A report shows who started it"),
    Patch("concurrent.futures:ThreadPoolExecutor", "submit", _noting_submit, "The same"),
]
