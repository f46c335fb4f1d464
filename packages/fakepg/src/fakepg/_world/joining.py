"""Connects the groups that a rank creates to the world."""

import collections
import contextlib
import functools
import hashlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fakepg import _groups, _torch
from fakepg._recording.op import Group
from fakepg._registration import BACKEND
from fakepg._world.agent import Agent
from fakepg._world.spec import Spec
from fakepg._world.statement import INIT

_NO_CHOSEN_TIMEOUT = timedelta(seconds=300)  # c10d's default, which the store takes as none.


def join(stack: contextlib.ExitStack, spec: Spec, rank: int, engine: Any, agent: Agent) -> None:
    if not spec.real_backend:
        launcher = _Launcher(spec, rank, engine, agent)
        _groups.job = _groups.Job(peers=launcher.peers)
        stack.enter_context(_torch.redirected(BACKEND, launcher))
    if not spec.provides_group:
        return

    backend, init_method = spec.real_backend or (BACKEND, None)
    if backend == "nccl":
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(rank % gpus)
        if spec.world_size > gpus:  # NCCL refuses two ranks on a GPU of what it takes for one host.
            os.environ["NCCL_HOSTID"] = f"fakepg rank {rank}"
    dist.init_process_group(backend, init_method, rank=rank, world_size=spec.world_size)
    provided, torch_init = dist.group.WORLD, dist.init_process_group

    @functools.wraps(torch_init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        """A function that makes its own default group replaces the one provided."""
        if dist.group.WORLD is provided:
            if spec.real_backend:
                return
            dist.destroy_process_group()
        torch_init(*args, **kwargs)

    stack.enter_context(_torch.patch_init(init_process_group))


class _Launcher:
    def __init__(self, spec: Spec, rank: int, engine: Any, agent: Agent) -> None:
        self._spec, self._rank, self._engine, self._agent = spec, rank, engine, agent
        self._store = self._new_store()
        self._url = ""
        self._is_provided = spec.provides_group
        self._is_default = True
        # The default group: its number among those of this world, and which of the world's ranks
        # plays each of its own. They differ once the survivors of a kill have made a smaller one.
        self._job = 0
        self._players: Sequence[int] = range(spec.world_size)
        self._made: collections.Counter[bytes] = collections.Counter()

    def _new_store(self) -> dist.Store:
        store: dist.Store = _groups.native_core().relay_store(self._agent.use_store)
        return store

    def rendezvous(self, url: str) -> dist.Store:
        self._url = os.environ.get("MASTER_PORT", "") if url == "env://" else url
        return self._store

    def tcp_store(self, port: int) -> dist.Store:
        return dist.PrefixStore(f"port {port}", self._new_store())

    def creating(self, asked: str, rank: int | None, size: int, is_default: bool) -> None:
        _groups.job.choose_rules(self._spec.semantics or asked, is_default)
        self._is_default = is_default
        if not is_default:
            return
        # torch has just given the store the group's timeout. Faults are decided, not timed out.
        self._store.set_timeout(_NO_CHOSEN_TIMEOUT)
        if self._is_provided:
            self._is_provided = False
            return
        assert rank is not None
        _groups.check_rank(rank, size)
        url, self._url = self._url, ""
        self._job, self._players = self._agent.use_store(INIT, 0, url, rank, size)
        self._agent.journal.start_over()

    def peers(self, name: str, ranks: Sequence[int], rank: int) -> Any:
        # torch names groups by counting calls of new_group, and real backends meet by that name.
        members = [self._players[member] for member in ranks]
        identity = _digest(self._job, name, members)
        self._made[identity] += 1
        channel = int.from_bytes(_digest(identity, self._made[identity]), "little")
        peers = _groups.native_core().WorldPeers(self._engine, channel, members, rank)
        if not self._is_default:
            group = Group(name, "", None, tuple(ranks))
            label = self._agent.journal.add_creation(group, ranks[rank])
            if not _groups.job.nccl_rules:  # NCCL connects at the first call.
                peers.meet(label)
        return peers


def _digest(*values: object) -> bytes:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
