"""`fakepg.Recording` and `fakepg.load`."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fakepg._model import file, schema, summary
from fakepg._model.op import Op
from fakepg._model.plan import Plan
from fakepg._model.rank_plan import KINDS
from fakepg._model.report import Check, Report
from fakepg._model.spool import Spool
from fakepg._model.values import Values

_NO_OUTCOME = (
    "the release that saved this report did not record whether enough was checked. Run "
    "`fakepg check` again."
)


@dataclasses.dataclass(frozen=True)
class Run:
    """All that a recording's file holds. Iterating reads its calls."""

    spool: Spool = dataclasses.field(default_factory=Spool)
    job: dict[str, Any] = dataclasses.field(default_factory=dict)
    plan: Plan | None = None
    fault: str | None = None
    check: Report | None = None
    values: Values | None = None

    def findings(self) -> dict[str, Any]:
        plan, check = (each and dataclasses.asdict(each) for each in (self.plan, self.check))
        return {"plan": plan, "fault": self.fault, "check": check}

    def save(self, path: str | os.PathLike[str]) -> None:
        values = self.values and dataclasses.asdict(self.values)
        file.write(Path(path), self.job, *self.spool.blocks(), self.findings() | {"values": values})

    def __iter__(self) -> Iterator[Op]:
        return file.decode(self.spool.lines(), "the recording")

    def __str__(self) -> str:
        return summary.table(summary.rows(self))


class Recording:
    """The calls of a run, in order. As text, it is a table by group, kind and line.

    Iterating reads the calls one at a time, in bounded memory.
    """

    def __init__(self, _run: Run | None = None) -> None:
        self._run = _run or Run()
        self._ops: list[Op] = []

    @property
    def plan(self) -> Plan | None:
        """What `fakepg plan` found, if that made the recording."""
        return self._run.plan

    @property
    def check(self) -> Check | None:
        """What `fakepg check` found, if that made the recording."""
        return Check(**vars(self._run.check)) if self._run.check else None

    @property
    def ops(self) -> list[Op]:
        """Every call so far."""
        if len(self._ops) != len(self):
            self._ops = list(self)
        return self._ops

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recording whole. If that fails, a file that was at `path` stays as it was."""
        self._run.save(path)

    def __iter__(self) -> Iterator[Op]:
        return iter(self._run)

    def __len__(self) -> int:
        return self._run.spool.calls

    def __str__(self) -> str:
        return str(self._run)

    def __repr__(self) -> str:
        return f"<Recording of {len(self):,} calls>"


def load(path: str | os.PathLike[str]) -> Recording:
    """Read a saved recording. Raises `RecordingError` unless all of it is there and valid."""
    return Recording(read(path))


def read(path: str | os.PathLike[str]) -> Run:
    name, spool = os.fspath(path), Spool()
    with open(name, "rb") as stream:
        reader = file.Reader(stream, name)
        collections.deque(file.decode(map(spool.add_line, reader.body()), name), maxlen=0)

    def part(key: str, kind: Any) -> Any:
        try:
            found = schema.reader(kind | None, most=2**100)(reader.findings.get(key))
            if found and not _WHOLE.get(kind, bool)(found):
                raise ValueError("it is incomplete")
        except (KeyError, TypeError, ValueError) as error:
            raise file.damaged(name, f"its {key}: {str(error)[:200]}") from None
        return found

    fault = None if (given := reader.findings.get("fault")) is None else str(given)
    plan, check, values = part("plan", Plan), part("check", Report), part("values", Values)
    if check and check.has_finished and "inconclusive" not in reader.findings["check"]:
        check = dataclasses.replace(check, inconclusive=(_NO_OUTCOME,))
    return Run(spool, reader.job, plan, fault, check, values)


def _is_whole_plan(plan: Plan) -> bool:
    samples = (sample for rank in plan.ranks for sample in rank.memory)
    return bool(plan.ranks) and all(len(each.allocated) == len(KINDS) for each in samples)


_WHOLE: dict[type, Callable[[Any], bool]] = {Plan: _is_whole_plan, Values: Values.is_whole}
