"""Hooks torch, and tells subscribers what the job does."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from fakepg._backend import sites
from fakepg._compat import cuda, dispatcher, internals, training
from fakepg._compat.patching import Patch, apply, around
from fakepg._device import graphs
from fakepg._model import WorldError
from fakepg._observe import loads, reading
from fakepg._observe.events import Load, Stack, Subscriber, Update
from fakepg._observe.forwards import Forwards
from fakepg._observe.loading import Loading
from fakepg._observe.steps import StepCounter


class Observer:
    def __init__(
        self, has_values: bool, on_failure: Callable[[Exception], None] | None = None
    ) -> None:
        """With `on_failure`, an error here or in a subscriber goes there and not to the job."""
        self.subscribers: list[Subscriber] = []
        self.counter = StepCounter()
        self.optimizers = weakref.WeakKeyDictionary[Optimizer, Stack]()
        """With the line that made each."""
        self.update: Update | None = None
        """The one that is under way."""
        self.has_update_raised = False
        """Whether an exception has cut the latest one short."""
        self.after_step: Callable[[], None] = lambda: None
        """Runs as part of the job, at the end of each optimizer's step."""
        self._has_values, self._on_failure = has_values, on_failure
        self._depth = self._updates = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        why = "It is an event of training"
        optimizer = "torch.optim:Optimizer"
        planner, safetensors = training.LOAD_PLANNER, training.SAFETENSORS
        patches = [
            Patch(*training.ENGINE, functools.partial(training.Engine, self._backward), why),
            Patch(optimizer, "__init__", around(self._make_optimizer), why),
            Patch(*training.HOOK_STEP, self._noting_errors, "A step that raises runs no hook"),
            Patch("torch.amp:GradScaler", "step", around(self._step_scaler), why),
            Patch(*training.SAVE_CHECKPOINT, around(self._save_checkpoint), why, is_lazy=True),
            Patch(*training.OPEN_ARCHIVE, around(self._save), why),
            Patch(safetensors, "serialize_file", around(self._save), why, is_lazy=True),
            Patch("torch.nn:Module", "load_state_dict", around(self._load_module), why),
            Patch(optimizer, "load_state_dict", around(self._load_optimizer), why),
            Patch(planner, "create_local_plan", around(self._load_checkpoint), why, is_lazy=True),
        ]
        if any(type(each).batch_loaded is not Subscriber.batch_loaded for each in self.subscribers):
            patches += Loading(self._tell, self.guarded).patches()
        with contextlib.ExitStack() as stack:
            apply(patches, stack)
            before, after = cuda.untraced(self._before_step), cuda.untraced(self._after_step)
            stack.enter_context(optimizers.register_optimizer_step_pre_hook(before))
            stack.enter_context(optimizers.register_optimizer_step_post_hook(after))
            idle = Subscriber.forward_started
            if needy := [s for s in self.subscribers if type(s).forward_started is not idle]:
                stack.enter_context(Forwards(needy).watching())
            yield

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Around code of ours that runs inside the job."""
        try:
            yield
        except (WorldError, dist.DistError):  # A call of the script's has failed.
            raise
        except Exception as error:
            if self._on_failure is None:
                raise
            self._on_failure(error)

    def _tell(self, event: Callable[[Subscriber], None]) -> None:
        for subscriber in [*self.subscribers]:
            with self.guarded():
                event(subscriber)

    # Backward passes and updates.

    def _backward(self, given: training.Pass) -> None:
        if dispatcher.is_faking() or self.update:  # A graph is traced, or the optimizer probes.
            return
        if internals.graph_task_id() == -1:
            graphs.at_launch(self.counter.backward_started)
        if not graphs.is_capturing():
            self._tell(lambda each: each.backward_started(given))
        elif internals.graph_task_id() == -1:
            graphs.at_launch(lambda: self._tell(lambda each: each.backward_replayed()))

    def _make_optimizer(self, real: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        with self.guarded():
            self.optimizers[optimizer] = sites.current().stack
            self.counter.optimizer_made(id(optimizer))
        self._tell(lambda each: each.optimizer_made(optimizer))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:  # An optimizer may step others, or call its base class.
            return None
        if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
            graphs.at_launch(lambda: self._step(optimizer))
            return None
        has_run = False

        def closed(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            loss = closure(*args, **kwargs)
            if not has_run:
                has_run = True
                graphs.at_launch(lambda: cuda.untraced(self._step)(optimizer))
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closed}
        return (args[0], closed, *args[2:]), kwargs

    def _step(self, optimizer: Optimizer) -> None:
        with self.guarded():
            held = (each for group in optimizer.param_groups for each in group["params"])
            tensors = [each for each in held if each.requires_grad or each.grad is not None]
            if self._has_values and self._changes_nothing(optimizer, tensors):
                return
            # GradScaler leaves it to a fused optimizer to unscale.
            scale = getattr(optimizer, "grad_scale", None) if self._has_values else None
            factor = float(reading.numbers(scale)[0]) if isinstance(scale, Tensor) else 1.0
            self.start_update(tensors, optimizer, factor)

    def _changes_nothing(self, optimizer: Optimizer, tensors: Sequence[Tensor]) -> bool:
        """A fused step after an overflow, or one of zeros that only makes the optimizer's state."""
        overflowed = getattr(optimizer, "found_inf", None)
        if isinstance(overflowed, Tensor) and reading.numbers(overflowed).any():
            return True
        gradients = (each.grad for each in tensors if each.grad is not None)
        readable = filter(reading.is_describable, gradients)
        return not (self.counter.has_new_pass or any(reading.numbers(g).any() for g in readable))

    def start_update(
        self, tensors: Sequence[Tensor], optimizer: Optimizer | None = None, scale: float = 1.0
    ) -> None:
        """Also for a subscriber that has seen a script with no optimizer write to its weights."""
        part = id(tensors[0]) if tensors else None
        begins_step, is_new = self.counter.count(id(optimizer), part)
        self._updates += 1
        self.has_update_raised = False
        self.update = update = Update(
            step=self.counter.steps,
            begins_step=begins_step,
            has_new_gradients=is_new,
            tensors=(*tensors,),
            optimizer=optimizer,
            optimizer_made_at=self.optimizers.get(optimizer, ()) if optimizer else (),
            scale=scale,
        )
        self._tell(lambda each: each.update_started(update))

    def end_update(self) -> None:
        if update := self.update:
            self.update = None
            self._tell(lambda each: each.update_ended(update))

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        graphs.at_launch(lambda: self._tell(lambda each: each.optimizer_stepped(optimizer)))
        if not self._depth:
            graphs.at_launch(self.end_update)
            graphs.at_launch(self.after_step)

    def _noting_errors(self, add_hooks: Any) -> Any:
        def step(real: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            try:
                return real(optimizer, *args, **kwargs)
            except Exception:  # The script may catch it, and go on training.
                self.has_update_raised |= self.update is not None
                self._after_step(optimizer)
                raise

        return staticmethod(lambda real: add_hooks(around(step)(real)))

    def _step_scaler(self, real: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        with self.guarded():
            if self._has_values and (scale := training.loss_scale(scaler)) is not None:
                factor = float(reading.numbers(scale)[0])
                if training.is_still_scaled(scaler, args[0] if args else kwargs["optimizer"]):
                    self._tell(lambda each: each.left_scaled(factor))
                self._tell(lambda each: each.unscaled(factor))
        count = self._updates
        result = real(scaler, *args, **kwargs)
        if self._updates == count:
            self._tell(lambda each: each.update_skipped())
        return result

    # Saves and loads.

    def saving(self, path: Any) -> None:
        """Also for whatever stands in for a save."""
        self._tell(lambda each: each.saving(path))

    def _save(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        self.saving(args[1] if len(args) > 1 else kwargs.get("name", kwargs.get("filename")))
        return real(*args, **kwargs)

    def _save_checkpoint(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        with self.guarded():
            (given := inspect.signature(real).bind(*args, **kwargs)).apply_defaults()
            if self._has_values and dist.is_initialized():
                group = given.arguments["process_group"] or dist.group.WORLD
                ranks = tuple(dist.get_process_group_ranks(group))
                tensors = training.saved_once(given.arguments)
                self._tell(lambda each: each.saving_once(tensors, ranks))
        return real(*args, **kwargs)

    def _load_module(
        self, real: Any, module: Any, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = real(module, state_dict, *args, **kwargs)
        with self.guarded():
            self._loaded(loads.of_module(state_dict, *result))
        return result

    def _load_optimizer(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaded(Load(kind="optimizer"))
        return real(*args, **kwargs)

    def _load_checkpoint(self, real: Any, planner: Any) -> Any:
        plan = real(planner)
        with self.guarded():
            self._loaded(loads.of_checkpoint(planner))
        return plan

    def _loaded(self, load: Load) -> None:
        self._tell(lambda each: each.loaded(load))
