"""Follows each pass of a DataLoader over its data set."""

import collections
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils import data

from fakepg._backend import sites
from fakepg._compat import training
from fakepg._compat.patching import Patch, around
from fakepg._observe.events import DataPass, Stack, Subscriber

Tell = Callable[[Callable[[Subscriber], None]], None]


class Loading:
    def __init__(self, tell: Tell, guarded: Callable[[], AbstractContextManager[None]]) -> None:
        self._tell, self._guarded = tell, guarded
        self._made_at: dict[int, Stack] = {}  # Loaders, samplers and subsets, by id.
        self._passes = weakref.WeakKeyDictionary[Any, tuple[DataPass, collections.deque[Any]]]()

    def patches(self) -> list[Patch]:
        why, makers = "It is an event of training", ("DataLoader", "DistributedSampler", "Subset")
        return [
            *(Patch(f"torch.utils.data:{e}", "__init__", around(self._make), why) for e in makers),
            Patch(*training.BEGIN_PASS, around(self._begin), why),
            Patch(*training.NEXT_INDEX, around(self._next_index), why),
            Patch(*training.NEXT_BATCH, around(self._next_batch), why),
        ]

    def _make(self, real: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        real(made, *args, **kwargs)
        with self._guarded():
            self._made_at[id(made)] = sites.current().stack
            weakref.finalize(made, self._made_at.pop, id(made), None).atexit = False

    def _begin(self, real: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        real(iterator, loader, *args, **kwargs)
        with self._guarded():
            self._passes[iterator] = (self._pass_of(loader), collections.deque())

    def _pass_of(self, loader: Any) -> DataPass:
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        sampler = _innermost(loader.batch_sampler if loader.batch_sampler is not None else loader)
        return DataPass(
            loader=loader,
            sampler=None if is_iterable else sampler,
            started_at=sites.current().stack,
            loader_made_at=self._made_at.get(id(loader), ()),
            sampler_made_at=self._made_at.get(id(sampler), ()),
            subset_made_at=self._made_at.get(id(loader.dataset), ()),
        )

    def _next_index(self, real: Any, iterator: Any) -> Any:
        indices = real(iterator)
        if (known := self._passes.get(iterator)) and known[0].sampler is not None:
            known[1].append(indices)  # With workers, they are drawn some batches ahead.
        return indices

    def _next_batch(self, real: Any, iterator: Any) -> Any:
        if not (known := self._passes.get(iterator)):
            return real(iterator)
        begun, drawn = known
        try:
            batch = real(iterator)
        except StopIteration:
            self._tell(lambda each: each.pass_ended(begun))
            raise
        indices = drawn.popleft() if drawn else None
        self._tell(lambda each: each.batch_loaded(begun, batch, indices))
        return batch


def _innermost(sampler: Any) -> Any:
    """Past the samplers that only make batches, or shards, of another's indices."""
    inner = getattr(sampler, "batch_sampler", None)
    inner = getattr(sampler, "sampler", None) if inner is None else inner
    return sampler if inner is None or inner is sampler else _innermost(inner)
