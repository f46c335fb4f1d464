"""Hears from the processes of a job's ranks, whoever has started them."""

import abc
import contextlib
import functools
import os
import selectors
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fakepg._launch.output import Pipe, Screen
from fakepg._rank.link import Link


@dataclass(eq=False)
class Process:
    number: int
    """Its rank."""
    pid: int
    link: Link
    pipes: list[Pipe]
    alive: bool = True


P = TypeVar("P", bound=Process)


class Processes(abc.ABC, Generic[P]):
    """A subclass gives the messages of its ranks their meaning."""

    process: type[P]

    def __init__(self, screen: Screen) -> None:
        self.ranks: dict[int, P] = {}
        self.screen = screen
        self._selector = selectors.DefaultSelector()
        self._backlog: set[P] = set()  # With messages that did not fit their socket.
        self._holding: set[Pipe] = set()

    @abc.abstractmethod
    def heard(self, rank: P, kind: str, *details: Any) -> None: ...

    @abc.abstractmethod
    def exited(self, rank: P, status: int) -> None:
        """Comes after its last message. A negative status is a signal."""

    def hung_up(self, rank: P) -> None:
        """Its link has closed."""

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

    def close(self) -> None:
        """Let go of everything, at once and in any state."""
        for rank in self.living():
            self._forget(rank)
        self._selector.close()

    def admit(self, number: int, pid: int, link: int, *streams: int) -> None:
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
        for message in messages or ():
            self.heard(rank, *message)
        if not rank.link.open:
            self._unregister(rank.link.socket.fileno())
            self.hung_up(rank)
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
