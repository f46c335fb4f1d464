"""What Python code needs of Linux. csrc/world/system.h has the same for the core."""

import contextlib
import ctypes
import mmap
import os
import re
import socket
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

IS_LINUX = sys.platform == "linux"
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
_PR_SET_PDEATHSIG = 1
_MADV_COLLAPSE = 25
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def signal_at_our_death(number: int) -> Callable[[], None]:
    """A child that calls the result gets that signal when the thread that made it ends."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
        if os.getppid() != parent:  # It has died already.
            os.kill(os.getpid(), number)

    return arrange


def message_sockets() -> tuple[socket.socket, socket.socket]:
    """A connected pair that keeps the bounds of messages."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def wakeup_pipe() -> tuple[int, int]:
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


def ended_child() -> int | None:
    """It is not reaped, so its number still names only its own process group."""
    ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return ended.si_pid if ended else None


def address_space(size: int) -> mmap.mmap:
    """Zeros that take no memory until they are written."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def path_of(descriptor: int) -> str:
    """Of an open file or folder, with no link in it."""
    return os.readlink(f"/proc/self/fd/{descriptor}")


def use_huge_pages() -> None:
    """Move this process's heaps to huge pages, which a fork and its exit handle far more quickly.

    A fork still copies only the small pages that it writes to. Kernels before 6.1 refuse this.
    """
    madvise, areas = ctypes.CDLL(None).madvise, Path("/proc/self/smaps").read_text(errors="replace")
    heap = r"^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\])?\n(?:.*\n)+?Rss: +(\d+)"
    for first, last, resident in re.findall(heap, areas, re.MULTILINE):
        start, size = int(first, 16), int(last, 16) - int(first, 16)
        if int(resident) << 10 > size * 0.8:  # Holes would be filled.
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)


def thread_name(thread: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/self/task/{thread}/comm").read_text(errors="replace").strip()
    return ""


class ProcessEntry(NamedTuple):
    parent: int
    seconds: float
    """Of processor time, with that of the children that it has waited for."""


def processes() -> dict[int, ProcessEntry]:
    """Those that have not ended."""
    found, tick = {}, os.sysconf("SC_CLK_TCK")
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] != b"Z":
                found[int(name)] = ProcessEntry(int(fields[1]), sum(map(int, fields[11:15])) / tick)
    return found


def ancestors() -> tuple[int, ...]:
    """This process's parent, that one's parent, and so on."""
    found = [os.getppid()]
    with contextlib.suppress(OSError, IndexError):
        while found[-1] > 1:
            status = Path(f"/proc/{found[-1]}/stat").read_bytes()
            found.append(int(status.rpartition(b")")[2].split()[1]))
    return (*found,)


def family(process: int, among: Mapping[int, ProcessEntry]) -> list[int]:
    """The process, if it is among these, and its descendants."""
    found = [process] * (process in among)
    for member in found:
        found += [number for number, each in among.items() if each.parent == member]
    return found


def exit_status_of(process: int) -> int | None:
    """Of a process that is ending, until its parent waits for it. A negative one is a signal."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[49]))
    return None


def command_of(process: int) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/cmdline").read_bytes()
    return b""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if IS_LINUX else os.cpu_count() or 1


def resident_memory() -> int:
    return (_number("/proc/self/status", "VmRSS:") or 0) << 10


def available_memory() -> int:
    """What can be allocated without swapping, within this container's limit."""
    free = _number("/proc/meminfo", "MemAvailable:")
    bounds = [free << 10 if free else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    # The second and then the first version of cgroups. Cached files are left out: they can go.
    for folder, file, label in (("", "max", "anon"), ("memory", "limit_in_bytes", "rss")):
        if limit := _number(f"/sys/fs/cgroup/{folder}/memory.{file}", ""):
            bounds.append(limit - (_number(f"/sys/fs/cgroup/{folder}/memory.stat", label) or 0))
    return max(min(bounds), 0)


def _number(file: str, label: str) -> int | None:
    try:
        found = re.search(rf"^{label}\s*(\d+)", Path(file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None
