"""The patches that lead a script's groups to the rest of its job, as fakepg has that."""

import abc
import contextlib
import functools
import os
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fakepg._backend import BACKEND
from fakepg._backend.groups import Launched, Rules, RulesByDevice
from fakepg._backend.options import Options
from fakepg._compat import c10d
from fakepg._compat.patching import Patch, by
from fakepg._device import switch
from fakepg._model import Config
from fakepg._rank import store as stores
from fakepg._rank.rules import rules_for


class Redirection(abc.ABC):
    """Makes new groups fakepg groups, whichever backend they ask for."""

    rank: int
    """Of a process that fakepg has launched."""

    def __init__(self, config: Config, options: Options) -> None:
        self.config, self._options = config, options
        self._default_rules = RulesByDevice()

    @abc.abstractmethod
    def connect(self, stack: contextlib.ExitStack) -> None:
        """Apply `patches`, and whatever else lets the script find its job."""

    @abc.abstractmethod
    def of_group(
        self, name: str, ranks: Sequence[int], rank: int, rules: Rules, *, is_default: bool
    ) -> Any:
        """The core's peers of one backend of a new group, in which this is member `rank`."""

    def takes(self, asked: str, store: dist.Store, is_default: bool) -> bool:
        return is_default or asked != "fake"  # DeviceMesh's way to say that a dimension is unused.

    def init_process_group(self, rank: int, size: int, store: dist.Store) -> dist.Store:
        """Runs just before a default group is made, and gives its store."""
        return store

    def made_default(self, group: dist.ProcessGroup) -> None:  # noqa: B027
        """Runs just after."""

    def patches(self) -> list[Patch]:
        """torch looks these functions up on each call, so it does not matter how or when a script
        imported `init_process_group`."""
        split = functools.partial(c10d.split_group, switch.is_on)
        return [
            Patch(*c10d.MAKE_GROUP, self._redirected, "It picks a backend"),
            Patch(c10d.MODULES, "monitored_barrier", by(c10d.monitored_barrier), "It wants gloo"),
            Patch(c10d.MODULES, "split_group", split, "It wants a GPU"),
        ]

    def _redirected(self, make_group: Any) -> Any:
        def make(
            size: int,
            rank: int,
            ranks: list[int],
            asked: str,
            store: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            if not self.takes(asked, store, is_default := not ranks):
                return make_group(size, rank, ranks, asked, store, *args, **kwargs)
            inherits = asked == BACKEND and not is_default
            rules = self._default_rules if inherits else rules_for(str(asked), self.config)
            if is_default:
                self._default_rules = rules
                store = self.init_process_group(rank, size, store)
            if rules.gpu and rules.gpu.nccl and switch.is_on():
                own = rank if is_default else dist.get_rank()
                kwargs["device_id"] = _bind(rules.gpu, kwargs.get("device_id"), is_default, own)
            bound = kwargs.get("device_id") if switch.is_on() else None
            peers = functools.partial(self.of_group, is_default=is_default)
            given = kwargs.get("backend_options")
            kwargs["backend_options"] = Launched(given, self._options, rules, peers, bound)
            backend = dist.Backend(BACKEND)
            group, store = make_group(size, rank, ranks, backend, store, *args, **kwargs)
            if store is not None and asked != BACKEND:
                c10d.show_as(group, asked)
            if is_default:
                self.made_default(group)
            return group, store

        return make


def without_network(store_at: Callable[[str | None], dist.Store]) -> list[Patch]:
    """For a rank that fakepg has launched. `store_at` takes a rendezvous's URL, or None for a
    store of the script's own."""

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[Any]:
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
        if rank < 0:
            rank = int(query.get("rank") or os.environ["RANK"])
        if world_size < 0:
            world_size = int(query.get("world_size") or os.environ["WORLD_SIZE"])
        yield store_at(url.partition("?")[0]), rank, world_size

    def open_store(opening: stores.Opening) -> stores.Opened:
        return stores.Opened(opening.port, f"port {opening.port}", store_at(None))

    network = Patch(c10d.MODULES, "rendezvous", by(rendezvous), "It uses the network")
    return [network, stores.patch(open_store)]


def _bind(
    rules: Rules, device: torch.device | None, is_default: bool, rank: int
) -> torch.device | None:
    """The GPU to which NCCL binds a new group. Every rank comes here, also one that is left out."""
    if not (count := torch.cuda.device_count()):
        raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
    default = None if is_default else dist.group.WORLD
    if default and default.bound_device_id and (parent := c10d.gpu_backend(default)):
        parent.meet()  # Its communicator is split from the default group's.
    if device is None and rules.name == "nccl" and c10d.nccl_binds_itself():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % count)
    return device
