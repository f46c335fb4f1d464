"""Why a job that has no finding has not earned a pass. Each reason says what to do."""

import collections
from collections.abc import Iterator, Sequence

from fakepg._check.judge import gradients
from fakepg._check.judge.comparing import ZERO
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import at_line
from fakepg._model import describe_ranks, text

NO_JOB = (
    "no distributed job was seen. A job is seen when its ranks call init_process_group. If the "
    "script starts its own ranks, run it as `fakepg exec --check -- python SCRIPT`."
)
ONE_RANK = (
    "the job had one rank, so there was nothing to compare it with. Run it on two or more, and "
    "have it take its world size from the launcher."
)
_NO_STEP = (
    "the job took no optimizer step, so no training was checked. Give it the arguments and the "
    "data to train for two steps."
)
_ALL_SKIPPED = (
    "the job took no optimizer step, since GradScaler skipped its {} after an overflow. It halves "
    "its scale each time, so let the job train for longer."
)


def own_failure(description: str) -> str:
    return (
        f"fakepg itself failed, with {description}. That is no fault of the job. Please report it, "
        "with the output of `fakepg doctor`."
    )


def of_training(
    layout: Layout, verdict: gradients.Verdict, missing: Sequence[int]
) -> Iterator[str]:
    yield from map(own_failure, verdict.failures)
    if missing:
        yield (
            f"{describe_ranks(missing)} gave no account, so no gradient could be checked. Run the "
            "job without the fault or the signal that ends it."
        )
        return
    if not layout.steps:
        skipped = max((trace.skipped for trace in layout.traces.values()), default=0)
        yield _ALL_SKIPPED.format(text.counted(skipped, "update")) if skipped else _NO_STEP
        return
    if names := layout.misnamed():
        yield (
            f"the ranks have different names for {text.names(names, 3)}, so these could not be "
            "compared. For this run, let every rank build the same modules and optimizers."
        )
        return
    trained = layout.trained()
    reasons = [why for name, why in verdict.reasons.items() if name in trained and why != ZERO]
    unreadable = max(len(trace.unreadable) for trace in layout.traces.values())
    reasons += ["its kind of tensor cannot be read"] * unreadable
    total = len(trained) + unreadable
    if not total:
        yield "no parameter had a gradient at a step. Call backward before the optimizer steps."
    elif len(reasons) > gradients.MOST_UNCHECKED * total:
        ((why, _),) = collections.Counter(reasons).most_common(1)
        share = f"the gradients of {len(reasons):,} of {text.counted(total, 'trained parameter')}"
        yield (
            f"{share} could not be checked. The commonest reason is that {why}. Remove that cause "
            "for this run, or accept the gap with `--ignore inconclusive`."
        )
    most = gradients.MOST_UNCHECKED * total - len(reasons)
    for gap in [each for each in verdict.gaps if each.names is None or len(each.names) > most][:1]:
        advice = "Remove that cause for this run"
        if gap.names is None:
            advice = "Let the job take three such steps, or make one of them its first"
        yield (
            f"step {gap.step}{at_line(gap.stack)} has other calls or lines than the steps that "
            f"were checked, and its gradients could not be, since {gap.why}. {advice}, or accept "
            "the gap with `--ignore inconclusive`."
        )
