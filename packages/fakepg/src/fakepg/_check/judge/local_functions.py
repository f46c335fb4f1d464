"""Warns of a custom function that makes no call, and whose backward looks like a mistake."""

from collections.abc import Mapping

from fakepg._check.trace import Swept
from fakepg._model import Evidence, Finding, describe_ranks


def judge(swept: Mapping[int, Swept], step: int) -> list[Finding]:
    mistakes = {name: each for one in swept.values() for name, each in one.mistakes.items()}
    found = []
    for name, (function, error) in mistakes.items():
        ranks = [rank for rank, each in swept.items() if name in each.mistakes]
        rows = [Evidence("its backward", stack=function.backward_at)]
        rows.append(Evidence("called at", function.name, function.stack))
        finding = Finding(
            kind="wrong-gradient",
            severity="warning",
            summary=f"a custom function's backward is {error:.0%} off the derivative of its "
            f"forward, in step {step} ({describe_ranks(ranks)})",
            step=step,
            ranks=(*ranks,),
            evidence=tuple(row for row in rows if row.stack),
            advice="Its forward neither rounds nor only passes its input on, so this is no "
            "straight-through estimator. Try it with `torch.autograd.gradcheck`.",
        )
        found.append(finding)
    return found
