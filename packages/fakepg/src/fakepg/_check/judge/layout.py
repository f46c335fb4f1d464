"""Works out which ranks hold the same elements of each parameter, and which form one model.

A library's word is taken where there is one. For the rest, pieces of one name are replicas if a
call gives them the same gradient, or if they start equal and nothing shows that they are shards.
"""

import collections
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fakepg._check.judge import journals, stages
from fakepg._check.trace import (
    Ask,
    Event,
    Exchange,
    Key,
    Meeting,
    Piece,
    RankTrace,
    Route,
    Sample,
    UpdateSamples,
)
from fakepg._model import Op

Traces = Mapping[int, RankTrace]


def joined(ranks: Iterable[int], links: Iterable[Iterable[int]]) -> list[tuple[int, ...]]:
    """The sets of these ranks that the links connect."""
    sets = {rank: {rank} for rank in ranks}
    for link in links:
        linked = {id(sets[rank]): sets[rank] for rank in link if rank in sets}
        if len(linked) > 1:
            sets |= dict.fromkeys(union := set().union(*linked.values()), union)
    return sorted({tuple(sorted(each)) for each in {id(s): s for s in sets.values()}.values()})


def members_of(op: Op) -> Sequence[int]:
    return op.group.ranks if op.peer is None else (op.rank, op.peer)


@dataclass(frozen=True)
class Replicas:
    key: Key
    ranks: tuple[int, ...]


