"""Extends the functions of torch that do not ask a tensor's type, and would lose it."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Make calls of a method go to `wrapper`, with the method before their own arguments."""
    own = getattr(owner, name)

    @functools.wraps(own)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(own, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_in_place(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrap` by changing the function object, so that references taken earlier get it too."""
    function = inspect.unwrap(getattr(owner, name))
    if not isinstance(function, FunctionType) or function.__closure__:  # A library's replacement.
        wrap(owner, name, wrapper)
        return
    own = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    own.__kwdefaults__ = function.__kwdefaults__
    own.__annotations__ = function.__annotations__
    vars(function)["__wrapped__"] = own  # For its signature.
    function.__defaults__, function.__kwdefaults__ = None, {"_wrapper": wrapper, "_own": own}
    function.__code__ = _redirect.__code__


def _redirect(*args: Any, _wrapper: Callable[..., Any], _own: Any, **kwargs: Any) -> Any:
    """This code runs with another module's globals, so it takes all that it needs as defaults."""
    return _wrapper(_own, *args, **kwargs)


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Importing these modules here would add seconds to every start."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _OnImport(name, patch))


class _OnImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch
        self._is_finding = False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_finding = False

        def execute_and_patch(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
            execute(module)
            self._patch(module)

        wrap(spec.loader, "exec_module", execute_and_patch)
        return spec  # type: ignore[no-any-return]
