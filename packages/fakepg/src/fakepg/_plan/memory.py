"""Which memory is on the GPU, what it is for, and how it changes over a run."""

import collections
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fakepg._model.rank_plan import KINDS, Holder, Sample
from fakepg._plan.allocator import Allocator, Piece

PARAMETERS, GRADIENTS, STATE, COMMUNICATION, ACTIVATIONS, TEMPORARIES = range(len(KINDS))
_MOST_SAMPLES = 600
_MOST_HOLDERS = 2000


@dataclass(eq=False, slots=True)
class Tag:
    """What some memory is for. That may be learnt long after it was allocated."""

    module: str
    kind: int = TEMPORARIES
    is_live: bool = False

    def mark(self, kind: int, module: str | None = None) -> None:
        if kind < self.kind:
            self.kind, self.module = kind, self.module if module is None else module


class Memory:
    def __init__(self, capacity: float, clock: Callable[[], float]) -> None:
        settings = "".join(os.environ.get(f"PYTORCH_{p}ALLOC_CONF", "") for p in ("", "CUDA_"))
        self.allocator = Allocator(
            capacity, "expandable_segments:True" in settings.replace(" ", "")
        )
        self.peaks = {"allocated": 0, "reserved": 0}  # Since the script last reset them.
        self._clock = clock
        self._changes: list[tuple[float, Tag, int, int]] = []
        # A tensor can be collected in the middle of an allocation, so frees wait their turn.
        self._freed: collections.deque[tuple[Piece, Tag]] = collections.deque()

    def allocate(self, size: int, stream: object, tag: Tag) -> Piece:
        self.settle()
        allocator, peaks = self.allocator, self.peaks
        piece = allocator.allocate(size, stream)
        tag.is_live = True
        peaks["allocated"] = max(peaks["allocated"], allocator.allocated)
        peaks["reserved"] = max(peaks["reserved"], allocator.reserved)
        self._changes.append((self._clock(), tag, piece.size, allocator.reserved))
        return piece

    def free(self, piece: Piece, tag: Tag) -> None:
        tag.is_live = False
        self._freed.append((piece, tag))

    def settle(self) -> None:
        while self._freed:
            piece, tag = self._freed.popleft()
            self._changes.append((self._clock(), tag, -piece.size, self.allocator.reserved))
            self.allocator.free(piece)

    def start_over(self) -> None:
        """Forget what has been freed, as if it had never been allocated."""
        self.settle()
        self.allocator.empty_cache()
        self.allocator.overflowed = False
        self._changes.clear()
        self.peaks = dict.fromkeys(self.peaks, 0)

    def summary(self) -> dict[str, Any]:
        """The fields of a `RankPlan` that are about memory."""
        changes, end = self._changes, self._clock() or 1.0
        by_kind, total, peak, peak_at = [0] * len(KINDS), 0, 0, 0
        highest: dict[int, tuple[int, Sample]] = {}  # In each slice of time.
        for index, (time, tag, change, reserved) in enumerate(changes):
            by_kind[tag.kind] += change
            total += change
            if total > peak:
                peak, peak_at = total, index + 1
            part = int(time / end * _MOST_SAMPLES)
            if total >= highest.get(part, (0,))[0]:
                highest[part] = (total, Sample(time, reserved, tuple(by_kind)))
        held: collections.Counter[tuple[str, str]] = collections.Counter()
        for _, tag, change, _ in changes[:peak_at]:
            held[tag.module, KINDS[tag.kind]] += change
        return {
            "fits": not self.allocator.overflowed,
            "peak_allocated": peak,
            "peak_reserved": max((reserved for *_, reserved in changes), default=0),
            "at_peak": {kind: sum(n for (_, k), n in held.items() if k == kind) for kind in KINDS},
            "holders": tuple(Holder(*key, n) for key, n in (+held).most_common(_MOST_HOLDERS)),
            "memory": tuple(sample for _, sample in highest.values()),
        }
