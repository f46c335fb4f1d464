"""A recording's totals by group, kind and line."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fakepg._model import text
from fakepg._model.op import Frame, Op
from fakepg._model.ranks import describe_ranks

FIGURES = (1, 3, 4, 5)
"""The columns of `cells` that hold numbers."""


@dataclass
class Row:
    group: str
    group_size: int
    kind: str
    source: Frame | None
    phase: str | None
    calls: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    ranks: set[int] = field(default_factory=set)


def rows(ops: Iterable[Op]) -> list[Row]:
    """The groups with the most traffic first, and within a group its largest rows first."""
    found: dict[tuple[Any, ...], Row] = {}
    for op in ops:
        key = (str(op.group), op.group.size, op.kind, op.source, op.phase)
        if (row := found.get(key)) is None:
            row = found[key] = Row(*key)
        row.calls += 1
        row.sent_bytes += op.sent_bytes
        row.received_bytes += op.received_bytes
        row.ranks.add(op.rank)

    traffic: dict[str, int] = {}
    for row in found.values():
        traffic[row.group] = traffic.get(row.group, 0) + row.sent_bytes + row.received_bytes
    by_size = sorted(found.values(), key=lambda row: -row.sent_bytes - row.received_bytes)
    return sorted(by_size, key=lambda row: (-traffic[row.group], row.group))


def table(summary: list[Row]) -> str:
    if not summary:
        return "No calls to torch.distributed."
    return "\n".join(text.columns(cells(summary), right=FIGURES))


def cells(summary: list[Row]) -> list[list[str]]:
    several = len({rank for row in summary for rank in row.ranks}) > 1
    cells = [["group", "size", "kind", "calls", "sent", "received", "by", "line", ""]]
    for row in summary:
        sizes = (text.size(row.sent_bytes), text.size(row.received_bytes))
        where = (describe_ranks(sorted(row.ranks)), text.place(row.source, row.phase))
        code = text.plain(row.source.code, 48) if row.source else ""
        cells.append(
            [row.group, f"{row.group_size:,}", row.kind, f"{row.calls:,}", *sizes, *where, code]
        )
    calls, sent, received = _totals(summary).values()
    cells.append(["total", "", "", f"{calls:,}", text.size(sent), text.size(received), "", "", ""])
    return cells if several else [row[:6] + row[7:] for row in cells]


def as_json(summary: list[Row]) -> dict[str, Any]:
    plain = [
        {**vars(r), "source": r.source and vars(r.source), "ranks": sorted(r.ranks)}
        for r in summary
    ]
    return {**_totals(summary), "rows": plain}


def _totals(summary: list[Row]) -> dict[str, int]:
    names = ("calls", "sent_bytes", "received_bytes")
    return {name: sum(getattr(row, name) for row in summary) for name in names}
