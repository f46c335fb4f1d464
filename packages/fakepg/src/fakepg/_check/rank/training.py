"""Samples a rank's weights around each update, and keeps a tape of some.

A script with no optimizer updates a parameter when it writes to it after backward.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules import module as modules
from torch.optim import Optimizer

from fakepg._backend import sites
from fakepg._check.rank import applications, non_finite
from fakepg._check.rank.buffers import Buffers
from fakepg._check.rank.entries import Gradient, Memory, Window
from fakepg._check.rank.history import History
from fakepg._check.rank.leaves import Leaves
from fakepg._check.rank.mode import Mode
from fakepg._check.rank.non_finite import Origins
from fakepg._check.rank.novelty import MOST_FIRST_UPDATES, Novelty
from fakepg._check.rank.sampling import Held, Sampler, has_gradient
from fakepg._check.rank.tape import Tape, TapeFull
from fakepg._check.trace import MOST_SKIPPED, NonFinite, RankTrace, UpdateSamples, describe_failure
from fakepg._compat import dispatcher, internals, training
from fakepg._compat.patching import Patch, apply
from fakepg._device import graphs
from fakepg._model import WorldError
from fakepg._observe import reading
from fakepg._observe.events import Subscriber, Update
from fakepg._observe.observer import Observer
from fakepg._observe.reading import is_describable

_TAPED_UPDATES = 2
"""The second shows how an update reaches the model, where an optimizer has copies of its own."""


class Training(Subscriber):
    def __init__(
        self,
        trace: RankTrace,
        sampler: Sampler,
        observer: Observer,
        on_update: Callable[[UpdateSamples], None],
        is_taped_next: Callable[[Sequence[int]], bool],
    ) -> None:
        """`is_taped_next` is asked after each update, and is given those that this rank wants."""
        self.history, self.novelty, self._origins = History(trace), Novelty(trace), Origins()
        self.dtypes, self.buffers = trace.dtypes, Buffers()
        self.tapes = [Tape(0, self._trained, self._origins)]
        """One for each run of updates that are taped."""
        self.windows: dict[int, Window] = {}
        self.is_taping, self.skipped_in_a_row = True, 0
        self._trace, self._sampler, self._observer = trace, sampler, observer
        self._on_update, self._is_taped_next = on_update, is_taped_next
        self._stale: set[Memory] | None = None
        self._is_hooked, self._can_tape = False, True
        self._mode, self._while_taping = Mode(self), contextlib.ExitStack()
        self._stepped = weakref.WeakSet[Optimizer]()
        self._leaves = Leaves()
        self._start, self._loss_scale = 0, 1.0
        self._can_sample, self._has_begun, self._is_replayed = True, False, False
        self._losses: dict[object, tuple[Tensor, float]] = {}

    @property
    def tape(self) -> Tape:
        return self.tapes[-1]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        made = modules.register_module_parameter_registration_hook(self._made)
        self._while_taping.enter_context(made)
        registered = modules.register_module_buffer_registration_hook(self._made_buffer)
        self._while_taping.enter_context(registered)
        self._hook()
        try:
            yield
        finally:
            self.stop()
            self._unhook()

    def _hook(self) -> None:
        hidden, stack, self._is_hooked = "The tape must see what runs", self._while_taping, True
        patches = [
            Patch(*training.STANCE, training.eager_stance, hidden, is_lazy=True),
            Patch("torch:Tensor", "data", self._watching_assignments, hidden),
            Patch("torch.autograd:Function", "apply", self._taping_functions, hidden),
        ]
        apply(patches, stack)
        stack.enter_context(dispatcher.entered(self._mode))

    def stop(self) -> None:
        """Look at nothing more."""
        self._mode.is_on = self.is_taping = self._can_sample = self._can_tape = False
        self._leaves.clear()

    def tape_nothing(self) -> None:
        self.is_taping = self._can_tape = False

    def _unhook(self) -> None:
        if self._is_hooked and training.is_on_top(self._mode):
            self._while_taping.close()
            self._is_hooked = False

    def _trained(self) -> list[Tensor]:
        groups = (group for each in [*self._observer.optimizers] for group in each.param_groups)
        held = (each for group in groups for each in group["params"])
        return [*filter(_is_trained, (*self._leaves, *held))]

    def finish(self) -> None:
        """Take a last look at the parameters."""
        # A script that has no optimizer and changes nothing still has gradients.
        if self._leaves and not self._trace.steps:
            self._observer.start_update([*self._leaves])
            self._observer.end_update()
        self._sample(self._sampler.finish)

    def _made(self, module: object, name: str, parameter: Tensor | None) -> None:
        with self._observer.guarded():
            if parameter is not None and parameter not in self._sampler.made_at:
                self._sampler.made_at[parameter] = sites.current().stack

    def _made_buffer(self, module: torch.nn.Module, name: str, buffer: Tensor | None) -> None:
        with self._observer.guarded():
            self.buffers.made(module, name)

    def _taping_functions(self, _: object) -> Any:
        real = inspect.getattr_static(torch.autograd.Function, "apply")

        def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(real.__get__(None, kind), *args, **kwargs)
            return self.around(call, lambda run: self._taped_function(kind, run, args))

        return classmethod(apply)

    def _taped_function(self, kind: type, run: Callable[[], Any], args: Any) -> Any:
        with dispatcher.no_function_modes():
            tensors = [each for each in args if isinstance(each, Tensor)]
            is_traced = training.is_transforming() or dispatcher.is_faking()
            tape = None if is_traced else self.taping(tensors)
        return applications.apply(tape, kind, run, args) if tape else run()

    def _watching_assignments(self, real: Any) -> property:
        def assign(tensor: Tensor, value: Tensor) -> None:
            self.around(lambda: real.__set__(tensor, value), lambda f: self.writing([tensor], f))

        return property(real.__get__, assign)

    # What the mode asks.

    def around(self, work: Callable[[], Any], watch: Callable[[Callable[..., Any]], Any]) -> Any:
        """Do the job's `work` once, inside `watch`. An error in `watch` stays out of the job.

        `watch` is given a function that does the work, in another way if it is passed one.
        """
        results: list[Any] = []
        errors: list[Exception] = []

        def run(way: Callable[[], Any] = work) -> Any:
            try:
                results.append(way())
            except Exception as error:
                errors.append(error)
                raise
            return results[0]

        with self._observer.guarded():
            try:
                return watch(run)
            except Exception:
                if not errors:
                    raise
        if errors:
            raise errors.pop()
        return results[0] if results else work()

    def taping(self, tensors: list[Tensor]) -> Tape | None:
        if not self.is_taping or self._observer.update or not self._mode.is_on:
            return None
        if graphs.is_capturing():
            self._end_tape("a CUDA graph is captured, and only the steps before that are on it")
            return None
        if not self._has_begun:
            self._has_begun = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        return self.tape if self._has_begun else None

    def guarded(self, work: Callable[[], Any]) -> Any:
        if not self.is_taping:
            return None
        try:
            with dispatcher.no_function_modes():
                return work()
        except (WorldError, dist.DistError):  # A call of the script's has failed.
            raise
        except TapeFull as error:
            self._end_tape(str(error))
        except Exception as error:
            self._trace.failures.append(describe_failure(error))
            self._end_tape(f"{type(error).__name__}: {error}")
        return None

    def _sample(self, work: Callable[[], None]) -> None:
        """If a model cannot be read, it is looked at no more, and the script goes on."""
        try:
            with dispatcher.no_function_modes():
                if self._can_sample:
                    work()
        except (WorldError, dist.DistError):
            raise
        except Exception as error:
            step, why = max(self._observer.counter.steps, 1), f"{type(error).__name__}: {error}"
            self._trace.not_checked.append(f"Any parameter from step {step} on ({why}).")
            self._trace.failures.append(describe_failure(error))
            self._can_sample = self.is_taping = self._can_tape = False
            self.windows.pop(len(self._trace.steps) - 1, None)

    def _end_tape(self, why: str) -> None:
        self.is_taping = self._can_tape = False
        step = self._observer.counter.steps + 1
        self._trace.not_checked.append(f"The tape ends in step {step}: {why}.")

    def writing(self, written: list[Tensor], run: Callable[[], Any]) -> Any:
        if not self._leaves or internals.graph_task_id() != -1 or graphs.is_capturing():
            return run()
        with dispatcher.no_function_modes():
            leaves = self._leaves.among(written)
        if not leaves or self._observer.update:
            return run()
        self._observer.start_update(leaves)
        try:
            return run()
        finally:
            self._observer.end_update()

    # Backward passes.

    def backward_replayed(self) -> None:
        self._is_replayed = True

    def backward_started(self, given: training.Pass) -> None:
        if training.is_transforming():
            return
        outputs, seeds = [*map(self.tape.tensor_behind, given.tensors)], given.grad_tensors
        with dispatcher.no_function_modes():
            pairs = [
                (output, seed)
                for output, seed in zip(outputs, seeds, strict=False)
                if isinstance(output, Tensor) and seed is not None and is_describable(seed)
            ]
            if not all(is_describable(each) for each in outputs if isinstance(each, Tensor)):
                return  # A graph is being traced.
            losses = [(o, s) for o, s in pairs if o.shape == s.shape and self._is_start(s)]
            if internals.graph_task_id() == -1:
                if self.is_taping and threading.current_thread() is not threading.main_thread():
                    self._end_tape("only the main thread is on it")
                stack = sites.current().stack
                if given.accumulate_grad:  # An evaluation may call `torch.autograd.grad` too.
                    self.novelty.backward_started(stack)
                self.guarded(self._note_stale)
                for loss, seed in losses:
                    value = float(reading.numbers(loss) @ reading.numbers(seed))
                    memory = self.tape.view(loss).memory if self.is_taping else None
                    self._origins.loss(loss, value, stack, memory)
                    with training.unseen():  # Backward may start from one loss twice.
                        kept = training.plain(loss).detach()
                    self._losses[training.storage_of(kept), kept.storage_offset()] = (kept, value)
                if not self._observer.optimizers:
                    held = [Held(each, {}, {}) for each in self._leaves.find(outputs)]
                    self._sample(lambda: self._sampler.meet(held, [*self._leaves]))
            self.guarded(lambda: self.tape.backward(losses, given))

    def _note_stale(self) -> None:
        if self._stale is None:
            stale = (each.grad for each in self._trained() if has_gradient(each))
            self._stale = {self.tape.view(each).memory for each in stale if each is not None}

    def _is_start(self, seed: Tensor) -> bool:
        """Whether a gradient given to backward belongs to a loss, and not to an earlier pass."""
        return seed.numel() == 1 or (self.is_taping and not self.tape.is_gradient(seed))

    # Updates.

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._has_begun = True
        self._leaves.clear()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)

    def unscaled(self, scale: float) -> None:
        self._loss_scale = scale

    def update_skipped(self) -> None:
        self._trace.skipped += 1
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row == MOST_SKIPPED and not self._trace.non_finite:
            self._sample(self._note_overflow)
        self._losses, self._start, self._stale = {}, len(self.tape.entries), None
        self._origins.start_over()
        self.novelty.start_over()

    def _note_overflow(self) -> None:
        """A wrapper of an optimizer may also make no update, while it accumulates."""
        with training.unseen():
            gradients = [each.grad for each in self._trained() if each.grad is not None]
        spoilt = [e for e in gradients if reading.is_readable(e) and not non_finite.is_finite(e)]
        if not spoilt:
            self.skipped_in_a_row = 0
            return
        taped = [self.tape.view(each).memory for each in spoilt if self.is_taping]
        step, origin = self._observer.counter.steps + 1, self._origins.of(taped)
        stack = sites.current().stack
        self._trace.non_finite = NonFinite(step, "gradients", stack, {}, True, origin)

    def update_started(self, update: Update) -> None:
        self.skipped_in_a_row = 0
        if update.has_new_gradients or not (samples := self.history.latest):
            samples = UpdateSamples(update.step, stack := sites.current().stack)
            if self._losses:
                samples.loss = sum(value for _, value in self._losses.values()) / self._loss_scale
            samples.pattern, self._losses = self.novelty.pattern(stack), {}
            samples.is_replayed, self._is_replayed = self._is_replayed, False
            self.history.begin(samples, self.is_taping)
            self._on_update(samples)

        def sample() -> None:
            self._sampler.meet(held := _held_in(update), self._trained())
            self._sampler.before(samples, held)
            trained = (each for each in update.tensors if each.grad is not None)
            self._trace.unreadable |= {id(each) for each in trained if not is_describable(each)}
            index = len(self._trace.steps) - 1
            if self.is_taping and update.has_new_gradients:
                self.windows[index] = self._new_window()
            if (window := self.windows.get(index)) and window.tape is self.tape:
                self._extend(window, held)

        self._sample(sample)

    def _new_window(self) -> Window:
        tape, start, self._start = self.tape, self._start, len(self.tape.entries)
        copies = {key: tape.view(each) for key, each in self._sampler.copies().items()}
        is_first = not any(each.tape is tape for each in self.windows.values())
        stale, self._stale = self._stale or set(), None
        return Window(tape, start, self._start, tape.room >= 0, is_first, copies, stale)

    def _extend(self, window: Window, held: list[Held]) -> None:
        tape, end = self.tape, len(self.tape.entries)
        for each in held:
            gradient = each.tensor.grad
            for key, elements in self._sampler.pieces_of(each.tensor).items():
                window.pieces.setdefault(key, (tape.view(each.tensor), elements))
                if gradient is not None and is_describable(gradient):
                    taken = Gradient(tape.view(gradient), elements, end, id(each.tensor))
                    window.gradients.setdefault(key, taken)

    def update_ended(self, update: Update) -> None:
        with dispatcher.no_function_modes():
            tensors = [*filter(is_describable, update.tensors)]
        if not (samples := self.history.latest):
            return
        index, was_finite = len(self._trace.steps) - 1, not self._trace.non_finite
        self._sample(lambda: self._sampler.after(samples, tensors))
        if was_finite and (found := self._trace.non_finite):
            gradients = self.windows[index].gradients if index in self.windows else {}
            spoilt = (each.view.memory for k, each in gradients.items() if k.name in found.names)
            found.origin = self._origins.of(spoilt)
        self._origins.start_over()
        self.guarded(lambda: self.tape.updated(tensors))
        self.guarded(lambda: self._follow_buffers(index))
        wanted = self.novelty.wanted(index, samples, index in self.windows)
        is_idle = any(each not in self._stepped for each in self._observer.optimizers)
        is_early = self.is_taping and index + 1 < (
            MOST_FIRST_UPDATES if is_idle else _TAPED_UPDATES
        )
        can_tape = self._can_tape and self.tape.room >= 0
        if (self._is_taped_next(wanted if can_tape else ()) and can_tape) or is_early:
            self._go_on_taping()
            return
        self.is_taping = False
        if update.optimizer:  # Without one, only the mode sees an update.
            self._unhook()

    def _follow_buffers(self, index: int) -> None:
        """In the second update, unless the tape keeps no values."""
        self.tape.buffers = self.buffers if index == 0 and self.tape.room > 0 else None
        if self.tape.buffers:
            with training.unseen():
                self.buffers.meet(self._sampler.models, self.tape.view, self._sampler.made_at)

    def _go_on_taping(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        # Autograd's engine restores the dispatcher's state when a hook returns.
        can_hook = training.is_on_top(None) and internals.graph_task_id() == -1
        if self.is_taping or not is_main or not (self._is_hooked or can_hook):
            return
        self.tapes.append(Tape(self.tape.room, self._trained, self._origins))
        self.is_taping, self._start, self._stale = True, 0, None
        if not self._is_hooked:
            self._hook()


def _held_in(update: Update) -> list[Held]:
    tensors = [*filter(is_describable, update.tensors)]
    if (optimizer := update.optimizer) is None:
        return [Held(each, {}, {}) for each in tensors]
    groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    return [
        Held(t, optimizer.state.get(t, {}), groups[id(t)], update.scale, update.optimizer_made_at)
        for t in tensors
    ]


def _is_trained(tensor: Tensor) -> bool:
    return (tensor.requires_grad or tensor.grad is not None) and is_describable(tensor)
