"""`Pipeline`: runs any checked schedule over the user's modules."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from pipecomm import _layout, _losses, _microbatches, _norm, _torch
from pipecomm._actions import FORWARD, Action, Batch, Schedule, ScheduleError
from pipecomm._channel import Channel, Device, Group
from pipecomm._checker import check
from pipecomm._layout import Layout
from pipecomm._run import UNCACHED, Run
from pipecomm._stage import Stage
from pipecomm._state import State
from pipecomm._tied import Tied, Ties

_MOST_KINDS = 1024
_CALLS = ("step", "evaluate", "forward")
_REFUSED, _UNHEARD = -1, -2

Microbatches = list[tuple[Layout, list[torch.Tensor]]]


class _Notice(NamedTuple):
    """What the first stage's rank tells the others at the start of a call."""

    call: int  # Its index in _CALLS, or _REFUSED if the inputs were.
    is_new: int  # Whether some layouts will have to be sent.
    is_list: int
    kinds: list[int]  # Microbatches with the same input layout have the same kind.
    sizes: list[int]


class Pipeline:
    """This rank's part of a pipeline. Every rank of `group` makes one, with the same schedule.

    `stages` is this rank's module, or a list of them in the order of their stages. Each takes what
    the one before returns, and a tuple is given as several arguments. `loss_fn(output, target)`
    gives a microbatch's loss, and `reduction` says whether that is a mean or a sum over its rows.

    `tied` names the parameters that have several copies, and gives this rank's copy or a list of
    them. With a `tensor_group`, whose ranks must have equal activations, each sends its part only.
    `dynamic_shapes` is for stages whose output shapes do not follow from the shapes of the inputs.

    `output_like(stage, microbatch)` gives meta tensors like those that a stage returns for a
    microbatch of the inputs. With it, every rank needs the inputs, and no rank sends any shapes.
    """

    def __init__(
        self,
        stages: nn.Module | Sequence[nn.Module],
        schedule: Schedule,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        *,
        group: Group = None,
        tensor_group: Group = None,
        device: Device = None,
        reduction: Literal["mean", "sum"] = "mean",
        tied: Tied | None = None,
        dynamic_shapes: bool = False,
        output_like: Callable[[int, Any], Any] | None = None,
    ) -> None:
        if output_like is not None and (dynamic_shapes or not callable(output_like)):
            raise ValueError(
                "output_like is a function of a stage's number and a microbatch, and is for shapes "
                "that follow from the inputs, so not for dynamic_shapes"
            )
        self._output_like = output_like
        if reduction not in ("mean", "sum"):
            raise ValueError(f'reduction is "mean" or "sum", got {reduction!r}')
        self._loss_fn, self._reduction, self._is_dynamic = loss_fn, reduction, dynamic_shapes
        self._channel = channel = Channel(group, tensor_group, device)
        report = check(schedule)
        actions = [[item for item in items if isinstance(item, Action)] for items in schedule]
        _require_runnable(schedule, actions, len(channel.ranks))

        is_many = isinstance(stages, (list, tuple, nn.ModuleList))
        modules: list[Any] = list(stages) if is_many else [stages]  # type: ignore[arg-type]
        mine = report.stages[channel.rank]
        fits = len(modules) == len(mine) and all(isinstance(each, nn.Module) for each in modules)
        settings = (report.program, channel.parts, dynamic_shapes, output_like is None)
        digest = zlib.crc32(repr(settings).encode())
        highest, lowest, misfit = channel.largest(
            [digest, -digest, 0 if fits else 1 + channel.rank]
        )
        if highest != -lowest:
            raise ValueError(
                "the ranks of this Pipeline differ in their schedule, dynamic_shapes, output_like "
                "or the size of their tensor_group. Give all the same"
            )
        if misfit:
            raise ValueError(
                f"rank {channel.ranks[misfit - 1]} needs an nn.Module for each of its stages, "
                f"which are {list(report.stages[misfit - 1])}"
            )
        self._stages = dict(zip(mine, map(Stage, modules), strict=True))
        batches = [item for item in report.program[channel.rank] if isinstance(item, Batch)]
        channel.connect(transfer.peer for batch in batches for transfer in batch)
        self._ties = Ties(channel, dict(zip(mine, modules, strict=True)), tied or {})
        self._last = max(max(each, default=0) for each in report.stages)
        self._first_rank = next(r for r, each in enumerate(report.stages) if 0 in each)
        self._count = 1 + max(action.microbatch for own in actions for action in own)
        self._trains = any(action.kind != FORWARD for own in actions for action in own)

        # For training or not, and for a call that sends headers or not. The user's own batches may
        # not be safe with headers before them.
        forwards = [[action for action in own if action.kind == FORWARD] for own in actions]
        has_batches = sum(map(len, actions)) < sum(map(len, schedule))
        self._programs = {
            (True, False): report.program[channel.rank],
            (True, True): (check(actions) if has_batches else report).program[channel.rank],
            **dict.fromkeys([(False, False), (False, True)], check(forwards).program[channel.rank]),
        }
        self._telling: dist.Work | None = None
        self._kinds: dict[tuple[bool, bool, Layout], int] = {}
        self._known: dict[tuple[int, int], Layout] = {}
        self._scale: Callable[[torch.Tensor], torch.Tensor] | None = None  # A GradScaler sets it.
        self._is_stepping = False
        self._added: list[tuple[torch.Tensor, float]] = []  # In the last call, with their weights.

    def step(self, inputs: Any = None, targets: Any = None) -> torch.Tensor | None:
        """Add one batch's gradients to `.grad`. Returns its loss, on the last stage's rank.

        The first stage's rank needs `inputs`, and the last one's `targets`. Each is cut along its
        first dimension, unless it is a list that has the microbatches.
        """
        if not self._trains:
            raise ValueError("this schedule has no backward passes. Call forward or evaluate")
        if self._scale is not None:  # A scaler starts at its first loss, and most ranks have none.
            self._scale(torch.zeros((), device=self._channel.device))
        with contextlib.ExitStack() as stack:
            self._is_stepping = True
            stack.callback(setattr, self, "_is_stepping", False)
            stack.enter_context(torch.enable_grad())
            for stage in self._stages.values():
                stack.enter_context(stage.training(self._count))
            loss: torch.Tensor | None = self._run("step", inputs, targets)
        self._ties.after_step()
        return loss

    def evaluate(self, inputs: Any = None, targets: Any = None) -> torch.Tensor | None:
        """The loss that `step` would return, without gradients."""
        with torch.no_grad():
            loss: torch.Tensor | None = self._run("evaluate", inputs, targets)
        return loss

    def forward(self, inputs: Any = None) -> Any:
        """The last stage's outputs, on its rank, without gradients. A list gives a list."""
        with torch.no_grad():
            return self._run("forward", inputs, None)

    def added_loss(self) -> torch.Tensor:
        """What all stages have given to `add_loss` in the last call, which its result leaves out.

        Every rank calls it, and gets the same scalar: in float32, unless its stages use float64.
        """
        total = torch.zeros((), dtype=torch.float64, device=self._channel.device)
        for loss, weight in self._added:
            total.add_(_losses.value_of(loss).to(total), alpha=weight)
        dist.all_reduce(total, group=self._channel.group)
        return self._narrowed(total)

    def state(self, optimizers: Optimizer | Sequence[Optimizer] = ()) -> State:
        """The weights of this rank's stages and the state of its optimizers, for a checkpoint.

        Put it in the dict that `torch.distributed.checkpoint` saves, or loads under any split.
        Every rank calls it.
        """
        listed = [optimizers] if isinstance(optimizers, Optimizer) else [*optimizers]
        return State(self._channel, {n: each.module for n, each in self._stages.items()}, listed)

    def grad_norm(self, norm_type: float = 2.0) -> torch.Tensor:
        """The norm of the gradients of all stages, in which a tied parameter counts once.

        Every rank calls it, and gets the same scalar: in float32, unless its stages use float64.
        """
        parameters, duplicates = self._parameters(), set(map(id, self._ties.duplicates()))
        counted = [each for each in parameters if id(each) not in duplicates]
        return self._narrowed(_norm.total_norm(self._channel, counted, norm_type))

    def _narrowed(self, total: torch.Tensor) -> torch.Tensor:
        return total if any(p.dtype == total.dtype for p in self._parameters()) else total.float()

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """Scale all stages' gradients so that `grad_norm` is at most `max_norm`.

        Every rank calls it, and gets the norm that they had before.
        """
        if not max_norm >= 0:
            raise ValueError(f"max_norm cannot be negative, got {max_norm}")
        total = self.grad_norm(norm_type)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                f"the norm of the pipeline's gradients is {total.item()}, so they cannot be "
                "clipped. To scale them by it all the same, pass error_if_nonfinite=False"
            )
        for group in _norm.by_mesh(self._parameters()):
            torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
        return total

    def _parameters(self) -> list[torch.Tensor]:
        modules = nn.ModuleList(stage.module for stage in self._stages.values())
        _torch.reshard(modules)
        return list(modules.parameters())

    def _run(self, call: str, inputs: Any, targets: Any) -> Any:
        is_last, trains = self._last in self._stages, call == "step"
        if is_last and call != "forward" and self._loss_fn is None:
            raise ValueError(f"{call} needs a loss_fn on the rank that has the last stage")
        self._ties.before_call()
        notice, microbatches = self._begin(call, inputs)
        known = self._known if self._output_like is None else self._declared(microbatches, trains)
        if self._channel.rank != self._first_rank:
            microbatches = []
        weights = [size / sum(notice.sizes) for size in notice.sizes]
        weights = weights if self._reduction == "mean" else [1.0] * self._count
        targets = _microbatches.of_targets(targets, notice.sizes) if is_last else []
        results: list[Any] = [None] * self._count

        def finish(microbatch: int, output: Any) -> torch.Tensor | None:
            if call == "forward" or self._loss_fn is None:
                results[microbatch] = output
                return None
            loss = self._loss_fn(output, targets[microbatch])
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise ValueError(f"loss_fn must return a tensor of one element, got {loss!r}")
            results[microbatch] = loss.detach()
            return loss

        run = Run(
            self._channel,
            self._stages,
            self._last,
            known,
            notice.kinds,
            bool(notice.is_new),
            self._output_like is not None,
            finish,
            self._scale,
            weights if trains else None,
        )
        for index, (layout, tensors) in enumerate(microbatches):
            run.give_input(index, layout, tensors)
        if trains:
            self._ties.before_step()
        run.run(self._programs[trains, bool(notice.is_new)])
        self._added = [(loss, weights[microbatch]) for microbatch, loss in run.added]
        if self._telling is not None:
            self._telling.wait()
            self._telling = None
        if roots := [t for _, tensors in microbatches for t in tensors if t.requires_grad]:
            found = [g for index in range(self._count) for g in run.results[False, 0, index]]
            torch.autograd.backward(roots, found)
        if not is_last:
            return None
        if call == "forward":
            return results if notice.is_list else _microbatches.joined(results)
        total = results[0] * weights[0]
        for loss, weight in zip(results[1:], weights[1:], strict=True):
            total = total.add(loss, alpha=weight)
        return total

    def _begin(self, call: str, inputs: Any) -> tuple[_Notice, Microbatches]:
        """Tell every rank about the microbatches, so that each knows what it will receive."""
        count, is_first = self._count, self._channel.rank == self._first_rank
        if self._output_like is not None:
            if inputs is None:
                raise ValueError("with output_like, every rank needs the inputs, or meta tensors")
            sizes, microbatches = self._cut(call, inputs)
            notice = _Notice(
                _CALLS.index(call), 0, isinstance(inputs, list), [*range(count)], sizes
            )
            return notice, microbatches
        notice = _Notice(_REFUSED if is_first else _UNHEARD, 0, 0, [0] * count, [0] * count)
        microbatches = []
        try:
            if is_first:
                sizes, microbatches = self._cut(call, inputs)
                seen = len(self._kinds)
                kinds = [self._kind(call == "step", layout) for layout, _ in microbatches]
                is_new = len(self._kinds) > seen or UNCACHED in kinds
                notice = _Notice(_CALLS.index(call), is_new, isinstance(inputs, list), kinds, sizes)
        finally:
            notice = self._broadcast(notice)
        first = self._channel.ranks[self._first_rank]
        if notice.call == _UNHEARD:
            raise _layout.nothing_from(first)
        if notice.call == _REFUSED:
            raise ValueError(f"rank {first} has refused its inputs. See the error there")
        if _CALLS[notice.call] != call:
            raise RuntimeError(f"rank {first} calls {_CALLS[notice.call]}, and this one {call}")
        return notice, microbatches

    def _cut(self, call: str, inputs: Any) -> tuple[list[int], Microbatches]:
        given = _microbatches.of_inputs(inputs, self._count)
        sizes = [_microbatches.rows(each, "a microbatch") for each in given]
        if not all(sizes):
            raise ValueError(f"a microbatch cannot be empty, got sizes {sizes}")
        microbatches = []
        for tree, tensors in map(_layout.flatten, given):
            tensors = tensors if call == "step" else [t.detach() for t in tensors]
            microbatches.append((_layout.layout_of(tree, tensors), tensors))
        return sizes, microbatches

    def _declared(self, microbatches: Microbatches, trains: bool) -> dict[tuple[int, int], Layout]:
        """What `output_like` says of each output that this rank sends or receives."""
        assert self._output_like is not None
        crossing = {s - 1 for s in self._stages} ^ {*self._stages}
        layouts = {}
        for index, (layout, tensors) in enumerate(microbatches):
            for stage in sorted(crossing - {-1, self._last}):
                like = self._output_like(stage, _layout.build(layout.tree, tensors))
                tree, outputs = _layout.flatten(like)
                outputs = outputs if trains else [each.detach() for each in outputs]
                layouts[stage, index] = _layout.layout_of(tree, outputs)
        return layouts

    def _kind(self, trains: bool, layout: Layout) -> int:
        key = (trains, self._stages[0].module.training, layout)
        if self._is_dynamic or len(self._kinds) >= _MOST_KINDS:
            return self._kinds.get(key, UNCACHED)
        return self._kinds.setdefault(key, len(self._kinds))

    def _broadcast(self, notice: _Notice) -> _Notice:
        channel, count = self._channel, self._count
        numbers = torch.tensor([*notice[:3], *notice.kinds, *notice.sizes], device=channel.device)
        work = dist.broadcast(numbers, channel.ranks[self._first_rank], channel.group, True)
        assert work is not None
        if channel.rank == self._first_rank and notice.call >= 0:
            self._telling = work  # It can start on the first microbatch meanwhile.
            return notice
        work.wait()
        call, is_new, is_list, *rest = numbers.tolist()
        return _Notice(call, is_new, is_list, rest[:count], rest[count:])


def _require_runnable(schedule: Schedule, actions: list[list[Action]], ranks: int) -> None:
    if len(schedule) != ranks:
        raise ScheduleError(f"the schedule is for {len(schedule)} ranks, and the group has {ranks}")
    if not any(actions):
        raise ScheduleError("the schedule has no actions")
    for batch in (item for items in schedule for item in items if isinstance(item, Batch)):
        if not all(isinstance(transfer.message, Action) for transfer in batch):
            raise ScheduleError(f"a Pipeline sends the results of actions only, got {batch}")
