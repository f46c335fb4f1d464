"""The rest of a job of which only one rank runs."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from fakepg._backend.groups import native_core
from fakepg._backend.options import Options
from fakepg._compat.patching import applied
from fakepg._launch import survey
from fakepg._launch.job import Job
from fakepg._launch.peers import Peers
from fakepg._launch.script import Script
from fakepg._mirror import checkpoints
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
            stack.enter_context(applied([checkpoints.PATCH]))

    def store(self, url: str | None) -> dist.Store:
        return self._store

    def of_group(self, name: str, ranks: Sequence[int], rank: int, **_: bool) -> Any:
        return native_core().mirror_peers(self._planned)
