"""Watches modules and optimizers: names memory after them, and counts steps."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as optimizers

from fakepg._compat import dispatcher, internals
from fakepg._launch import Stop
from fakepg._plan.dispatch import Accounting
from fakepg._plan.memory import GRADIENTS, PARAMETERS, STATE
from fakepg._plan.storage import blocks_of

_MOST_PARTS = 4096  # Of one step. Past that, the script is taken to do nothing but step.


class Training:
    def __init__(self, accounting: Accounting, steps: int) -> None:
        self._accounting, self._steps = accounting, steps
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        self._stack: list[str] = []
        self._first: object = None  # The optimizer whose steps are counted.
        self._depth = 0
        self._forwards = self._parts = 0
        self._counted_after = (0, -1)  # The forward and backward passes at the last step.
        accounting.label = "other"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, always_call=True),
            optimizers.register_optimizer_step_pre_hook(self._before_step),
            optimizers.register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    def _enter(self, module: nn.Module, args: object) -> None:
        if module not in self._names:
            root = self._stack[-1] if self._stack else type(module).__name__.removeprefix("FSDP")
            for name, child in module.named_modules(prefix=root):
                self._names.setdefault(child, name.replace("._checkpoint_wrapped_module", ""))
                self._claim(child)
        self._forwards += 1
        self._stack.append(self._names[module])
        self._accounting.module = self._stack[-1]
        if internals.graph_task_id() == -1:
            self._accounting.label = "forward"

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._claim(module)  # FSDP may have put other parameters there since.
        self._stack.pop()
        self._accounting.module = self._stack[-1] if self._stack else ""

    def _claim(self, module: nn.Module) -> None:
        """Name the memory of a module's own tensors."""
        name = self._names[module]
        for tensor in dispatcher.own_tensors(module):
            with dispatcher.no_function_modes():
                local = dispatcher.local_part(tensor)
                if not (local.is_meta or is_lazy(local)) and local.layout is torch.strided:
                    self._accounting.tracked(local)  # `torch.tensor` makes one with no block.
            for block in blocks_of(tensor):
                if block.tag.kind != PARAMETERS:
                    block.tag.mark(PARAMETERS, name)
                    if tensor.requires_grad and tensor.is_leaf:
                        tensor.register_post_accumulate_grad_hook(_mark_gradient)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._first = self._first or optimizer
        self._depth += 1
        self._accounting.label = "optimizer"

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._depth -= 1
        # Not before the step: its closure may run the modules, which know the parameters' names.
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            _mark(parameter, parameter, PARAMETERS)
            _mark_gradient(parameter)
            for value in dispatcher.tree_leaves(optimizer.state.get(parameter, {})):
                _mark(value, parameter, STATE)
        if not self._depth:  # A subclass's step may call its base's.
            self._accounting.label = "other"
            if optimizer is self._first and self._is_a_new_step():
                self._accounting.gpu.end_step()
                if len(self._accounting.gpu.steps) > self._steps:
                    raise Stop

    def _is_a_new_step(self) -> bool:
        """ZeRO steps once for each part of the parameters, with no pass in between."""
        passes = (self._forwards, self._accounting.last_pass)
        is_part = passes == self._counted_after and passes[1] != -1
        self._counted_after, self._parts = passes, self._parts + 1 if is_part else 0
        return not is_part or self._parts > _MOST_PARTS


def _mark(tensor: Any, parameter: torch.Tensor, kind: int) -> None:
    for owner in blocks_of(parameter):
        for block in blocks_of(tensor):
            block.tag.mark(kind, owner.tag.module)


def _mark_gradient(parameter: torch.Tensor) -> None:
    _mark(parameter.grad, parameter, GRADIENTS)
