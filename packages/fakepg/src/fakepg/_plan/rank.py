"""Plans one rank, in a process of its own."""

import contextlib
import math
import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection

import fakepg
from fakepg import _groups
from fakepg._cuda import emulation, gpu
from fakepg._launch import patching
from fakepg._launch.script import Script, exit_status, format_error
from fakepg._mirror.launch import mirroring
from fakepg._plan import calls, private
from fakepg._plan.cluster import Cluster
from fakepg._plan.device import PlannedGpu
from fakepg._plan.dispatch import Accounting
from fakepg._plan.pipeline import Message
from fakepg._plan.relay import Relay
from fakepg._plan.result import RankPlan
from fakepg._plan.training import Enough, Training
from fakepg._recording import observer, sites

_MOST_NOTES = 40


@dataclass(frozen=True)
class Job:
    script: Script
    world_size: int
    cluster: Cluster
    steps: int
    has_host: bool
    """Whether the script tells the host from the GPU."""


@dataclass(frozen=True)
class Planned:
    plan: RankPlan
    steps: int
    step_ends: list[float]
    messages: list[Message]
    notes: list[str]
    recorded: tuple[list[bytes], int]


def plan_rank(job: Job, rank: int, connection: Connection) -> Planned | str:
    """The result, or else why the script failed."""
    if _groups.native_core() is None:
        return "planning needs the C++ core. Run `fakepg doctor`\n"
    notes: dict[str, None] = {}

    def note(what: str) -> None:
        source = next(iter(sites.current().stack), None)
        if len(notes) < _MOST_NOTES:
            notes[f"{source}: {what}" if source else what] = None

    device = PlannedGpu(job.cluster)
    accounting = Accounting(device, job.has_host, note, Relay(connection))
    os.register_at_fork(after_in_child=lambda: setattr(accounting, "is_on", False))
    per_node = job.world_size
    if job.world_size > job.cluster.node_gpus:
        per_node = math.gcd(job.cluster.node_gpus, job.world_size)
    with contextlib.ExitStack() as stack:
        for context in (
            # Values mean nothing here, and N times a stand-in would soon overflow.
            mirroring(rank, job.world_size, per_node, fakepg.Options(reductions="identity")),
            gpu.using(device),
            emulation.emulating(
                calls.Placing(accounting, note), lambda: private.entered(accounting)
            ),
            patching.applied(calls.patches(accounting, note)),
            private.selecting_everything(),
            Training(accounting, job.steps).watching(),
            observer.listening(accounting.hear),
        ):
            stack.enter_context(context)
        _groups.job.relays = True
        recording = stack.enter_context(fakepg.record())
        with accounting:
            failure = _run(job.script)
    if failure:
        return failure

    if not (steps := len(device.steps) - 1):
        notes["no optimizer made a step, so the whole script counts as one"] = None
        device.end_step()
    elif steps == 1:
        notes["the one step includes start-up, and has no optimizer state in its forward pass"] = (
            None
        )
    step, traffic, timeline = device.last_step()
    plan = RankPlan(
        rank=rank,
        allowance=round(job.cluster.gpu_memory - device.accounts.allocator.capacity),
        step_seconds=step.end - step.start,
        compute_seconds=step.compute,
        flops=step.flops,
        traffic=traffic,
        timeline=timeline,
        **device.accounts.summary(),
    )
    messages = [
        Message(
            t.op.kind == "send",
            t.op.peer,
            t.issued if t.op.kind == "send" or t.needed is None else t.needed,
            t.seconds,
        )
        for t in device.transfers
        if t.op.peer is not None
    ]
    blocks, count = recording._spool.blocks()
    ends = [each.end for each in device.steps[:-1]]
    return Planned(plan, steps, ends, messages, list(notes), (list(blocks), count))


def _run(script: Script) -> str | None:
    sites.start_below_here()
    try:
        script()
    except Enough:
        pass
    except SystemExit as stop:
        if status := exit_status(stop):
            return f"the script exited with status {status}\n"
    except Exception as error:
        return format_error(error)
    finally:
        sys.stdout.flush()
    return None
