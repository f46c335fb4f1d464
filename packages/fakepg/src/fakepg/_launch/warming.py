"""Imports a job's libraries in a template, so that the drills' ranks need not.

The template enters the dry run first, since an import may write files. It stops at an import that
could go otherwise in a rank: one that reads a rank's variables, asks about its GPU, handles a
signal or starts a thread.
"""

import contextlib
import functools
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fakepg._compat import cpython, patching
from fakepg._compat.patching import Patch, applied, around
from fakepg._device import switch
from fakepg._device.libraries import finder, uses
from fakepg._model import Config
from fakepg._rank.process import Surroundings

_OF_OWN_GPUS = "device_count current_device get_device_properties _lazy_init"
_WITH_A_GPU = [
    ("torch.cuda torch.accelerator", "is_available", True),
    ("torch.accelerator", "current_accelerator", torch.device("cuda")),
]
"""What every rank is told. The template's own virtual GPU is off."""


@dataclass(frozen=True)
class Libraries:
    """As the ranks of one run have imported them."""

    modules: Sequence[str]
    config: Config
    surroundings: Surroundings
    """What the ranks had in common when they started, without the user's folders on the path."""
    own_variables: Collection[str]
    """Those that depend on the rank or on the job's size, or that the script sets."""
    users_modules: Collection[str]
    """In a rank, these are found before a library of the same name."""


class Imported(NamedTuple):
    count: int  # type: ignore[assignment]
    """With fewer than all, the template is spoilt by the next one."""
    variables: dict[str, str]
    """What the imports have set."""


def import_all(libraries: Libraries) -> Imported:
    libraries.surroundings.inherit()
    libraries.surroundings.enter()
    known, before = {*sys.modules}, dict(os.environ)
    with contextlib.ExitStack() as stack:
        stack.enter_context(switch.patched_for_forks(libraries.config))
        if libraries.config.cuda == "virtual":
            finder.install(libraries.config)
            stack.callback(sys.meta_path.remove, sys.meta_path[0])
        watch = stack.enter_context(_Watch(libraries).watching())
        for count, name in enumerate(libraries.modules):
            if name not in sys.modules and not watch.imports_safely(name):
                return Imported(count, {})
    patching.follow_imports_of(sys.modules[name] for name in sys.modules.keys() - known)
    gc.freeze()
    return Imported(len(libraries.modules), dict(os.environ.items() - before.items()))


def _handlers() -> list[object]:
    return [*map(signal.getsignal, signal.Signals)]


class _Watch:
    def __init__(self, libraries: Libraries) -> None:
        self._libraries, self._has_asked_about_gpus = libraries, False
        self._read, self._handlers = set[str](), _handlers()

    @contextlib.contextmanager
    def watching(self) -> Iterator["_Watch"]:
        why = "A rank would get another answer"
        patches = [
            Patch("torch.cuda", _OF_OWN_GPUS, around(self._ask), why),
            Patch(*cpython.READ_VARIABLE, around(self._get), why),
        ]
        for owners, name, answer in _WITH_A_GPU if self._libraries.config.cuda == "virtual" else ():
            patches.append(Patch(owners, name, around(functools.partial(self._say, answer)), why))
        with applied(patches):
            yield self

    def _say(self, answer: object, real: Any, *args: Any, **kwargs: Any) -> Any:
        """A library may keep this function, and call it in a rank."""
        return real(*args, **kwargs) if switch.is_on() else answer

    def _ask(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        self._has_asked_about_gpus = True
        return real(*args, **kwargs)

    def _get(self, real: Any, variables: Any, name: Any) -> Any:
        self._read.add(os.fsdecode(name))
        return real(variables, name)

    def imports_safely(self, name: str) -> bool:
        self._read.clear()
        try:
            importlib.import_module(name)
        except (Exception, SystemExit):
            return False
        return not (
            self._has_asked_about_gpus
            or not self._read.isdisjoint(self._libraries.own_variables)
            or _handlers() != self._handlers
            or threading.active_count() > 1
            or any(each.has_stand_in for each in uses.so_far())
            or not sys.modules.keys().isdisjoint(self._libraries.users_modules)
        )
