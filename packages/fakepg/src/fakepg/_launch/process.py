"""Makes a fork of the template start and end as a new process would."""

import contextlib
import faulthandler
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fakepg._compat import linux

_FILE = io.IOBase.__base__  # Of files written in C as well as in Python.


@dataclass(frozen=True)
class Surroundings:
    """Those of the launcher's process, which may have changed since its template started."""

    environment: Mapping[str, str]
    directory: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))

    def inherit(self) -> None:
        """The template does this, once for all of its ranks."""
        present = dict(os.environ)
        for name in present.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - present.items())
        sys.path[:], sys.argv = self.path, self.argv
        importlib.invalidate_caches()

    def enter(self) -> None:
        """Each rank does this."""
        os.chdir(self.directory)
        threads = os.environ.get("OMP_NUM_THREADS", "")
        count = int(threads) if threads.isdecimal() and int(threads) else linux.usable_cores()
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        # Forks that drew equal numbers would hide a missing seed or a missing broadcast.
        torch.default_generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(int.from_bytes(os.urandom(4), "little"))

        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR2)  # For a rank that is too busy to say where it is.


def flush_files() -> None:
    """Keep what was written to files left open. A fork exits without finalising Python.

    A template's objects are frozen, so in a fork this visits only those that the rank has made.
    """
    made = [each for each in gc.get_objects() if _FILE in type(each).__mro__]
    for file in (*made, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            file.flush()  # type: ignore[union-attr]
