"""Keeps account of the steps whose calls or lines differ from the first one's.

A gradient that was right in one kind of step says nothing about another kind.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Stack, at_line
from fakepg._model import text

Pattern = tuple[int, ...]
"""A kind of step, by each rank's digest of its calls and lines."""

_NOT_AGAIN = "it did not come again when it was expected"
_NOT_WHOLE = "it is not whole on every rank's tape"


@dataclass(frozen=True)
class Gap:
    """The gradients that were not decided in any step of one kind."""

    step: int
    stack: Stack
    why: str
    names: frozenset[str] | None = None
    """None stands for all."""

    def __str__(self) -> str:
        whose = f"{text.names(sorted(self.names), 4)} in " if self.names else ""
        return (
            f"The gradients of {whose}step {self.step}{at_line(self.stack)}, whose calls or lines "
            f"differ from those of the steps that were checked: {self.why}."
        )


class Kinds:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._open: dict[Pattern, dict[str, tuple[int, str]]] = {}  # With an update, and why.

    def __contains__(self, pattern: Pattern) -> bool:
        return pattern in self._open

    def open_in(self, pattern: Pattern) -> Collection[str]:
        return self._open[pattern].keys()

    def note(self, pattern: Pattern, update: int, undecided: Mapping[str, str]) -> None:
        """An update has been judged. `undecided` says why, for each parameter that it left."""
        traces = (each for each in self._layout.traces.values() if update in each.updates)
        samples = (each for trace in traces for each in trace.updates[update].samples.items())
        pushed = {key.name for key, sample in samples if sample.is_pushed}
        left = {name: (update, why) for name, why in undecided.items() if name in pushed}
        earlier = self._open.get(pattern, left)
        self._open[pattern] = {
            name: left.get(name, each)
            for name, each in earlier.items()
            if name in left or name not in pushed
        }

    def gaps(self, right: Collection[str]) -> list[Gap]:
        """In order. Parameters that are `right` in no step are accounted for elsewhere."""
        traces, found = self._layout.traces.values(), []
        for left in self._open.values():
            # The first update may set things up.
            if names := [name for name, (update, _) in left.items() if update and name in right]:
                update, why = left[names[0]]
                first = next(each.updates[update] for each in traces if update in each.updates)
                found.append(Gap(first.step, first.stack, why, frozenset(names)))
        judged = {digest for pattern in self._open for digest in pattern}
        for trace in traces if judged else ():
            # The first two may set things up, or be needed to see how updates reach the model.
            later = (e for index, e in trace.updates.items() if index > 1 and not e.is_replayed)
            found += [Gap(e.step, e.stack, _NOT_WHOLE) for e in later if e.pattern not in judged]
            found += [Gap(step, stack, _NOT_AGAIN) for step, stack in trace.untaped.values()]
        by_line: dict[tuple[Stack, frozenset[str] | None], Gap] = {}
        for gap in sorted(found, key=lambda each: each.step):
            by_line.setdefault((gap.stack, gap.names), gap)
        return [*by_line.values()]
