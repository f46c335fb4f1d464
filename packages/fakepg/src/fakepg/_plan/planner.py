"""Plans a job: one rank, or one of each stage of its pipeline."""

import contextlib
import os
import tempfile
from collections.abc import Sequence

import torch

from fakepg._backend import groups
from fakepg._compat import versions
from fakepg._launch import Script, Template
from fakepg._model import Plan, PlanError, Run
from fakepg._plan import cluster as clusters
from fakepg._plan import pipeline, stages
from fakepg._plan.stages import PlanSpec


@versions.noted_on_errors()
def plan(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    world_size: int,
    cluster: str | os.PathLike[str] = "h100",
    steps: int = 3,
    rank: int | None = None,
) -> Plan:
    """What `fakepg plan` finds for a script and its arguments. It runs in another process.

    Raises `PlanError` if the script fails, or if an argument or the cluster file is wrong.
    """
    if isinstance(args, str):
        raise TypeError(f"expected args to be a list, got {args!r}. Pass its .split()")
    spec = specify(Script(os.fspath(script), [*map(str, args)]), world_size, cluster, steps, rank)
    with (
        contextlib.closing(Template.started(stages.PRELOAD)) as template,
        tempfile.TemporaryFile("w+", errors="replace") as output,
    ):
        try:
            found = record(spec, template, output.fileno()).plan
        except PlanError as error:
            output.seek(0)  # A script that exits with an error has printed the reason.
            raise PlanError(f"{output.read()}{error}") from None
    assert found is not None
    return found


def specify(
    script: Script, world_size: int, cluster: str | os.PathLike[str], steps: int, rank: int | None
) -> PlanSpec:
    """Raises `PlanError` for all that can be told before anything runs."""
    try:
        world_size, steps = int(str(world_size)), int(str(steps))
        groups.check_rank(int(str(rank or 0)), world_size)
        if steps < 1:
            raise ValueError(f"expected --steps of 1 or more, got {steps}")
        script.check()
        machines = clusters.load(cluster)
    except (ValueError, OSError) as error:
        raise PlanError(str(error)) from None
    groups.core_for("planning", PlanError)
    return PlanSpec(script, world_size, machines, steps, None if rank is None else int(rank))


def record(spec: PlanSpec, template: Template, output: int | None) -> Run:
    """The planned ranks' calls, with the plan."""
    found = stages.run(spec, template, output)
    ranks, notes = list(found.values()), []
    if any(message.peer not in found for each in ranks for message in each.messages):
        notes.append("some of the ranks that send or receive here were not planned, nor waited for")
    seconds, bubble = max(each.plan.step_seconds for each in ranks), None
    if len(ranks) > 1:
        messages = {number: each.messages for number, each in found.items()}
        joint = pipeline.step_seconds(messages, {n: each.step_ends for n, each in found.items()})
        if joint is None:
            notes.append("the stages' sends and receives do not match, so the bubble is unknown")
        else:
            seconds = max(seconds, joint)
            busy = sum(each.plan.step_seconds for each in ranks) / len(ranks)
            bubble = max(0.0, 1 - busy / seconds)
    flops = sum(each.plan.flops for each in ranks) / len(ranks)
    whole = Plan(
        cluster=spec.cluster.name,
        world_size=spec.world_size,
        steps=ranks[0].steps,
        capacity=round(spec.cluster.gpu_memory),
        step_seconds=seconds,
        mfu=flops / (seconds * spec.cluster.gpu_bfloat16) if seconds else 0.0,
        bubble=bubble,
        ranks=tuple(each.plan for each in ranks),
        notes=tuple(dict.fromkeys([*notes, *(note for each in ranks for note in each.notes)])),
    )
    job = {"mode": "plan", "world_size": spec.world_size, "torch": torch.__version__}
    run = Run(job=job, plan=whole)
    for each in ranks:
        run.spool.extend(each.recorded)
    return run
