"""`fakepg.Recording` and `fakepg.load`."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fakepg._model import file, schema, summary
from fakepg._model.op import Op
from fakepg._model.plan import Plan
from fakepg._model.rank_plan import KINDS
from fakepg._model.spool import Spool


@dataclasses.dataclass(frozen=True)
class Run:
    """All that a recording's file holds. Iterating reads its calls."""

    spool: Spool = dataclasses.field(default_factory=Spool)
    job: dict[str, Any] = dataclasses.field(default_factory=dict)
    plan: Plan | None = None
    fault: str | None = None

    def findings(self) -> dict[str, Any]:
        return {"plan": self.plan and dataclasses.asdict(self.plan), "fault": self.fault}

    def save(self, path: str | os.PathLike[str]) -> None:
        file.write(Path(path), self.job, *self.spool.blocks(), self.findings())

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
    plan, fault = reader.findings.get("plan"), reader.findings.get("fault")
    try:
        plan = schema.reader(Plan | None, most=2**100)(plan)
        samples = [sample for rank in plan.ranks for sample in rank.memory] if plan else []
        if (plan and not plan.ranks) or any(len(each.allocated) != len(KINDS) for each in samples):
            raise ValueError("it is incomplete")
    except (KeyError, TypeError, ValueError) as error:
        raise file.damaged(name, f"its plan: {str(error)[:200]}") from None
    return Run(spool, reader.job, plan, None if fault is None else str(fault))
