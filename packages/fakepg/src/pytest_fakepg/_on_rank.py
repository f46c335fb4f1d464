"""A marked test's side in a rank: its fixtures, its warnings, its outcome and its coverage."""

import contextlib
import functools
import inspect
import logging
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
from _pytest import capture
from _pytest import logging as pytest_logging

from fakepg._rank.member import SkippedRank

_NO_NEWS = ("no-data-collected", "module-not-measured", "module-not-imported")
_unfinished: list[object] = []
"""Fixtures that are not to be torn down here, as dropping a generator would."""


class Failed(Exception):
    """pytest's own outcomes cannot be pickled."""


class Skipped(SkippedRank):
    """The arguments are "skip" or "xfail", and the reason."""


@dataclass(eq=False)
class Setup:
    """A fixture that runs on each rank."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    """Values, and other `Setup`s."""
    tears_down: bool = True
    copy: tuple[Any] | None = None
    """If it runs again only for its patches: the value to fall back on."""

    @staticmethod
    def lost(name: str, why: str) -> Warning:
        return pytest.PytestWarning(
            f"what the fixture {name!r} patches or seeds does not reach the ranks: {why}. Put that "
            f"in a fixture of its own, or mark the test with world(..., on_ranks=[{name!r}])"
        )


@dataclass(frozen=True)
class Node:
    name: str
    nodeid: str
    marks: Sequence[pytest.Mark]

    def iter_markers(self, name: str | None = None) -> Iterator[pytest.Mark]:
        return (each for each in self.marks if name in (None, each.name))

    def get_closest_marker(self, name: str, default: Any = None) -> Any:
        return next(self.iter_markers(name), default)


@dataclass(frozen=True)
class PytestConfig:
    option: SimpleNamespace
    ini: dict[str, Any]
    rootpath: Path

    def getoption(self, name: str, *default: Any) -> Any:
        return getattr(self.option, name.lstrip("-").replace("-", "_"), *default)

    def getini(self, name: str) -> Any:
        return self.ini[name]


def _request(**facts: Any) -> Iterator[object]:
    with contextlib.ExitStack() as stack:
        yield SimpleNamespace(addfinalizer=stack.callback, **facts)


def _monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    yield pytest.MonkeyPatch()


def _recwarn() -> Iterator[pytest.WarningsRecorder]:
    with pytest.WarningsRecorder(_ispytest=True) as recorder:
        warnings.simplefilter("default")
        yield recorder


def _caplog() -> Iterator[pytest.LogCaptureFixture]:
    handler, stash = pytest_logging.LogCaptureHandler(), pytest.Stash()
    handler.setFormatter(logging.Formatter(pytest_logging.DEFAULT_LOG_FORMAT))
    stash[pytest_logging.caplog_handler_key] = handler
    stash[pytest_logging.caplog_records_key] = {"call": handler.records}
    logging.getLogger().addHandler(handler)
    item: Any = SimpleNamespace(stash=stash)
    yield pytest.LogCaptureFixture(item, _ispytest=True)


def _capturing(kind: Any) -> Iterator[object]:
    request: Any = None
    fixture: Any = pytest.CaptureFixture(kind, request, _ispytest=True)
    fixture._start()
    try:
        yield fixture
    finally:
        fixture.close()


BUILT_IN: dict[str, Callable[..., Any]] = {
    "request": _request,
    "monkeypatch": _monkeypatch,
    "recwarn": _recwarn,
    "caplog": _caplog,
    "capsys": functools.partial(_capturing, capture.SysCapture),
    "capsysbinary": functools.partial(_capturing, capture.SysCaptureBinary),
    "capfd": functools.partial(_capturing, capture.FDCapture),
    "capfdbinary": functools.partial(_capturing, capture.FDCaptureBinary),
}
"""pytest's own fixtures that belong to one process."""


