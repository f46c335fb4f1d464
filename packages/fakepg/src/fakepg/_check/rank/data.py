"""Takes a digest of each sample that a rank's loaders give."""

import array
import collections
import inspect
import numbers
import weakref
from typing import Any

from torch import Tensor
from torch.utils import data

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._check.trace import LoaderPass, RankTrace, Stack
from fakepg._compat import internals, training
from fakepg._observe import reading
from fakepg._observe.events import DataPass, Subscriber

MOST_PASSES = 32
"""Of the loaders that one line makes."""
MOST_SAMPLES = 16_384
"""Of one pass."""


class DataLog(Subscriber):
    def __init__(self, trace: RankTrace) -> None:
        self._trace = trace
        self._counts = collections.Counter[Stack]()
        self._loaders = weakref.WeakKeyDictionary[object, int]()
        self._open = weakref.WeakKeyDictionary[DataPass, LoaderPass | None]()
        self._latest: LoaderPass | None = None

    def backward_started(self, given: training.Pass) -> None:
        if self._latest and internals.graph_task_id() == -1:
            self._latest.backwards += 1

    def batch_loaded(self, source: DataPass, batch: Any, indices: Any) -> None:
        if source not in self._open:
            self._open[source] = self._begin(source)
        if (noted := self._open[source]) and len(noted.contents) >= MOST_SAMPLES:
            noted = self._open[source] = None
        self._latest = noted
        if noted:
            indices = _as_list(indices)
            noted.contents.extend(contents := _digests(batch, len(indices)))
            noted.indices.extend(indices if len(indices) == len(contents) else [0] * len(contents))
            noted.ends.append(len(noted.contents))

    def pass_ended(self, source: DataPass) -> None:
        if noted := self._open.pop(source, None):
            noted.is_whole = True
        self._latest = None

    def _begin(self, source: DataPass) -> LoaderPass | None:
        self._counts[source.loader_made_at] += 1
        if (number := self._counts[source.loader_made_at]) > MOST_PASSES:
            return None
        loader, sampler = source.loader, source.sampler
        is_plain = type(sampler) in (data.SequentialSampler, data.RandomSampler)
        noted = LoaderPass(
            number=number,
            loader=self._loaders.setdefault(loader, number),
            step=self._trace.steps[-1] + 1 if self._trace.steps else 1,
            workers=max(loader.num_workers, 1) if sampler is None else 1,
            is_plain=is_plain and type(loader.batch_sampler) in (data.BatchSampler, type(None)),
            is_shuffled=isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler)
            or getattr(sampler, "shuffle", False) is True,
            started_at=source.started_at,
            loader_made_at=source.loader_made_at,
            sampler_made_at=source.sampler_made_at,
            subset_made_at=source.subset_made_at,
            iterated_at=users_iter(loader.dataset if sampler is None else sampler),
            settings=_settings(loader.dataset) if loader.persistent_workers else {},
        )
        self._trace.passes.append(noted)
        return noted


class LoadedSamples(Subscriber):
    """For `--values`."""

    def __init__(self) -> None:
        self._samples: set[int] = set()

    def batch_loaded(self, source: DataPass, batch: Any, indices: Any) -> None:
        self._samples.update(_as_list(indices) or _digests(batch, 0))

    def take(self) -> frozenset[int]:
        taken, self._samples = frozenset(self._samples), set()
        return taken


def users_iter(source: object) -> Stack:
    """The `__iter__` of a data set or a sampler, if the user wrote it."""
    code = getattr(inspect.unwrap(getattr(type(source), "__iter__", iter)), "__code__", None)
    if code is None or sites.owner(code.co_filename) != "user":
        return ()
    return (sites.frame_at(code.co_filename, code.co_firstlineno, code.co_name),)


def _settings(dataset: object) -> dict[str, object]:
    methods = (getattr(type(dataset), name, None) for name in ("__getitem__", "__iter__"))
    names = {
        name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names
    }
    attributes = getattr(dataset, "__dict__", {}).items()
    return {k: v for k, v in attributes if k in names and type(v) in (int, float, bool, str)}


def _as_list(indices: Any) -> list[int]:
    """A sampler may give any keys. Only whole numbers are kept."""
    if isinstance(indices, Tensor):
        indices = reading.numbers(indices).astype(int).tolist()
    given = indices if isinstance(indices, list | tuple) else [indices]
    is_whole = all(isinstance(each, numbers.Integral) for each in given)
    return [int(each) % 2**63 for each in given] if is_whole else []


def _digests(batch: Any, size: int) -> "array.array[int]":
    """One for each row of the tensors that have `size` rows, or else as many as the largest has."""
    with training.unseen():
        tensors = [each for each in reading.tensors_of_batch(batch) if each.numel()]
        lengths = [len(each) for each in sorted(tensors, key=Tensor.numel)]
        size = size if size > 1 and size in lengths else lengths[-1] if lengths else 0
        tensors = [each for each in tensors if len(each) == size]
    found = [0] * size
    for tensor in tensors:
        rows = reading.numbers(tensor).reshape(size, -1)
        found = [*map(sketches.digest, rows, found)]
    return array.array("I", found)
