"""Runs a script or a module as `python` would."""

import gc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType


@dataclass(frozen=True)
class Script:
    target: str
    arguments: Sequence[str]
    is_module: bool = False

    def check(self) -> None:
        """Raises ValueError if there is no such script or module."""
        target, top = self.target, self.target.partition(".")[0]
        if self.is_module:
            found = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
            if not top or not (found or top in sys.modules or importlib.util.find_spec(top)):
                raise ValueError(
                    f"there is no module {target!r} here or among the installed packages"
                )
        elif not os.path.exists(target):
            raise ValueError(f"there is no script {target!r}. To run a module, put -m before it")

    def file(self) -> str | None:
        """The file that runs, as far as that can be told without importing anything."""
        if not self.is_module:
            return self.target
        start = os.path.join(*self.target.split("."))
        ends = (f"{start}.py", os.path.join(start, "__main__.py"))
        paths = (os.path.join(folder, end) for folder in (os.getcwd(), *sys.path) for end in ends)
        return next(filter(os.path.isfile, paths), None)

    def __call__(self) -> None:
        """Run it as `__main__`."""
        sys.argv = [self.target, *self.arguments]
        if self.is_module:
            sys.path[0] = os.getcwd()
            _globals.append(runpy.run_module(self.target, run_name="__main__", alter_sys=True))
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(self.target))
            _globals.append(runpy.run_path(os.path.abspath(self.target), run_name="__main__"))


_globals: list[dict[str, object]] = []


def forget() -> None:
    """Finalise what the script left in its globals, as the interpreter would on its way out."""
    _globals.clear()
    gc.collect()


def own_traceback(error: BaseException) -> TracebackType | None:
    """The error's traceback, from the first frame that is not the launcher's."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    launcher = (package, "<frozen runpy>", runpy.__file__)
    start: TracebackType | None = error.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith(launcher):
        start = start.tb_next
    return start


def format_error(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, own_traceback(error)))
