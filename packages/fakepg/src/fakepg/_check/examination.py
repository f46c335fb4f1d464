"""Asks a world's ranks for their traces, and makes a report of what the judges find in them."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from fakepg._check import inconclusive
from fakepg._check.judge import (
    batches,
    buffers,
    clips,
    drift,
    files,
    gradients,
    loaders,
    loads,
    non_finite,
    saves,
    shards,
    strays,
    ties,
    updates,
    values,
)
from fakepg._check.judge.comparing import TOO_SMALL, ZERO
from fakepg._check.judge.layout import Layout
from fakepg._check.trace import Ask, describe_failure
from fakepg._model import Config, Evidence, Finding, Report, describe_ranks, text
from fakepg._model.values import Values


@dataclass(frozen=True)
class Examination:
    report: Report = field(default_factory=Report)
    values: Values | None = None
    stopped: frozenset[int] = frozenset()
    """The ranks that the limit on steps has ended."""
    milestones: tuple[int, ...] = ()
    """The steps after which ranks have first saved, and ended their first epoch."""
    failures: tuple[str, ...] = ()
    """Errors of ours."""


def examine(config: Config, ask: Ask) -> Examination:
    """A failure of ours makes the report inconclusive."""
    found = Examination()
    try:
        layout = Layout(ask("trace", dict.fromkeys(range(config.world_size), ())), ask)
        stopped = frozenset(rank for rank, trace in layout.traces.items() if trace.is_cut_short)
        found = Examination(stopped=stopped, milestones=(*_milestones(layout),))
        failures = [each for trace in layout.traces.values() for each in trace.failures]
        if all(trace.is_whole for trace in layout.traces.values()):
            if config.keeps_values:
                found = replace(found, values=values.of(layout))
            if config.checks:
                found = replace(found, report=_judge(config, layout, ask))
    except Exception as error:
        failures = [describe_failure(error)]
    reasons = (*map(inconclusive.own_failure, failures[:1]), *found.report.inconclusive)
    return replace(found, report=replace(found.report, inconclusive=reasons), failures=(*failures,))


def _milestones(layout: Layout) -> Iterator[int]:
    for trace in layout.traces.values():
        yield from filter(None, [trace.first_save])
        yield from [each.step for each in loaders.of_training(trace) if each.number > 1][:1]


def _judge(config: Config, layout: Layout, ask: Ask) -> Report:
    traces, clipped = layout.traces, clips.judge(layout)
    drifts, notes, unknown = drift.judge(layout, {each.step for each in _unwaived(config, clipped)})
    drifts += [
        replace(each, kind="replica-drift")  # The load is waived, and what it has caused is not.
        for each in drifts
        if each.kind == "lost-state" and not _unwaived(config, [each])
    ]
    drifts += ties.judge(layout)
    # A finding that stands explains its parameters' gradients. One that is waived does not.
    explained = {n for each in (*clipped, *_unwaived(config, drifts)) for n in each.parameters}
    drifting = {name for each in drifts for name in each.parameters}
    missing = sorted({*range(config.world_size)} - traces.keys())
    if missing:
        verdict = gradients.without(layout, missing)
    elif config.variation or layout.misnamed():
        verdict = gradients.Verdict()
    else:
        verdict = gradients.judge(layout, ask, config, explained, drifting - explained)
    models = batches.copies_of(layout)
    races, waived, written = files.judge(layout, functools.partial(config.waives, "file-race"))
    found = [*races, *loads.judge(layout), *non_finite.judge(traces), *clipped, *drifts]
    found += [*verdict.findings, *batches.judge(layout, models), *saves.judge(layout)]
    without_gradient = {name for name, why in verdict.reasons.items() if why in (TOO_SMALL, ZERO)}
    found += [*verdict.warnings, *updates.judge(layout, without_gradient), *shards.judge(layout)]
    found += [*loaders.same_order(traces), *strays.judge(traces), *clips.before_unscaling(layout)]
    found += [] if drifts else buffers.judge(layout, models)
    found.sort(key=lambda each: each.severity != "error")

    notes += gradients.reasons_in(verdict)
    if undecided := [name for name in layout.undecided() if name not in explained | drifting]:
        notes.append(f"{text.names(undecided)}: they start equal and then differ, as shards may.")
    notes += dict.fromkeys(note for trace in traces.values() for note in trace.not_checked)
    notes += [*map(str, verdict.gaps[:3]), *_stopped(layout, config)]
    if replays := [trace.first_replay for trace in traces.values() if trace.first_replay]:
        notes.append(f"The gradients of steps that replay a CUDA graph, from {min(replays)} on.")
    if layout.taped and not batches.are_seen(layout, models):
        notes.append("Whether ranks train on the same batches: no loader or tape shows theirs.")
    if missing:
        notes.append(f"Anything on {describe_ranks(missing)}, which gave no account.")
    if any(
        not each.has_values
        for trace in traces.values()
        for each in trace.taped.values()
        if each.is_first and not layout.taped
    ):
        notes.append(
            "Gradients and batches: a step's activations take more than half of the free "
            "memory. Use a smaller batch or model."
        )
    if not layout.steps:
        notes.append("Parameters, gradients and batches: the script took no optimizer step.")
    count = max((len(trace.loads) for trace in traces.values()), default=0)
    io = f"{text.counted(written, 'file')} written, and {text.counted(count, 'load')} of state."
    names = {name: parts[0][0].name for name, parts in layout.parameters.items()}
    right = sum(each in verdict.right for each in names.values())
    return Report(
        findings=(*_unwaived(config, found),),
        ignored=(*waived, *(each for each in found if not _unwaived(config, [each]))),
        inconclusive=(
            *inconclusive.of_training(layout, verdict, missing),
            *(() if config.waives("replica-drift") else unknown),
        ),
        not_checked=(*notes,),
        checked=(*_checked(layout, config.world_size, right, models, [*verdict.steps]), io),
        steps=layout.steps,
        checked_steps=(*verdict.steps,),
        parameters=(*names,),
        unchecked_parameters=tuple(name for name, own in names.items() if own in verdict.reasons),
    )


def _unwaived(config: Config, findings: Sequence[Finding]) -> list[Finding]:
    """Each finding that stands, with the parameters for which it does."""
    left = []
    for each in (each for each in findings if not config.waives(each.kind)):
        names = [name for name in each.parameters if not config.waives(each.kind, name)]
        if len(names) == len(each.parameters):
            left.append(each)
        elif names:
            rows = (*each.evidence, Evidence("not ignored", text.names(names)))
            left.append(replace(each, parameters=(*names,), evidence=rows))
    return left


def _stopped(layout: Layout, config: Config) -> Iterator[str]:
    """With `--steps`, the user has asked for that."""
    traces = layout.traces.values()
    stopped = [trace for trace in traces if trace.is_cut_short]
    if any(each.non_finite and each.non_finite.what == "gradients" for each in stopped):
        yield "All that follows those updates. The job was stopped there."
    elif stopped and config.steps is None:
        passes = [each for trace in traces for each in loaders.of_training(trace)]
        events = {
            "the end of an epoch": not passes or any(each.is_whole for each in passes),
            "a save": any(trace.has_saved for trace in traces),
            "its own end": False,
        }
        never = " or ".join(what for what, is_reached in events.items() if not is_reached)
        yield (
            f"All that follows step {layout.steps}. The job was stopped after {config.budget:g} s "
            f"of training, and never reached {never}. To go further, pass --budget or --steps."
        )


def _checked(
    layout: Layout, world_size: int, right: int, models: batches.Copies, steps: Sequence[int]
) -> Iterator[str]:
    if not layout.steps:
        return
    parameters = text.counted(len(layout.parameters), "parameter")
    copies = max(map(len, models), default=1)
    yield (
        f"{text.counted(layout.steps, 'step')} of {parameters} on "
        f"{text.counted(world_size, 'rank')}. {_describe(layout, copies)}"
    )
    if shared := {each.key.name for each in layout.replicas if len(each.ranks) > 1}:
        yield f"Replicas of {text.counted(len(shared), 'parameter')}, in every step."
    if right:
        when = f"{'steps' if len(steps) > 1 else 'step'} {text.names([*map(str, steps)], 32)}"
        yield (
            f"The gradients of {text.counted(right, 'parameter')} are those of the loss, up to one "
            f"factor for all, in {when}. `fakepg diff --values` can check that factor."
        )
    if copies > 1 and layout.taped and batches.are_seen(layout, models):
        taped = layout.step_of(min(len(layout.taped), 2))
        yield f"The batches of the first {'step' if taped == 1 else f'{taped} steps'}."
    passes = (loaders.of_training(trace) for trace in layout.traces.values())
    if samples := sum(len(each.contents) for each in itertools.chain.from_iterable(passes)):
        yield f"{text.counted(samples, 'sample')} that loaders gave for training."


def _describe(layout: Layout, copies: int) -> str:
    kinds = collections.Counter[str]()
    for parts in layout.parameters.values():
        (key, (rank, *_)), most = parts[0], max(len(ranks) for _, ranks in parts)
        words = [f"in {len(parts)} shards"] * (len(parts) > 1)
        words += [f"with {most} replicas"] * (most > 1)
        library = layout.piece(rank, key).library
        kinds[" ".join(words or ["on one rank"]) + f" ({library})" * bool(library)] += 1
    facts = [f"{count} {kind}" for kind, count in kinds.most_common(6)]
    stages = max(map(len, layout.pipelines))
    facts += [f"{stages} stages that send activations"] * (stages > 1)
    facts += [f"{copies} copies of the model that average their gradients"] * (copies > 1)
    return f"Layout: {'; '.join(facts)}."
