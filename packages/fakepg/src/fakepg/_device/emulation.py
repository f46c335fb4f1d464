"""Decides whether to emulate CUDA, and turns it on."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from fakepg._compat import cpython, internals
from fakepg._compat.patching import Patch, applied, by
from fakepg._device import attention, patches
from fakepg._device.mode import CudaOnCpu

Choice = Literal["auto", "emulate", "off"]
_BANNER = "cuda runs on the CPU (--cuda off to stop that)"


def decide(choice: Choice, script_asks: Callable[[], bool]) -> Choice:
    """Gives "auto" only if the script may yet ask for a GPU, through a library."""
    if choice != "auto":
        return choice
    if internals.has_gpu():
        return "off"
    return "emulate" if script_asks() else "auto"


def print_banner(mode: str, choice: Choice) -> None:
    print(f"fakepg: {mode}" + f"; {_BANNER}" * (choice == "emulate"), file=sys.stderr, flush=True)


@contextlib.contextmanager
def chosen(choice: Choice, announce: bool) -> Iterator[None]:
    """With "auto", emulation starts at the first `torch.cuda.set_device`, and lasts from then."""
    with contextlib.ExitStack() as stack:

        def start(device: Any) -> None:
            if announce:
                print(f"fakepg: from here, {_BANNER}", file=sys.stderr)
            stack.enter_context(emulating(CudaOnCpu()))
            torch.cuda.set_device(device)

        if choice == "emulate":
            stack.enter_context(emulating(CudaOnCpu()))
        elif choice == "auto":
            stack.enter_context(applied([Patch("torch.cuda", "set_device", by(start), "It asks")]))
        yield


@contextlib.contextmanager
def emulating(
    mode: CudaOnCpu,
    on_thread: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Iterator[None]:
    """`on_thread` gives what else a new thread must be inside."""

    def inside_mode(real: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if internals.is_active(mode) else mode:
                return real(*args, **kwargs)

        return run

    def on_each_thread(real: Any) -> Any:
        def run(thread: threading.Thread) -> None:
            with mode, on_thread():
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
