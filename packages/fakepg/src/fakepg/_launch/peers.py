"""The rest of a job as one rank sees it, and the patches that lead a script's groups there."""

import abc
import contextlib
import functools
import os
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fakepg._backend import BACKEND
from fakepg._backend.groups import Launched
from fakepg._backend.options import Options
from fakepg._compat import c10d
from fakepg._compat.patching import Patch, applied, by
from fakepg._launch.job import Job


class Peers(abc.ABC):
    def __init__(self, rank: int, options: Options) -> None:
        self.rank = rank
        self._options = options
        self._default_is_nccl = False

    @abc.abstractmethod
    def store(self, url: str | None) -> dist.Store:
        """The store to use for a rendezvous at `url`, or with None for a script's own."""

    @abc.abstractmethod
    def of_group(
        self, name: str, ranks: Sequence[int], rank: int, *, is_default: bool, nccl_rules: bool
    ) -> Any:
        """The core's peers of a new group, in which this is member `rank`."""

    def init_process_group(self, rank: int, size: int) -> None:  # noqa: B027
        """Runs just before a default group is made."""

    def connect(self, job: Job, stack: contextlib.ExitStack) -> None:
        """Make every new group a fakepg group, whichever backend it asks for.

        torch looks these functions up on each call, so it does not matter how or when a script
        imported `init_process_group`.
        """
        peers = self

        class TCPStore(dist.TCPStore):
            def __new__(cls, host_name: str, port: int, *args: Any, **kwargs: Any) -> Any:
                return dist.PrefixStore(f"port {port}", peers.store(None))

        patches = [
            Patch(*c10d.MAKE_GROUP, functools.partial(self._redirected, job), "It picks a backend"),
            Patch(c10d.MODULES, "rendezvous", by(self._rendezvous), "It uses the network"),
            Patch("torch.distributed", "TCPStore", by(TCPStore), "It opens a port"),
            Patch(c10d.MODULES, "monitored_barrier", by(c10d.monitored_barrier), "It wants gloo"),
            Patch(c10d.MODULES, "split_group", c10d.split_group, "It wants a GPU"),
        ]
        stack.enter_context(applied(patches))

    def _redirected(self, job: Job, make_group: Any) -> Any:
        def make(
            size: int, rank: int, ranks: list[int], asked: str, *args: Any, **kwargs: Any
        ) -> Any:
            if ranks and asked == "fake":  # DeviceMesh's way to say that a dimension is not used.
                return make_group(size, rank, ranks, asked, *args, **kwargs)
            rules, is_default = job.semantics or str(asked), not ranks
            if rules == dist.Backend.UNDEFINED and torch.cuda.is_available():
                rules = "nccl"  # What torch picks where there is a GPU and no backend is named.
            inherits = rules == BACKEND and not is_default
            nccl_rules = self._default_is_nccl if inherits else "nccl" in rules
            if is_default:
                self._default_is_nccl = nccl_rules
                self.init_process_group(rank, size)
            peers = functools.partial(self.of_group, is_default=is_default, nccl_rules=nccl_rules)
            given = kwargs.get("backend_options")
            kwargs["backend_options"] = Launched(given, self._options, nccl_rules, peers)
            return make_group(size, rank, ranks, dist.Backend(BACKEND), *args, **kwargs)

        return make

    def _rendezvous(
        self, url: str, rank: int = -1, world_size: int = -1, **_: Any
    ) -> Iterator[Any]:
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
        if rank < 0:
            rank = int(query.get("rank") or os.environ["RANK"])
        if world_size < 0:
            world_size = int(query.get("world_size") or os.environ["WORLD_SIZE"])
        yield self.store(url.partition("?")[0]), rank, world_size
