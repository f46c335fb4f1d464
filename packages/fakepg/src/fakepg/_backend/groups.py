"""Makes fakepg's process groups: for torch, and for direct use."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fakepg._backend import BACKEND, core, listeners
from fakepg._backend.options import Options, options
from fakepg._compat import c10d, linux

MOST_RANKS = 2**24
"""torch keeps a dict of every rank, which at this size already takes over a gigabyte."""


class Rules(NamedTuple):
    """Whose rules a backend follows. The same as `Rules` in csrc/backend.h."""

    name: str = BACKEND
    """What the script sees."""
    nccl: bool = False
    takes_host: bool = True
    """Under NCCL's rules: whether host tensors stand in for a GPU's."""
    shares_gpus: bool = False
    """Whether two ranks may use one GPU."""


class RulesByDevice(NamedTuple):
    """A group's rules for host tensors and for a GPU's. Equal ones make one backend."""

    host: Rules | None = Rules()
    gpu: Rules | None = Rules()


@dataclass(frozen=True)
class Launched:
    """What a launcher has decided for one group. It travels through torch as `pg_options`."""

    given: Any
    """The script's own `pg_options`, perhaps meant for NCCL."""
    default: Options
    """For a default group that is given none."""
    sides: RulesByDevice
    peers: Callable[[str, Sequence[int], int, Rules], Any]
    """Gives the core's peers of one backend, from the group's name, its ranks and ours."""
    bound: torch.device | None = None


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
        raise error(
            f"{mode} needs Linux. Run it in a Linux container or in WSL 2. Mirror mode works here"
        )
    if not (native := native_core()):
        raise error(
            f"{mode} needs the C++ core, which is not in use because {core.load().reason}. "
            "Mirror mode works without it"
        )
    return native


def native_options(chosen: Options) -> Any:
    live = native_core().Options()
    live.error_on_collective = bool(chosen.error_on_collective)
    live.reductions = chosen.reductions
    return live


def create(group: Any, launched: Any) -> Any:
    """What torch calls for each new group, with its `pg_options`."""
    check_rank(group.group_rank, group.group_size)
    rank, ranks = group.group_rank, group.global_ranks_in_group or range(group.group_size)
    native = native_core()
    if not isinstance(launched, Launched):
        launched = Launched(launched, Options(), RulesByDevice(), lambda *_: native.mirror_peers())
    if not hasattr(chosen := launched.given, "reductions"):
        default = dist.group.WORLD
        inherits = default is not None and c10d.own_backend(default) is not None
        chosen = options() if inherits else launched.default

    mixed = c10d.creating_mixed_group()
    if not native:
        if mixed:
            raise RuntimeError(
                "a group that mixes fakepg with another backend needs the C++ core. "
                "Run `fakepg doctor`"
            )
        from fakepg._backend.fallback.group import PythonGroup

        return PythonGroup(group.store, rank, ranks, chosen, (launched.sides.gpu or Rules()).nccl)
    live, backends = native_options(chosen), {}
    for rules in filter(None, dict.fromkeys(launched.sides)):
        peers = launched.peers(group.group_id, ranks, rank, rules)
        backends[rules] = native.Backend(rank, ranks, live, peers, rules)
        backends[rules].set_timeout(group.timeout)
    host, gpu = (rules and backends[rules] for rules in launched.sides)
    if mixed:  # torch takes a whole group in place of its own, which would drop the other backends.
        return host
    whole = native.make_group(group.store, host, gpu)
    whole.bound_device_id = launched.bound
    return whole
