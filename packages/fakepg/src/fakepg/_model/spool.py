"""Holds the body of a recording in bounded memory, however many calls it has."""

import gzip
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from fakepg._model import file
from fakepg._model.op import Frame, Group, Op

BLOCK_BYTES = 2**17

Key = TypeVar("Key")
Packed = tuple[list[bytes], int]
"""A spool as it travels between processes: its compressed blocks, and its number of calls."""


class Described(Protocol):
    def op(self) -> Op: ...


class Spool:
    """Lines gather in memory, and go in compressed blocks to a temporary file that has no name.

    A call that repeats is defined once, and after that its line is only the number of its slot.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._lock = threading.RLock()
        self._pending = bytearray()
        self._blocks: list[int] = []  # Their sizes.
        self._file = tempfile.SpooledTemporaryFile(max_size=2**18)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False  # Exit handlers may save it.
        self._call_lines: dict[Described, bytes] = {}
        self._defined_bytes = 0
        self._groups: dict[Group, int] = {}
        self._stacks: dict[tuple[Frame, ...], int] = {}

    def add(self, call: Described) -> None:
        """This runs on every recorded call."""
        with self._lock:
            self._pending += self._call_lines.get(call) or self._define(call)
            self.calls += 1
            if len(self._pending) >= BLOCK_BYTES:
                self._flush()

    def add_line(self, line: bytes) -> bytes:
        """Add a line of a file, and pass it on."""
        self._pending += line
        self.calls += not line.startswith(b"{")
        if len(self._pending) >= BLOCK_BYTES:
            self._flush()
        return line

    def packed(self) -> Packed:
        blocks, calls = self.blocks()
        return list(blocks), calls

    def extend(self, other: Packed) -> None:
        blocks, calls = other
        with self._lock:
            self._flush()
            for block in blocks:
                self._store(block)
            self.calls += calls

    def blocks(self) -> tuple[Iterator[bytes], int]:
        """The compressed blocks so far, and how many calls they hold."""
        with self._lock:
            self._flush()
            return self._read(tuple(self._blocks)), self.calls

    def lines(self) -> Iterator[bytes]:
        for block in self.blocks()[0]:
            yield from gzip.decompress(block).split(b"\n")[:-1]

    def _read(self, sizes: tuple[int, ...]) -> Iterator[bytes]:
        offset = 0
        for size in sizes:
            with self._lock:
                self._file.seek(offset)
                block = self._file.read(size)
            offset += size
            yield block

    def _define(self, call: Described) -> bytes:
        # Forget by size as well as by number: one call on lists can hold thousands of shapes.
        if len(self._call_lines) == file.SLOTS or self._defined_bytes > 2**22:
            self._call_lines.clear()
            self._defined_bytes = 0
        op = call.op()
        group = self._slot(self._groups, op.group, file.define_group)
        stack = self._slot(self._stacks, op.stack, file.define_stack)
        slot = len(self._call_lines)
        definition = file.define_call(slot, op, group, stack)
        self._defined_bytes += len(definition)
        self._pending += definition
        self._call_lines[call] = line = b"%d\n" % slot
        return line

    def _slot(self, slots: dict[Key, int], key: Key, define: Callable[[int, Key], bytes]) -> int:
        if (slot := slots.get(key)) is None:
            if len(slots) == file.SLOTS:
                slots.clear()
            slots[key] = slot = len(slots)
            self._pending += define(slot, key)
        return slot

    def _flush(self) -> None:
        if self._pending:
            self._store(file.compress([bytes(self._pending)]))
            self._pending.clear()

    def _store(self, block: bytes) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(block)
        self._file.flush()  # A forked DataLoader worker must inherit nothing to write.
        self._blocks.append(len(block))
