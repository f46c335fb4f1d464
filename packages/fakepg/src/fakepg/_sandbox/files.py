"""The job's files in one dry run: which part answers each call, and whether the disk has room."""

import contextlib
import errno
import os
from collections.abc import Callable

from fakepg._compat.ptrace import Machine
from fakepg._sandbox.call import Answer, Call
from fakepg._sandbox.layer import Layer, no_room
from fakepg._sandbox.paths import Paths
from fakepg._sandbox.reads import Reads
from fakepg._sandbox.real import RealPlaces
from fakepg._sandbox.sockets import Addresses
from fakepg._sandbox.syscalls import AT_FDCWD
from fakepg._sandbox.writes import Writes, opens_to_read

_LEAST_FREE_BYTES = 2**18
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Files:
    def __init__(self, layer: Layer, real: RealPlaces, scratch: bytes, machine: Machine) -> None:
        self._real, self._scratch = real, scratch
        self.paths, addresses = Paths(layer), Addresses()
        self.reads = reads = Reads(layer, self.paths, addresses, machine)
        self.writes = writes = Writes(layer, self.paths, addresses, real)
        self._reading: dict[str | None, Callable[[Call], Answer]] = {
            "look": reads.look,
            "stat": reads.stat,
            "access": reads.access,
            "read link": reads.read_link,
            "list": reads.list,
            "getcwd": reads.getcwd,
            "execute": reads.execute,
            "connect": reads.connect,
            "open": reads.open,
        }
        self._changing: dict[str | None, Callable[[Call], Answer]] = {
            "open": writes.open,
            "truncate": writes.truncate,
            "make": writes.make,
            "bind": writes.bind,
            "modify": writes.modify,
            "remove": writes.remove,
            "rename": writes.rename,
            "link": writes.link,
            "refuse": writes.refuse,
        }
        self.trouble: str | None = None
        """Why the job may not have seen what a real run would."""

    def changes(self, call: Call) -> bool:
        action = call.syscall.action
        return not opens_to_read(call) if action == "open" else action in self._changing

    def answer(self, call: Call) -> Answer:
        if not self.changes(call):
            return self._reading[call.syscall.action](call)
        self.check_room()  # A job that has filled the disk may be about to clean up.
        try:
            return self._changing[call.syscall.action](call)
        except OSError as error:
            self.returned(call, -(error.errno or 0))
            raise
        finally:
            self.paths.forget()

    def returned(self, call: Call, result: int) -> None:
        if -result in _NO_ROOM and self.changes(call):
            self.trouble = no_room(os.fsdecode(self._scratch))

    def check_room(self) -> None:
        """The tracer does not see the writes themselves."""
        disk = os.statvfs(self._scratch)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES:
            self.trouble = no_room(os.fsdecode(self._scratch))

    def started_program(self, process: int) -> None:
        """A launcher's script may have chosen other caches."""
        with contextlib.suppress(OSError), open(f"/proc/{process}/environ", "rb") as file:
            pairs = (each.partition("=")[::2] for each in os.fsdecode(file.read()).split("\0"))
            self._real.add_caches(dict(pairs), self.paths.folder_of(process, AT_FDCWD)[0] or b"/")
            self.paths.forget()
