"""`fakepg.init`."""

import operator

import torch.distributed as dist

from fakepg._backend import BACKEND
from fakepg._backend.groups import check_rank
from fakepg._backend.options import Options, Reductions
from fakepg._mirror.store import FakeStore


class Initialised:
    """What `init` returns. As a context manager, it gives the default group and then ends it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def __enter__(self) -> dist.ProcessGroup:
        return self._group

    def __exit__(self, *error: object) -> None:
        if dist.group.WORLD is self._group:
            dist.destroy_process_group()


def init(
    rank: int,
    world_size: int,
    *,
    error_on_collective: bool = False,
    reductions: Reductions = "mirror",
) -> Initialised:
    """Make this process rank `rank` of a job of `world_size`, in mirror mode.

    The default group is ready when this returns. In a `with` statement, it ends with the block.
    """
    check_rank(rank, world_size)
    if dist.is_initialized():
        raise ValueError(
            "there is a default group already. Call torch.distributed.destroy_process_group() "
            "first, or use `with fakepg.init(...)`"
        )
    rank, size = operator.index(rank), operator.index(world_size)
    chosen = Options(error_on_collective, reductions)
    dist.init_process_group(BACKEND, None, None, size, rank, FakeStore(), pg_options=chosen)
    assert dist.group.WORLD is not None
    return Initialised(dist.group.WORLD)
