"""A process that a command has started. It joins a world when it calls `init_process_group`."""

import contextlib
import functools
import os
import threading
import uuid
import weakref
from multiprocessing import reduction
from multiprocessing.connection import Client
from typing import Any

import torch.distributed as dist

from fakepg._backend import BACKEND, groups
from fakepg._compat import c10d, cpython, versions
from fakepg._compat.patching import Patch, apply
from fakepg._launch.hub import Admission, JoinRequest
from fakepg._launch.ports import JOB_KEY
from fakepg._launch.waiting import Caller
from fakepg._mirror.store import FakeStore
from fakepg._model import Config
from fakepg._rank import life, seeds
from fakepg._rank import store as stores
from fakepg._rank.link import Link
from fakepg._rank.member import Member

_TAKEN = ("gloo", "nccl", dist.Backend.UNDEFINED, BACKEND)


class AttachedMember(Member):
    def __init__(self, config: Config, hub: str) -> None:
        super().__init__(config)
        self._hub, self._world = hub, 0
        self._has_default = self._is_found = False
        self._found_store: dist.Store | None = None

    def connect(self, stack: contextlib.ExitStack) -> None:
        found = Patch(c10d.MODULES, "rendezvous", self._noting, "Its store is not the user's")
        apply([found, stores.patch(self._open_store)], stack)
        if self.config.drills:
            seeds.seed_torch()
        super().connect(stack)
        cpython.at_end_of_main(self._end)

    def forked(self) -> None:
        may_become_rank = self.inspector and not self.peers
        super().forked()
        if may_become_rank:
            self.watch()

    def _end(self, error: BaseException | None, is_multiprocessings: bool) -> None:
        if not self.peers:
            self.end_alone(error)
        if self.peers:  # A fork of multiprocessing's has its parent's exit handlers.
            self.leave(life.end(error, runs_exit_handlers=not is_multiprocessings))
        elif self.inspector:
            self.inspector.finish(has_succeeded=False)

    def _open_store(self, opening: stores.Opening) -> stores.Opened:
        connection, lock = Client(self._hub), threading.Lock()

        def ask(*request: Any) -> Any:
            with lock:
                connection.send(request)
                reply = connection.recv()
            if isinstance(reply, Exception):
                raise reply
            return reply

        def relay(method: str, seconds: float, *arguments: Any) -> Any:
            with self.using_store(method, stores.keys_in(arguments)):
                return ask(method, seconds, arguments)

        port = ask("store", Caller.here(), opening)
        (keys := groups.native_core().relay_store(relay)).set_timeout(opening.timeout)
        return stores.Opened(port, "", keys)

    def _noting(self, real: Any) -> Any:
        @functools.wraps(real)
        def rendezvous(*args: Any, **kwargs: Any) -> Any:
            self._is_found = True
            return real(*args, **kwargs)

        return rendezvous

    def takes(self, asked: str, store: dist.Store, is_default: bool) -> bool:
        is_known = any(name in asked for name in _TAKEN)
        if is_default:
            self._has_default = is_known and not isinstance(store, FakeStore)
        return is_known and self._has_default

    def meet(self, rank: int, size: int, store: dist.Store) -> dist.Store:
        is_found, self._is_found = self._is_found, False
        request = JoinRequest(
            caller=Caller.here(),
            job=store.compare_set(JOB_KEY, "", uuid.uuid4().hex),
            rank=rank,
            size=size,
            earlier=(self._world, self.peers.rank) if self.peers else None,
            restarts=int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0),
            version=versions.of_fakepg(),
        )
        with Client(self._hub) as hub:
            hub.send(("join", request))
            if isinstance(admission := hub.recv(), Exception):
                raise admission
            if admission.config:
                self._enter(admission, rank, reduction.recv_handle(hub), reduction.recv_handle(hub))
        assert self.peers
        self.peers.begin(admission.generation, admission.world_ranks)
        if not is_found:
            return store
        self._found_store = store
        # A wait in the world's own store gets a verdict.
        return dist.PrefixStore(str(admission.generation), self.peers.store())

    def _enter(self, admission: Admission, rank: int, table: int, link: int) -> None:
        config = admission.config
        assert config
        if self.peers:
            self.leave(life.Outcome(), goes_on=True)
        if self.peers or not self.inspector:
            self.watch()
        os.set_inheritable(link, False)
        self._world = admission.world
        self.inspect_for(self.join(config, rank, Link(link, blocking=True), table))
        if config.shown_ranks is not None and rank not in config.shown_ranks:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def made_default(self, group: dist.ProcessGroup) -> None:
        # Rank 0 serves its store for as long as it has the group.
        weakref.finalize(group, id, self._found_store).atexit = False
        self._found_store = None
