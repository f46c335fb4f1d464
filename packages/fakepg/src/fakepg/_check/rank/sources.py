"""Notes the lines that faults in training come from: seeds, loaders, clips and loads."""

import functools
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._check.trace import Access, Clip, RankLoad, RankTrace, Scaling, Stack
from fakepg._compat import dispatcher, training
from fakepg._compat.patching import Patch, around
from fakepg._observe import reading
from fakepg._observe.events import Load, Subscriber
from fakepg._observe.observer import Observer

_SEEDS = {
    "random": ("random", "seed"),
    "numpy": ("numpy.random", "seed"),
    "torch": ("torch", "manual_seed"),
}


def generator_states() -> dict[str, int]:
    with training.unseen():
        ours = sketches.digest(torch.get_rng_state().numpy())
        if torch.cuda.is_initialized():
            ours = sketches.digest(torch.cuda.get_rng_state().numpy(), ours)
    numpys: Any = np.random.get_state()
    return {
        "random": hash(random.getstate()[1]),
        "numpy": sketches.digest(numpys[1], numpys[2]),
        "torch": ours,
    }


class SourceLines(Subscriber):
    def __init__(self, trace: RankTrace, observer: Observer) -> None:
        self._trace, self._observer = trace, observer

    def patches(self) -> list[Patch]:
        why = "A finding may point at its line"
        seeds = {at: functools.partial(self._seed, name) for name, at in _SEEDS.items()}
        return [
            *(Patch(*at, around(seed), why) for at, seed in seeds.items()),
            Patch(*training.CLIP, around(self._clip), why),
        ]

    def _next_update(self) -> int:
        return len(self._trace.updates) + 1

    def _seed(self, generator: str, real: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self._trace.updates) < 2:
            with self._observer.guarded():
                seed = next(iter([*args, *kwargs.values()]), None)
                self._trace.seeds[generator] = (repr(seed)[:40], sites.current().stack)
        return real(*args, **kwargs)

    def loader_started(self, loader: Any, made_at: Stack) -> None:
        if not self._trace.updates:
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            is_plain = type(sampler) in (data.SequentialSampler, data.RandomSampler)
            is_plain = is_plain and type(loader.batch_sampler) in (data.BatchSampler, type(None))
            self._trace.plain_loader = made_at if is_plain else None

    def _clip(
        self, real: Any, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """The factor is measured, since the norm may be a DTensor that has yet to be reduced."""
        parameters = [parameters] if isinstance(parameters, Tensor) else [*parameters]
        gradient, before = None, 1.0
        with self._observer.guarded(), dispatcher.no_function_modes():
            gradients = (each.grad for each in parameters if each.grad is not None)
            sizes = ((g, _largest(g)) for g in gradients if training.pending_share(g) is None)
            gradient, before = next((pair for pair in sizes if 0 < pair[1] < np.inf), (None, 1))
        result = real(parameters, *args, **kwargs)
        if gradient is not None:
            with self._observer.guarded(), dispatcher.no_function_modes():
                scaling = Scaling(sites.current().stack, _largest(gradient) / before)
                precision = max(4 * torch.finfo(gradient.dtype).eps, 1e-3)
                self._trace.clips.append(Clip(self._next_update(), scaling, precision, "clipped"))
        return result

    def unscaled(self, scale: float) -> None:
        scaling = Scaling(sites.current().stack, 1 / (scale or 1))
        self._trace.clips.append(Clip(self._next_update(), scaling, 1e-3, "unscaled"))

    def loaded(self, load: Load) -> None:
        updates = self._trace.updates
        events = self._trace.events[updates[-1].events if updates else 0 :]
        has_read = any(isinstance(each, Access) and each.how == "read" for _, each in events)
        stack, update = sites.current().stack, self._next_update()
        noted = RankLoad(**vars(load), stack=stack, update=update, is_from_file=has_read)
        self._trace.loads.append(noted)


def _largest(gradient: Tensor) -> float:
    return float(np.abs(reading.numbers(gradient)).max(initial=0))
