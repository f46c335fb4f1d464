"""A planned rank: mirror mode's peers, on a GPU that has a clock and no memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from fakepg._backend import sites
from fakepg._backend.groups import native_core
from fakepg._backend.listeners import Recorder
from fakepg._backend.options import Options
from fakepg._compat import cpython, dispatcher, patching
from fakepg._device.switch import KINDS, Choice, Device, for_script
from fakepg._launch import Link, format_error, run_rank, survey
from fakepg._mirror.peers import MirrorPeers
from fakepg._model import Packed, RankPlan
from fakepg._plan import calls, fused, streams
from fakepg._plan.collectives import Collectives
from fakepg._plan.device import PlannedGpu
from fakepg._plan.dispatch import Accounting
from fakepg._plan.queries import PlannedMemory
from fakepg._plan.relay import Relay
from fakepg._plan.stages import Planned, PlanSpec
from fakepg._plan.training import Training

_MOST_NOTES = 40


def main(spec: PlanSpec, rank: int, link: Link) -> None:
    notes: dict[str, None] = {}

    def note(what: str) -> None:
        source = next(iter(sites.current().stack), None)
        if len(notes) < _MOST_NOTES:
            notes[f"{source}: {what}" if source else what] = None

    cuda = for_script(survey.device_named(spec.script))
    accounting = Accounting(PlannedGpu(spec.cluster), cuda == "emulate", note)
    os.register_at_fork(after_in_child=lambda: setattr(accounting, "is_on", False))
    peers, recorder = MirrorPeers(rank, Options(), planned=True), Recorder()
    listeners = (Collectives(accounting, Relay(link)), recorder)
    outcome = run_rank(spec.job, peers, _device(accounting, cuda, spec.steps, note), listeners)
    if outcome.error is not None:
        link.send("failed", format_error(outcome.error))
    elif outcome.status:
        link.send("failed", f"the script exited with status {outcome.status}")
    else:
        if accounting.has_host and not accounting.has_used_gpu:
            note("no tensor was put on a GPU, so the plan has nothing in it")
        link.send("planned", _result(rank, accounting.gpu, [*notes], recorder.spool.packed()))


@contextlib.contextmanager
def _device(
    accounting: Accounting, cuda: Choice, steps: int, note: Callable[[str], None]
) -> Iterator[None]:
    def accounted(real: Any) -> Any:
        def run(thread: object) -> None:
            with dispatcher.entered(accounting):
                real(thread)

        return run

    gpu = accounting.gpu
    native_core().device.set_timeline(gpu)
    patches = [
        *calls.patches(note),
        *fused.host_patches(lambda: not accounting.has_host),
        *streams.host_patches(gpu.host_streams, gpu.mark, gpu.join),
        patching.Patch(*cpython.RUN_THREAD, accounted, "A mode is for one thread"),
    ]
    # Most kernels do not run, so races cannot be told.
    device = Device(cuda, KINDS)
    with (
        patching.applied(patches),
        device.running(announce=False, memory=PlannedMemory(gpu)),
        dispatcher.selecting_everything(),
        Training(accounting, steps).watching(),
        accounting,
    ):
        yield


def _result(rank: int, device: PlannedGpu, notes: list[str], recorded: Packed) -> Planned:
    if not (steps := len(device.steps) - 1):
        notes.append("no optimizer made a step, so the whole script counts as one")
        device.end_step()
    elif steps == 1:
        notes.append(
            "the one step includes start-up, and has no optimizer state in its forward pass"
        )
    step, traffic, timeline = device.last_step()
    plan = RankPlan(
        rank=rank,
        allowance=round(device.cluster.gpu_memory - device.accounts.allocator.capacity),
        step_seconds=step.end - step.start,
        compute_seconds=step.compute,
        flops=step.flops,
        traffic=traffic,
        timeline=timeline,
        **device.accounts.summary(),
    )
    ends = [each.end for each in device.steps[:-1]]
    return Planned(plan, steps, ends, [*device.messages()], notes, recorded)
