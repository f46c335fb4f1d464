"""Notes the libraries that a rank has imported by its first step."""

import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from fakepg._backend import sites
from fakepg._compat import cpython
from fakepg._compat.patching import Patch, around
from fakepg._device.libraries import uses
from fakepg._drills.logbook import Imports, Logbook
from fakepg._observe.events import Subscriber, Update


class ImportLog(Subscriber):
    def __init__(self, book: Logbook) -> None:
        self._book, self._known, self._variables = book, {*sys.modules}, dict(os.environ)
        self._users_variables: set[str] = set()

    def patches(self) -> list[Patch]:
        why = "A script may set one for a library, before it imports that"
        return [Patch(*cpython.SET_VARIABLE, around(self._set), why)]

    def _set(self, real: Any, variables: Any, name: Any, value: Any) -> None:
        real(variables, name, value)
        if uses.asking_package() in ("", "dotenv") and sites.is_users(sites.current().stack):
            self._users_variables.add(os.fsdecode(name))

    def update_started(self, update: Update) -> None:
        if not self._book.imports:
            owners = {name: _owner_of(name) for name in [*sys.modules] if name not in self._known}
            self._book.imports = Imports(
                modules=[name for name, owner in owners.items() if owner == "library"],
                users_modules={name for name, owner in owners.items() if owner == "user"},
                path=[each for each in map(str, sys.path) if sites.owner(f"{each}/_") != "user"],
                variables=self._variables,
                users_variables={*self._users_variables},
            )


def _owner_of(name: str) -> sites.Owner | None:
    """A library may also put other objects among the modules, or one under a second name."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    if isinstance(spec, ModuleSpec) and spec.name == name and spec.has_location:
        return sites.owner(str(spec.origin))
    return None
