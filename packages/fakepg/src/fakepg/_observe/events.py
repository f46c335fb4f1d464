"""The events of a training job."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fakepg._compat.training import Pass
from fakepg._model import Frame

Stack = tuple[Frame, ...]


class Stop(SystemExit):
    """Ends a rank at once, as a success. A script's own `except Exception` does not catch this."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """One change of weights: by an optimizer, or by a script that has none."""

    step: int
    """Its step, from 1. A GAN's step has two updates."""
    begins_step: bool
    has_new_gradients: bool
    """False if it goes on with the gradients of the last update, as a second optimizer does."""
    tensors: tuple[Tensor, ...]
    optimizer: Optimizer | None = None
    optimizer_made_at: Stack = ()
    scale: float = 1.0
    """What the gradients have yet to be divided by."""


@dataclass(frozen=True)
class Batch:
    """What a model has been given to train on."""

    model: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Load:
    """A `load_state_dict`, or a load of a distributed checkpoint."""

    kind: Literal["module", "optimizer", "checkpoint"]
    dropped: tuple[str, ...] = ()
    """Keys that it was given and left out, although the job has a place for them."""
    taken: frozenset[str] = frozenset()
    lacking: tuple[str, ...] = ()
    """A module's keys that it was not given."""
    checkpoint: Hashable = None
    """The same for every load of one distributed checkpoint."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DataPass:
    """One pass of a DataLoader over its data set."""

    loader: Any
    sampler: Any
    """What draws the indices, or None for an iterable data set."""
    started_at: Stack
    loader_made_at: Stack
    sampler_made_at: Stack
    subset_made_at: Stack
    """If the data set is a `Subset`, as `random_split` gives."""


class Subscriber:
    """Overrides the events that it needs. Modules and loaders are hooked only if needed."""

    def batch_loaded(self, source: DataPass, batch: Any, indices: Any) -> None:
        """`indices` is what the sampler gave for it, or None."""

    def pass_ended(self, source: DataPass) -> None:
        """It has given its last batch."""

    def module_found(self, module: nn.Module, name: str) -> None:
        """A module, or one that contains it, is about to run for the first time."""

    def forward_started(self, module: nn.Module, name: str, is_evaluation: bool | None) -> None:
        """`is_evaluation` is None inside another module or a backward pass."""

    def forward_ended(self, module: nn.Module, name: str, outer: str) -> None:
        """`outer` is the name of the module that called this one, or empty."""

    def batch_used(self, batch: Batch) -> None:
        """The job's first trained model has run forward."""

    def backward_started(self, given: Pass) -> None:
        """Also for a pass inside another, as in activation checkpointing."""

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """Its parameters are in place."""

    def update_started(self, update: Update) -> None:
        """The gradients are final. If the optimizer has a closure, that has run once."""

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        """Also for one that another optimizer wraps, and for a step that is no update."""

    def update_ended(self, update: Update) -> None:
        """The weights have changed."""

    def unscaled(self, scale: float) -> None:
        """A `GradScaler` is about to step an optimizer, whose loss it multiplied by this."""

    def left_scaled(self, scale: float) -> None:
        """Comes just before that, if the script has not called `unscale_` itself."""

    def backward_replayed(self) -> None:
        """A CUDA graph runs the kernels of a backward pass."""

    def update_skipped(self) -> None:
        """A `GradScaler` has dropped the gradients, after an overflow."""

    def saving(self, path: Any) -> None:
        """Weights are about to be written, by torch or by safetensors."""

    def saving_once(self, tensors: Mapping[str, Tensor], ranks: tuple[int, ...]) -> None:
        """A distributed save by these ranks is about to keep only one copy of each tensor."""

    def loaded(self, load: Load) -> None:
        """State has been loaded."""
