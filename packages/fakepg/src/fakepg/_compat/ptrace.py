"""Stops another process at chosen system calls, and changes them. See ptrace(2) and seccomp(2)."""

import ctypes
import errno
import os
import signal
import struct
from collections.abc import Sequence
from typing import NamedTuple


class Machine(NamedTuple):
    """A kind of processor. The numbers are indexes into its `user_regs_struct`."""

    audit_name: int
    size: int
    number: int
    arguments: tuple[int, ...]
    result: int
    counter: int
    instruction_bytes: int


X86 = Machine(0xC000003E, 27, 15, (14, 13, 12, 7, 9, 8), 10, 16, 2)
ARM = Machine(0xC00000B7, 34, 8, (0, 1, 2, 3, 4, 5), 0, 32, 4)
MACHINES = {"x86_64": X86, "aarch64": ARM}

EVERY_THREAD = 0x40000000
"""An option of `waitpid`."""
AT_EXIT_OF_CALL = 0x85
"""In place of a signal's number."""
AT_EXEC, AT_FILTERED_CALL, AT_STOP = 4, 7, 128

_CONTINUE, _TO_EXIT_OF_CALL, _GET_MESSAGE, _GET, _SET = 7, 24, 0x4201, 0x4204, 0x4205
_SEIZE, _LISTEN = 0x4206, 0x4208
# Mark the exits of calls; follow fork, vfork, clone, exec and seccomp; kill all if the tracer dies.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_GENERAL_REGISTERS, _ARM_CALL_NUMBER = 1, 0x404
_SET_DUMPABLE, _SET_SECCOMP, _NO_NEW_PRIVILEGES, _SET_PTRACER = 4, 22, 38, 0x59616D61
_SET_DEATH_SIGNAL, _FILTER_MODE = 1, 2
_PAGE, _MOST_PATH_BYTES, _MOST_OPEN = 4096, 4096, 64
_LONG = ctypes.c_long

_libc = ctypes.CDLL(None, use_errno=True)
_Span = ctypes.c_uint64 * 2


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def _prctl(*arguments: int) -> int:
    return int(_libc.prctl(*map(_LONG, (*arguments, 0, 0, 0)[:5])))


def end_with(parent: int) -> None:
    """The tracer is killed when its parent ends, and all that it traces with it."""
    _prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def allow(tracer: int) -> None:
    """Let that process trace this one, though it is no ancestor."""
    _prctl(_SET_DUMPABLE, 1)
    _prctl(_SET_PTRACER, tracer)  # It fails on a kernel without Yama, which needs no such leave.


def filter_calls(program: bytes) -> None:
    """From now on, in this thread and all that it starts, this BPF program judges each call."""
    code = ctypes.create_string_buffer(program)
    header = _Span(len(program) // 8, ctypes.addressof(code))
    _checked(_prctl(_NO_NEW_PRIVILEGES, 1))
    _checked(_prctl(_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(header)))


def folder_records(number: int, descriptor: int, size: int) -> bytes:
    """What getdents64, which has this number, gives next."""
    buffer = ctypes.create_string_buffer(size)
    return ctypes.string_at(buffer, _checked(_libc.syscall(number, descriptor, buffer, size)))


class Tracing:
    """Acts on stopped threads. A thread that has been killed gives `ProcessLookupError`."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._layout = machine, struct.Struct(f"{machine.size}q")
        self._registers = ctypes.create_string_buffer(self._layout.size)
        self._span = _Span(ctypes.addressof(self._registers), self._layout.size)
        self._general = _LONG(_GENERAL_REGISTERS)
        self._memories: dict[int, int] = {}

    def seize(self, thread: int) -> None:
        _checked(_libc.ptrace(_SEIZE, thread, None, _LONG(_OPTIONS)))

    def resume(self, thread: int, delivered: int = 0) -> None:
        _checked(_libc.ptrace(_CONTINUE, thread, None, _LONG(delivered)))

    def resume_until_exit_of_call(self, thread: int) -> None:
        _checked(_libc.ptrace(_TO_EXIT_OF_CALL, thread, None, None))

    def leave_stopped(self, thread: int) -> None:
        """Until SIGCONT, as without a tracer."""
        _checked(_libc.ptrace(_LISTEN, thread, None, None))

    def thread_before_exec(self, thread: int) -> int:
        _checked(_libc.ptrace(_GET_MESSAGE, thread, None, ctypes.byref(former := _LONG())))
        return former.value

    def registers(self, thread: int) -> tuple[int, ...]:
        _checked(_libc.ptrace(_GET, thread, self._general, self._span))
        return self._layout.unpack(self._registers)

    def replace_call(
        self, thread: int, registers: Sequence[int], number: int, arguments: Sequence[int]
    ) -> None:
        changed = [*registers]
        for index, value in zip(self._machine.arguments, arguments, strict=False):
            changed[index] = value
        self._set(thread, changed, number)

    def skip_call(self, thread: int, registers: Sequence[int], result: int) -> None:
        changed = [*registers]
        changed[self._machine.result] = result
        self._set(thread, changed, -1)

    def return_from_call(self, thread: int, registers: Sequence[int], result: int) -> None:
        """At the exit of a replaced call. Its caller relies on the registers that it had."""
        changed = [*registers]
        changed[self._machine.result] = result
        self._set(thread, changed, registers[self._machine.number])

    def repeat_call(self, thread: int, registers: Sequence[int]) -> None:
        """At the exit of a replaced call, go back to the instruction that made the original."""
        machine, changed = self._machine, [*registers]
        changed[machine.counter] -= machine.instruction_bytes
        if machine is X86:
            changed[machine.result] = registers[machine.number]
        self._set(thread, changed, -1)

    def _set(self, thread: int, registers: list[int], number: int) -> None:
        if self._machine is X86:
            registers[X86.number] = number
        else:
            span = _Span(ctypes.addressof(value := ctypes.c_int(number)), ctypes.sizeof(value))
            _checked(_libc.ptrace(_SET, thread, _LONG(_ARM_CALL_NUMBER), span))
        self._layout.pack_into(self._registers, 0, *registers)
        _checked(_libc.ptrace(_SET, thread, self._general, self._span))

    def read(self, thread: int, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._memory_of(thread), size, address)
        except OSError:
            data = b""
        if len(data) < size:
            raise _bad_address()
        return data

    def read_text(self, thread: int, address: int) -> bytes:
        """Up to its zero byte. It is cut short once it is too long to be a path."""
        text, end = b"", b""
        while not end and len(text) < _MOST_PATH_BYTES:
            size = _PAGE - (address + len(text)) % _PAGE  # The next page may not be mapped.
            piece, end, _ = self.read(thread, address + len(text), size).partition(b"\0")
            text += piece
        return text

    def write(self, thread: int, address: int, data: bytes) -> None:
        try:
            written = os.pwrite(self._memory_of(thread), data, address)
        except OSError:
            written = 0
        if written < len(data):
            raise _bad_address()

    def _memory_of(self, thread: int) -> int:
        """Through /proc, since Docker 20.10 allows ptrace and refuses `process_vm_readv`."""
        if thread not in self._memories:
            if len(self._memories) >= _MOST_OPEN:
                self.forget(next(iter(self._memories)))
            self._memories[thread] = os.open(f"/proc/{thread}/mem", os.O_RDWR)
        return self._memories[thread]

    def forget(self, thread: int) -> None:
        """Call this when a thread has ended, or has started another program."""
        if thread in self._memories:
            os.close(self._memories.pop(thread))


def _bad_address() -> OSError:
    return OSError(errno.EFAULT, os.strerror(errno.EFAULT))
