"""Finds the user's own lines on the stack."""

import functools
import linecache
import os
import site
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Literal

import torch

from fakepg._compat import cpython, internals, packages
from fakepg._model import Frame

MOST_FRAMES = 12
_SCRIPTS = os.path.realpath(sysconfig.get_path("scripts"))

_THIN = (
    *("distributed_c10d.py", "c10d_logger.py", "_functional_collectives.py", "_ops.py"),
    *("typing_extensions.py", "contextlib.py", "threading.py", "thread.py"),
)
"""Files that only pass a call on."""
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

Line = tuple[str, int, str]
"""A file, a line number and a function."""
Owner = Literal["user", "library", "machinery"]


@dataclass(frozen=True, eq=False)
class Site:
    """Where a call was made. Equal sites are one object, so they hash by identity, cheaply."""

    stack: tuple[Frame, ...]
    phase: str | None
    inner: tuple[Line, ...] = ()
    """The lines of libraries, torch among them, between the call and the user's innermost line."""


_launcher_frame: FrameType | None = None


def start_below_here() -> None:
    """The caller is a launcher. Whatever called the first such is no part of the user's stack."""
    global _launcher_frame
    _launcher_frame = _launcher_frame or cpython.frame_at(1)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def current() -> Site:
    phase = "backward" if internals.graph_task_id() != -1 else None
    return _site(*_lines(cpython.frame_at()), phase)


def stack_of(frame: FrameType | None) -> tuple[Frame, ...]:
    """The user's frames from `frame` outward; where there are none, those of installed packages."""
    return _site(*_lines(frame), None).stack


def stack_of_traceback(start: TracebackType | None) -> tuple[Frame, ...]:
    """As `stack_of`, for the place at which an exception was raised."""
    steps = reversed([*traceback.walk_tb(start)])
    lines = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in steps]
    users, libraries = ([e for e in lines if owner(e[0]) == kind] for kind in ("user", "library"))
    return tuple(frame_at(*line) for line in (users or libraries)[:MOST_FRAMES])


def frame_at(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, linecache.getline(file, line).strip()[:500])


def learn_owners() -> None:
    """Look up the files that are on every rank's stack, so that forks need not."""
    current()
    for name, module in list(sys.modules.items()):
        if name.startswith(("fakepg.", "torch.distributed.c10d", "torch.distributed.distributed")):
            owner(vars(module).get("__file__") or "<none>")


def package_of(file: str) -> str | None:
    """The installed package that the file is part of."""
    path = os.path.realpath(file)
    homes = [folder for folder, kind in _folders() if kind == "library" and path.startswith(folder)]
    return path.removeprefix(homes[0]).split(os.sep)[0].removesuffix(".py") if homes else None


def is_users(stack: tuple[Frame, ...]) -> bool:
    return bool(stack) and owner(stack[0].file) == "user"


def _lines(frame: FrameType | None) -> tuple[tuple[Line, ...], tuple[Line, ...]]:
    """A frame's line takes long to work out, so it is asked for only where it is kept."""
    users, libraries, inner = list[Line](), list[Line](), list[Line]()
    while frame and frame is not _launcher_frame and len(users) < MOST_FRAMES:
        kind = owner(file := (code := frame.f_code).co_filename)
        # "<string>" is `python -c`, or else generated, as a dataclass's methods are.
        if file == "<string>" and frame.f_globals.get("__name__") != "__main__":
            kind = "machinery"
        if kind == "user":
            users.append((file, frame.f_lineno or 0, code.co_name))
        elif not users:
            if kind == "library":
                libraries.append((file, frame.f_lineno or 0, code.co_name))
            # A call on Python objects makes buffers of its own.
            if "_object" in code.co_name or not _is_thin(file):
                inner.append((file, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return tuple(users or libraries[:MOST_FRAMES]), tuple(inner)


@functools.lru_cache(maxsize=4096)
def _is_thin(file: str) -> bool:
    return file.startswith(("<", _OURS)) or os.path.basename(file) in _THIN


@functools.lru_cache(maxsize=8192)
def _site(lines: tuple[Line, ...], inner: tuple[Line, ...], phase: str | None) -> Site:
    stack = tuple(frame_at(*line) for line in lines)
    return Site(stack, phase, inner)


@functools.cache
def _folders() -> list[tuple[str, Owner]]:
    """Innermost first: torch lies in site-packages, which may lie in the standard library."""
    paths = sysconfig.get_paths()
    installed = [*packages.folders(), site.getusersitepackages()]
    folders: list[tuple[str, Owner]] = [
        (os.path.dirname(torch.__file__), "machinery"),
        (os.path.dirname(os.path.dirname(__file__)), "machinery"),
        *((folder, "library") for folder in installed),
        (paths["stdlib"], "machinery"),
    ]
    return [(os.path.realpath(folder) + os.sep, kind) for folder, kind in folders]


@functools.lru_cache(maxsize=4096)
def owner(file: str) -> Owner:
    if file.startswith("<"):  # Typed by the user, or generated.
        typed = file.startswith(("<stdin", "<string", "<ipython", "<python-input", "<doctest"))
        return "user" if typed else "machinery"
    path = os.path.realpath(file)
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    folder, name = os.path.split(path)
    if (
        name == "typing_extensions.py"  # Its `deprecated` wraps some of torch's calls.
        or "torchinductor_" in path
        or (compiled and path.startswith(os.path.realpath(compiled) + os.sep))
        or (folder == _SCRIPTS and not name.endswith(".py"))
    ):
        return "machinery"
    return next((kind for folder, kind in _folders() if path.startswith(folder)), "user")
