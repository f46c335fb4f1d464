"""Puts a rank's watchers together, and answers the supervisor's questions."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from fakepg._backend.listeners import Call, Listener, Signature, listening
from fakepg._check.rank import sources, sweep, tracing
from fakepg._check.rank.data import DataLog, LoadedSamples
from fakepg._check.rank.files import FileLog
from fakepg._check.rank.gpus import GpuLog
from fakepg._check.rank.ordering import Ordering
from fakepg._check.rank.sampling import Sampler
from fakepg._check.rank.training import Training
from fakepg._check.trace import (
    MOST_SKIPPED,
    Event,
    Meeting,
    RankTrace,
    Started,
    Swept,
    UpdateSamples,
    describe_failure,
)
from fakepg._compat import linux
from fakepg._compat.patching import apply
from fakepg._device import switch
from fakepg._model import Config, Op
from fakepg._model.precision import tolerance
from fakepg._model.turn import Turn
from fakepg._observe.events import Stop, Subscriber, Update
from fakepg._observe.observer import Observer


class Inspector(Listener, Subscriber):
    """Watches one process. A failure here is noted in its trace, and the job goes on."""

    def __init__(self, config: Config) -> None:
        self._config, self._trace = config, (trace := RankTrace(os.getpid()))
        self._observer = observer = Observer(has_values=True, on_failure=self._fail)
        sampler = Sampler(trace, compares_ranks=config.checks, keeps_values=config.keeps_values)
        self._sampler = sampler
        self._training = Training(trace, sampler, observer, self._on_update, self._is_taped_next)
        self._ordering, self._loaded = Ordering(), LoadedSamples()
        self._files = FileLog(self._ordering.log, trace, observer)
        self._ops: dict[Signature, Op] = {}
        self._stack, self._is_on = contextlib.ExitStack(), False
        self._most_exchanged = self._room = 0
        self._most_steps: int | None = None
        self._world_size = 1
        self._ask_turn: Callable[[int, int, Sequence[int]], Turn] | None = None

    def start(self) -> None:
        trace, observer, stack = self._trace, self._observer, self._stack
        observer.subscribers = [self, self._training]
        self._is_on = True
        with observer.guarded():
            self._share_memory(switch.USUAL_GPUS)
            self._ordering.events.append((time.monotonic_ns(), Started(linux.ancestors())))
            if self._config.keeps_values:
                observer.subscribers.append(self._loaded)
            if self._config.checks:
                lines = sources.SourceLines(trace, observer, self._files)
                observer.subscribers += [lines, self._files, DataLog(trace), GpuLog(trace)]
                apply(lines.patches(), stack)
                stack.enter_context(self._files.watching())
            stack.enter_context(observer.watching())
            stack.enter_context(self._training.watching())
            stack.enter_context(listening(self))

    def join(self, rank: int, world_size: int, request: Callable[..., Any]) -> None:
        """The process has become a rank. `request` asks a service of the supervisor's."""
        self._world_size, self._ask_turn = world_size, functools.partial(request, "turn")
        self._most_steps = self._config.steps
        self._share_memory(world_size)

    def _share_memory(self, ranks: int) -> None:
        """The ranks' tapes have half of the free memory. With none, one still shows the layout."""
        variation = self._config.variation
        has_tape = variation.keeps_tape if variation else self._config.checks
        room = linux.available_memory() // (2 * ranks) if has_tape else 0
        if self._training.tape.room >= 0:
            self._training.tape.room += room - self._room
        self._room = room

    def finish(self, has_succeeded: bool) -> None:
        """The job's code has ended."""
        self._most_steps = self._ask_turn = None
        with self._observer.guarded():
            if has_succeeded and self._is_on:
                self._training.finish()
                self._files.poll()
            elif self._observer.has_update_raised and (latest := self._training.history.latest):
                for sample in latest.samples.values():
                    sample.after = None  # Half of an update is no drift.
            self.stop()
            self._stack.close()

    def stop(self) -> None:
        """Look at nothing more. Only the limit on steps still holds."""
        self._is_on = self._files.is_on = False
        self._observer.subscribers = [self]
        self._training.stop()

    def forget(self) -> None:
        """This process is a fork of the one that was watched."""
        self._most_steps = self._ask_turn = None
        self.stop()

    def _fail(self, error: Exception) -> None:
        if self._is_on:
            self.stop()
            self._trace.is_whole = False
            self._trace.failures.append(describe_failure(error))

    def update_started(self, update: Update) -> None:
        if self._most_steps is not None and update.step > self._most_steps:
            self._trace.is_cut_short = True
            raise Stop

    def update_skipped(self) -> None:
        """With no update, neither limit would ever be reached."""
        is_limited = self._most_steps is not None or math.isfinite(self._config.budget or math.inf)
        if self._ask_turn and is_limited and self._training.skipped_in_a_row >= MOST_SKIPPED:
            self._trace.is_cut_short = True
            raise Stop

    def _on_update(self, samples: UpdateSamples) -> None:
        samples.most_exchanged, self._most_exchanged = self._most_exchanged, 0
        samples.loaded = self._loaded.take()
        if self._config.checks and self._training.is_taping:
            samples.generators = sources.generator_states()

    def _is_taped_next(self, wanted: Sequence[int]) -> bool:
        if not (self._ask_turn and self._config.checks):
            return False
        steps = self._trace.steps
        turn = self._ask_turn(len(steps), steps[-1], wanted)
        if turn.is_over and self._most_steps is None:
            self._most_steps = steps[-1]
        return turn.is_taped

    def started(self, call: Call) -> None:
        if not self._is_on:
            return
        with self._observer.guarded():
            if (op := self._ops.get(call.signature)) is None:
                op = self._ops[call.signature] = call.signature.op()
            floats = [each for each in call.inputs or call.outputs if each.is_floating_point()]
            if (count := sum(each.numel() for each in floats)) > 1:
                self._trace.dtypes.update(op.dtypes)
                if not self._observer.update:
                    has_graph = torch.is_grad_enabled() and any(t.requires_grad for t in floats)
                    self._training.novelty.call_started(op, has_graph)
                elif op.reduce_op in ("SUM", "AVG"):
                    self._trace.step_groups.add(op.group.ranks)
            if self._config.checks or self._training.is_taping:
                self._most_exchanged = max(self._most_exchanged, 0 if op.phase else count)
                self._files.poll()
                meeting = self._ordering.started(call, op)
                self._training.guarded(lambda: self._training.tape.started(meeting, call, op))

    def completed(self, call: Call) -> None:
        with self._observer.guarded():
            for tape in self._training.tapes:
                tape.completed(call.number)
            self._ordering.ended(call.number)

    def waited(self, call: Call) -> None:
        with self._observer.guarded():
            self._ordering.ended(call.number)

    @contextlib.contextmanager
    def using_store(self, method: str, keys: Sequence[str]) -> Iterator[None]:
        """Surrounds each use of a store, and `init_process_group`."""
        self._files.poll()
        with self._ordering.using_store(method, keys):
            yield

    @contextlib.contextmanager
    def meeting(self, ranks: Sequence[int]) -> Iterator[None]:
        """Surrounds the wait for the other members of a new group."""
        self._files.poll()
        with self._ordering.meeting(ranks):
            yield

    # The supervisor's questions, once the script has ended.

    def trace(self) -> RankTrace:
        trace, windows = self._trace, self._training.windows
        self._training.history.close()
        for index, window in windows.items() if trace.is_whole else ():
            update, buffers = trace.updates[index], self._training.buffers.uses(window)
            trace.taped[index] = tracing.trace(window, update, buffers, self._world_size)
        talkers = {(f.file, f.function) for op in self._ops.values() for f in op.stack[:1]}
        hooks = {name: at for tape in self._training.tapes for name, at in tape.hooks.items()}
        trace.hooks = [stack for name, stack in hooks.items() if name not in talkers]
        return trace

    def updates(self, block: int) -> list[UpdateSamples]:
        return self._training.history.journal.block(block)

    def events(self, block: int) -> list[Event]:
        return self._ordering.events.block(block)

    def promises(self, update: int) -> list[tuple[Meeting, int]]:
        return sweep.promises(self._training.windows[update])

    def begin_sweep(
        self,
        rank: int,
        size: int,
        update: int,
        losses: slice,
        scale: float,
        trusts: frozenset[str],
        expected: Mapping[Meeting, int],
    ) -> None:
        window = self._training.windows[update]
        switch.end_job()
        self._sweep = sweep.Sweep(window.tape, rank, size, tolerance(self._trace.dtypes), trusts)
        chosen = window.losses()[::-1][losses]
        self._sweeping: Generator[None, None, Swept] = self._sweep.run(
            window, chosen, scale, expected
        )

    def sweep_on(self, messages: list[sweep.Message]) -> tuple[list[sweep.Message], Swept | None]:
        for message in messages:
            self._sweep.inbox.setdefault(message.meeting, []).append(message)
        swept = None
        try:
            next(self._sweeping)
        except StopIteration as end:
            swept = end.value
        sent, self._sweep.outbox = self._sweep.outbox, []
        return sent, swept
