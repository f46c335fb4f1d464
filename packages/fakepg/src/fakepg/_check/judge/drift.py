"""replica-drift, and the lost-state of a load that leaves replicas unequal."""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fakepg._check import sketches
from fakepg._check.judge.layout import Layout, Replicas
from fakepg._check.trace import Key, RankLoad, Sample, Stack, UpdateSamples
from fakepg._model import Evidence, Finding, describe_ranks, text
from fakepg._model.precision import NOISE, tolerance


class _Cause(NamedTuple):
    """Parameters with the same cause share a finding."""

    name: str
    update: int
    evidence: tuple[Evidence, ...] = ()
    stack: Stack = ()
    """The update's line."""


@dataclass(frozen=True)
class _Explanation:
    because: str
    advice: str
    kind: str = "replica-drift"


_CAUSES = {
    "start": _Explanation(
        "they were never equal",
        "The ranks treat these as one parameter, and each made its own values. Seed all ranks "
        "alike before they build the model, or broadcast the parameters from one rank.",
    ),
    "bypassed": _Explanation(
        "their gradients were never reduced",
        "DistributedDataParallel averages gradients only after a forward pass through the wrapper, "
        "outside `no_sync`. Call the wrapper, and not its `.module`.",
    ),
    "unreduced": _Explanation(
        "their gradients were never reduced",
        "Each rank updates its copy with its own gradient. All-reduce these gradients before the "
        "step. If a tensor-parallel layer follows them, its input needs an all-reduce in backward.",
    ),
    "reduced apart": _Explanation(
        "their gradients still differ after they are reduced",
        "Check that the call's group has all of these ranks, that it is waited for, and that "
        "nothing adds to the gradients after it.",
    ),
    "scaled apart": _Explanation(
        "their gradients are scaled by different factors",
        "Scale, clip or unscale by a factor that is the same on all ranks.",
    ),
    "no gradient": _Explanation(
        "some ranks have no gradient for them",
        "An optimizer skips a parameter whose gradient is None. Give every rank the reduced "
        "gradient, also where its own batch did not use the parameter.",
    ),
    "settings": _Explanation(
        "their optimizers have different settings",
        "Give every replica the same settings, and step the scheduler on every rank.",
    ),
    "state": _Explanation(
        "their optimizers' state differs",
        "Every replica must take the same steps, and restore the same state.",
    ),
    "outside": _Explanation(
        "they were changed outside the optimizer, on some ranks only",
        "Make the same change on every rank. If ranks update parts of the model, each must then "
        "get the others' parts.",
    ),
    "update": _Explanation(
        "equal gradients gave different updates",
        "Check that the optimizer draws no random numbers that differ between ranks.",
    ),
    "load": _Explanation(
        "a load left them unequal",
        "Load the same checkpoint on every rank, the optimizer's state too, or broadcast it.",
        kind="lost-state",
    ),
}
_UNREDUCED = ("unreduced", "bypassed")
_NOTES = {
    "healed": "differ between ranks and are made equal again, as in local SGD",
    "averaged": "differ between ranks, and the script exchanges them outside the optimizer",
    "rounding": "differ between ranks, from gradients that differ only by rounding",
}
_CUT_SHORT = (
    "the replicas' gradients were never reduced, and the job was stopped early. That is a fault, "
    "unless it averages its weights later, as local SGD does. Let it run to its end, or past that."
)


class Verdict(NamedTuple):
    findings: list[Finding]
    notes: list[str]
    inconclusive: list[str]


def judge(layout: Layout, clipped: Collection[int | None]) -> Verdict:
    """`clipped` has the steps in which a clip differed between ranks, which has its own finding."""
    found: dict[tuple[str, tuple[Evidence, ...]], list[tuple[_Cause, Replicas]]] = {}
    shared = [each for each in layout.replicas if len(each.ranks) > 1]
    causes = _causes(layout, shared)
    for cause, replicas in sorted(causes, key=lambda each: each[0].update):
        if cause.name != "scaled apart" or layout.step_of(cause.update) not in clipped:
            found.setdefault((cause.name, cause.evidence), []).append((cause, replicas))
    is_local = sum(cause.name in _UNREDUCED for cause, _ in causes) == len(shared)
    is_undecided = is_local and any(trace.is_cut_short for trace in layout.traces.values())
    if is_undecided and found:
        return Verdict([], [], [_CUT_SHORT])
    findings, notes = [], []
    for (name, _), members in found.items():
        names = [*dict.fromkeys(each.key.name for _, each in members)]
        if note := _NOTES.get(name):
            notes.append(f"{text.names(names)}: they {note}.")
        else:
            findings.append(_finding(layout, members[0][0], [each for _, each in members], names))
    return Verdict(findings, notes, [])


