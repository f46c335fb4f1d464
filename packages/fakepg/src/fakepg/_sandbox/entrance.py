"""How a process puts itself, and all that it starts, under a dry run's tracer."""

import os
import signal
import time

from fakepg._compat import ptrace
from fakepg._sandbox import syscalls

ASKS_TO_ENTER = signal.SIGRTMIN
"""Such signals are queued, and say who sent them."""
HAS_A_REQUEST = signal.SIGRTMIN + 1


def machine() -> ptrace.Machine:
    return ptrace.MACHINES[os.uname().machine]


def enter(tracer: int) -> None:
    """Call this in the main thread. There is no way out. A tracer that cannot follow kills it."""
    ptrace.allow(tracer)
    os.kill(tracer, ASKS_TO_ENTER)
    while tracer_of_this_process() != tracer:
        os.readlink(f"/proc/{tracer}/exe")  # It raises once the tracer has ended.
        time.sleep(0.0005)
    ptrace.filter_calls(syscalls.program(machine()))


def tracer_of_this_process() -> int:
    with open("/proc/self/status", "rb") as file:
        return int(file.read().partition(b"\nTracerPid:")[2].split()[0])
