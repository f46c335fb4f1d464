"""Notes the libraries that a rank has imported by its first step."""

import os
import sys
from importlib.machinery import ModuleSpec

from fakepg._backend import sites
from fakepg._drills.logbook import Imports, Logbook
from fakepg._observe.events import Subscriber, Update


class ImportLog(Subscriber):
    def __init__(self, book: Logbook) -> None:
        self._book, self._known, self._variables = book, {*sys.modules}, dict(os.environ)

    def update_started(self, update: Update) -> None:
        if not self._book.imports:
            new = [name for name in [*sys.modules] if name not in self._known]
            path = [each for each in map(str, sys.path) if sites.owner(f"{each}/_") != "user"]
            modules = [*filter(is_installed, new)]
            self._book.imports = Imports(modules, path, self._variables, dict(os.environ))


def is_installed(name: str) -> bool:
    """A library may also put other objects there, or a module under a second name."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    if not (isinstance(spec, ModuleSpec) and spec.name == name):
        return False
    return sites.owner(spec.origin or "<none>") == "library"