class _Fixtures:
    def __init__(self) -> None:
        self._values: dict[Setup, Any] = {}
        self._started: list[tuple[Setup, Any]] = []

    def value(self, planned: Any) -> Any:
        __tracebackhide__ = True
        if not isinstance(planned, Setup):
            return planned
        if planned not in self._values:
            try:
                self._values[planned] = self._set_up(planned)
            except Exception as error:
                if planned.copy is None:
                    raise
                warnings.warn(Setup.lost(planned.name, f"it raised {error!r} there"), stacklevel=1)
                (self._values[planned],) = planned.copy
        return self._values[planned]

    def _set_up(self, setup: Setup) -> Any:
        __tracebackhide__ = True
        if request := setup.arguments.get("request"):
            request.tears_down = setup.tears_down and setup.copy is None
        value = setup.function(**{name: self.value(each) for name, each in setup.arguments.items()})
        if not inspect.isgeneratorfunction(setup.function):
            return value
        _unfinished.append(value)
        first = next(value)
        self._started.append((setup, value))
        return first

    def tear_down(self, has_passed: bool) -> None:
        """After a failure, a fixture could wait for ranks that never come."""
        __tracebackhide__ = True
        for setup, generator in reversed(self._started):
            is_capture = isinstance(setup.function, functools.partial) and setup.name in BUILT_IN
            if is_capture or (has_passed and setup.tears_down and setup.copy is None):
                next(generator, None)


class _Result(unittest.TestResult):
    """It raises the first outcome that is not a success."""

    def addError(self, test: object, error: Any) -> None:
        __tracebackhide__ = True
        raise error[1]

    def addFailure(self, test: object, error: Any) -> None:
        __tracebackhide__ = True
        raise error[1]

    def addSubTest(self, test: object, subtest: object, error: Any) -> None:
        if error:
            pytest.fail(f"{subtest}: {error[1]!r}")

    def addSkip(self, test: object, reason: str) -> None:
        pytest.skip(reason)

    def addExpectedFailure(self, test: object, error: object) -> None:
        pytest.xfail()

    def addUnexpectedSuccess(self, test: object) -> None:
        pytest.fail("unexpected success")


def run_case(case: unittest.TestCase) -> None:
    __tracebackhide__ = True
    case(result=_Result())


class RankOutput(NamedTuple):
    warnings: list[tuple[str, type[Warning], str, int]]
    coverage: bytes | None


@dataclass(frozen=True)
class Test:
    function: Callable[..., object]
    arguments: dict[str, Any]
    effects: Sequence[Setup]
    warning_filters: list[Any]
    log_level: int
    coverage: dict[str, Any] | None

    def __call__(self) -> RankOutput:
        __tracebackhide__ = True
        logging.getLogger().setLevel(self.log_level)
        measuring = None
        if self.coverage:
            import coverage

            measuring = coverage.Coverage(data_file=None, **self.coverage)
            measuring.set_option("run:disable_warnings", list(_NO_NEWS))
            measuring.start()
        try:
            with warnings.catch_warnings(record=True) as log:
                vars(warnings)["filters"][:] = self.warning_filters
                self._run()
        except (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest) as outcome:
            name = "xfail" if isinstance(outcome, pytest.xfail.Exception) else "skip"
            raise Skipped(name, getattr(outcome, "msg", str(outcome))) from None
        except pytest.fail.Exception as outcome:
            raise Failed(outcome.msg or "").with_traceback(outcome.__traceback__) from None
        if measuring:
            measuring.stop()
        shown = [(str(each.message), each.category, each.filename, each.lineno) for each in log]
        return RankOutput(shown, measuring.get_data().dumps() if measuring else None)

    def _run(self) -> None:
        __tracebackhide__ = True
        fixtures, has_passed = _Fixtures(), False
        try:
            for each in self.effects:
                fixtures.value(each)
            self.function(**{name: fixtures.value(each) for name, each in self.arguments.items()})
            has_passed = True
        finally:
            fixtures.tear_down(has_passed)
