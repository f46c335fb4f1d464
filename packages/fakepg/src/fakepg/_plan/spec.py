"""What is to be planned, and what each planned rank sends back."""

import math
from dataclasses import dataclass

from fakepg._launch.job import Job
from fakepg._launch.script import Script
from fakepg._model.rank_plan import RankPlan
from fakepg._model.spool import Packed
from fakepg._plan.cluster import Cluster
from fakepg._plan.pipeline import Message


@dataclass(frozen=True)
class PlanSpec:
    script: Script
    world_size: int
    cluster: Cluster
    steps: int
    rank: int | None
    """None plans rank 0, and each rank that a planned one sends to or receives from."""

    @property
    def job(self) -> Job:
        size, gpus = self.world_size, self.cluster.node_gpus
        return Job(self.script, size, size if size <= gpus else math.gcd(gpus, size))


@dataclass(frozen=True)
class Planned:
    plan: RankPlan
    steps: int
    step_ends: list[float]
    messages: list[Message]
    notes: list[str]
    recorded: Packed
