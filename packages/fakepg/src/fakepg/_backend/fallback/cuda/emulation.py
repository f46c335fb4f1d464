"""Turns the emulation on."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from fakepg._backend.fallback.cuda import attention, patches
from fakepg._backend.fallback.cuda.mode import CudaOnCpu
from fakepg._compat import cpython, internals
from fakepg._compat.patching import Patch, applied


@contextlib.contextmanager
def emulating() -> Iterator[None]:
    mode = CudaOnCpu()

    def inside_mode(real: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if internals.is_active(mode) else mode:
                return real(*args, **kwargs)

        return run

    def on_each_thread(real: Any) -> Any:
        def run(thread: threading.Thread) -> None:
            with mode:
                real(thread)

        return run

    # These take note of torch's functions as they are imported, so they must see the real ones.
    internals.import_heavy_modules()
    internals.let_dynamo_learn_torch()
    attention.teach_dtensor()
    own = [
        Patch(*internals.RUN_BACKWARD, inside_mode, "A checkpoint recomputes under `backward`"),
        Patch(*cpython.RUN_THREAD, on_each_thread, "A mode is for one thread"),
    ]
    with applied([*patches.PATCHES, *own]), mode:
        yield