def _finding(layout: Layout, cause: _Cause, members: list[Replicas], names: list[str]) -> Finding:
    words, ranks = _CAUSES[cause.name], sorted({rank for each in members for rank in each.ranks})
    rank, key = members[0].ranks[0], members[0].key
    route, piece = layout.route(rank, key), layout.piece(rank, key)
    lines = [*cause.evidence]
    if cause.name in ("bypassed", "unreduced", "no gradient") and route and route.used_at:
        # The wrapper is passed over where the model is called, and not inside it.
        inside = [f for f in route.used_at if cause.name != "bypassed" or f.function != "forward"]
        lines.append(Evidence("used at", stack=(*inside,) or route.used_at))
    if cause.name == "start":
        lines += [Evidence("made at", stack=piece.made_at)] * bool(piece.made_at)
        seeds = {layout.traces[each].seeds.get("torch") for each in members[0].ranks}
        if len(seeds) > 1 and (seed := layout.traces[rank].seeds.get("torch")):
            lines.append(Evidence("seeds differ", stack=seed[1]))
    lines.append(Evidence("stepped at", stack=cause.stack))
    count, step = text.counted(len(names), "parameter"), layout.step_of(cause.update)
    return Finding(
        kind=words.kind,
        summary=f"{describe_ranks(ranks)} disagree on {count} from step {step}: {words.because}",
        step=step,
        ranks=(*ranks,),
        parameters=(*names,),
        evidence=(Evidence("parameters", text.names(names)), *lines),
        advice=words.advice,
    )


def _differ(values: Collection[object]) -> bool:
    return len({*values} - {None}) > 1


def _causes(layout: Layout, shared: Sequence[Replicas]) -> list[tuple[_Cause, Replicas]]:
    """Only replicas whose summaries differ need their every update read."""
    courses = {e: [layout.traces[r].courses[e.key] for r in e.ranks] for e in shared}
    followed = [
        _Follower(layout, each)
        for each in shared
        if _differ([(course.befores, course.afters) for course in courses[each]])
    ]
    ranks = {rank for each in followed for rank in each.replicas.ranks}
    for number, updates in enumerate(layout.updates(ranks), start=1):
        for each in followed:
            each.follow(number, updates)
    return [(cause, each.replicas) for each in followed if (cause := each.cause())]


class _Follower:
    """Goes through the updates of one set of replicas."""

    def __init__(self, layout: Layout, replicas: Replicas) -> None:
        self.replicas, self._layout = replicas, layout
        self._cause: _Cause | None = None
        self._has_healed = self._is_averaged = False
        self._earlier: dict[int, Sample] = {}
        self._count = 0

    def follow(self, number: int, updates: Mapping[int, UpdateSamples]) -> None:
        key, ranks = self.replicas.key, [rank for rank in self.replicas.ranks if rank in updates]
        samples = {r: updates[r].samples[key] for r in ranks if key in updates[r].samples}
        if len(samples) < 2:
            return
        loads, first = _loads(self._layout, self.replicas, number), updates[min(samples)]
        if not _differ([each.before for each in samples.values()]):
            self._are_equal(number, loads)
        elif not self._cause:
            loaded = _by_load(loads, "module", "checkpoint")
            name = "load" if loaded else "outside" if self._earlier else "start"
            self._cause = _Cause(name, number, loaded, first.stack)
        elif not _is_resumed(loads):
            earlier = self._earlier
            afters = ((earlier[r].after, s.before) for r, s in samples.items() if r in earlier)
            is_moved = any(after not in (None, before) for after, before in afters)
            self._is_averaged |= is_moved and first.most_exchanged >= key.size
        if not self._cause and _differ([each.after for each in samples.values()]):
            cause = _of_update(self._layout, self.replicas, number, updates, loads)
            self._cause = cause._replace(stack=first.stack)
        self._earlier, self._count = samples, self._count + 1

    def _are_equal(self, number: int, loads: dict[int, list[RankLoad]]) -> None:
        if self._cause and not _is_resumed(loads):
            # A rank may update only its own share, and hand that to the others after the step.
            self._has_healed |= self._cause.update < number - 1 or self._cause.name in _UNREDUCED
            self._cause = None

    def cause(self) -> _Cause | None:
        lasts = [self._layout.traces[r].last.get(self.replicas.key) for r in self.replicas.ranks]
        if None not in lasts and not _differ(lasts):
            self._are_equal(end := self._count + 1, _loads(self._layout, self.replicas, end))
        if self._has_healed:
            return _Cause("healed", 0)
        return _Cause("averaged", 0) if self._is_averaged and self._cause else self._cause


