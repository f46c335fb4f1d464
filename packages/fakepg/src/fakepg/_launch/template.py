"""The launcher's handle on a template: the process that forks ranks."""

import atexit
import contextlib
import json
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from fakepg._compat import linux
from fakepg._launch import forkserver

if TYPE_CHECKING:
    from fakepg._launch.warming import Imported, Libraries


class Template:
    """It serves one job at a time. It kills its ranks and ends when this handle's socket closes."""

    def __init__(self, connection: socket.socket, process: int, folder: str) -> None:
        self.socket = connection
        self.folder = folder
        """For the ranks' temporary files. Each side removes it, in case the other is killed."""
        self.process = process
        _open.add(self)

    @classmethod
    def forked(cls, preload: Sequence[str]) -> "Template":
        """A fork of this process, which must itself have run nothing."""
        (ours, theirs), folder = linux.message_sockets(), tempfile.mkdtemp(prefix="fakepg-")
        end_with_us = linux.signal_at_our_death(signal.SIGTERM)  # Also while it is importing.
        sys.stdout.flush()
        if (process := forkserver.fork()) == 0:
            end_with_us()
            ours.close()
            os.setsid()
            forkserver.serve(theirs.detach(), preload, folder)
        theirs.close()
        return cls(ours, process, folder)

    @classmethod
    def started(cls, preload: Sequence[str]) -> "Template":
        """A new interpreter."""
        (ours, theirs), folder = linux.message_sockets(), tempfile.mkdtemp(prefix="fakepg-")
        code = (
            "import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]);"
            f"from {forkserver.__name__} import serve; serve(*arguments)"
        )
        arguments = json.dumps([list(map(str, sys.path)), theirs.fileno(), preload, folder, True])
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-c", code, arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Under `fakepg exec`, its ranks would be patched twice.
                env={"OMP_NUM_THREADS": "1", **os.environ, "FAKEPG_COMMAND": ""},
                start_new_session=True,
            )
        child.returncode = 0  # `close` waits for it, as it does for a fork.
        return cls(ours, child.pid, folder)

    def send(self, *request: Any, files: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # It has ended, and `receive` says so.
            forkserver.send(self.socket, *request, files=files)

    def import_all(self, libraries: "Libraries", seconds: float | None) -> "Imported | None":
        """None if it has died of that, or has taken too long."""
        with tempfile.TemporaryFile() as order, tempfile.TemporaryFile() as reply:
            pickle.dump(libraries, order)
            order.seek(0)
            self.send("import", files=[order.fileno(), reply.fileno()])
            with contextlib.suppress(ConnectionError):
                if select.select([self.socket], [], [], seconds)[0]:
                    forkserver.receive(self.socket)
                    reply.seek(0)
                    return cast("Imported", pickle.load(reply))
        os.kill(self.process, signal.SIGKILL)
        return None

    def is_idle(self) -> bool:
        if self not in _open:
            return False
        poll = select.poll()
        poll.register(self.socket)
        return poll.poll(0) == [(self.socket.fileno(), select.POLLOUT)]

    def close(self) -> None:
        """End the template and its ranks, and wait for that."""
        if self in _open:
            _open.discard(self)
            self.socket.close()
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(self.process, signal.SIGTERM)  # It may still be importing.
                os.waitpid(self.process, 0)
            shutil.rmtree(self.folder, ignore_errors=True)


_open: set[Template] = set()
_idle: list[Template] = []


@contextlib.contextmanager
def borrowed(preload: Sequence[str]) -> Iterator[Template]:
    """A template that stays warm for the next world. Worlds that run at once get one each."""
    try:
        while not (template := _idle.pop()).is_idle():
            template.close()
    except IndexError:
        template = Template.started(preload)
    try:
        yield template
    finally:
        _idle.append(template)


@atexit.register
def _close_all() -> None:
    for template in list(_open):
        template.close()


def _forget_all() -> None:
    """A fork of the launcher must neither use its templates nor keep them alive."""
    for template in _open:
        template.socket.close()
    _open.clear()
    _idle.clear()


if linux.IS_LINUX:
    os.register_at_fork(after_in_child=_forget_all)
