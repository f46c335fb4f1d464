"""Finds the C++ core that fits this torch, compiling it on first use."""

import functools
import importlib.util
import os
import struct
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fakepg._backend.core import build, cache


@dataclass(frozen=True)
class Core:
    native: Any
    """The compiled module, or None where the pure-Python backend stands in."""
    reason: str
    """Where the module came from, or why there is none."""
    binary: Path | None = None


_lock = threading.Lock()


def load() -> Core:
    """The core of this process. The first call may compile it, or warn that it cannot."""
    with _lock:
        return _choose()


def sources() -> Path:
    here = Path(__file__).parent
    # An editable install has no copy of its own.
    return here / "csrc" if (here / "csrc").is_dir() else here.parents[5] / "csrc"


@functools.cache
def _choose() -> Core:
    wanted = os.environ.get("FAKEPG_CORE", "")
    if wanted not in ("", "native", "python"):
        raise ValueError(f"expected FAKEPG_CORE to be 'native' or 'python', got {wanted!r}")
    if wanted == "python":
        return Core(None, "FAKEPG_CORE=python asks for it")
    try:
        return _find()
    except build.BuildError as error:
        if wanted == "native":
            raise RuntimeError(f"FAKEPG_CORE=native, but {error}") from None
        slower = "fakepg is using its slower pure-Python backend"
        warnings.warn(f"{slower}, because {error}", RuntimeWarning, stacklevel=1)
        return Core(None, str(error))


def _find() -> Core:
    name = build.binary_name(sources())
    cached = cache.directory() / name
    for binary, reason in (
        (Path(__file__).with_name(name), "it was compiled for this torch with the package"),
        (cached, "it was compiled for this torch on an earlier use"),
    ):
        if binary.exists():
            try:
                return Core(_import(binary), reason, binary)
            except ImportError:  # Damaged, or built against another system's C++ library.
                if binary == cached and os.access(cached.parent, os.W_OK):
                    cached.unlink(missing_ok=True)

    build.compiler()
    cache.ensure(cached, sources())
    try:
        return Core(_import(cached), "it has just been compiled for this torch", cached)
    except ImportError as error:
        raise build.BuildError(f"the compiled core does not load: {error}") from error


def _import(binary: Path) -> Any:
    # Loading a cut library kills the process. An ELF file ends with its section table.
    with open(binary, "rb") as file:
        header = file.read(64)
    table, size, count = struct.unpack("=40xQ10xHH2x", header.ljust(64, b"\xff"))
    if header.startswith(b"\x7fELF") and binary.stat().st_size < table + size * count:
        raise ImportError(f"{binary} is cut short")

    spec = importlib.util.spec_from_file_location("fakepg._native", binary)
    assert spec and spec.loader  # noqa: PT018
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
