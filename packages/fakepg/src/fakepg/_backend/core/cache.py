"""The per-user cache of compiled cores."""

import os
import sys
import time
from pathlib import Path

import torch

from fakepg._backend.core import build
from fakepg._backend.core.build import BuildError


def directory() -> Path:
    if chosen := os.environ.get("FAKEPG_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fakepg"


def ensure(binary: Path, sources: Path) -> None:
    """Make `binary` exist, compiling it unless another process gets there first.

    The file appears whole or not at all. The lock is the kernel's, so it ends with its last
    holder: this process, or a compiler that has outlived it.
    """
    if sys.platform == "win32":
        raise BuildError("the core does not build on Windows. Use WSL")
    import fcntl

    try:
        (folder := binary.with_name(f"build-{build.target()}")).mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("fakepg: waiting for another process to compile the core", file=sys.stderr)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not binary.exists():
                _compile(binary, sources, folder, lock.fileno())
    except OSError as error:
        raise BuildError(
            f"the cache {binary.parent} cannot be written ({error.strerror}). "
            "Set FAKEPG_CACHE_DIR to a folder that can"
        ) from error


def _compile(binary: Path, sources: Path, folder: Path, lock: int) -> None:
    what = f"the core for torch {torch.__version__} (once, about a minute)"
    print(f"fakepg: compiling {what} ...", file=sys.stderr, flush=True)
    start = time.monotonic()
    with open(built := build.compile_core(sources, folder, [lock]), "rb") as file:
        os.fsync(file.fileno())
    os.replace(built, binary)
    print(f"fakepg: compiled in {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