class Layout:
    def __init__(self, traces: Traces, ask: Ask) -> None:
        self.traces, self._ask = traces, ask
        self.holders: dict[Key, list[int]] = collections.defaultdict(list)
        self.exchanges: dict[Meeting, dict[int, Exchange]] = collections.defaultdict(dict)
        self._firsts: dict[tuple[int, Key], Sample] = {}
        for rank, trace in traces.items():
            self._firsts |= {(rank, key): course.first for key, course in trace.courses.items()}
            for key, piece in trace.pieces.items():
                # A stage may have built the whole model, and use only its own part.
                if (rank, key) in self._firsts and (piece.is_updated or self.route(rank, key)):
                    self.holders[key].append(rank)
            for taped in trace.taped.values():
                for meeting, exchange in taped.exchanges.items():
                    self.exchanges[meeting][rank] = exchange
        ops = [each.op for members in self.exchanges.values() for each in members.values()]
        pairs = {frozenset(members_of(op)) for op in ops if op.peer is not None}
        self.pipelines = joined(traces, pairs - stages.ring_pairs(traces))
        self.stages = {rank: at for ranks in self.pipelines for at, rank in enumerate(ranks)}
        tapes = [trace.taped for trace in traces.values() if trace.steps]
        self.taped = [
            index
            for index in sorted(tapes[0] if tapes else ())
            if all(index in each and each[index].has_values for each in tapes)
        ]
        """The indices of the updates that have their values on every tape."""
        self._longest = max((trace.steps for trace in traces.values()), key=len, default=[])
        self.steps = self._longest[-1] if self._longest else 0
        self._keys = {(rank, key.name): key for rank, key in self._firsts if not key.is_master}

    def updates(self, ranks: Collection[int]) -> Iterator[dict[int, UpdateSamples]]:
        """Every update, by those of these ranks that made it."""
        return journals.read(self._ask, "updates", ranks)

    def events(self) -> Iterator[tuple[int, Event]]:
        """With their ranks, in no order."""
        return (
            each for row in journals.read(self._ask, "events", self.traces) for each in row.items()
        )

    def step_of(self, update: int) -> int:
        """The step of an update, or of the one that would follow the last. Both count from 1."""
        return self._longest[update - 1] if 0 < update <= len(self._longest) else self.steps + 1

    def trained(self) -> set[str]:
        """The parameters that have had a gradient at some update."""
        courses = (pair for trace in self.traces.values() for pair in trace.courses.items())
        return {key.name for key, course in courses if course.is_trained}

    def piece(self, rank: int, key: Key) -> Piece:
        return self.traces[rank].pieces[key]

    def route(self, rank: int, key: Key) -> Route | None:
        taped = self.traces[rank].taped.values()
        return next((t.routes[key] for t in taped if key in t.routes), None)

    @functools.cached_property
    def replicas(self) -> list[Replicas]:
        """Groups the pieces into sets of replicas, possibly of one rank."""
        return [
            Replicas(key, ranks)
            for key, holders in self.holders.items()
            for ranks in joined(holders, self._links(key, holders))
        ]

    @functools.cached_property
    def parameters(self) -> dict[str, list[tuple[Key, list[int]]]]:
        """Each one's shards, with the ranks that update them. If stages have different parameters
        of one name, the stage is added to it."""
        shards = collections.defaultdict(list)
        for each in self.replicas:
            if ranks := [rank for rank in each.ranks if self.piece(rank, each.key).is_updated]:
                shards[each.key.name].append((each.key, ranks))
        found = collections.defaultdict(list)
        for name, parts in shards.items():
            stages = collections.defaultdict(set)
            for key, (rank, *_) in parts:
                stages[self.piece(rank, key).shard].add(self.stages[rank])
            is_ambiguous = any(len(each) > 1 for each in stages.values())
            for key, ranks in parts:
                found[name + f" (stage {self.stages[ranks[0]]})" * is_ambiguous].append(
                    (key, ranks)
                )
        return found

    def misnamed(self) -> list[str]:
        """Parameters that DDP replicates, and that one of its ranks knows by another name."""
        return [
            key.name
            for key, holders in self.holders.items()
            if (piece := self.piece(holders[0], key)).library == "DDP"
            and piece.is_updated
            and any(
                key not in self.traces[rank].pieces and self.traces[rank].pieces
                for rank in piece.replicas
                if rank in self.traces
            )
        ]

    def undecided(self) -> list[str]:
        """Parameters that start equal on ranks that are not taken for replicas, and then differ."""
        found = collections.defaultdict(list)
        for each in self.replicas:
            rank, key = each.ranks[0], each.key
            piece = self.piece(rank, key)
            if not piece.library and not key.is_master and not self._is_beside_a_shard(rank, key):
                # Ranks that each have a loss may be no stages, although they send activations.
                has_loss = any(each.losses for each in self.traces[rank].taped.values())
                found[
                    key, has_loss or self.stages[rank] + 2, self._firsts[rank, key].before
                ].append(rank)
        return [
            key.name
            for (key, *_), ranks in found.items()
            if len({self.traces[rank].last.get(key) for rank in ranks}) > 1
        ]

    def models(self, *, by_parameters: bool) -> list[tuple[int, ...]]:
        """The sets of ranks that compute one loss together: by exchanging activations that differ,
        or with `by_parameters` also by exchanging anything in the forward pass."""
        links = (
            members_of(each.op)
            for meeting, members in self.exchanges.items()
            if by_parameters or (self.is_activation(meeting) and not self.is_symmetric(meeting))
            for each in members.values()
        )
        return joined(self.traces, links)

    def is_activation(self, meeting: Meeting) -> bool:
        return any(each.is_activation for each in self.exchanges[meeting].values())

    def is_symmetric(self, meeting: Meeting) -> bool:
        """Whether all members put the same activation in."""
        digests = {each.digest for each in self.exchanges[meeting].values()}
        return len(digests) == 1 and None not in digests

    def is_reduced(self, rank: int, key: Key) -> bool:
        lineages = (taped.lineages.get(key) for taped in self.traces[rank].taped.values())
        return any(each and any(op.group.size > 1 for op in each.calls) for each in lineages)

    def is_shard(self, rank: int, key: Key) -> bool:
        """Whether a library says so, or it is one of several equal terms of a sum."""
        return bool(self.piece(rank, key).shard is not None or self._summand(rank, key))

    def _summand(self, rank: int, key: Key) -> tuple[tuple[int, int], ...]:
        """Its places, if all that it computes is one rank's part of a sum or of a gather.

        Shards that start equal and get equal inputs stay equal, so their values cannot show that.
        What lies before the layer's input, or has its gradient reduced over the group, is shared.
        """
        route = self.route(rank, key)
        if not route or route.reaches_loss or route.is_behind_a_copy:
            return ()
        ops = [self.exchanges[each][rank].op for each in route.calls]
        is_summed = all(op.reduce_op == "SUM" or op.kind == "all_gather" for op in ops)
        if not (is_summed and all(map(self.is_symmetric, route.calls))):
            return ()
        lineages = (taped.lineages.get(key) for taped in self.traces[rank].taped.values())
        reducers = {r for each in lineages if each for op in each.calls for r in op.group.ranks}
        if any(reducers >= {*op.group.ranks} for op in ops if op.group.size > 1):
            return ()
        return tuple(
            sorted({(op.group.size, op.group.ranks.index(rank)) for op in ops if op.group.size > 1})
        )

    def _links(self, key: Key, holders: Sequence[int]) -> Iterator[Iterable[int]]:
        alike: dict[Hashable, list[int]] = collections.defaultdict(list)
        for rank in holders:
            piece, course = self.piece(rank, key), self.traces[rank].courses[key]
            yield from [piece.replicas] * (len(piece.replicas) > 1 and rank == min(piece.replicas))
            last = self.traces[rank].last.get(key, course.last.after)
            alike["always", piece.shard, self._summand(rank, key), last, course.befores].append(
                rank
            )
            if course.pushed and self.is_reduced(rank, key):
                part = (piece.shard, self._summand(rank, key))
                alike["gradient", part, course.pushed.gradient].append(rank)
            if self.traces[rank].taped and not (piece.is_constant and key.is_master):
                # Ones or zeros follow the rest of the rank's model, unless seen to be shared.
                follows = piece.is_constant and not self._is_shared_constant(rank, key)
                model = (self._tensor_groups[rank].index(rank), self._starts[rank])
                place = (piece.shard, model if follows else None, self._place(rank, key))
                alike["start", place, course.first.before].append(rank)
        yield from alike.values()

    @functools.cached_property
    def _starts(self) -> dict[int, int]:
        """A digest of each rank's model."""
        starts: dict[int, set[int]] = {rank: set() for rank in self.traces}
        for (rank, key), sample in self._firsts.items():
            if not (key.is_master or self.piece(rank, key).is_constant):
                starts[rank].add(sample.before)
        return {rank: hash(frozenset(each)) for rank, each in starts.items()}

    def _place(self, rank: int, key: Key) -> Hashable:
        """It differs between ranks on which a piece may be a different shard, stage or expert."""
        route, places = self.route(rank, key), set()
        if route and not route.reaches_loss:
            for meeting in route.calls:
                op = self.exchanges[meeting][rank].op
                is_split = op.kind in ("all_reduce", "reduce_scatter", "reduce", "all_to_all")
                is_split = is_split or self.is_symmetric(meeting) or op.kind == "broadcast"
                if op.peer is None and not is_split:
                    return self.stages[rank]
                if op.peer is None and all(
                    self._is_equal(w, rank, op.group.ranks) for w in route.weights
                ):
                    places.add((op.group.size, op.group.ranks.index(rank)))
        return (self.stages[rank], *sorted(places)) if places else self.stages[rank]

    def _is_equal(self, name: str, rank: int, ranks: Iterable[int]) -> bool:
        """Whether a parameter starts the same on these ranks."""
        key = self._keys.get((rank, name))
        starts = (self._firsts.get((each, key)) if key else None for each in ranks)
        return len({start and start.before for start in starts}) == 1

    def _peers(self, rank: int, key: Key) -> list[int]:
        """The ranks with which this one exchanges activations, and that have the piece."""
        return [each for each in self._tensor_groups[rank] if (each, key) in self._firsts]

    @functools.cached_property
    def _tensor_groups(self) -> dict[int, tuple[int, ...]]:
        links = (
            members
            for meeting, members in self.exchanges.items()
            if self.is_activation(meeting) and next(iter(members.values())).op.peer is None
        )
        return {rank: ranks for ranks in joined(self.traces, links) for rank in ranks}

    def _is_beside_a_shard(self, rank: int, key: Key) -> bool:
        """Whether a weight that differs between ranks leads to it, with no call between them."""
        peers = self._peers(rank, key)
        return any(
            key.name in route.weights and not self._is_equal(other.name, rank, peers)
            for taped in [*self.traces[rank].taped.values()][:1]
            for other, route in taped.routes.items()
        )

    def _is_shared_constant(self, rank: int, key: Key) -> bool:
        """Ones or zeros may be a shard or a replica. What they are applied to tells which."""
        peers, route = self._peers(rank, key), self.route(rank, key)
        if len(peers) == 1 or not route or self._is_beside_a_shard(rank, key):
            return False
        return (route.reaches_loss and not route.contractions) or any(
            each.length == key.size
            and (
                each.is_after_gather
                or self._is_equal(each.weight, rank, peers)
                or self._is_column_parallel(each.weight, rank)
            )
            for each in route.contractions
        )

    def _is_column_parallel(self, name: str, rank: int) -> bool:
        """Whether another matrix follows it before any call, so that its input is whole."""
        route = (key := self._keys.get((rank, name))) and self.route(rank, key)
        keys = (self._keys.get((rank, each)) for each in (route.weights - {name} if route else ()))
        routes = (self.route(rank, each) for each in keys if each)
        return any(
            c.weight != name and c.weight in r.weights for r in routes if r for c in r.contractions
        )
