"""Makes fakepg's process groups: for torch, and for direct use."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from fakepg import _core, _torch
from fakepg._mirror.objects import refuse_in_object_call
from fakepg._options import Options, options
from fakepg._recording import observer
from fakepg._registration import BACKEND

MOST_RANKS = 2**24
"""torch keeps a dict of every rank, which at this size already takes over a gigabyte."""


@dataclass
class Job:
    """What a launcher has decided for the groups of this process."""

    nccl_rules: bool = False
    """For the group that is about to be created."""
    options: Options = field(default_factory=Options)
    """For a default group that is given none."""
    peers: Callable[[str, Sequence[int], int], Any] | None = None
    """Gives the peers of a new group from its name, its ranks and ours. None is mirror mode."""
    relays: bool = False
    """A plan may run the rank that sends an object, so it decides later whether to refuse."""
    _default_is_nccl: bool = False

    def choose_rules(self, asked: str, is_default: bool) -> None:
        """Hold the next group to the rules of the backend that it asked for, or inherits."""
        inherits = asked == BACKEND and not is_default
        self.nccl_rules = self._default_is_nccl if inherits else "nccl" in asked
        if is_default:
            self._default_is_nccl = self.nccl_rules


job = Job()


def refuse_object_call() -> None:
    if not job.relays:
        refuse_in_object_call()


def check_rank(rank: int, world_size: int) -> None:
    for name, value in (("rank", rank), ("world_size", world_size)):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"expected {name} to be an int, got {value!r}")
    if not 1 <= world_size <= MOST_RANKS:
        raise ValueError(f"expected a world size from 1 to {MOST_RANKS:,}, got {world_size}")
    if not 0 <= rank < world_size:
        raise ValueError(f"expected a rank from 0 to {world_size - 1}, got {rank}")


@functools.cache
def native_core() -> Any:
    """The C++ core, connected to the Python that it calls; or None."""
    native = _core.load().native
    if native:
        native.connect(observer.register_group, observer.Call, refuse_object_call)
        observer.on_change(native.set_listener)
    return native


def native_backend(rank: int, ranks: Sequence[int], chosen: Options, peers: Any) -> Any:
    native = native_core()
    live = native.Options(job.nccl_rules)
    live.error_on_collective = bool(chosen.error_on_collective)
    live.reductions = chosen.reductions
    return native.Backend(rank, ranks, live, peers)


def create(group: Any, given: Any) -> Any:
    """What torch calls for each new group. `given` is its `pg_options`, perhaps meant for NCCL."""
    check_rank(group.group_rank, group.group_size)
    ranks = group.global_ranks_in_group or range(group.group_size)
    if not hasattr(given, "reductions"):
        default = dist.group.WORLD
        inherits = default is not None and _torch.backend_of(default, BACKEND) is not None
        given = options() if inherits else job.options

    native = native_core()
    mixed = _torch.creating_mixed_group()
    if not native:
        if mixed:
            raise RuntimeError(
                "a group that mixes fakepg with another backend needs the C++ core. "
                "Run `fakepg doctor`"
            )
        from fakepg._mirror.python_group import PythonGroup

        return PythonGroup(group.store, group.group_rank, ranks, given, job.nccl_rules)
    peers = (
        job.peers(group.group_id, ranks, group.group_rank) if job.peers else native.mirror_peers()
    )
    backend = native_backend(group.group_rank, ranks, given, peers)
    backend.set_timeout(group.timeout)
    # torch takes a whole group in place of its own, which would drop the other backends.
    return backend if mixed else native.make_group(group.store, backend)
