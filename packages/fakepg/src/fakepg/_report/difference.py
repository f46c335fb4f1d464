"""What changed between two recordings."""

import collections
import os

from fakepg._model import Plan, Run, summary, text

Key = tuple[str, int, str, str, str, str]


def _totals(run: Run) -> tuple[dict[Key, list[int]], dict[Key, str]]:
    """A line is known by its file's name and its text, so moving it changes nothing."""
    totals: dict[Key, list[int]] = collections.defaultdict(lambda: [0, 0, 0])
    places = {}
    for row in summary.rows(run):
        file, code = (
            (os.path.basename(row.source.file), row.source.code) if row.source else ("", "")
        )
        key = (row.group, row.group_size, row.kind, row.phase or "", file, code)
        for index, count in enumerate((row.calls, row.sent_bytes, row.received_bytes)):
            totals[key][index] += count
        places[key] = text.place(row.source, row.phase)
    return totals, places


def _change(old: str, new: str) -> str:
    return old if old == new else f"{old} -> {new}"


def _size_change(old: int, new: int) -> str:
    looks_same = old != new and text.size(old) == text.size(new)
    return f"{new - old:+,} B" if looks_same else _change(text.size(old), text.size(new))


def communication(before: Run, after: Run) -> list[str]:
    (old, old_places), (new, new_places) = _totals(before), _totals(after)
    rows = [["group", "size", "kind", "calls", "sent", "received", "line", ""]]
    for key, place in {**old_places, **new_places}.items():
        if (was := old[key]) != (now := new[key]):
            sizes = map(_size_change, was[1:], now[1:])
            calls = _change(f"{was[0]:,}", f"{now[0]:,}")
            group, size, kind, *_, code = key
            rows.append([group, f"{size:,}", kind, calls, *sizes, place, text.plain(code, 48)])
    return text.columns(rows, (1, 3, 4, 5)) if rows[1:] else []


def memory(before: Plan, after: Plan, tolerance: float) -> list[str]:
    """Nothing, unless the verdict changed or a peak moved by over the fraction `tolerance`."""
    old, new = before.worst, after.worst
    peaks = {
        "peak allocated": (old.peak_allocated, new.peak_allocated),
        "peak reserved": (old.peak_reserved, new.peak_reserved),
    }
    if before.fits == after.fits and all(abs(b - a) <= tolerance * a for a, b in peaks.values()):
        return []
    parts = {kind: (size, new.at_peak.get(kind, 0)) for kind, size in old.at_peak.items()}
    rows = [
        [name, _change(text.size(a), text.size(b)), f"{b / a - 1:+.1%}" if a else ""]
        for name, (a, b) in {**parts, **peaks}.items()
        if a != b
    ]
    rows.append(
        ["step", _change(text.duration(before.step_seconds), text.duration(after.step_seconds)), ""]
    )
    rows.append(
        ["verdict", _change(*("fits" if p.fits else "does not fit" for p in (before, after))), ""]
    )
    return text.columns(rows, (2,))
