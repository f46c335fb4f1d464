"""The rest of a job of which only one rank runs."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from fakepg._backend.groups import Rules, native_core
from fakepg._backend.options import Options
from fakepg._compat import internals
from fakepg._compat.patching import Patch, applied
from fakepg._launch import Job, Peers, Script, survey
from fakepg._mirror.store import FakeStore


class MirrorPeers(Peers):
    def __init__(self, rank: int, options: Options, planned: bool = False) -> None:
        """csrc/mirror.h says how the peers of a `planned` rank differ."""
        super().__init__(rank, options)
        self._planned = planned
        self._store = FakeStore()

    def connect(self, job: Job, stack: contextlib.ExitStack) -> None:
        super().connect(job, stack)
        if not (isinstance(job.body, Script) and survey.is_light(job.body)):  # It takes a second.
            patch = Patch(
                *internals.SAVE_CHECKPOINT, _unless_sharded, "A job should run on past it"
            )
            stack.enter_context(applied([patch]))

    def store(self, url: str | None) -> dist.Store:
        return self._store

    def of_group(self, name: str, ranks: Sequence[int], rank: int, rules: Rules, **_: bool) -> Any:
        return native_core().mirror_peers(self._planned)


def _unless_sharded(real: Any) -> Any:
    from torch.distributed.checkpoint import CheckpointException, Metadata

    def save(*args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except CheckpointException as error:
            # torch finds that the other ranks' parts are missing before it writes anything.
            if any(
                stack[-1].name != internals.SAVE_FAILURE for _, stack in error.failures.values()
            ):
                raise
        print("fakepg: a sharded checkpoint was not written: one rank lacks it", file=sys.stderr)
        return Metadata({})

    return save
