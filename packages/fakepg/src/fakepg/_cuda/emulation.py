"""Decides whether to emulate CUDA, and turns it on."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal
from unittest import mock

import torch

from fakepg import _torch
from fakepg._cuda import attention, patches
from fakepg._cuda.mode import CudaOnCpu
from fakepg._launch import survey
from fakepg._launch.patching import Patch, applied
from fakepg._launch.script import Script

Choice = Literal["auto", "emulate", "off"]
_BANNER = "cuda runs on the CPU (--cuda off to stop that)"


def decide(choice: Choice, script: Script) -> Choice:
    """Gives "auto" only if the script may yet ask for a GPU, through a library."""
    if choice != "auto":
        return choice
    if _torch.has_gpu():
        return "off"
    return "emulate" if survey.asks_for_cuda(script) else "auto"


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
            stack.enter_context(mock.patch.object(torch.cuda, "set_device", start))
        yield


@contextlib.contextmanager
def emulating(
    mode: CudaOnCpu,
    on_thread: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Iterator[None]:
    """`on_thread` gives what else a new thread must be inside."""

    def inside_mode(real: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if _torch.is_active(mode) else mode:
                return real(*args, **kwargs)

        return run

    def on_each_thread(real: Any) -> Any:
        def run(thread: threading.Thread) -> None:
            with mode, on_thread():
                real(thread)

        return run

    # These take note of torch's functions as they are imported, so they must see the real ones.
    _torch.import_heavy_modules()
    _torch.let_dynamo_learn_torch()
    attention.teach_dtensor()
    own = [
        Patch(*_torch.RUN_BACKWARD, inside_mode, "A checkpoint recomputes under `backward`"),
        Patch(*_torch.RUN_THREAD, on_each_thread, "A mode is for one thread"),
    ]
    with applied([*patches.PATCHES, *own]), mode:
        yield
