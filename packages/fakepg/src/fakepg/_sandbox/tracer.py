"""Follows every thread of the job, and carries out the answer to each call that names a file."""

import collections
import contextlib
import errno
import mmap
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fakepg._compat import ptrace
from fakepg._sandbox.call import Answer, Call, Redirect, laid_out
from fakepg._sandbox.files import Files
from fakepg._sandbox.syscalls import SYSCALLS

_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_DUMPING_CORE = {
    *(signal.SIGQUIT, signal.SIGILL, signal.SIGTRAP, signal.SIGABRT, signal.SIGBUS),
    *(signal.SIGFPE, signal.SIGSEGV, signal.SIGXCPU, signal.SIGXFSZ, signal.SIGSYS),
}


class _Stopped(NamedTuple):
    call: Call
    registers: Sequence[int]


class Tracer:
    """A change waits for the redirected calls before it, so each finds the file that was meant."""

    def __init__(self, files: Files, machine: ptrace.Machine) -> None:
        self._files, self._machine, self._tracing = files, machine, ptrace.Tracing(machine)
        self._names = {each.number(machine): name for name, each in SYSCALLS.items()}
        self.threads: set[int] = set()
        self.spared: int | None = None
        self._waiting: collections.deque[_Stopped] = collections.deque()
        self._at_exit: dict[int, Callable[[int], None]] = {}
        self._in_flight: set[int] = set()
        self._memory: dict[int, tuple[int, int]] = {}
        """For each thread, the address and size of the pages in which it is given paths."""

    def seize(self, process: int) -> None:
        self._tracing.seize(process)
        self.threads.add(process)

    def serve(self) -> list[tuple[int, int]]:
        """Deal with every thread that has stopped. Gives those that have ended, with statuses."""
        events, ended = [], []
        with contextlib.suppress(ChildProcessError):
            # All are taken first, since `waitpid` would favour the same few.
            while (event := os.waitpid(-1, os.WNOHANG | ptrace.EVERY_THREAD))[0]:
                events.append(event)
        for thread, status in events:
            if os.WIFSTOPPED(status):
                self.threads.add(thread)
                try:  # noqa: SIM105  This runs for each call, and is quicker than `suppress`.
                    self._stopped(thread, os.WSTOPSIG(status), status >> 16)
                except ProcessLookupError:
                    pass
            else:
                self._forget(thread)
                self.threads.discard(thread)
                ended.append((thread, status))
        while self._waiting and not (
            self._in_flight and self._files.changes(self._waiting[0].call)
        ):
            with contextlib.suppress(ProcessLookupError):
                self._answer(*self._waiting.popleft())
        return ended

    def _stopped(self, thread: int, number: int, event: int) -> None:
        tracing, machine = self._tracing, self._machine
        if event == ptrace.AT_FILTERED_CALL:
            registers = tracing.registers(thread)
            if (name := self._names.get(registers[machine.number] & 0xFFFFFFFF)) is None:
                return self._skip(thread, registers, -errno.ENOSYS)  # The job's own filter.
            call = Call(tracing, thread, name, [registers[each] for each in machine.arguments])
            if self._waiting or self._in_flight:
                return self._waiting.append(_Stopped(call, registers))
            return self._answer(call, registers)
        if number == ptrace.AT_EXIT_OF_CALL:
            self._in_flight.discard(thread)
            self._at_exit.pop(thread)(tracing.registers(thread)[machine.result])
        elif event == ptrace.AT_EXEC:
            if (former := tracing.thread_before_exec(thread)) != thread:
                self._forget(former)
                self.threads.discard(former)
            self._forget(thread)
            self._files.started_program(thread)
        elif event == ptrace.AT_STOP and number in _STOPPING:
            return tracing.leave_stopped(thread)
        elif not event:
            if number in _DUMPING_CORE:  # The kernel would write that file by itself.
                with contextlib.suppress(PermissionError):
                    most = resource.prlimit(thread, resource.RLIMIT_CORE)[1]
                    resource.prlimit(thread, resource.RLIMIT_CORE, (0, most))
            return tracing.resume(thread, number)
        return tracing.resume(thread)

    def _forget(self, thread: int) -> None:
        self._tracing.forget(thread)
        self._at_exit.pop(thread, None)
        self._memory.pop(thread, None)
        self._in_flight.discard(thread)
        self._waiting = collections.deque(s for s in self._waiting if s.call.thread != thread)

    def _answer(self, call: Call, registers: Sequence[int]) -> None:
        answer: Answer
        try:
            answer = self._files.answer(call)
            if isinstance(answer, Redirect):
                return self._redirect(call, registers, answer)
        except ProcessLookupError:
            answer = -errno.ENOENT  # If it is this thread that has gone, the next step raises.
        except OSError as error:
            answer = -(error.errno or errno.EIO)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            self._files.trouble = f"fakepg could not follow a call of {call.name} ({error!r})"
            answer = -errno.EIO
        if answer is None:
            return self._tracing.resume(call.thread)
        return self._skip(call.thread, registers, answer)

    def _skip(self, thread: int, registers: Sequence[int], result: int) -> None:
        self._tracing.skip_call(thread, registers, result)
        self._tracing.resume(thread)

    def _redirect(self, call: Call, registers: Sequence[int], redirect: Redirect) -> None:
        thread = call.thread
        address, size = self._memory.get(thread, (0, 0))
        arguments, memory = laid_out(redirect.arguments, address)
        if len(memory) > size:
            return self._allocate(thread, registers, len(memory))
        call.write(address, memory)

        def finish(result: int) -> None:
            if result >= 0 and redirect.after:
                try:
                    result = redirect.after(result)
                except OSError:
                    result = -errno.EFAULT
            self._files.returned(call, result)
            self._tracing.return_from_call(thread, registers, result)

        self._replace(thread, registers, redirect.name, arguments, finish)
        if not redirect.may_block:
            self._in_flight.add(thread)
        return None

    def _allocate(self, thread: int, registers: Sequence[int], needed: int) -> None:
        """The thread maps pages, and then makes its call again. Its stack may have no room."""
        size = -(-needed // mmap.PAGESIZE) * mmap.PAGESIZE

        def finish(result: int) -> None:
            if result < 0:
                return self._tracing.return_from_call(thread, registers, result)
            self._memory[thread] = (result, size)
            return self._tracing.repeat_call(thread, registers)

        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._replace(thread, registers, "mmap", [0, size, access, kind, -1, 0], finish)

    def _replace(
        self,
        thread: int,
        registers: Sequence[int],
        name: str,
        arguments: Sequence[int],
        finish: Callable[[int], None],
    ) -> None:
        number = SYSCALLS[name].number(self._machine)
        assert number is not None
        self._tracing.replace_call(thread, registers, number, arguments)
        self._at_exit[thread] = finish
        self._tracing.resume_until_exit_of_call(thread)

    def kill(self) -> None:
        """End every process but the spared one, and wait for that."""
        spared = f"/proc/{self.spared}/task/"
        while left := [each for each in self.threads if not os.path.exists(f"{spared}{each}")]:
            for thread in left:
                try:
                    os.kill(thread, signal.SIGKILL)
                except ProcessLookupError:
                    self.threads.discard(thread)
            signal.sigtimedwait([signal.SIGCHLD], 0.01)
            self.serve()
