"""The rest of a job of which only one rank runs."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from fakepg._backend.groups import Rules, native_core
from fakepg._backend.options import Options
from fakepg._compat import internals
from fakepg._compat.patching import Patch, apply
from fakepg._mirror.store import FakeStore
from fakepg._model import Config
from fakepg._rank.redirection import Redirection, without_network


class MirrorPeers(Redirection):
    def __init__(self, config: Config, rank: int, options: Options, planned: bool = False) -> None:
        """csrc/mirror.h says how the peers of a `planned` rank differ."""
        super().__init__(config, options)
        self.rank, self._planned = rank, planned
        self._store = FakeStore()

    def connect(self, stack: contextlib.ExitStack) -> None:
        reason = "A job should run on past it"
        saving = Patch(*internals.SAVE_CHECKPOINT, _unless_sharded, reason, is_lazy=True)
        apply([*self.patches(), *without_network(lambda url: self._store), saving], stack)

    def of_group(self, name: str, ranks: Sequence[int], rank: int, rules: Rules, **_: bool) -> Any:
        return native_core().mirror_peers(self._planned)


def _unless_sharded(real: Any) -> Any:
    def save(*args: Any, **kwargs: Any) -> Any:
        from torch.distributed.checkpoint import CheckpointException, Metadata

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
