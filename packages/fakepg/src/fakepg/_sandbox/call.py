"""A system call of the job, stopped before it runs, and what may happen in its place."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fakepg._compat.ptrace import Tracing
from fakepg._sandbox.syscalls import AT_FDCWD, SYSCALLS, Name

Argument = int | bytes | Sequence[int | bytes]
"""Bytes travel as their address, and a sequence as that of an array that ends with a zero."""


class Redirect(NamedTuple):
    """The thread makes this call in place of its own."""

    name: str
    arguments: Sequence[Argument]
    may_block: bool = False
    """Whether it can wait for another process, as opening a pipe does."""
    after: Callable[[int], int] | None = None
    """Takes its result if it succeeds, and gives the one that the thread is to see."""


Answer = Redirect | int | None
"""A number is the result of a call that is not made. None lets the call run as it is."""


class Call:
    def __init__(self, tracing: Tracing, thread: int, name: str, arguments: list[int]) -> None:
        self._tracing, self.thread, self.name, self.arguments = tracing, thread, name, arguments
        self.syscall = SYSCALLS[name]

    def integer(self, index: int) -> int:
        """An `int` fills only half of its register."""
        return ctypes.c_int(self.arguments[index]).value

    def flags(self) -> int:
        return 0 if self.syscall.flags is None else self.integer(self.syscall.flags)

    def folder(self, name: Name) -> int:
        return AT_FDCWD if name.folder is None else self.integer(name.folder)

    def path(self, name: Name) -> bytes | None:
        if name.path is None or not self.arguments[name.path]:
            return None
        return self._tracing.read_text(self.thread, self.arguments[name.path])

    def read(self, address: int, size: int) -> bytes:
        return self._tracing.read(self.thread, address, size)

    def write(self, address: int, data: bytes) -> None:
        if data:
            self._tracing.write(self.thread, address, data)

    def instead(self, changes: dict[int | None, Argument], may_block: bool = False) -> Redirect:
        """The same call, with other arguments at these indexes."""
        arguments = [changes.get(index, each) for index, each in enumerate(self.arguments)]
        return Redirect(self.name, arguments, may_block)


def laid_out(arguments: Sequence[Argument], address: int) -> tuple[list[int], bytes]:
    """The values for registers, and the memory at `address` that they point into."""
    memory = bytearray()

    def placed(argument: Argument) -> int:
        if isinstance(argument, int):
            return argument
        if not isinstance(argument, bytes):
            pointers = [*map(placed, argument), 0]
            argument = b"".join(each.to_bytes(8, "little") for each in pointers)
        start = len(memory)
        memory.extend(argument + bytes(8 - len(argument) % 8))
        return address + start

    return [*map(placed, arguments)], bytes(memory)
