"""Tells the keeper of a control run's saves, and notes what any run loads before its first step."""

import contextlib
import functools
import itertools
import os
import stat
import threading
from collections.abc import Callable, Mapping
from typing import Any
from zipfile import is_zipfile

from torch import Tensor

from fakepg._backend import sites
from fakepg._compat import training
from fakepg._compat.patching import Patch, around
from fakepg._drills.keeper import Saving, Stack
from fakepg._drills.logbook import Logbook, Part
from fakepg._drills.rank.loaders import Loaders
from fakepg._model.variation import Variation
from fakepg._observe.events import Load, Subscriber, Update

_SCHEDULER = "torch.optim.lr_scheduler:LRScheduler"
_PARTS: dict[str, Part] = {
    "torch.optim:Optimizer": "optimizer",
    _SCHEDULER: "scheduler",
    "torch.optim.lr_scheduler:LambdaLR": "scheduler",
    "torch.optim.lr_scheduler:SequentialLR": "scheduler",
    "torch.amp:GradScaler": "scaler",
}
_NAMED = "A finding may name its line"
_WHOSE = "It tells a fault of the save from one of the load"


def _past_wrappers(stack: Stack) -> Stack:
    """A `save_on_master` only passes on what its caller has chosen to save."""
    return (*itertools.dropwhile(lambda frame: "(*args" in frame.code, stack),) or stack


class Checkpoints(Subscriber):
    def __init__(self, variation: Variation, book: Logbook, loaders: Loaders) -> None:
        self._loaders = loaders
        self._is_control, self._book = variation.is_control, book
        self._ask_keeper: Callable[..., Any] | None = None
        self._futures: list[Any] = []

    def join(self, ask_keeper: Callable[..., Any]) -> None:
        self._ask_keeper = ask_keeper if self._is_control else None

    def stop(self) -> None:
        self._ask_keeper = None

    def patches(self) -> list[Patch]:
        why = "A drill stops the job after a save"
        return [
            Patch(*training.OPEN_ANY_ARCHIVE, around(self._open), why),
            *(
                Patch(module, "async_save", around(self._save_later), why, is_lazy=True)
                for module in training.ASYNC_SAVERS
            ),
            Patch(_SCHEDULER, "__init__", around(self._make_scheduler), _NAMED),
            Patch("torch torch.cuda", "set_rng_state", around(self._set_random), _NAMED),
            Patch("torch.cuda", "set_rng_state_all", around(self._set_random), _NAMED),
            *(
                Patch(owner, "state_dict", around(functools.partial(self._take, part)), _WHOSE)
                for owner, part in _PARTS.items()
            ),
        ]

    def _open(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        archive = real(*args, **kwargs)
        self._saving(is_open=True)
        return archive

    def _save_later(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        self._saving(is_distributed=True)
        response = real(*args, **kwargs)
        self._futures.append(getattr(response, "upload_completion", response))
        return response

    def _make_scheduler(self, real: Any, *args: Any, **kwargs: Any) -> None:
        self._book.scheduler_made_at = sites.current().stack
        self._book.is_scheduler_late = any(kind == "optimizer" for kind, _ in self._book.loads)
        real(*args, **kwargs)

    def _set_random(self, real: Any, *args: Any, **kwargs: Any) -> None:
        if self._book.checkpoint_times and not self._book.passes:
            self._book.random_set_at = sites.current().stack
        real(*args, **kwargs)

    def _take(self, part: Part, real: Any, *args: Any, **kwargs: Any) -> Any:
        if self._book.steps:
            self._book.saved_parts.add(part)
        return real(*args, **kwargs)

    def saving(self, path: Any) -> None:
        self._saving()

    def saving_once(self, tensors: Mapping[str, Tensor], ranks: tuple[int, ...]) -> None:
        self._saving(is_distributed=True)

    def _saving(self, is_open: bool = False, is_distributed: bool = False) -> None:
        """Another thread may save the state of any earlier step, and end at any time."""
        step = len(self._book.steps)
        if step and threading.current_thread() is threading.main_thread():
            self._book.save_steps.setdefault(step, stack := _past_wrappers(sites.current().stack))
            if self._ask_keeper:
                is_late = self._loaders.epoch > 1
                self._ask_keeper("saving", Saving(step, stack, is_open, is_distributed, is_late))

    def loaded(self, load: Load) -> None:
        if not self._book.steps:
            self._book.loads.append((load.kind, sites.current().stack))

    def begin_step(self, step: int) -> bool:
        """Gives whether the keeper wants it in detail."""
        futures, self._futures = self._futures, []
        if not self._ask_keeper:
            return False
        for future in futures:
            future.exception()  # It waits. An error is for the script to find.
        return bool(self._ask_keeper("step_began", step))

    def update_ended(self, update: Update) -> None:
        if self._ask_keeper and update.begins_step:
            self._ask_keeper("update_ended", update.step)

    def before_read(self, path: str) -> None:
        """A resumed job may save over its checkpoint before its first step."""
        if self._book.steps or self._is_control:
            return
        with contextlib.suppress(OSError):
            is_named = path.endswith((".safetensors", ".metadata"))
            if stat.S_ISREG((found := os.stat(path)).st_mode) and (is_named or is_zipfile(path)):
                self._book.checkpoint_times.append(found.st_mtime_ns)
