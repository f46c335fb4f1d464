"""wrong-gradient, where a clip or an unscale differs between shards, or they come out of order."""

import math
from collections.abc import Iterator

from fakepg._check.judge.blame import CLIP_ADVICE
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Clip
from fakepg._model import Evidence, Finding, describe_ranks, text
from fakepg._model.schema import Signed


def judge(layout: Layout) -> list[Finding]:
    """The first such, since all that follows it is off."""
    found = [each for each in _matched(layout) if _differ(each)]
    return [_finding(layout, min(found, key=_update))] if found else []


def before_unscaling(layout: Layout) -> list[Finding]:
    found = {rank: trace.early_clip for rank, trace in layout.traces.items() if trace.early_clip}
    return [
        Finding(
            kind="wrong-gradient",
            severity="warning",
            summary=f"gradients are clipped while they are still scaled by {scale:g}, so the "
            f"optimizer gets {clip.scaling.factor:.2g} times their size",
            step=layout.step_of(clip.update),
            ranks=(*found,),
            factor=Signed(clip.scaling.factor),
            evidence=(Evidence("clipped at", stack=clip.scaling.stack),),
            advice="Call `scaler.unscale_(optimizer)` before the clip.",
        )
        for clip, scale in [*found.values()][:1]
    ]


def _matched(layout: Layout) -> Iterator[dict[int, Clip]]:
    """By rank, the clips that belong together. Ranks that clip unequally often have none."""
    for ranks in layout.models(by_parameters=True):
        for verb in ("clipped", "unscaled"):
            by_rank = {r: [c for c in layout.traces[r].clips if c.verb == verb] for r in ranks}
            by_rank = {rank: clips for rank, clips in by_rank.items() if clips}
            if len({*map(len, by_rank.values())}) == 1:
                for clips in zip(*by_rank.values(), strict=True):
                    yield dict(zip(by_rank, clips, strict=True))


def _update(clips: dict[int, Clip]) -> int:
    return max(each.update for each in clips.values())


def _differ(clips: dict[int, Clip]) -> bool:
    factors = [each.scaling.factor for each in clips.values()]
    precision = max(each.precision for each in clips.values())
    is_finite = all(0 < each < math.inf for each in factors)
    return is_finite and not math.isclose(min(factors), max(factors), rel_tol=precision)


def _finding(layout: Layout, clips: dict[int, Clip]) -> Finding:
    factors = {rank: each.scaling.factor for rank, each in clips.items()}
    low, high = (choose(factors, key=factors.__getitem__) for choose in (min, max))
    shown = f"{factors[low]:.3g} on rank {low}, and {factors[high]:.3g} on rank {high}"
    pieces = (each for rank in clips for each in layout.traces[rank].pieces.items())
    names = [*dict.fromkeys(key.name for key, piece in pieces if piece.is_updated)]
    step = layout.step_of(_update(clips))
    verb, stack = clips[low].verb, clips[low].scaling.stack
    return Finding(
        kind="wrong-gradient",
        summary=f"the shards of one model are {verb} by different factors, in step {step} "
        f"({describe_ranks([*clips])})",
        step=step,
        ranks=(*clips,),
        parameters=(*names,),
        factor=Signed(factors[high] / factors[low]),
        evidence=(Evidence(f"{verb} by", shown, stack), Evidence("parameters", text.names(names))),
        advice=CLIP_ADVICE,
    )
