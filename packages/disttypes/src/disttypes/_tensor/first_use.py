"""Holds work back until the process first gives a type to a tensor."""

import threading
from collections.abc import Callable

from disttypes import _torch

_deferred: list[Callable[[], None]] = []
_lock = threading.Lock()


def defer(work: Callable[[], None]) -> None:
    _deferred.append(work)


@_torch.constant_when_traced  # dynamo then calls it, and does not trace it.
def run_deferred() -> None:
    while _deferred:
        with _lock:
            if _deferred:
                _deferred[0]()
                del _deferred[0]  # Only now, so that other threads wait for it.
