"""Makes fakepg's process groups: for torch, and for direct use."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from fakepg._backend import BACKEND, core, listeners
from fakepg._backend.options import Options, options
from fakepg._compat import c10d, linux

MOST_RANKS = 2**24
"""torch keeps a dict of every rank, which at this size already takes over a gigabyte."""


@dataclass(frozen=True)
class Launched:
    """What a launcher has decided for one group. It travels through torch as `pg_options`."""

    given: Any
    """The script's own `pg_options`, perhaps meant for NCCL."""
    default: Options
    """For a default group that is given none."""
    nccl_rules: bool
    peers: Callable[[str, Sequence[int], int], Any]
    """Gives the core's peers of the group, from its name, its ranks and ours."""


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
    native = core.load().native
    if native:
        hooks = (listeners.register_group, listeners.Signature, listeners.Call)
        native.connect(*hooks, listeners.numbers, c10d.refuse_in_object_call)
        listeners.on_change(native.set_listeners)
    return native


def core_for(mode: str, error: type[Exception]) -> Any:
    """The core, for a mode that runs its ranks as processes."""
    if not linux.IS_LINUX:
        raise error(f"{mode} needs Linux. Mirror mode works here")
    if not (native := native_core()):
        raise error(
            f"{mode} needs the C++ core, which is not in use because {core.load().reason}. "
            "Mirror mode works without it"
        )
    return native


def native_backend(
    rank: int, ranks: Sequence[int], chosen: Options, peers: Any, nccl_rules: bool = False
) -> Any:
    native = native_core()
    live = native.Options(nccl_rules)
    live.error_on_collective = bool(chosen.error_on_collective)
    live.reductions = chosen.reductions
    return native.Backend(rank, ranks, live, peers)


def create(group: Any, launched: Any) -> Any:
    """What torch calls for each new group, with its `pg_options`."""
    check_rank(group.group_rank, group.group_size)
    rank, ranks = group.group_rank, group.global_ranks_in_group or range(group.group_size)
    native = native_core()
    if not isinstance(launched, Launched):
        launched = Launched(launched, Options(), False, lambda *_: native.mirror_peers())
    if not hasattr(chosen := launched.given, "reductions"):
        default = dist.group.WORLD
        inherits = default is not None and c10d.backend_of(default, BACKEND) is not None
        chosen = options() if inherits else launched.default

    mixed = c10d.creating_mixed_group()
    if not native:
        if mixed:
            raise RuntimeError(
                "a group that mixes fakepg with another backend needs the C++ core. "
                "Run `fakepg doctor`"
            )
        from fakepg._backend.fallback.group import PythonGroup

        return PythonGroup(group.store, rank, ranks, chosen, launched.nccl_rules)
    peers = launched.peers(group.group_id, ranks, rank)
    backend = native_backend(rank, ranks, chosen, peers, launched.nccl_rules)
    backend.set_timeout(group.timeout)
    # torch takes a whole group in place of its own, which would drop the other backends.
    return backend if mixed else native.make_group(group.store, backend)
