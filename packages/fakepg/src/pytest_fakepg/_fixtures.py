"""Decides whether each fixture of a marked test runs on the ranks, or has its value copied."""

import contextlib
import functools
import warnings
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import cloudpickle
import pytest
from _pytest.fixtures import resolve_fixture_function

from pytest_fakepg import _effects
from pytest_fakepg._moving import Moved
from pytest_fakepg._on_rank import BUILT_IN, Node, PytestConfig, Setup

# pytest's fixtures that call the user's methods: the start of each name, and the methods.
_XUNIT = {
    "_unittest_setUpClass_": ("cls", "setUpClass"),
    "_unittest_setup_method_": ("instance", "setup_method"),
    "_xunit_setup_class_": ("cls", "setup_class"),
    "_xunit_setup_method_": ("instance", "setup_method"),
    "_xunit_setup_function_": ("module", "setup_function"),
    "_xunit_setup_module_": ("module", "setup_module", "setUpModule"),
}


class Fixtures:
    def __init__(self, item: pytest.Function, on_ranks: Collection[str]) -> None:
        self._item, self._request, self._on_ranks = item, vars(item)["_request"], on_ranks
        self._planned: dict[object, Any] = {}
        if isinstance(on_ranks, str) or {*on_ranks} - {*item.fixturenames}:
            expected = "expected on_ranks to be a list of the test's fixtures"
            pytest.fail(f"{expected}, got {on_ranks!r}", pytrace=False)

    def for_their_effects(self) -> list[Setup]:
        """In the order in which pytest has set them up."""
        active = list(self._request._fixture_defs.values())
        planned = (self._plan(each) for each in active if self._has_effects(each))
        return [each for each in planned if isinstance(each, Setup)]

    def arguments(self) -> dict[str, Any]:
        names = vars(self._item)["_fixtureinfo"].argnames
        return {name: self._argument(name, None) for name in names}

    def _argument(self, name: str, of: Any) -> Any:
        if name == "request":
            return self._stand_in_for_request(of)
        if name == "pytestconfig":
            return _config(self._item.config)
        active = self._request._fixture_defs[name]
        if of is not None and of.argname == name:  # It overrides a fixture of its own name.
            every = vars(self._item)["_fixtureinfo"].name2fixturedefs[name]
            active = every[every.index(of) - 1]
        return self._plan(active)

    def _has_effects(self, fixture: Any) -> bool:
        is_moved = type(fixture.cached_result[0]) is Moved or fixture.argname in self._on_ranks
        return is_moved or self._effects(fixture).on_process

    def _effects(self, fixture: Any) -> _effects.Effects:
        for start, (owner, *names) in _XUNIT.items():
            if fixture.argname.startswith(start):
                methods = (getattr(getattr(self._item, owner), name, None) for name in names)
                return _effects.of(next(filter(None, methods), None))
        return _effects.of(fixture.func)

    def _plan(self, fixture: Any) -> Any:
        """A `Setup`, or else the value."""
        if fixture not in self._planned:
            self._planned[fixture] = self._decide(fixture)
        return self._planned[fixture]

    def _decide(self, fixture: Any) -> Any:
        name, value = fixture.argname, fixture.cached_result[0]
        is_pytests = fixture.func.__module__.startswith("_pytest.") and not name.startswith("_")
        if is_pytests and name in BUILT_IN:
            return Setup(name, BUILT_IN[name], {})
        effects, error = self._effects(fixture), _pickling_error(value)
        if type(value) is Moved or name in self._on_ranks or error:
            setup = Setup(name, fixture.func, {}) if is_pytests else self._setup(fixture)
            if problem := (error or "it is pytest's own") if is_pytests else _pickling_error(setup):
                pytest.fail(
                    f"the fixture {name!r} cannot be sent to the ranks ({problem}). Make "
                    "its value in the test, or call fakepg.spawn from a test with no marker",
                    pytrace=False,
                )
            # What pytest has set up too, it tears down.
            setup.tears_down = type(value) is Moved or name in self._on_ranks or effects.outside
            return setup
        if not effects.on_process:
            return value
        why = "it also writes files or starts something, which each rank would repeat"
        if not effects.outside:
            try:
                if not (why := _pickling_error(setup := self._setup(fixture)) or ""):
                    setup.copy = (value,)
                    return setup
            except pytest.fail.Exception as failure:
                why = str(failure).partition(". Make")[0]
        warnings.warn(Setup.lost(name, why), stacklevel=1)
        return value

    def _setup(self, fixture: Any) -> Setup:
        arguments = {name: self._argument(name, fixture) for name in fixture.argnames}
        with warnings.catch_warnings():  # pytest has given its own already.
            warnings.simplefilter("ignore")
            function = resolve_fixture_function(fixture, self._request)
        return Setup(fixture.argname, function, arguments)

    def _stand_in_for_request(self, fixture: Any) -> Setup:
        item = self._item
        marks = [each for each in item.iter_markers() if not _pickling_error(each)]
        facts = {
            "node": Node(item.name, item.nodeid, marks),
            "config": _config(item.config),
            "fixturenames": [*item.fixturenames],
            "module": SimpleNamespace(__name__=item.module.__name__, __file__=str(item.path)),
            **{name: getattr(item, name) for name in ("cls", "instance", "function", "path")},
        }
        given = getattr(getattr(item, "callspec", None), "params", {})
        if fixture is not None and fixture.argname in given:
            facts["param"] = given[fixture.argname]
        return Setup("request", BUILT_IN["request"], facts)


def _pickling_error(value: object) -> str | None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


@functools.cache
def _config(config: pytest.Config) -> PytestConfig:
    ini = {}
    for name in vars(config)["_parser"]._inidict:
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ini[name] = config.getini(name)
    options, ini = (
        {name: value for name, value in each.items() if not _pickling_error(value)}
        for each in (vars(config.option), ini)
    )
    return PytestConfig(SimpleNamespace(**options), ini, config.rootpath)
