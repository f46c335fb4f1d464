"""Draws a checked schedule: a row for each rank, with time running to the right."""

import string
from typing import NamedTuple

from pipecomm._actions import BACKWARD, FORWARD, INPUT, WEIGHT, Action

_LETTERS = {FORWARD: "F", BACKWARD: "B", INPUT: "I", WEIGHT: "W"}
_HUES = {FORWARD: 212, BACKWARD: 140, INPUT: 175, WEIGHT: 38}
_CELL, _MARGIN = 28, 60


class Chart(NamedTuple):
    spans: list[list[tuple[float, float, Action]]]
    """For each rank, the start and the end of each action."""
    stages: tuple[tuple[int, ...], ...]
    time: float
    caption: str


def _rows(chart: Chart) -> tuple[list[list[tuple[float, float, str, str, int]]], float]:
    """Each action's start, end, kind, label and chunk, in units of the shortest, and the total."""
    unit = min((end - start for row in chart.spans for start, end, _ in row), default=1)
    rows = []
    for row, stages in zip(chart.spans, chart.stages, strict=True):
        cells = []
        for start, end, (kind, stage, microbatch) in row:
            chunk = stages.index(stage)
            mark = string.ascii_lowercase[chunk % 26] * (len(stages) > 1)
            cells.append(
                (start / unit, end / unit, kind, f"{_LETTERS[kind]}{microbatch}{mark}", chunk)
            )
        rows.append(cells)
    return rows, chart.time / unit


def text(chart: Chart) -> str:
    rows, total = _rows(chart)
    width = 1 + max((len(cell[3]) for row in rows for cell in row), default=0)
    lines = []
    for rank, row in enumerate(rows):
        line = ""
        for start, end, _, label, _ in row:
            line = (line.ljust(round(start * width) - 1, ".") + " ")[: round(start * width)]
            line += label.ljust(round(end * width) - len(line) - 1, "-") + " "
        line = line.ljust(round(total * width) - 1, ".").rstrip()
        lines.append(f"rank {rank:<{len(str(len(rows) - 1))}}  {line}")
    return "\n".join([*lines, chart.caption])


def svg(chart: Chart) -> str:
    rows, total = _rows(chart)
    width, height = max(_MARGIN + total * _CELL + 8, 360), (len(rows) + 1) * _CELL + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height}" '
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for rank, row in enumerate(rows):
        y = 4 + rank * _CELL
        parts.append(f'<text x="6" y="{y + 18}">rank {rank}</text>')
        parts.append(
            f'<rect x="{_MARGIN}" y="{y}" width="{total * _CELL:g}" height="{_CELL}" fill="#eee"/>'
        )
        for start, end, kind, label, chunk in row:
            x, size = _MARGIN + start * _CELL, (end - start) * _CELL
            fill = f"hsl({_HUES[kind]},65%,{82 - 18 * (chunk % 2)}%)"
            parts.append(
                f'<rect x="{x:g}" y="{y}" width="{size:g}" height="{_CELL}" fill="{fill}" '
                f'stroke="white"/><text x="{x + size / 2:g}" y="{y + 18}" text-anchor="middle">'
                f"{label}</text>"
            )
    parts.append(f'<text x="{_MARGIN}" y="{height - 10}">{chart.caption}</text></svg>\n')
    return "\n".join(parts)
