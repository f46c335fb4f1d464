"""Starts the processes of a job's ranks, hears from them, and ends them.

None outlives the launcher's process. The template kills them when that dies, however it does, and
the kernel kills them when the template dies.
"""

import abc
import contextlib
import functools
import os
import pickle
import selectors
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fakepg._backend import groups
from fakepg._launch import forkserver
from fakepg._launch.link import Link
from fakepg._launch.output import Pipe, Screen
from fakepg._launch.process import Surroundings
from fakepg._launch.template import Template


@dataclass(eq=False)
class Process:
    number: int
    """Its rank."""
    pid: int
    link: Link
    pipes: list[Pipe]
    alive: bool = True


P = TypeVar("P", bound=Process)


class Launcher(abc.ABC, Generic[P]):
    """A subclass gives the messages of its ranks their meaning."""

    process: type[P]
    error: type[Exception]
    """For a failure of the launch itself."""

    def __init__(self, template: Template, size: int, shown: Collection[int] | None) -> None:
        self.ranks: dict[int, P] = {}
        self.screen = Screen(size, shown)
        self._template = template
        self._selector = selectors.DefaultSelector()
        self._selector.register(template.socket, selectors.EVENT_READ, self._hear_template)
        self._backlog: set[P] = set()  # With messages that did not fit their socket.
        self._holding: set[Pipe] = set()
        self._stopped = False

    @abc.abstractmethod
    def heard(self, rank: P, kind: str, *details: Any) -> None: ...

    @abc.abstractmethod
    def exited(self, rank: P, status: int) -> None:
        """Comes after its last message. A negative status is a signal."""

    def begin(self, entry: str, spec: object, environment: Mapping[str, str], *files: int) -> None:
        """Each rank is to call `main(spec, rank, link, *files)` of the module `entry`."""
        with contextlib.ExitStack() as stack:
            try:
                stdin = os.dup(0)
            except OSError:
                stdin = os.open(os.devnull, os.O_RDONLY)
            stack.callback(os.close, stdin)
            order = stack.enter_context(open(groups.native_core().make_memory_file(0), "wb"))
            pickle.dump((entry, spec, Surroundings(environment)), order)
            order.seek(0)
            self._template.send("begin", files=[order.fileno(), stdin, *files])

    def start(self, numbers: range, output: int | None = None) -> None:
        """What these ranks print goes to the screen, or else straight to the file `output`."""
        self._template.send("start", numbers, files=[] if output is None else [output])

    def listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(min(seconds, 0.001) if self._backlog else seconds):
            if key.fd in self._selector.get_map():
                key.data()
        for rank in self._backlog:
            rank.link.flush()
        self._backlog = {rank for rank in self._backlog if rank.link.unsent and rank.alive}
        for pipe in self._holding:
            pipe.release(now=False)
        self._holding = {pipe for pipe in self._holding if pipe.held}

    def is_silent(self) -> bool:
        """Whether no message is on its way, in either direction."""
        return not self._backlog and not self._selector.select(0)

    def living(self) -> list[P]:
        return [rank for rank in self.ranks.values() if rank.alive]

    def send(self, rank: P, *message: Any) -> None:
        if rank.alive:
            rank.link.send(*message)
            if rank.link.unsent:
                self._backlog.add(rank)

    def read_output(self, rank: P) -> None:
        for pipe in rank.pipes:
            for _ in range(64):  # More than a pipe holds. A stray child could write for ever.
                if not self._read(pipe):
                    break
            pipe.release(now=True)

    def stop(self) -> None:
        """Kill every rank, and pass on the last of their output. The template can serve again."""
        self._template.send("kill")
        while not self._stopped:
            self._hear_template()
        for rank in self.living():
            self.read_output(rank)
        self.screen.finish_lines()

    def close(self) -> None:
        """Let go of everything, at once and in any state."""
        if not self._stopped:
            self._template.close()
        for rank in self.living():
            if not self._stopped:  # The template may have died before it could do this.
                forkserver.kill_group(rank.pid)
            self._forget(rank)
        self._selector.close()

    def _hear_template(self) -> None:
        try:
            (kind, *details), files = forkserver.receive(self._template.socket)
        except ConnectionError:
            raise self.error(
                "the process that forks the ranks has ended. If it printed no reason, it may have "
                "been killed for lack of memory"
            ) from None
        if kind == "started":
            self._add(*details, *files)
        elif kind == "exited":
            rank = self.ranks[details[0]]
            while self._hear(rank):
                pass
            self.read_output(rank)
            self._forget(rank)
            self.exited(rank, details[1])
        elif kind == "unforked":
            raise self.error(f"cannot fork rank {details[0]}: {details[1]}. Use fewer ranks")
        else:
            self._stopped = True

    def _add(self, number: int, pid: int, link: int, *streams: int) -> None:
        named = zip(streams, ("stdout", "stderr"), strict=False)
        pipes = [Pipe(stream, self.screen, name, number) for stream, name in named]
        rank = self.ranks[number] = self.process(number, pid, Link(link, blocking=False), pipes)
        self._selector.register(link, selectors.EVENT_READ, functools.partial(self._hear, rank))
        for pipe in pipes:
            read = functools.partial(self._read, pipe)
            self._selector.register(pipe.descriptor, selectors.EVENT_READ, read)

    def _read(self, pipe: Pipe) -> bool:
        more = pipe.open and pipe.read()
        if pipe.held:
            self._holding.add(pipe)
        if not pipe.open:
            self._unregister(pipe.descriptor)
        return more

    def _hear(self, rank: P) -> bool:
        messages = rank.link.receive()
        if not rank.link.open:
            self._unregister(rank.link.socket.fileno())
        for message in messages or ():
            self.heard(rank, *message)
        return messages is not None

    def _unregister(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)

    def _forget(self, rank: P) -> None:
        rank.alive = False
        self._unregister(rank.link.socket.fileno())
        rank.link.socket.close()
        for pipe in rank.pipes:
            pipe.open = False
            self._unregister(pipe.descriptor)
            os.close(pipe.descriptor)
