"""`fakepg.FakeProcessGroup`."""

import itertools
import operator
from typing import Any

import torch.distributed as dist

from fakepg._backend import BACKEND, groups
from fakepg._backend.fallback.group import PythonGroup
from fakepg._backend.options import Options, options
from fakepg._compat import c10d
from fakepg._mirror.store import FakeStore


class FakeProcessGroup(c10d.PrivateGroupMethods):
    """One rank of a group in mirror mode, with no `init_process_group`.

    Pass it wherever torch takes a group. `torch.distributed.destroy_process_group(group)` frees it.
    """

    _numbers = itertools.count()

    def __new__(cls, *args: Any, **kwargs: Any) -> "FakeProcessGroup":
        if cls is FakeProcessGroup and not groups.native_core():
            cls = PythonFakeProcessGroup
        return super().__new__(cls)

    def __init__(self, rank: int, world_size: int, options: Options | None = None) -> None:
        groups.check_rank(rank, world_size)
        rank = operator.index(rank)
        ranks = list(range(world_size))
        if dist.is_initialized():
            # torch finds this process in a group by its rank in the default group.
            own = dist.get_rank()
            if own < world_size:
                ranks[own] = rank
            ranks[rank] = own
        store = FakeStore()
        self._start(store, rank, ranks, options or Options())
        c10d.enrol(self, BACKEND, store, f"fakepg-{next(self._numbers)}", ranks)

    def _start(self, store: dist.Store, rank: int, ranks: list[int], chosen: Options) -> None:
        c10d.PrivateGroupMethods.__init__(self, store, rank, len(ranks))
        native, live = groups.native_core(), groups.native_options(chosen)
        backend = native.Backend(rank, ranks, live, native.mirror_peers(), groups.Rules())
        c10d.attach_backend(self, backend)

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        """As `ProcessGroup.split_group`."""
        # torch's own needs the store that a group written in Python cannot give it.
        backend = c10d.own_backend(self)
        twin = groups.native_core().make_group(self.get_group_store(), backend, backend)
        return twin.split_group(*args, **kwargs)

    def getBackendName(self) -> str:
        """The backend's name, "fakepg"."""
        return BACKEND

    def getBackendOptions(self) -> Options:
        """The group's live options."""
        return options(self)

    @property
    def sequence_number(self) -> int:
        """The number of collectives made on this group."""
        return int(c10d.own_backend(self).sequence_number)

    def __repr__(self) -> str:
        return f"FakeProcessGroup(rank={self.rank()}, world_size={self.size()})"


class PythonFakeProcessGroup(PythonGroup, FakeProcessGroup):
    __init__ = FakeProcessGroup.__init__

    def _start(self, store: dist.Store, rank: int, ranks: list[int], chosen: Options) -> None:
        PythonGroup.__init__(self, store, rank, ranks, chosen, nccl_rules=False)
