"""same-data: ranks that average their gradients were given the same batches."""

import collections

from fakepg._check.judge.layout import Layout, joined, members_of
from fakepg._model import Evidence, Finding, describe_ranks, text

_MOST_SETS = 3


def judge(layout: Layout) -> tuple[list[Finding], int]:
    """Also gives how many copies of the model average their gradients."""
    traces = {rank: trace for rank, trace in layout.traces.items() if trace.taped}
    updates = layout.taped_updates
    models = [each for each in layout.models(by_parameters=False) if traces.keys() >= {*each}]
    reductions = {
        members_of(op)
        for trace in traces.values()
        for taped in trace.taped
        for lineage in taped.lineages.values()
        for op in lineage.calls
    }
    most = 1
    for ranks in joined(traces, [*models, *reductions]):
        copies = [model for model in models if model[0] in ranks]
        most, alike = max(most, len(copies)), collections.defaultdict(list)
        for model in copies:
            data = tuple(
                tuple(traces[rank].taped[update].data for rank in model)
                for update in range(updates)
            )
            if data and all(any(each) for each in data):
                alike[data].append(model)
        repeated = [each for each in alike.values() if len(each) > 1]
        if sets := sorted(sorted(rank for model in each for rank in model) for each in repeated):
            return [_finding(layout, sets, updates)], most
    return [], most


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
    if trace.plain_loader:
        lines.insert(0, Evidence("no distributed sampler", stack=trace.plain_loader))
        advice = "Give the loader a `DistributedSampler`, and call its `set_epoch` in each epoch."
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
