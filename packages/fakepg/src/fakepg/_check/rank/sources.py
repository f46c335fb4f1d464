"""Notes the lines that faults in training come from: seeds, casts, clips, saves and so on."""

import functools
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._check.rank.files import FileLog
from fakepg._check.trace import Clip, RankLoad, RankSave, RankTrace, Scaling
from fakepg._compat import dispatcher, training
from fakepg._compat.patching import Patch, around
from fakepg._model.op import dtype_name
from fakepg._observe import reading
from fakepg._observe.events import Load, Subscriber, Update
from fakepg._observe.observer import Observer

_MOST_SAVES = 8
_LEAST_SCALE = 1024
_SCHEDULERS = [f"torch.optim.lr_scheduler:{name}" for name in ("LRScheduler", "ReduceLROnPlateau")]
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
    def __init__(self, trace: RankTrace, observer: Observer, files: FileLog) -> None:
        self._trace, self._observer, self._files = trace, observer, files

    def patches(self) -> list[Patch]:
        why = "A finding may point at its line"
        seeds = {at: functools.partial(self._seed, name) for name, at in _SEEDS.items()}
        return [
            *(Patch(*at, around(seed), why) for at, seed in seeds.items()),
            *(Patch(each, "step", around(self._schedule), why) for each in _SCHEDULERS),
            Patch("random", "shuffle", around(self._shuffle), why),
            Patch(*training.CLIP, around(self._clip), why),
            Patch("torch.nn:Module", "to half bfloat16 type", around(self._cast), why),
        ]

    def _next_update(self) -> int:
        return len(self._trace.steps) + 1

    def _seed(self, generator: str, real: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self._trace.steps) < 2:
            with self._observer.guarded():
                seed = next(iter([*args, *kwargs.values()]), None)
                self._trace.seeds[generator] = (repr(seed)[:40], sites.current().stack)
        return real(*args, **kwargs)

    def _shuffle(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._trace.passes or self._trace.steps):
            with self._observer.guarded():
                self._trace.shuffled_at = sites.current().stack
        return real(*args, **kwargs)

    def _schedule(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        if self._trace.steps:
            with self._observer.guarded():
                self._trace.scheduled_at = sites.current().stack
        return real(*args, **kwargs)

    def _cast(self, real: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before: set[torch.dtype] = set()
        with self._observer.guarded():
            before = _dtypes_of(module)
        result = real(module, *args, **kwargs)
        with self._observer.guarded():
            for dtype in _dtypes_of(module) - before:
                self._trace.casts[dtype_name(dtype)] = sites.current().stack
        return result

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

    def left_scaled(self, scale: float) -> None:
        """A script may clip scaled gradients on purpose, to a norm that it has scaled too."""
        for clip in self._trace.clips[-1:] if scale >= _LEAST_SCALE else ():
            is_this_updates = (clip.verb, clip.update) == ("clipped", self._next_update())
            if is_this_updates and clip.scaling.factor * scale < _LEAST_SCALE / 10:
                self._trace.early_clip = self._trace.early_clip or (clip, scale)

    def unscaled(self, scale: float) -> None:
        scaling = Scaling(sites.current().stack, 1 / (scale or 1))
        self._trace.clips.append(Clip(self._next_update(), scaling, 1e-3, "unscaled"))

    def saving(self, path: Any) -> None:
        self._trace.has_saved = True
        if self._trace.steps and self._trace.first_save is None:
            self._trace.first_save = self._trace.steps[-1]

    def saving_once(self, tensors: Mapping[str, Tensor], ranks: tuple[int, ...]) -> None:
        self.saving(None)
        if len(self._trace.saves) < _MOST_SAVES:
            readable = {key: each for key, each in tensors.items() if reading.is_readable(each)}
            digests = {key: sketches.digest_of(each) for key, each in readable.items()}
            states = frozenset(
                key for key, t in readable.items() if (t.dtype, t.dim()) == (torch.uint8, 1)
            )
            step = self._trace.steps[-1] if self._trace.steps else 0
            self._trace.saves.append(RankSave(sites.current().stack, step, ranks, digests, states))

    def update_started(self, update: Update) -> None:
        if update.has_new_gradients:
            self._files.has_read = False

    def loaded(self, load: Load) -> None:
        stack, update = sites.current().stack, self._next_update()
        noted = RankLoad(
            **vars(load), stack=stack, update=update, is_from_file=self._files.has_read
        )
        self._trace.loads.append(noted)


def _dtypes_of(module: nn.Module) -> set[torch.dtype]:
    with dispatcher.no_function_modes():
        return {each.dtype for each in nn.Module.parameters(module)}


def _largest(gradient: Tensor) -> float:
    return float(np.abs(reading.numbers(gradient)).max(initial=0))