def _is_resumed(loads: dict[int, list[RankLoad]]) -> bool:
    return any(load.is_from_file for each in loads.values() for load in each)


def _loads(layout: Layout, replicas: Replicas, update: int) -> dict[int, list[RankLoad]]:
    """By rank, those just before a step."""
    found = {r: [e for e in layout.traces[r].loads if e.update == update] for r in replicas.ranks}
    return {rank: loads for rank, loads in found.items() if loads}


def _by_load(loads: dict[int, list[RankLoad]], *kinds: str) -> tuple[Evidence, ...]:
    lines: dict[Stack, dict[int, None]] = collections.defaultdict(dict)
    for rank, each in loads.items():
        for load in each:
            if load.kind in kinds:
                lines[load.stack][rank] = None
    return tuple(Evidence(f"loaded on {describe_ranks([*r])}", stack=at) for at, r in lines.items())


def _of_update(
    layout: Layout,
    replicas: Replicas,
    update: int,
    updates: Mapping[int, UpdateSamples],
    loads: dict[int, list[RankLoad]],
) -> _Cause:
    found = {r: updates[r].samples.get(replicas.key) for r in replicas.ranks if r in updates}
    samples = {rank: each for rank, each in found.items() if each and each.after is not None}
    (rank, first), key = next(iter(samples.items())), replicas.key
    piece = layout.piece(rank, key)
    if len({each.gradient for each in samples.values()}) > 1 and first.share is None:
        if name := _of_gradients(layout, key, update, samples, updates[min(samples)].samples):
            taped = layout.traces[rank].taped.get(update - 1)
            lineage = taped.lineages.get(key) if taped else None
            calls = lineage.calls if lineage and name == "reduced apart" else ()
            lines = [Evidence(f'{op.kind} on "{op.group}"', stack=op.stack) for op in calls[:1]]
            return _Cause(name, update, (*lines,))
        if len({(each.settings, each.state) for each in samples.values()}) == 1:
            return _Cause("rounding", update)
    for other, sample in samples.items():
        for (name, ours), (_, theirs) in zip(first.settings, sample.settings, strict=False):
            if ours != theirs:
                about = f"{ours} on rank {rank}, and {theirs} on rank {other}"
                if loaded := _by_load(loads, "optimizer"):
                    return _Cause("load", update, (Evidence(name, about), *loaded))
                rows = [Evidence(name, about, piece.optimizer_made_at)]
                stack = layout.traces[rank].scheduled_at or layout.traces[other].scheduled_at
                if name == "lr" and update > 1 and stack:
                    rows.insert(0, Evidence("scheduled at", stack=stack))
                return _Cause("settings", update, (*rows,))
    if _differ([each.state for each in samples.values()]):
        loaded = _by_load(loads, "optimizer", "checkpoint")
        return _Cause("load" if loaded else "state", update, loaded)
    return _Cause("update", update)


def _of_gradients(
    layout: Layout, key: Key, update: int, samples: dict[int, Sample], everything: dict[Key, Sample]
) -> str | None:
    """None if they differ only by rounding. `everything` is the first rank's whole update."""
    rank = min(samples)
    directions = [each.direction for each in samples.values() if each.direction is not None]
    if len(directions) < len(samples):
        return "no gradient"
    first = max(directions, key=sketches.length)
    sizes = (
        sketches.length(s.direction) / k.size**0.5
        for k, s in everything.items()
        if s.direction is not None
    )
    close = tolerance([layout.piece(rank, key).dtype]) / 10
    floor = close * NOISE * max(sizes) * key.size**0.5
    if all(
        sketches.length(each - first) <= close * sketches.length(first) + floor
        for each in directions
    ):
        return None
    if key.size > 1 and all(
        sketches.length(e) and sketches.fit(e, first)[1] <= close for e in directions
    ):
        return "scaled apart"
    if update - 1 in layout.traces[rank].taped and layout.is_reduced(rank, key):
        return "reduced apart"
    return "bypassed" if layout.piece(rank, key).library == "DDP" else "unreduced"
