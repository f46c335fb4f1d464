"""Makes the batches that give one rank the samples of several."""

import copy
import itertools
import pickle
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fakepg._drills.logbook import Batch, Logbook
from fakepg._model import Frame
from fakepg._model.variation import Feed

Feeds = dict[Frame | None, Feed]


class Unjoinable(Exception):
    pass


class Shares:
    """What each loader has given each copy of the model. Ranks with equal batches are one copy."""

    def __init__(self, books: Mapping[int, Logbook]) -> None:
        lines = dict.fromkeys(line for book in books.values() for line in book.batches)
        self._shares: dict[Frame | None, list[list[Batch]]] = {}
        for line in lines:
            given = (book.batches[line] for book in books.values() if line in book.batches)
            self._shares[line] = [*{_identity(each): each for each in given}.values()]
        self.count = max(map(len, self._shares.values()), default=0)

    def joined(self) -> Feeds:
        """Each batch holds one of every copy."""
        return self._feeds(lambda shares: [[*each] for each in zip(*shares, strict=False)])

    def in_turn(self) -> Feeds:
        """For a script that accumulates more batches when it has fewer ranks."""
        return self._feeds(
            lambda shares: [[e] for e in itertools.chain.from_iterable(zip(*shares, strict=False))]
        )

    def alone(self, index: int) -> Feeds:
        return self._feeds(lambda shares: [[each] for each in shares[index % len(shares)]])

    def are_enlarged_for(self, book: Logbook) -> bool:
        """Whether the joined batches are larger than those that the script gives one rank."""
        return any(
            _size(own[0]) != sum(_size(each[0]) for each in self._shares[line])
            for line, own in book.batches.items()
            if len(self._shares.get(line, ())) > 1
        )

    def _feeds(self, group: Callable[[list[list[Batch]]], list[list[Batch]]]) -> Feeds:
        return {line: _feed(group(shares)) for line, shares in self._shares.items()}


def _identity(batches: Sequence[Batch]) -> object:
    """A pickle has its storages' addresses in it, so equal batches have different ones."""
    first = batches[0]
    if first.indices is not None or first.pickled is None:
        return repr(first.indices), _contents(first)
    return _contents(first)


def _contents(batch: Batch) -> tuple[bytes, ...]:
    tensors = _tensors(pickle.loads(batch.pickled)) if batch.pickled else []
    return tuple(each.double().numpy(force=True).tobytes() for each in tensors)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) and value.dim() else []


def _size(batch: Batch) -> int:
    if batch.indices is not None:
        return len(batch.indices)
    tensors = _tensors(pickle.loads(batch.pickled)) if batch.pickled else []
    return len(tensors[0]) if tensors else 0


def _feed(groups: Sequence[Sequence[Batch]]) -> Feed:
    """Tensors keep a data set's random changes. Indices let it pad or pack the samples anew."""
    try:
        return Feed(False, [pickle.dumps(_join_batches(each)) for each in groups])
    except Unjoinable:
        if any(batch.indices is None for each in groups for batch in each):
            raise
    return Feed(True, [[at for batch in each for at in batch.indices or ()] for each in groups])


def _join_batches(batches: Sequence[Batch]) -> Any:
    if not all(each.pickled for each in batches):
        raise Unjoinable
    values = [pickle.loads(each.pickled or b"") for each in batches]
    return _join(values, [*map(_size, batches)]) if len(values) > 1 else values[0]


def _join(values: Sequence[Any], sizes: Sequence[int]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        shapes = [each.shape for each in values]
        if shapes != [(size, *first.shape[1:]) for size in sizes]:
            raise Unjoinable
        return torch.cat([*values])
    if isinstance(first, MutableMapping):
        joined = copy.copy(first)
        for key in first:
            joined[key] = _join([each[key] for each in values], sizes)
        return joined
    if isinstance(first, list | tuple):
        if all(isinstance(each, str) for each in first):
            return type(first)(itertools.chain(*values))
        fields = [_join(each, sizes) for each in zip(*values, strict=False)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if first is None:
        return None
    raise Unjoinable
