"""Gathers the callers of `init_process_group` into jobs."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from fakepg._model.op import INIT

Caller = TypeVar("Caller")


class Rendezvous(Generic[Caller]):
    """Callers are of one job if they give the same address and the same size."""

    def __init__(self, most_ranks: int, limit: str) -> None:
        """`limit` says why there can be no more ranks."""
        self._most_ranks, self._limit = most_ranks, limit
        self._jobs: dict[tuple[Hashable, int], dict[int, Caller]] = {}

    def arrive(self, address: Hashable, rank: int, size: int, caller: Caller) -> list[Caller]:
        """The job's callers by rank if this is the last, or else none. Raises `ValueError`."""
        if size > self._most_ranks:
            raise ValueError(f"{INIT}: world_size is {size:,}, but {self._limit}")
        callers = self._jobs.setdefault((address, size), {})
        if rank in callers:
            raise ValueError(
                f"{INIT}: two processes both passed rank={rank}. Give each its own, such as "
                "int(os.environ['RANK'])"
            )
        callers[rank] = caller
        if len(callers) < size:
            return []
        del self._jobs[address, size]
        return [callers[each] for each in range(size)]

    def withdraw(self, caller: Caller) -> bool:
        """Whether it was still waiting."""
        for callers in self._jobs.values():
            for rank in [rank for rank, each in callers.items() if each is caller]:
                del callers[rank]
                return True
        return False
