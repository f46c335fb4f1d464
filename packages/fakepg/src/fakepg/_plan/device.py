"""The planned GPU: a clock for each stream, and its memory."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from fakepg._backend.groups import native_core
from fakepg._backend.listeners import Signature
from fakepg._model import Op, Span, Traffic, text
from fakepg._plan import network
from fakepg._plan.cluster import Cluster
from fakepg._plan.memory import Memory
from fakepg._plan.pipeline import Message
from fakepg._plan.streams import HostStreams, Mark, Stream

_MOST_SPANS = 20_000


@dataclass(eq=False, slots=True)
class TimedCall:
    op: Op
    issued: float
    start: float
    seconds: float
    exposed: float = 0.0
    needed: float | None = None  # When a stream first waited for it.


@dataclass
class Step:
    start: float
    first_transfer: int
    compute: float = 0.0
    flops: float = 0.0
    end: float = 0.0


class PlannedGpu:
    """The host is taken to run ahead of the GPU, so a stream waits only where it is told to."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.host_streams = cluster, HostStreams()
        self._streams: dict[int, Stream] = collections.defaultdict(Stream)
        self._current_stream = native_core().device.current_stream
        self.main = self._streams[0]
        capacity = cluster.gpu_memory - cluster.allowance_context
        self.accounts = Memory(capacity, lambda: self.main.mark.time)
        self.transfers: list[TimedCall] = []
        self.steps = [Step(0.0, 0)]
        self._work: list[list[Span]] = [[]]  # Of the last two steps.
        self._ops: dict[Signature, Op] = {}
        self._placements: dict[int, network.Placement] = {}
        self._busy_until: dict[object, float] = collections.defaultdict(float)

    @property
    def stream(self) -> Stream:
        return self._streams[self.host_streams.number or self._current_stream()]

    def mark(self, stream: int) -> Mark:
        """The core calls this for each event that is recorded."""
        return self._streams[stream].mark

    def join(self, stream: int | Stream, mark: Mark) -> None:
        """Make a stream wait for a moment. A wait of the host's holds up the main stream."""
        waiting = self._streams[stream] if isinstance(stream, int) else stream
        waiting.wait(mark, waiting is self.main)

    def compute(self, seconds: float, flops: float, label: str) -> None:
        stream, step = self.stream, self.steps[-1]
        start, cause = stream.mark
        stream.mark = Mark(start + seconds, cause)
        step.flops += flops
        if stream is self.main:
            step.compute += seconds
            spans = self._work[-1]
            last = spans[-1] if spans else None
            if last and last.name == label and start - last.start - last.seconds < 1e-9:
                start, seconds = last.start, spans.pop().seconds + seconds
            spans.append(Span("compute", label, start, seconds))

    def communicate(self, call: Signature) -> Mark:
        """Queue a call on its group's own stream. Returns its end."""
        if (op := self._ops.get(call)) is None:
            op = self._ops[call] = call.op()
        if (placement := self._placements.get(call.group)) is None:
            placement = network.Placement.of(op.group.ranks, self.cluster)
            self._placements[call.group] = placement
            if placement.ranks > 1:
                self.accounts.allocator.capacity -= self.cluster.allowance_communicator
        lane: object = call.group
        if op.peer is not None:
            placement = network.Placement.of((op.rank, op.peer), self.cluster)
            lane = (op.kind, op.peer)
        issued = self.stream.mark.time
        start = max(issued, self._busy_until[lane])
        seconds = network.seconds(op.kind, op.bytes, placement, self.cluster)
        self.transfers.append(transfer := TimedCall(op, issued, start, seconds))
        self._busy_until[lane] = start + seconds
        return Mark(start + seconds, transfer)

    def end_step(self) -> None:
        self.steps[-1].end = self.main.mark.time
        self.steps.append(Step(self.main.mark.time, len(self.transfers)))
        self._work = [self._work[-1], []]

    def last_step(self) -> tuple[Step, tuple[Traffic, ...], tuple[Span, ...]]:
        """The last step that has ended."""
        step, following = self.steps[-2:]
        transfers = self.transfers[step.first_transfer : following.first_transfer]
        by_line = collections.defaultdict(list)
        for each in transfers:
            op = each.op
            line = (text.place(op.source, op.phase), op.source.code if op.source else "")
            by_line[(str(op.group), op.kind, *line)].append(each)
        traffic = [
            Traffic(*key, len(each), sum(t.seconds for t in each), sum(t.exposed for t in each))
            for key, each in by_line.items()
        ]
        traffic.sort(key=lambda row: (-row.exposed_seconds, -row.seconds))
        spans = self._work[0] + [
            Span(str(t.op.group), f"{t.op.kind} {t.op.source or ''}", t.start, t.seconds)
            for t in transfers
        ]
        longest = sorted(spans, key=lambda span: -span.seconds)[:_MOST_SPANS]
        moved = [span._replace(start=max(span.start - step.start, 0)) for span in longest]
        return step, tuple(traffic), tuple(sorted(moved, key=lambda span: span.start))

    def messages(self) -> Iterator[Message]:
        for each in self.transfers:
            if (peer := each.op.peer) is not None:
                is_send = each.op.kind == "send"
                time = each.issued if is_send or each.needed is None else each.needed
                yield Message(is_send, peer, time, each.seconds)
