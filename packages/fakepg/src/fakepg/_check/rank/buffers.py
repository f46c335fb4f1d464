"""Notes the values that a forward pass finds in buffers and frozen parameters.

DDP may broadcast one just before its use, and the model may change it just after. So only the
value at the use shows whether replicas compute the same function.
"""

import bisect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._check.rank.entries import Departure, Kernel, Memory, Operand, View, Window
from fakepg._check.trace import BufferUse, Stack
from fakepg._compat import training
from fakepg._observe import names, reading


class _Buffer(NamedTuple):
    name: str
    tensor: "weakref.ref[Tensor]"
    latest: Callable[[], object]
    """What its module has under its name, which may be another tensor by now."""
    size: int
    is_saved: bool
    made_at: Stack


def _digest(tensor: object) -> int | None:
    is_there = isinstance(tensor, Tensor) and reading.is_readable(tensor)
    return sketches.digest_of(cast(Tensor, tensor)) if is_there else None


class Buffers:
    def __init__(self) -> None:
        self._made_at = WeakIdKeyDictionary()  # By module, a line for each name.
        self._known: dict[Memory, _Buffer] = {}
        self._digests: dict[tuple[Memory, int], int | None] = {}
        """By the number of writes before the use."""

    def made(self, module: nn.Module, name: str) -> None:
        self._made_at.setdefault(module, {}).setdefault(name, sites.current().stack)

    def meet(
        self, models: Iterable[nn.Module], view: Callable[[Tensor], View], made_at: Any
    ) -> None:
        """Call it after the first update. `made_at` has the line of each parameter."""
        for path, module in (each for model in models for each in names.modules_in(model, "")):
            frozen = (e for e in module.named_parameters(recurse=False) if not e[1].requires_grad)
            for name, tensor in itertools.chain(module.named_buffers(recurse=False), frozen):
                if training.plain(tensor) is tensor and reading.is_readable(tensor):
                    self._known[view(tensor).memory] = _Buffer(
                        f"{path}.{name}",
                        weakref.ref(tensor),
                        training.buffer_getter(module, name),
                        tensor.numel(),
                        training.is_in_state_dict(module, name),
                        made_at.get(tensor) or self._made_at.get(module, {}).get(name, ()),
                    )

    def read(self, operands: Iterable[Operand]) -> None:
        """A kernel has run, and is not on the tape yet."""
        for memory in (each.view.memory for each in operands if not each.is_written):
            buffer, key = self._known.get(memory), (memory, len(memory.writes))
            if buffer and key not in self._digests:
                self._digests[key] = _digest(buffer.tensor())

    def uses(self, window: Window) -> tuple[BufferUse, ...]:
        """The last use of each, among those that lead to a loss."""
        found: dict[Memory, BufferUse] = {}
        for place, kernel, memory in _operands_of_losses(window) if self._digests else ():
            if memory in found or not (buffer := self._known.get(memory)):
                continue
            places = [at for at, _ in memory.writes]
            writers = [window.tape.entries[at] for at in places]
            changed_at = [each.site.stack for each in writers if isinstance(each, Kernel)]
            digest = self._digests.get((memory, bisect.bisect_left(places, place)))
            # One that changes and is not saved is a cache, or holds a rank's own batch.
            if digest is not None and (buffer.is_saved or not writers):
                found[memory] = BufferUse(
                    name=buffer.name,
                    size=buffer.size,
                    digest=digest,
                    last=_digest(buffer.latest()),
                    used_at=kernel.site.stack,
                    made_at=buffer.made_at,
                    changed_at=changed_at[-1] if changed_at else (),
                )
        return (*found.values(),)


def _operands_of_losses(window: Window) -> Iterator[tuple[int, Kernel, Memory]]:
    """From the last kernel to the first, each with its place on the tape."""
    reached = {each.view.memory for each in window.losses()}
    for place in reversed(range(window.start, window.end)):
        entry = window.tape.entries[place]
        if isinstance(entry, Departure) and entry.is_forward:
            # What FSDP gathers is a shard, which is meant to differ.
            reached -= {each.memory for each in entry.outputs}
            reached |= {each.memory for each in entry.inputs if entry.is_activation}
        elif isinstance(entry, Kernel) and not entry.is_autograds:
            if reached.isdisjoint(each.memory for each in entry.outputs):
                continue
            # A batch norm that trains only writes its statistics.
            for operand in entry.operands[:1] if "batch_norm" in entry.name else entry.operands:
                reached.add(operand.view.memory)
                yield place, entry, operand.view.memory
