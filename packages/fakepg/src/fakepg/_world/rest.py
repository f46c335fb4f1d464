"""Tells when a world is at rest: when no thread of any rank can ever run again.

torch's `Future.wait` calls no backend, so a wait has to be seen from outside, by the kernel's
account of each thread. One look cannot see all ranks at one instant, so this looks twice. A thread
that was asleep both times, and did not run in between, was asleep at every instant between the
looks. Between them, each rank judges whether one of its threads could wake by itself.
"""

import time
from dataclasses import dataclass

from fakepg._rank.threads.judgement import Judgement
from fakepg._world.ranks import Rank, Ranks

Threads = dict[int, tuple[str, int]]
"""Each thread's state and number of switches. See `Thread` in csrc/world/system.h."""

_DWELL = 0.3
"""Seconds for which rest must last where the kernel counts no switches."""


@dataclass(frozen=True)
class _Judged:
    threads: Threads
    replies: int
    judgement: Judgement


class RestDetector:
    def __init__(self, world: Ranks) -> None:
        self.judgements = 0
        """While this stays the same, so does a world at rest."""
        self._world = world
        self._last_busy: Rank | None = None
        self._judged: dict[Rank, _Judged] = {}
        self._resting_since: float | None = None

    def at_rest(self) -> bool:
        ranks, since = self._world.living(), self._resting_since or time.monotonic()
        self._resting_since = None
        if not self._has_counts():  # Then a thread may have run since, unseen.
            self._judged.clear()
        if self._last_busy in ranks and not self._are_asleep([self._last_busy]):
            return False
        if not self._are_asleep(ranks) or self._is_helped_from_outside(ranks):
            return False
        if not all(self._stands(rank, self._look(rank)) for rank in ranks):
            return False
        self._resting_since = since
        return self._has_counts() or time.monotonic() - since > _DWELL

    def _has_counts(self) -> bool:
        return any(count for each in self._judged.values() for _, count in each.threads.values())

    def may_act(self) -> dict[int, list[str]]:
        """By rank, the threads that keep it from rest, as far as they can be told now."""
        ranks = [rank for rank in self._world.living() if not rank.is_past_its_code]
        self._ask({rank: self._look(rank) for rank in ranks})
        found = {r.number: self._judged[r].judgement for r in ranks if r in self._judged}
        beats = ["a thread that writes to the store"] * self._world.store.has_waiters()
        return {n: each.may_act + beats * each.writes_to_store for n, each in found.items()}

    def _look(self, rank: Rank) -> Threads:
        table = self._world.table
        seen = {id: (state, count) for id, state, count in table.threads(rank.number, rank.pid)}
        if rank.is_past_its_code:  # It can only move the data of calls that it has left behind.
            background = table.background_thread(rank.number)
            return {background: seen.get(background, ("running", 0))}
        return {id: each for id, each in seen.items() if id != rank.agent_thread}

    def _stands(self, rank: Rank, threads: Threads) -> bool:
        """Whether its last judgement does: nothing but its harmless threads has run since."""
        if (judged := self._judged.get(rank)) is None or judged.replies != rank.replies:
            return False
        harmless = judged.judgement.harmless
        return judged.threads == {id: each for id, each in threads.items() if id not in harmless}

    def _are_asleep(self, ranks: list[Rank]) -> bool:
        changed = {}
        for rank in ranks:
            threads = self._look(rank)
            states = (state for id, (state, _) in threads.items() if id not in rank.harmless)
            if "running" in states or not threads or rank.agent_thread is None:
                self._last_busy = rank
                return False
            if not self._stands(rank, threads):
                changed[rank] = threads
        self._ask(changed)
        for rank in ranks:
            if rank not in self._judged or self._judged[rank].judgement.may_act:
                self._last_busy = rank
                return False
        return True

    def _ask(self, seen: dict[Rank, Threads]) -> None:
        # A reply that was sent before this question has woken its thread before the answer comes.
        replies = {rank: rank.replies for rank in seen}
        questions = {
            rank: ({id: state for id, (state, _) in threads.items()},)
            for rank, threads in seen.items()
            if not rank.is_past_its_code
        }
        answers = self._world.ask("judge", questions, seconds=1)
        for rank, threads in seen.items():
            self._judged.pop(rank, None)
            self.judgements += 1
            if found := answers.get(rank.number) if rank in questions else Judgement():
                rank.harmless = found.harmless
                others = {id: each for id, each in threads.items() if id not in found.harmless}
                if all(state != "running" for state, _ in others.values()) or found.may_act:
                    self._judged[rank] = _Judged(others, replies[rank], found)

    def _is_helped_from_outside(self, ranks: list[Rank]) -> bool:
        found = [self._judged[rank].judgement for rank in ranks]
        if self._world.store.has_waiters() and any(each.writes_to_store for each in found):
            return True
        return any(each.awaits_test for each in found) and len({each.test for each in found}) > 1
