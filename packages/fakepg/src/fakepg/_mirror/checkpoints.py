"""A sharded checkpoint, of which one rank has only a part."""

import sys
from typing import Any

from fakepg._compat import internals
from fakepg._compat.patching import Patch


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


PATCH = Patch(
    *internals.SAVE_CHECKPOINT, _unless_sharded, "A job should run on past its checkpoints"
)
