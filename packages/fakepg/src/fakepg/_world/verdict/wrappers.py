"""The causes that DDP and FSDP can name."""

from collections.abc import Sequence

from fakepg._model import text
from fakepg._rank.snapshot import Pending
from fakepg._world.verdict import layout
from fakepg._world.verdict.rank_view import RankView


def about(views: Sequence[RankView], calls: Sequence[tuple[int, Pending]]) -> str | None:
    """`calls` are those at fault, each with its rank."""
    subjects = {rank: call.context.subject for rank, call in calls if call.context.subject}
    if len({each.module for each in subjects.values()}) > 1:
        return (
            "FSDP gathers and reduces one module at a time, and the ranks are at different "
            "modules. Every rank must run the same modules in the same order, and use their "
            "outputs in its loss, even with an empty batch."
        )
    if len({*subjects.values()}) > 1:
        left_out = {rank: {*each.no_gradient} for rank, each in subjects.items()}
        everywhere = set.intersection(*left_out.values())
        lacking = {
            r: [n for n in s.no_gradient if n not in everywhere] for r, s in subjects.items()
        }
        return (
            f"{_lacking(lacking)} FSDP reduces only the gradients that exist, so every rank must "
            "use the same parameters in each step. Run their module on every rank, even with an "
            "empty batch."
        )
    lacking = {view.rank: [*view.snapshot.unreduced] for view in views if view.snapshot}
    if any(lacking.values()) and any(call.op.phase for _, call in calls):
        return (
            f"{_lacking(lacking)} DDP reduces a bucket only when all of its gradients have come. "
            "Use those parameters on every rank, or pass find_unused_parameters=True."
        )
    return None


def _lacking(names: dict[int, list[str]]) -> str:
    first = next(each for each in names.values() if each)
    ranks = layout.ranks(rank for rank, each in names.items() if each == first)
    return f"{ranks.capitalize()} had no gradient for {text.names(first)}."
