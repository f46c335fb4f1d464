"""The tensors that a script with no optimizer may be training: the leaves of its graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fakepg._compat import training
from fakepg._observe.reading import is_describable


class Leaves:
    def __init__(self) -> None:
        self._by_id: dict[int, Tensor] = {}

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._by_id.values())

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def clear(self) -> None:
        self._by_id.clear()

    def find(self, outputs: Sequence[Any]) -> list[Tensor]:
        """Add those behind these outputs. Gives the Parameters, whose model may not last."""
        nodes = [each.grad_fn for each in outputs if isinstance(each, Tensor) and each.grad_fn]
        visited = {*nodes}
        for node in nodes:
            following = dict.fromkeys(n for n, _ in node.next_functions if n and n not in visited)
            nodes += following
            visited |= following.keys()
        leaves = [
            t for each in nodes if (t := training.leaf_of(each)) is not None and is_describable(t)
        ]
        if parameters := [*filter(training.is_parameter, leaves)]:
            self._by_id |= {id(each): each for each in parameters}
        else:  # One that is not a Parameter may be only this batch.
            kept = {at: leaf for at, leaf in self._by_id.items() if training.is_parameter(leaf)}
            self._by_id = {id(each): each for each in leaves} | kept
        return parameters

    def among(self, written: Sequence[Tensor]) -> list[Tensor]:
        """Those that have a gradient, and share their storage with one of these."""
        storages = {training.storage_of(training.plain(t)) for t in written if is_describable(t)}
        return [
            leaf
            for leaf in self
            if training.storage_of(training.plain(leaf)) in storages and leaf.grad is not None
        ]
