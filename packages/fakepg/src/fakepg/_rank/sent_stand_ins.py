"""Under `--shapes-only`, tells a rank that what it has received from another is a stand-in."""

import collections
import functools
import hashlib
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fakepg._backend.listeners import Call, Listener, Signature
from fakepg._shapes.collectives import blocks_among, unseen
from fakepg._shapes.meter import Meter
from fakepg._shapes.storage import MADE_UP, TRUE, Block, attach, block_of

_SLOTS, _WIDTH = 2**18, 8
_MOST_FOLLOWED = 2**12  # Bytes. Scripts branch on losses, flags and counts.


class SentStandIns(Listener, Meter):
    """A rank that sends one puts the call's digest into a table that all ranks share.

    A later call may take the same slot. A report then lacks a line, and nothing else changes.
    """

    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, "sent"), "a+b") as file:
            file.truncate(_SLOTS * _WIDTH)
            self._table = mmap.mmap(file.fileno(), 0)
        self._counts = collections.Counter[object]()
        self._awaited = weakref.WeakKeyDictionary[Block, tuple[bytes, Any]]()

    @unseen()
    def started(self, call: Call) -> None:
        self._counts[channel := _channel(call.signature)] += 1
        digest = hashlib.blake2b(f"{channel}{self._counts[channel]}".encode(), digest_size=_WIDTH)
        if any(block.truth == MADE_UP for block in blocks_among(*call.inputs)):
            self._table[_slot(digest.digest())] = digest.digest()
        for tensor in (each for each in call.outputs if each.layout is torch.strided):
            storage = tensor.untyped_storage()
            if 0 < tensor.nbytes == storage.nbytes() <= _MOST_FOLLOWED:
                if (block := block_of(tensor)) is None:
                    attach(tensor, block := Block(tensor.nbytes, True, TRUE))
                if block.truth != MADE_UP:
                    self._awaited[block] = digest.digest(), weakref.ref(storage)

    def before(self, blocks: Sequence[Any]) -> None:
        for block in filter(None, blocks) if self._awaited else ():
            if (awaited := self._awaited.pop(block, None)) is None:
                continue
            digest, storage = awaited[0], awaited[1]()
            with unseen():  # Like the operator that follows, this waits for the call's bytes.
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone()
            if self._table[_slot(digest)] == digest:
                block.truth = MADE_UP


def _slot(digest: bytes) -> slice:
    start = int.from_bytes(digest, "little") % _SLOTS * _WIDTH
    return slice(start, start + _WIDTH)


@functools.lru_cache(maxsize=4096)
def _channel(signature: Signature) -> str:
    """It is the same on every rank that takes part in the call."""
    op = signature.op()
    ends = (op.rank, op.peer) if op.kind == "send" else (op.peer, op.rank)
    return repr((op.group.name, op.group.ranks, ends if op.kind in ("send", "recv") else None))
