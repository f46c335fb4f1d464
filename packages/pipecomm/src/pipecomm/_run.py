"""One rank's way through its program, for one step."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pipecomm import _layout
from pipecomm._actions import FORWARD, INPUT, SEND, WEIGHT, Action, Batch
from pipecomm._channel import Channel, Posted
from pipecomm._layout import HEADER, Header, Layout, Spec
from pipecomm._losses import added_losses
from pipecomm._stage import Stage

# Whether it is a forward result, the stage that made it, and the microbatch.
Key = tuple[bool, int, int]
UNCACHED = -1
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")


class Run:
    def __init__(
        self,
        channel: Channel,
        stages: Mapping[int, Stage],
        last_stage: int,
        known: dict[tuple[int, int], Layout],
        kinds: Sequence[int],
        is_learning: bool,
        is_declared: bool,
        finish: Callable[[int, Any], torch.Tensor | None],
        scale: Callable[[torch.Tensor], torch.Tensor] | None,
        weights: Sequence[float] | None,
    ) -> None:
        """`known` has each stage's output layout for each kind of microbatch that has been seen.

        `is_learning` says that `kinds` has others, and `is_declared` that `known` is the user's
        word. `finish` takes the last stage's output, and gives its loss. `weights` are those of the
        losses, or None if nothing is trained. `scale` is a GradScaler's.
        """
        self._channel, self._stages, self._last = channel, stages, last_stage
        self._known, self._kinds, self._is_learning = known, kinds, is_learning
        self._is_declared, self._finish, self._weights = is_declared, finish, weights
        self._scale, self._collected = scale, list[torch.Tensor]()
        self.added: list[tuple[int, torch.Tensor]] = []  # Each added loss, with its microbatch.
        self._layouts: dict[tuple[int, int], Layout] = {}
        self._unannounced: set[tuple[int, int]] = set()
        self.results: dict[Key, list[torch.Tensor]] = {}
        # Each batch under way, with the keys of its receives and the action before which it ends.
        self._posted: deque[tuple[Posted, list[Key], int | None]] = deque()
        self._clock = 0
        self._autocast = [each for each in _AUTOCAST_DEVICES if torch.is_autocast_enabled(each)]
        self._seeds: dict[object, torch.Tensor] = {}

    def give_input(self, microbatch: int, layout: Layout, tensors: list[torch.Tensor]) -> None:
        self._layouts[-1, microbatch] = layout
        self.results[True, -1, microbatch] = tensors

    def run(self, program: Sequence[Action | Batch]) -> None:
        with added_losses() as self._collected:
            self._run(program)

    def _run(self, program: Sequence[Action | Batch]) -> None:
        for item in program:
            if isinstance(item, Batch):
                self._post(item)
                continue
            kind, stage, microbatch = item
            self._release_sent()
            if kind == FORWARD:
                self._forward(stage, microbatch)
            elif not self._autocast:
                self._backward(kind, stage, microbatch)
            else:  # Autocast around a step would also cast backward's operators.
                with contextlib.ExitStack() as stack:
                    for device in self._autocast:
                        stack.enter_context(torch.autocast(device, enabled=False))
                    self._backward(kind, stage, microbatch)
        while self._posted:
            self._wait_for_oldest()

    def _backward(self, kind: str, stage: int, microbatch: int) -> None:
        if kind == WEIGHT:
            self._stages[stage].backward_weight(microbatch)
        else:
            gradients = self._take((False, stage + 1, microbatch)) if stage != self._last else []
            found = self._stages[stage].backward(microbatch, gradients, kind == INPUT)
            self.results[False, stage, microbatch] = found

    def _forward(self, stage: int, microbatch: int) -> None:
        tensors = self._take((True, stage - 1, microbatch))
        layout = self._layout(stage - 1, microbatch)
        assert layout is not None
        are_new = stage > 0 and stage - 1 not in self._stages
        output, leaves = self._stages[stage].forward(layout, tensors, are_new)
        if stage == self._last:
            loss, outputs = self._finish(microbatch, output), list[torch.Tensor]()
        else:
            loss, (tree, outputs) = None, _layout.flatten(output)
            self._note(stage, microbatch, _layout.layout_of(tree, outputs))
            self.results[True, stage, microbatch] = outputs
        if losses := self._collected.copy():
            self._collected.clear()
            self.added += [(microbatch, each.detach()) for each in losses]
        if self._weights is not None:
            if loss is not None:
                losses.insert(0, loss)
            if self._scale is not None:
                losses = [*map(self._scale, losses)]
            weight = self._weights[microbatch]
            seeds = [self._seed(each, weight) for each in losses if each.requires_grad]
            self._stages[stage].remember(microbatch, leaves, outputs + losses, seeds)

    def _seed(self, loss: torch.Tensor, weight: float) -> torch.Tensor:
        if (key := (weight, loss.shape, loss.dtype)) not in self._seeds:
            self._seeds[key] = torch.full(loss.shape, weight, dtype=loss.dtype, device=loss.device)
        return self._seeds[key]

    def _layout(self, stage: int, microbatch: int) -> Layout | None:
        own = self._layouts.get((stage, microbatch))
        return own or self._known.get((stage, self._kinds[microbatch]))

    def _learn(self, stage: int, microbatch: int, layout: Layout) -> None:
        self._layouts[stage, microbatch] = layout
        if self._kinds[microbatch] != UNCACHED:
            self._known[stage, self._kinds[microbatch]] = layout

    def _note(self, stage: int, microbatch: int, layout: Layout) -> None:
        """Compare an output with what its receiver expects."""
        if stage + 1 in self._stages:
            self._layouts[stage, microbatch] = layout
        elif (expected := self._layout(stage, microbatch)) is None:
            self._learn(stage, microbatch, layout)
            self._unannounced.add((stage, microbatch))
        elif layout != expected:
            if self._is_declared:
                raise RuntimeError(
                    f"stage {stage} gave {layout}, and output_like gave {expected}. Correct "
                    "output_like, or leave it out"
                )
            raise RuntimeError(
                f"stage {stage} gave {layout}, and for inputs of the same shapes it gave "
                f"{expected} before. Make the Pipeline with dynamic_shapes=True"
            )

    def _post(self, batch: Sequence[Any]) -> None:
        if self._is_learning:
            self._swap_headers([each for each in batch if self._needs_header(each)])
        channel = self._channel
        sends, receives, keys = [], [], []
        for direction, peer, (kind, stage, microbatch) in batch:
            key = (kind == FORWARD, stage, microbatch)
            if direction == SEND:
                sends.append((peer, [channel.prepared(t) for t in self.results.pop(key)]))
            else:
                receives.append((peer, self._specs(*key), channel.parts))
                keys.append(key)
        posted = channel.post(sends, receives, channel.parts)
        # A send overlaps with the next action. After that, its memory matters more.
        self._posted.append((posted, keys, self._clock + 1 if sends else None))

    def _specs(self, is_forward: bool, stage: int, microbatch: int) -> Sequence[Spec]:
        layout = self._layout(stage if is_forward else stage - 1, microbatch)
        assert layout is not None
        return [spec for spec in layout.specs if is_forward or spec.requires_grad]

    def _needs_header(self, transfer: Any) -> bool:
        kind, stage, microbatch = transfer.message
        if transfer.kind == SEND:
            return kind == FORWARD and (stage, microbatch) in self._unannounced
        return kind == FORWARD and self._layout(stage, microbatch) is None

    def _swap_headers(self, transfers: list[Any]) -> None:
        """This is safe in a lowered program, where a batch meets just one batch of each peer."""
        if not transfers:
            return
        channel = self._channel
        places = [(each.kind, each.peer, each.message[1:]) for each in transfers]
        sends = [
            (peer, [channel.prepared(_layout.encode(Header((self._layouts[place],))))])
            for direction, peer, place in places
            if direction == SEND
        ]
        receives = [(peer, place) for direction, peer, place in places if direction != SEND]
        received = channel.post(sends, [(peer, [HEADER], 1) for peer, _ in receives]).wait()
        for (peer, (stage, microbatch)), (data,) in zip(receives, received, strict=True):
            self._learn(stage, microbatch, _layout.decode(data, channel.ranks[peer]).sends[0])

    def _take(self, key: Key) -> list[torch.Tensor]:
        while key not in self.results:
            self._wait_for_oldest()
        return self.results.pop(key)

    def _release_sent(self) -> None:
        while any(due is not None and due <= self._clock for _, _, due in self._posted):
            self._wait_for_oldest()
        self._clock += 1

    def _wait_for_oldest(self) -> None:
        posted, keys, _ = self._posted.popleft()
        self.results.update(zip(keys, posted.wait(), strict=True))
