"""The page's charts, as SVG."""

import functools
from collections.abc import Callable, Iterable
from html import escape

from fakepg._model import Plan, text
from fakepg._model.rank_plan import KINDS, RankPlan, Sample, Span

_WIDTH, _LEFT, _RIGHT = 1000, 150, 12
_PLOT = _WIDTH - _LEFT - _RIGHT
_COLOURS = ("#3b6fb6", "#e08a2e", "#3d9a6a", "#a05fb4", "#d9b52c", "#8b949e", "#d1584f", "#2aa7b8")
_SHADES = {"forward": 0, "backward": 1, "optimizer": 2, "recompute": 4, "send": 0, "recv": 2}
_SHADES |= {"all_gather": 7, "reduce_scatter": 3, "all_reduce": 6, "barrier": 1, "broadcast": 4}


def safe(value: object, most: int = 500) -> str:
    """Text from a recording, which stays text."""
    return escape(text.plain(str(value), most))


def _tag(name: str, inside: str = "", **attributes: object) -> str:
    """`inside` is markup. The attributes are our own numbers and words."""
    shown = (
        f' {key.rstrip("_").replace("_", "-")}="{round(v, 2) if isinstance(v, float) else v}"'
        for key, v in attributes.items()
    )
    return f"<{name}{''.join(shown)}>{inside}</{name}>"


def _svg(label: str, height: int, parts: Iterable[str], colours: dict[str, int]) -> str:
    box = f"0 0 {_WIDTH} {height}"
    keys = (
        _tag("span", _tag("i", style=f"background:{_COLOURS[colour]}") + safe(name))
        for name, colour in colours.items()
    )
    picture = _tag("svg", "".join(parts), viewBox=box, role="img", aria_label=label)
    return picture + _tag("p", " ".join(keys), class_="legend")


def _label(words: str, y: float) -> str:
    return _tag("text", safe(words, 24), x=_LEFT - 6, y=y, text_anchor="end")


def _axis(y: int, labels: list[str]) -> list[str]:
    last = len(labels) - 1
    anchors = ["start", *["middle"] * (last - 1), "end"]
    return [
        _tag("text", label, x=_LEFT + _PLOT * index / last, y=y, text_anchor=anchor)
        for index, (label, anchor) in enumerate(zip(labels, anchors, strict=True))
    ]


def memory(plan: Plan, rank: RankPlan) -> str:
    if not rank.memory:
        return ""
    height, limit = 240, plan.capacity - rank.allowance
    # A job that is far from the limit would be a flat line under it.
    top = max(rank.peak_reserved, limit if 2 * rank.peak_reserved > limit else 0, 1) * 1.08
    end = rank.memory[-1].time or 1

    def points(size_of: Callable[[Sample], int]) -> list[str]:
        return [
            f"{_LEFT + _PLOT * each.time / end:.1f},{height * (1 - size_of(each) / top):.1f}"
            for each in rank.memory
        ]

    edges = [points(functools.partial(_stacked, count)) for count in range(len(KINDS) + 1)]
    parts = [
        _tag("polygon", _tag("title", kind), points=" ".join(upper + lower[::-1]), fill=colour)
        for kind, lower, upper, colour in zip(KINDS, edges, edges[1:], _COLOURS, strict=False)
    ]
    reserved = " ".join(points(lambda each: each.reserved))
    parts.append(_tag("polyline", class_="reserved", points=reserved))
    levels = {"allocated": rank.peak_allocated, "reserved": rank.peak_reserved, "usable": limit}
    free = float(height)  # Labels that are close together are moved up.
    for name, size in sorted(levels.items(), key=lambda level: level[1]):
        if 0 <= size <= top:
            y = height * (1 - size / top)
            free = min(y + 4, free - 13)
            parts.append(_tag("line", class_=name, x1=_LEFT, x2=_LEFT + _PLOT, y1=y, y2=y))
            parts.append(_label(f"{name} {text.size(size)}", max(free, 10)))
    parts += _axis(height + 16, [text.duration(end * index / 4) for index in range(5)])
    return _svg("Memory over time", height + 22, parts, {k: i for i, k in enumerate(KINDS)})


def _stacked(count: int, sample: Sample) -> int:
    return sum(sample.allocated[:count])


def timeline(ranks: dict[int, list[Span]], has_times: bool) -> str:
    everything = [span for spans in ranks.values() for span in spans]
    if not everything:
        return ""
    start = min(span.start for span in everything)
    length = max(span.start + span.seconds for span in everything) - start or 1
    parts, used, y = [], {}, 0
    for rank, spans in ranks.items():
        for lane in sorted(
            {each.lane for each in spans}, key=lambda name: (name != "compute", name)
        ):
            parts.append(_label(f"rank {rank}, {lane}", y + 13))
            parts.append(_tag("rect", class_="lane", x=_LEFT, y=y, width=_PLOT, height=17))
            for _, name, begin, seconds in (span for span in spans if span.lane == lane):
                kind = name.partition(" ")[0]
                used[kind] = _SHADES.get(kind, 5)
                x = _LEFT + _PLOT * (begin - start) / length
                width = max(_PLOT * seconds / length * (1 if has_times else 0.92), 0.3)
                detail = text.duration(seconds) if has_times else f"call {begin + 1:,.0f}"
                title, fill = _tag("title", f"{safe(name)}: {detail}"), _COLOURS[used[kind]]
                parts.append(_tag("rect", title, x=x, y=y, width=width, height=17, fill=fill))
            y += 20
        y += 5
    if has_times:
        labels = [text.duration(length * index / 4) for index in range(5)]
    else:
        labels = [f"call {start + 1:,.0f}", f"call {start + length:,.0f}"]
    return _svg("Timeline by rank", y + 16, parts + _axis(y + 10, labels), used)
