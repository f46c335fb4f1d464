"""Gives a planned rank the true value of each small integer message from another planned rank.

Stages tell each other their shapes in that way, and could not start on zeros.
"""

import collections

import torch

from fakepg._compat import c10d
from fakepg._model import Op
from fakepg._rank.link import Link

Key = tuple[int, int | None, str, int]  # The sender, the receiver if it is one, the group, a count.


class Relay:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._counts: collections.Counter[tuple[int, int | None, str]] = collections.Counter()
        self._peers: set[int] = set()

    def pass_on(self, op: Op, tensor: torch.Tensor, is_true: bool) -> Key | None:
        """Hear of a call. If it should bring a true value, returns what to `fetch` that with."""
        if op.peer is not None and op.peer not in self._peers:
            self._peers.add(op.peer)
            self._link.send("peer", op.peer)
        source = op.root if op.kind == "broadcast" else op.peer if op.kind == "recv" else op.rank
        is_relayed = op.kind in ("send", "recv", "broadcast") and not tensor.is_floating_point()
        if source is None or not is_relayed:
            return None
        route = (source, op.peer if op.kind == "send" else op.rank if op.kind == "recv" else None)
        self._counts[(*route, op.group.name)] += 1
        key = (*route, op.group.name, self._counts[(*route, op.group.name)])
        if source != op.rank:
            return key
        self._link.send("post", key, tensor.numpy(force=True) if is_true else None)
        return None

    def fetch(self, key: Key, into: torch.Tensor) -> bool:
        """Waits for the sender to get that far. Returns whether it had a value to give."""
        self._link.send("fetch", key)
        while (replies := self._link.receive()) == []:  # A long one takes several reads.
            pass
        values = replies[0][0] if replies else None
        if values is None or values.size != into.numel():
            c10d.refuse_in_object_call()
            return False
        into.copy_(torch.from_numpy(values).reshape(into.shape))
        return True
