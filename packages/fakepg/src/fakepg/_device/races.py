"""Turns a race that the core has found into its report."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import NamedTuple

from fakepg._backend import sites
from fakepg._compat import cpython, internals
from fakepg._model import Evidence, Finding, Frame, StreamRaceError, text

_OWNERS = ("user", "library", "machinery", "engine")
_ORDER = (
    "Nothing orders the second after the first, so on a GPU the result depends on timing. Before "
    "the second, call `wait_stream` or `wait_event` on its stream."
)
_WAIT = (
    "Nothing orders the second after the first, so on a GPU the result depends on timing. Call "
    "`wait()` on the first's Work before the second, with the second's stream current."
)
_HOST = (
    "The host does not wait for a non_blocking copy, so on a GPU the result depends on timing. "
    "Before the second, call `synchronize` on the copy's stream, or on an event recorded after it."
)
_FREED = (
    "The first's tensor was freed, and CUDA's allocator can give its memory to the second's at "
    "once. Call `record_stream` on it with the first's stream, or keep it until the stream that "
    "allocated it has waited for the first."
)
_THREAD = (
    "Nothing keeps the thread and the step apart, so the thread may see some tensors from before "
    "the step and some from after. Give it copies that are made before it starts, or wait for it "
    "before the next step."
)
_CAUSES = ("streams", "freed", "thread")
"""As `Cause` in csrc/device/interpreter.h."""

_untold: list[Finding] = []
_tell: Callable[[Finding], None] = _untold.append
_told: set[tuple[Evidence, ...]] = set()


def frames_of(lines: Sequence[tuple[CodeType, int]]) -> tuple[Frame, ...]:
    """Of a `Site` of the core: a library's line, if there is one, and then the user's."""
    return tuple(sites.frame_at(code.co_filename, line, code.co_name) for code, line in lines)


class _Party(NamedTuple):
    name: str
    writes: bool
    stream: str
    in_backward: bool
    lines: Sequence[tuple[CodeType, int]]

    def stack(self) -> tuple[Frame, ...]:
        return frames_of(self.lines)

    def doing(self) -> str:
        return f"{self.name} {'writes' if self.writes else 'reads'} it on {self.stream}"

    def evidence(self, label: str) -> Evidence:
        return Evidence(label, self.doing(), self.stack()[::-1])

    def rows(self) -> list[list[str]]:
        phase, (inner, *outer) = "backward" if self.in_backward else None, self.stack() or (None,)
        rows = [
            [self.doing(), text.place(inner, phase), text.plain(inner.code if inner else "", 60)]
        ]
        return rows + [["  called from", str(each), text.plain(each.code, 60)] for each in outer]


def listen(tell: Callable[[Finding], None] | None) -> None:
    """Tell once of each race from now on, caught or not, and of those that nobody has heard of."""
    global _tell
    _tell, earlier = tell or _untold.append, [*_untold]
    _untold.clear()
    _told.clear()
    for finding in earlier:
        _report(finding)


def _report(finding: Finding) -> None:
    if finding.evidence not in _told:
        _told.add(finding.evidence)
        _tell(finding)


def owner_of(code: CodeType) -> int:
    """As `Owner` in csrc/device/bindings.cpp."""
    is_engine = code.co_name == internals.RUN_BACKWARD[1]
    return _OWNERS.index("engine" if is_engine else sites.owner(code.co_filename))


def race_error(
    earlier: tuple[object, ...],
    later: tuple[object, ...],
    dtype: str,
    shape: list[int],
    cause: int,
) -> StreamRaceError:
    first, second = _Party._make(earlier), _Party._make(later)
    tensor = f"a {dtype}{shape} tensor"
    if _CAUSES[cause] == "thread":
        summary = f"a thread and an optimizer's step use {tensor}"
        return _error(first, second, summary, _THREAD, blames_first=True)
    if _CAUSES[cause] == "freed":
        return _error(first, second, "two streams use the memory of a freed tensor", _FREED)
    is_call = "'s stream for group" in first.stream
    advice = _WAIT if is_call else _ORDER
    return _error(first, second, f"two streams use {tensor}", advice, blames_first=is_call)


def host_race_error(
    earlier: tuple[object, ...], later: tuple[object, ...], dtype: str, shape: list[int]
) -> StreamRaceError | None:
    """None where the host's operator is fakepg's own, as an inspector's are."""
    if sites.is_ours(cpython.frame_at(2).f_code.co_filename):  # Past `cuda.untraced`.
        return None
    summary = f"the host and a stream use a pinned {dtype}{shape} tensor"
    return _error(_Party._make(earlier), _Party._make(later), summary, _HOST, blames_first=True)


def _error(
    first: _Party, second: _Party, summary: str, advice: str, blames_first: bool = False
) -> StreamRaceError:
    """The finding's line is that of the work that nothing has waited for, where that is known."""
    rows = (second.evidence("second"), first.evidence("first"))
    finding = Finding(
        kind="stream-race",
        summary=f"{summary}, with no order between them",
        evidence=rows[::-1] if blames_first else rows,
        details=tuple("  " + line for line in text.columns(first.rows() + second.rows())),
        advice=f"{advice} If the race is harmless, pass `--ignore stream-race`.",
    )
    _report(finding)
    stacks, streams = (first.stack(), second.stack()), (first.stream, second.stream)
    return StreamRaceError(str(finding), stacks=stacks, streams=streams, finding=finding)
