"""A sharded checkpoint, of which one rank has only a part."""

import sys
from typing import Any

from fakepg import _torch
from fakepg._launch.patching import Patch


def _unless_sharded(real: Any) -> Any:
    from torch.distributed.checkpoint import CheckpointException, Metadata

    def save(*args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except CheckpointException as error:
            # torch finds that the other ranks' parts are missing before it writes anything.
            if "validate global plan" not in str(error):
                raise
        print("fakepg: a sharded checkpoint was not written: one rank lacks it", file=sys.stderr)
        return Metadata({})

    return save


PATCH = Patch(*_torch.SAVE_CHECKPOINT, _unless_sharded, "A job should run on past its checkpoints")
