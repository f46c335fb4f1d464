"""same-data: ranks that average their gradients were given the same batches."""

import collections
from collections.abc import Sequence

from fakepg._check.judge import loaders
from fakepg._check.judge.layout import Layout, joined, members_of
from fakepg._check.trace import RankTrace
from fakepg._model import Evidence, Finding, describe_ranks, text

_MOST_SETS = 3
Copies = Sequence[Sequence[tuple[int, ...]]]
"""For each model whose copies average their gradients, the ranks of each copy."""


def copies_of(layout: Layout) -> Copies:
    traces = {rank: trace for rank, trace in layout.traces.items() if trace.taped}
    models = [each for each in layout.models(by_parameters=False) if traces.keys() >= {*each}]
    reductions = {
        members_of(op)
        for trace in traces.values()
        for taped in trace.taped.values()
        for lineage in taped.lineages.values()
        for op in lineage.calls
    }
    in_steps = {ranks for trace in traces.values() for ranks in trace.step_groups}
    sets = joined(traces, [*models, *reductions, *in_steps.intersection(_whole_replicas(layout))])
    return [[model for model in models if model[0] in ranks] for ranks in sets]


def _whole_replicas(layout: Layout) -> list[tuple[int, ...]]:
    """The sets of ranks that have every parameter of theirs in common."""
    found = collections.defaultdict(set)
    for replicas in layout.replicas:
        for rank in replicas.ranks:
            found[rank].add(replicas.ranks)
    sets = {ranks for each in found.values() for ranks in each if len(ranks) > 1}
    return sorted(ranks for ranks in sets if all(found[rank] == {ranks} for rank in ranks))


def _first_batch(trace: RankTrace) -> tuple[int, ...]:
    passes = [each for each in loaders.of_training(trace) if each.step == 1]
    return tuple(passes[0].contents[: passes[0].ends[0]]) if passes else ()


def are_seen(layout: Layout, copies: Copies) -> bool:
    """Whether the tape or a loader shows the first batch of every copy that has another."""

    def is_seen(trace: RankTrace) -> bool:
        return bool(_first_batch(trace)) or (0 in trace.taped and bool(trace.taped[0].data))

    models = (model for each in copies if len(each) > 1 for model in each)
    return all(any(is_seen(layout.traces[rank]) for rank in model) for model in models)


def judge(layout: Layout, copies: Copies) -> list[Finding]:
    updates = sum(index in layout.taped for index in range(2))
    for each in copies:
        alike = collections.defaultdict(list)
        for model in each:
            data = tuple(
                tuple(layout.traces[rank].taped[update].data for rank in model)
                for update in range(updates)
            )
            if data and all(any(each) for each in data):
                # The tape may have missed how a batch reaches the loss.
                alike[data, tuple(_first_batch(layout.traces[r]) for r in model)].append(model)
        repeated = [models for models in alike.values() if len(models) > 1]
        if sets := sorted(sorted(rank for model in each for rank in model) for each in repeated):
            return [_finding(layout, sets, updates)]
    # Replicas that exchange activations, as SyncBatchNorm's do, are one model with several loaders.
    models = {model for each in copies for model in each}
    together = [[(rank,) for rank in ranks] for ranks in _whole_replicas(layout) if ranks in models]
    return loaders.same_data(layout.traces, [*copies, *together])


def _finding(layout: Layout, sets: list[list[int]], updates: int) -> Finding:
    """The ranks of each set had the same batches, and those of different sets did not."""
    ranks, *others = sets
    trace = layout.traces[ranks[0]]
    first, last = trace.updates[0].generators, trace.updates[updates - 1].generators
    steps = layout.step_of(updates)
    drawn = [
        (name, seed)
        for name, seed in trace.seeds.items()
        if first.get(name) != last.get(name)
        and all(layout.traces[rank].seeds.get(name) == seed for rank in ranks)
    ]
    lines = [Evidence("the same seed", f"{seed}, for {name}", at) for name, (seed, at) in drawn]
    advice = "Give each rank its own part of the data, or add its rank to the seed that draws it."
    for source in [each for each in trace.passes if each.step == 1][-1:]:
        lines = [*loaders.lines_of(source), *lines]
        if source.is_plain:
            advice = "Give the loader a `DistributedSampler`, and call `set_epoch` in each epoch."
    lines.append(Evidence("used at", stack=trace.taped[0].data_used_at))
    when = "in the first step" if steps == 1 else f"in each of the first {steps} steps"
    summary = f"{describe_ranks(ranks)} average their gradients, and trained on the same batches"
    summary += f" {when}"
    for other in others[:_MOST_SETS]:
        summary += f"; so did {describe_ranks(other)}"
    if rest := others[_MOST_SETS:]:
        summary += f"; so did {text.counted(len(rest), 'more set')} of ranks"
    return Finding(
        kind="same-data",
        summary=summary,
        step=1,
        ranks=tuple(sorted(rank for each in sets for rank in each)),
        evidence=(*lines,),
        advice=f"The job does the work of several ranks and learns as much as one. {advice}",
    )
