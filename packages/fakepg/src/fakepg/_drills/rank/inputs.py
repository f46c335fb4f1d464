"""Finds where the data enters the model, and notes what the first step does from there on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fakepg._backend import sites
from fakepg._backend.listeners import Call
from fakepg._check.rank.sources import generator_states
from fakepg._compat import dispatcher, internals, training
from fakepg._compat.patching import Patch, giving
from fakepg._drills.logbook import Logbook, Signature
from fakepg._drills.rank.choices import Choices
from fakepg._drills.rank.noise import Noise
from fakepg._model.op import KINDS
from fakepg._model.variation import Variation
from fakepg._observe import reading
from fakepg._observe.events import Subscriber, Update
from fakepg._observe.observer import Observer

_DROPOUTS = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"), (1, "p")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}
"""Where each function has its probability."""
_LAYERS = frozenset(
    (
        *("linear", "embedding", "embedding_bag", "matmul", "__matmul__", "mm", "batch_norm"),
        *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"),
    )
)
_POWERS = {
    **dict.fromkeys(("mul", "mul_", "__mul__", "__rmul__", "__imul__", "_foreach_mul_"), 1),
    **dict.fromkeys(("div", "div_", "__truediv__", "__itruediv__", "_foreach_div_"), -1),
}
_OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."


class Inputs(Subscriber):
    def __init__(
        self,
        variation: Variation,
        book: Logbook,
        choices: Choices,
        noise: Noise,
        observer: Observer,
    ) -> None:
        self.signature = Signature()
        """Of the inputs since the last step."""
        self._variation, self._book, self._model = variation, book, book.model
        self._choices, self._noise, self._observer = choices, noise, observer
        self._entrance: tuple[str, torch.Size] | None = None
        self._generators: dict[str, int] = {}
        self._is_hooked = False

    def patches(self) -> list[Patch]:
        why = "It would hide a factor in the gradients"
        return (
            [Patch(*training.CLIP, giving(lambda: None), why)] if self._variation.is_steady else []
        )

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Does the script's call."""
        if self._variation.is_steady and name in _DROPOUTS:
            args, kwargs = _without_dropout(*_DROPOUTS[name], args, kwargs)
        if name in _POWERS and self._variation.is_steady and self._is_in_first_step():
            with self._observer.guarded(), dispatcher.no_function_modes():
                self._note_factor(name, args)
        if self._noise.is_watched(name):
            return self._draw(lambda: function(*args, **kwargs))
        if name not in _LAYERS:
            return function(*args, **kwargs)
        is_entrance = False
        with self._observer.guarded(), dispatcher.no_function_modes():
            if is_entrance := self._is_entrance(name, args):
                args = (self._enter(args[0]), *args[1:])
        if is_entrance:
            self._run_out_of_memory()
        result = function(*args, **kwargs)
        if self._variation.is_steady and self._is_in_first_step():
            with self._observer.guarded(), dispatcher.no_function_modes():
                self._note_layer(name, result)
        return result

    def _draw(self, call: Callable[[], Any]) -> Any:
        is_followed = self._is_in_first_step() and self._generators == generator_states()
        result = call()
        with self._observer.guarded(), dispatcher.no_function_modes():
            self._generators = generator_states() if is_followed else self._generators
            return self._noise.drawn(result)
        return result

    def _is_in_first_step(self) -> bool:
        return bool(self._entrance) and not self._book.steps

    def _is_entrance(self, name: str, args: Sequence[Any]) -> bool:
        """The model starts with the first layer that gives a weight a tensor with no gradient."""
        if len(args) < 2 or not (torch.is_grad_enabled() and self.is_outer()):
            return False
        given, weight = args[:2]
        if not (isinstance(given, Tensor) and isinstance(weight, Tensor)) or given.requires_grad:
            return False
        is_weight = weight.requires_grad or isinstance(weight, torch.nn.Parameter)
        if not (is_weight and given.dim() and reading.is_readable(given)):
            return False
        if not self._entrance:
            self._entrance, self._model.first_operator = (name, weight.shape), name
        return self._entrance == (name, weight.shape)

    def _enter(self, given: Tensor) -> Tensor:
        if not self._generators:
            self._generators = generator_states()
            given = torch.cat([given[:-1], given[:1]]) if self._variation.swaps_sample else given
        self.signature = self.signature.plus(_signature(given))
        return given

    def is_outer(self) -> bool:
        """Whether this is outside of any backward pass or update."""
        return internals.graph_task_id() == -1 and not self._observer.update

    def _run_out_of_memory(self) -> None:
        for choice in self._choices.of_kind("memory"):
            is_due = choice.at == len(self._book.steps) + 1 and choice not in self._book.applied
            if is_due and self._choices.take(choice):
                raise torch.OutOfMemoryError(_OUT_OF_MEMORY)

    def _note_gradient(self, gradient: Tensor | None) -> None:
        with self._observer.guarded(), training.unseen():
            if gradient is not None and gradient.dim() and reading.is_readable(gradient):
                rows = reading.numbers(gradient).reshape(len(gradient), -1)
                self._model.first_gradient = rows[0].astype(np.float64) if len(rows) > 1 else None

    def _note_layer(self, name: str, result: object) -> None:
        if name == "batch_norm" and self._model.batch_norm_at is None:
            self._model.batch_norm_at = sites.current().stack
        if not self._is_hooked and type(result) is Tensor and result.requires_grad:
            self._is_hooked = True
            result.register_hook(self._note_gradient)

    def _note_factor(self, name: str, args: Sequence[Any]) -> None:
        if len(args) != 2 or not (stack := sites.current().stack):
            return
        for number in (args[1], args[0]) if _POWERS[name] == 1 else args[1:]:
            if isinstance(number, Tensor) and number.numel() == 1 and not number.requires_grad:
                number = reading.numbers(number)[0].item() if reading.is_readable(number) else None
            if isinstance(number, int | float) and number:
                self._model.factors[stack[0]] = float(number) ** _POWERS[name]
                is_loss = any(torch.is_tensor(e) and e.requires_grad and not e.dim() for e in args)
                is_gradient = self._book.passes and _is_large(args[0])
                if is_loss or is_gradient:
                    self._model.late_factors.add(stack[0])
                return

    def call_started(self, call: Call) -> None:
        if self._entrance and not self._book.passes and KINDS[call.signature.kind] == "all_gather":
            # FSDP gathers parameters, in one dimension.
            shapes = call.signature.input_shapes
            is_float = all(each.is_floating_point for each in call.signature.dtypes)
            if is_float and any(len(each) > 1 for each in shapes):
                self._model.gathered_at = self._model.gathered_at or call.signature.site.stack

    def backward_started(self, given: training.Pass) -> None:
        if self.is_outer():
            self._book.passes += 1
            if self._book.passes == 1:
                self._model.backward_at = sites.current().stack
                self._model.has_drawn = self._generators not in ({}, generator_states())

    def update_started(self, update: Update) -> None:
        self.signature = Signature()


def _is_large(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)


def _without_dropout(position: int, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if len(args) > position:
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: 0.0}


def _signature(tensor: Tensor) -> Signature:
    bits = reading.numbers(tensor).astype(np.float64).view(np.uint64)
    mixed = (bits ^ bits >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    return Signature(bits.size, int((mixed ^ mixed >> np.uint64(32)).sum(dtype=np.uint64)))
