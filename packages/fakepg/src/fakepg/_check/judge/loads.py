"""lost-state, where a load drops what its checkpoint holds."""

import collections

from fakepg._check.judge.layout import Layout
from fakepg._check.trace import RankLoad, Stack
from fakepg._model import Evidence, Finding, describe_ranks, text

_ADVICE = {
    "checkpoint": (
        "`dcp.load` fills only the entries that it is given, and a new optimizer has no state. "
        "Make the state dict with `get_optimizer_state_dict`, which creates them."
    ),
    "module": (
        "With `strict=False`, a key that does not match is skipped. These differ from the model's "
        "only by a prefix: rename them, or load into the module that they were saved from."
    ),
}


def judge(layout: Layout) -> list[Finding]:
    traces = layout.traces
    taken: dict[object, set[str]] = collections.defaultdict(set)
    for trace in traces.values():
        for load in trace.loads:
            taken[load.kind, load.checkpoint] |= load.taken
    lost: dict[Stack, tuple[RankLoad, dict[str, None], dict[int, None]]] = {}
    for rank, trace in traces.items():
        for index, load in enumerate(trace.loads):
            keys = [key for key in load.dropped if key not in taken[load.kind, load.checkpoint]]
            if load.kind == "module":  # A script may try again with other names.
                later = {
                    k
                    for each in trace.loads[index + 1 :]
                    if each.update == load.update
                    for k in each.taken
                }
                keys = [] if later & {*load.lacking} else [*load.dropped]
            if keys:
                _, dropped, ranks = lost.setdefault(load.stack, (load, {}, {}))
                dropped |= dict.fromkeys(keys)
                ranks[rank] = None
    return [
        Finding(
            kind="lost-state",
            summary=f"a load before step {layout.step_of(load.update)} dropped {len(keys):,} of "
            f"its checkpoint's entries ({describe_ranks([*ranks])})",
            step=layout.step_of(load.update),
            ranks=(*ranks,),
            parameters=(*keys,),
            evidence=(
                Evidence("dropped", text.names([*keys])),
                Evidence("loaded at", stack=load.stack),
            ),
            advice=_ADVICE[load.kind],
        )
        for load, keys, ranks in lost.values()
    ]
