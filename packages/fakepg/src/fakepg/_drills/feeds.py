"""Makes the batches that give one rank the samples of several."""

import copy
import itertools
import math
import pickle
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fakepg._drills.logbook import Batch, Draw, Logbook
from fakepg._model import Frame
from fakepg._model.variation import DrawKey, Feed

_FEWEST_DRAWN = 16
"""Fewer numbers may be equal by chance."""


class Feeds(NamedTuple):
    batches: dict[Frame | None, Feed]
    draws: dict[DrawKey, bytes]


class Unjoinable(Exception):
    pass


class Shares:
    """What each loader has given each copy of the model. Ranks with equal batches are one copy."""

    def __init__(self, books: Mapping[int, Logbook]) -> None:
        lines = dict.fromkeys(line for book in books.values() for line in book.batches)
        self._shares: dict[Frame | None, list[list[Batch]]] = {}
        self._books, self._copies = books, list[Logbook]()
        for line in lines:
            given = {_identity(b.batches[line]): b for b in books.values() if line in b.batches}
            self._shares[line] = [book.batches[line] for book in given.values()]
            self._copies = max(self._copies, [*given.values()], key=len)
        self.count = len(self._copies)

    def joined(self, order: Literal[1, -1] = 1) -> Feeds:
        """Each batch holds one of every copy. With -1, the last copy's comes first."""
        batches = self._feeds(lambda shares: [[*e[::order]] for e in zip(*shares, strict=False)])
        # With several rows for each sample, as for two views, their order is not known.
        sizes = {(_size(share[0]),) for each in self._shares.values() for share in each}
        by_sample = {key: each for key, each in self._draws().items() if each[0].shape[:1] in sizes}
        draws = {key: _joined_draws(each[::order]) for key, each in by_sample.items()}
        return Feeds(batches, {key: each for key, each in draws.items() if each})

    def in_turn(self) -> Feeds:
        """For a script that accumulates more batches when it has fewer ranks."""
        batches = self._feeds(
            lambda shares: [[e] for e in itertools.chain.from_iterable(zip(*shares, strict=False))]
        )
        draws = {
            (line, (number - 1) * self.count + index + 1): draw.pickled
            for (line, number), each in self._draws().items()
            for index, draw in enumerate(each)
            if draw.pickled
        }
        return Feeds(batches, draws)

    def alone(self, index: int) -> Feeds:
        batches = self._feeds(lambda shares: [[each] for each in shares[index % len(shares)]])
        draws = self._copies[index].draws.items()
        return Feeds(batches, {key: each.pickled for key, each in draws if each.pickled})

    def _draws(self) -> dict[DrawKey, list[Draw]]:
        """Those that every copy has made."""
        keys = self._copies[0].draws if self.count > 1 else ()
        common = (key for key in keys if all(key in book.draws for book in self._copies))
        return {key: [book.draws[key] for book in self._copies] for key in common}

    def has_same_draws(self, one: Logbook, feeds: Feeds) -> bool:
        """Whether each random tensor of one rank's first step is that of all ranks, or of each."""
        for key, draw in one.draws.items():
            fed = pickle.loads(feeds.draws[key]).shape if key in feeds.draws else None
            digests = {b.draws[key].digest for b in self._books.values() if key in b.draws}
            if draw.step == 1 and fed != draw.shape and digests != {draw.digest}:
                return False
        return True

    def shared_noise(self, one: Logbook) -> Frame | None:
        """A line that draws for each sample, and gives every copy the same numbers."""
        for key, (first, *others) in self._draws().items():
            is_equal = all(each.digest == first.digest for each in others)
            if is_equal and math.prod(first.shape) >= _FEWEST_DRAWN and key in one.draws:
                whole = (first.shape[0] * self.count, *first.shape[1:])
                if one.draws[key].shape == whole:
                    return key[0]
        return None

    def are_enlarged_for(self, book: Logbook) -> bool:
        """Whether the joined batches are larger than those that the script gives one rank."""
        return any(
            _size(own[0]) != sum(_size(each[0]) for each in self._shares[line])
            for line, own in book.batches.items()
            if len(self._shares.get(line, ())) > 1
        )

    def _feeds(
        self, group: Callable[[list[list[Batch]]], list[list[Batch]]]
    ) -> dict[Frame | None, Feed]:
        return {line: _feed(group(shares)) for line, shares in self._shares.items()}


def _joined_draws(draws: Sequence[Draw]) -> bytes | None:
    if not all(
        each.pickled and each.shape and each.shape[1:] == draws[0].shape[1:] for each in draws
    ):
        return None
    return pickle.dumps(torch.cat([pickle.loads(each.pickled or b"") for each in draws]))


def _identity(batches: Sequence[Batch]) -> object:
    """A pickle has its storages' addresses in it, so equal batches have different ones."""
    return repr(batches[0].indices), batches[0].digest


def _size(batch: Batch) -> int:
    return batch.rows if batch.indices is None else len(batch.indices)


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
