"""What a plan finds for a job, and its report. Sizes are in bytes, and times in seconds."""

from dataclasses import dataclass

from fakepg._model import text
from fakepg._model.rank_plan import RankPlan, group_rows, holders, memory_rows, traffic_rows
from fakepg._model.text import duration

_MOST_ROWS = 8


class PlanError(RuntimeError):
    """A script cannot be planned. The message says why."""


@dataclass(frozen=True)
class Plan:
    """As text, it is the report that `fakepg plan` prints."""

    cluster: str
    world_size: int
    steps: int
    """How many were found. With none, the whole script counts as one."""
    capacity: int
    step_seconds: float
    mfu: float
    bubble: float | None
    """The fraction of a step for which a pipeline's stages wait for each other."""
    ranks: tuple[RankPlan, ...]
    notes: tuple[str, ...]
    """Where a stand-in value was used, and what else the run did not do."""

    @property
    def worst(self) -> RankPlan:
        """The rank that needs the most memory."""
        return max(self.ranks, key=lambda r: (not r.fits, r.peak_reserved + r.allowance))

    @property
    def slowest(self) -> RankPlan:
        return max(self.ranks, key=lambda rank: rank.step_seconds)

    @property
    def fits(self) -> bool:
        return self.worst.fits

    @property
    def room(self) -> int:
        """What is left on the worst rank. It is negative if the job does not fit."""
        return self.capacity - self.worst.allowance - self.worst.peak_reserved

    def __str__(self) -> str:
        return report(self)


def verdict(plan: Plan) -> str:
    where = f"{text.size(plan.capacity)} of each {text.plain(plan.cluster)}"
    if plan.fits:
        return f"Fits, with {text.size(max(plan.room, 0))} to spare in the {where}."
    largest = ", ".join(
        f"{kind} of {text.plain(name)} ({text.size(size)})"
        for name, kind, size in holders(plan.worst)[:3]
    )
    return f"Does not fit: {text.size(max(-plan.room, 0))} over the {where}. Largest: {largest}."


def step_line(plan: Plan) -> str:
    slowest = plan.slowest
    bubble = "" if plan.bubble is None else f", pipeline bubble {plan.bubble:.1%}"
    return (
        f"Step: {duration(plan.step_seconds)}, MFU {plan.mfu:.1%}. Compute "
        f"{duration(slowest.compute_seconds)}, exposed communication "
        f"{duration(slowest.exposed_seconds)}{bubble}."
    )


def stage_rows(plan: Plan) -> list[list[str]]:
    rows = [["rank", "allocated", "reserved", "busy"]]
    for rank in plan.ranks:
        sizes = map(text.size, (rank.peak_allocated, rank.peak_reserved))
        rows.append([str(rank.rank), *sizes, duration(rank.step_seconds)])
    return rows


def report(plan: Plan) -> str:
    def table(rows: list[list[str]], *right: int) -> list[str]:
        return [*(f"  {line}" for line in text.columns(rows, right)), ""]

    worst, slowest = plan.worst, plan.slowest
    lines = [f"Memory of rank {worst.rank:,} of {plan.world_size:,}, at its peak:"]
    lines += table(memory_rows(worst), 1)
    lines += table([[name, kind, text.size(n)] for name, kind, n in holders(worst)[:_MOST_ROWS]], 2)
    if len(plan.ranks) > 1:
        lines += table(stage_rows(plan), 0, 1, 2, 3)
    if slowest.traffic:
        lines += [f"Communication of rank {slowest.rank:,}, in a step:"]
        lines += table(group_rows(slowest), 1, 2)
        lines += table(traffic_rows(slowest)[: 1 + _MOST_ROWS], 2, 3, 4)
    if plan.notes:
        lines += ["Notes:", *table([[note] for note in plan.notes])]
    return "\n".join([*lines, step_line(plan), verdict(plan)])
