"""non-finite: weights or an optimizer's state have become NaN or infinite."""

from fakepg._check.judge.layout import Traces
from fakepg._check.trace import MOST_SKIPPED
from fakepg._model import Evidence, Finding, describe_ranks, text

_FROM_GRADIENT = (
    "Guard that operator against the input that it had here, such as a batch with no label, or "
    "skip the step on all ranks when a gradient is not finite."
)
_FROM_UPDATE = (
    "The gradients were finite, so the update did it. In float16, Adam's `eps` rounds to zero and "
    "its second moment overflows: keep the weights in float32. Otherwise check the learning rate."
)
_AT_ANY_SCALE = (
    "The job goes on, and learns nothing. Guard that operator against the input that it had here, "
    "or compute it in float32."
)


def judge(traces: Traces) -> list[Finding]:
    found = {rank: trace.non_finite for rank, trace in traces.items() if trace.non_finite}
    if not found:
        return []
    step = min(each.step for each in found.values())
    found = {rank: each for rank, each in found.items() if each.step == step}
    first = next(iter(found.values()))
    names = [*dict.fromkeys(name for each in found.values() for name in each.names)]
    is_from_gradient = any(each.is_from_gradient for each in found.values())
    origins = {
        rank: each.origin for rank, each in found.items() if each.origin and is_from_gradient
    }
    rows, where = [], ""
    if origins:
        origin = min(origins.values(), key=lambda each: not each.is_exact)
        ranks = [rank for rank, each in origins.items() if each == origin]
        where = f", starting on {describe_ranks(ranks)}"
        label = "first in" if origin.is_exact else "first seen in"
        rows.append(Evidence(label, f"{origin.operator}, on {describe_ranks(ranks)}", origin.stack))
    else:
        ranks = [*found]
        about = "backward, since every loss was finite" if is_from_gradient else "the optimizer"
        rows.append(Evidence("first in", about, first.stack))
    whose = f"of {text.counted(len(names), 'parameter')}"
    summary = f"the {first.what} {whose} stopped being finite in step {step}{where}"
    if first.what == "gradients":
        summary = (
            f"the gradients of step {step} are not finite at any scale{where}, so GradScaler has "
            f"skipped {MOST_SKIPPED} updates in a row"
        )
        advice = _AT_ANY_SCALE
    else:
        rows.append(Evidence("parameters", text.names(names)))
        advice = _FROM_GRADIENT if is_from_gradient else _FROM_UPDATE
    return [
        Finding(
            kind="non-finite",
            summary=summary,
            step=step,
            ranks=(*ranks,),
            parameters=(*names,),
            evidence=(*rows,),
            advice=advice,
        )
    ]
