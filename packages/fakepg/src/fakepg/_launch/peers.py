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
from fakepg._backend.groups import Launched, Rules, Sides
from fakepg._backend.options import Options
from fakepg._compat import c10d
from fakepg._compat.patching import Patch, applied, by
from fakepg._device import switch
from fakepg._launch.job import Job
from fakepg._launch.rules import sides_for


class Peers(abc.ABC):
    def __init__(self, rank: int, options: Options) -> None:
        self.rank = rank
        self._options = options
        self._default_sides = Sides()

    @abc.abstractmethod
    def store(self, url: str | None) -> dist.Store:
        """The store to use for a rendezvous at `url`, or with None for a script's own."""

    @abc.abstractmethod
    def of_group(
        self, name: str, ranks: Sequence[int], rank: int, rules: Rules, *, is_default: bool
    ) -> Any:
        """The core's peers of one backend of a new group, in which this is member `rank`."""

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
            Patch(
                c10d.MODULES,
                "split_group",
                functools.partial(c10d.split_group, switch.is_on),
                "It wants a GPU",
            ),
        ]
        stack.enter_context(applied(patches))

    def _redirected(self, job: Job, make_group: Any) -> Any:
        def make(
            size: int, rank: int, ranks: list[int], asked: str, *args: Any, **kwargs: Any
        ) -> Any:
            if ranks and asked == "fake":  # DeviceMesh's way to say that a dimension is not used.
                return make_group(size, rank, ranks, asked, *args, **kwargs)
            is_default = not ranks
            inherits = asked == BACKEND and not is_default
            sides = self._default_sides if inherits else sides_for(str(asked), job.semantics)
            if is_default:
                self._default_sides = sides
                self.init_process_group(rank, size)
            if sides.gpu and sides.gpu.nccl and switch.is_on():
                kwargs["device_id"] = _bind(sides.gpu, kwargs.get("device_id"), is_default)
            bound = kwargs.get("device_id") if switch.is_on() else None
            peers = functools.partial(self.of_group, is_default=is_default)
            given = kwargs.get("backend_options")
            kwargs["backend_options"] = Launched(given, self._options, sides, peers, bound)
            group, store = make_group(size, rank, ranks, dist.Backend(BACKEND), *args, **kwargs)
            if store is not None and switch.is_on() and asked != BACKEND:
                c10d.show_as(group, asked)
            return group, store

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


def _bind(rules: Rules, device: torch.device | None, is_default: bool) -> torch.device | None:
    """The GPU to which NCCL binds a new group. Every rank comes here, also one that is left out."""
    if not (count := torch.cuda.device_count()):
        raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
    default = None if is_default else dist.group.WORLD
    if default and default.bound_device_id and (parent := c10d.gpu_backend(default)):
        parent.meet()  # Its communicator is split from the default group's.
    if device is None and rules.name == "nccl" and c10d.nccl_binds_itself():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
    return device
