"""A rank's memory of its own calls."""

import collections
import dataclasses
import functools
import threading
from typing import Any

from fakepg._backend import listeners, sites
from fakepg._compat import wrappers
from fakepg._model.op import KINDS, Group, Op
from fakepg._rank.snapshot import NEW_GROUP, Context, History, Pending, Stack
from fakepg._rank.threads import origins

MOST_HISTORY = 200_000
"""Collectives remembered for each group."""
PATCHES = [*origins.PATCHES, wrappers.PATCH]
"""They let a report say more of a call."""
_RECENT = 4096
_MOST_PENDING = 256
_POINT_TO_POINT = (KINDS.index("send"), KINDS.index("recv"))


def creation(group: Group, rank: int) -> Op:
    return Op(kind=NEW_GROUP, rank=rank, group=group, stack=sites.current().stack)


@functools.lru_cache(maxsize=8192)
def _is_wrappers(site: sites.Site) -> bool:
    return any(file.endswith(wrappers.FILES) for file, _, _ in site.inner)


class CallLog(listeners.Listener):
    def __init__(self, engine: Any) -> None:
        self.creations: collections.deque[Op] = collections.deque(maxlen=64)
        self._engine = engine
        self._lock = threading.RLock()
        self._calls: dict[int, listeners.Signature | Op] = {}  # By number: pending or recent.
        self._extras: dict[int, tuple[Stack, wrappers.Subject | None]] = {}  # Few have any.
        self._sites: dict[int, list[sites.Site]] = collections.defaultdict(list)  # By group.
        self._forgotten: collections.Counter[int] = collections.Counter()

    def started(self, call: listeners.Call) -> None:
        number, signature, _, _ = call
        if signature.kind not in _POINT_TO_POINT:
            with self._lock:
                history = self._sites[signature.group]
                history.append(signature.site)
                if len(history) > MOST_HISTORY:
                    del history[: MOST_HISTORY // 2]
                    self._forgotten[signature.group] += MOST_HISTORY // 2
        self._calls[number] = signature
        extras = origins.current(), wrappers.subject() if _is_wrappers(signature.site) else None
        if any(extras):
            self._extras[number] = extras
        if not number % _RECENT:
            self._prune(number - _RECENT)

    def number_creation(self, group: Group, rank: int) -> int:
        """The number under which this call of `new_group` is pending."""
        self._calls[number := next(listeners.numbers)] = creation(group, rank)
        return number

    def start_over(self) -> None:
        """There is a new default group, and group names start again."""
        with self._lock:
            self._sites.clear()
            self._forgotten.clear()
            self.creations.clear()

    def _prune(self, before: int) -> None:
        pending = {entry[0] for entry in self._engine.pending()}
        for number in list(self._calls):
            if number < before and number not in pending:
                self._calls.pop(number, None)
                self._extras.pop(number, None)

    def place_of(self, number: int) -> str:
        call = self._calls.get(number)
        stack = call.site.stack if isinstance(call, listeners.Signature) else ()
        return str(stack[0]) if stack else "an unknown line"

    def pending(self) -> list[Pending]:
        """In the order made. Of very many, the first ones and those that hold the rank up."""
        found: list[Pending] = []
        names = [each.name for each in dataclasses.fields(Pending)[2:]]
        for index, (number, *values) in enumerate(self._engine.pending()):
            fields = dict(zip(names, values, strict=True))
            is_awaited = fields["waiter"] and len(found) < 2 * _MOST_PENDING
            matters = fields["status"] == "disputed" or is_awaited
            if (index < _MOST_PENDING or matters) and (call := self._calls.get(number)):
                found.append(Pending(*self._described(number, call), **fields))
        return found

    def _described(self, number: int, call: listeners.Signature | Op) -> tuple[Op, Context]:
        if isinstance(call, Op):
            return call, Context()
        op, (origin, subject) = call.op(), self._extras.get(number, ((), None))
        if sites.is_users(origin) and not sites.is_users(op.stack):
            op = dataclasses.replace(op, stack=origin)
        return op, Context(call.site.inner, origin, subject)

    def histories(self) -> list[History]:
        with self._lock:
            found = []
            for group, history in self._sites.items():
                numbers = {site: number for number, site in enumerate(dict.fromkeys(history))}
                steps = tuple(map(numbers.__getitem__, history))
                stacks = tuple(site.stack for site in numbers)
                inners = tuple(site.inner for site in numbers)
                backend, forgotten = listeners.backend_of(group), self._forgotten[group]
                found.append(History(*backend, forgotten, steps, stacks, inners))
            return found
