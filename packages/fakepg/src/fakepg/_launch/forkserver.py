"""The template's own side: it forks ranks on request, and reports their ends.

Threads would share module globals, random state and DTensor's caches, and a fresh process pays for
`import torch`. A fork has neither cost, provided that its parent has never used OpenMP, autograd's
threads or CUDA, whose threads a fork leaves behind.

It takes ("begin",) with a job's files, ("start", ranks) with perhaps a file for their output, and
("kill",), which it answers with ("stopped",). It answers ("import",), which has a file of
libraries and one for the result, with ("imported",). It reports ("started", rank, pid) with the
rank's link and pipes, ("unforked", rank, why) and ("exited", rank, status).
"""

import collections
import contextlib
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn
from unittest import mock

from fakepg._backend import groups, sites
from fakepg._compat import cpython, internals, linux
from fakepg._rank.link import Link


def send(connection: socket.socket, *message: Any, files: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [pickle.dumps(message)], files, linux.NO_SIGPIPE)


def receive(connection: socket.socket) -> tuple[tuple[Any, ...], list[int]]:
    data, files, _, _ = socket.recv_fds(connection, 4096, 3)
    if not data:
        raise ConnectionResetError
    for file in files:
        os.set_inheritable(file, False)
    return pickle.loads(data), files


def fork() -> int:
    with warnings.catch_warnings():
        # Python warns of any other thread. numpy's idle ones are made to survive a fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def raise_file_limit() -> int:
    """A launcher holds three files for each rank. Returns the new limit."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, min(hard, 2**14))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


def serve(descriptor: int, preload: Sequence[str], folder: str, is_kept: bool = False) -> NoReturn:
    """The template's whole life. One that `is_kept` for many jobs first makes forks quicker."""
    server = None
    try:
        # Asking whether there is a GPU would otherwise start CUDA, and no fork could use it.
        with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
            gc.disable()
            for module in preload:
                importlib.import_module(module)
        groups.native_core()
        cpython.keep_sockets_in(folder)
        sites.learn_owners()
        internals.clear_dynamos_caches()
        raise_file_limit()
        cpython.drop_exit_handlers()  # A rank runs only its own. torch's take 100 ms.
        # A collection in a rank would write to, and so copy, every page of these objects.
        gc.freeze()
        gc.enable()
        if is_kept:
            linux.use_huge_pages()
        server = _Server(socket.socket(fileno=descriptor))
        server.run()
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        if server:
            server.kill()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


class _Server:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._ranks: dict[int, int] = {}  # By pid.
        self._unstarted: collections.deque[tuple[int, list[int]]] = collections.deque()
        self._files: list[int] = []  # Every one that this job has sent.
        self._wakeup = linux.wakeup_pipe()
        self._die_with_us = linux.signal_at_our_death(signal.SIGKILL)
        self._terminated = False
        self._around_forks = contextlib.ExitStack()
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))

    def run(self) -> None:
        poll = select.poll()
        for file in (self._socket, self._wakeup[0]):
            poll.register(file, select.POLLIN)
        while not self._terminated:
            ready = dict(poll.poll(0 if self._unstarted else None))
            if self._wakeup[0] in ready:
                os.read(self._wakeup[0], 4096)
                self._report_exits()
            if self._socket.fileno() in ready:
                (request, *details), files = receive(self._socket)
                if request == "begin":
                    self._begin(*files)
                elif request == "import":
                    self._import(*files)
                elif request == "start":
                    self._files += files
                    self._unstarted.extend((number, files) for number in details[0])
                else:
                    self.kill()
                    send(self._socket, "stopped")
            if self._unstarted:
                self._start(*self._unstarted.popleft())

    def _begin(self, order: int, stdin: int, *shared: int) -> None:
        self._around_forks.close()
        self._stdin, self._shared, self._files = stdin, shared, [stdin, *shared]
        with open(order, "rb") as file:
            entry, self._job, self._surroundings = pickle.load(file)
        module = importlib.import_module(entry)
        self._main = module.main
        self._surroundings.inherit()
        self._around_forks.enter_context(module.around_forks(self._job))

    def _import(self, order: int, reply: int) -> None:
        from fakepg._launch import warming

        os.dup2(1, 2)  # Neither a drill nor its imports print anything.
        with open(order, "rb") as given, open(reply, "wb") as answer:
            pickle.dump(warming.import_all(pickle.load(given)), answer)
        send(self._socket, "imported")

    def _start(self, number: int, output: list[int]) -> None:
        pairs = [[end.detach() for end in socket.socketpair()]]
        pairs += [] if output else [[*os.pipe()], [*os.pipe()]]
        near, far = zip(*pairs, strict=True)
        try:
            pid = fork()
        except OSError as error:
            self._unstarted.clear()
            send(self._socket, "unforked", number, error.strerror)
        else:
            if pid == 0:
                self._become_rank(number, near, *far, *output * 2)
            self._ranks[pid] = number
            send(self._socket, "started", number, pid, files=near)
        for file in (*near, *far):
            os.close(file)

    def _become_rank(self, number: int, near: Sequence[int], link: int, *streams: int) -> NoReturn:
        status = 1
        try:
            # A group of its own, so that its DataLoader workers and other children end with it.
            os.setpgid(0, 0)
            self._die_with_us()
            signal.set_wakeup_fd(-1)
            for caught in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(caught, signal.SIG_DFL)
            for standard, file in enumerate((self._stdin, *streams)):
                os.dup2(file, standard)
            ours = {*near, *streams, *self._files, *self._wakeup, self._socket.detach()}
            for file in ours - {*self._shared}:
                os.close(file)
            internals.renew_autograd_engine()
            sites.start_below_here()
            self._surroundings.enter()
            self._main(self._job, number, Link(link, blocking=True), *self._shared)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _report_exits(self) -> None:
        while self._ranks and (pid := linux.ended_child()):
            kill_group(pid)
            _, status = os.waitpid(pid, 0)
            if (number := self._ranks.pop(pid, None)) is not None:
                send(self._socket, "exited", number, os.waitstatus_to_exitcode(status))

    def kill(self) -> None:
        self._unstarted.clear()
        for pid in self._ranks:
            kill_group(pid)
        while self._ranks:
            os.waitpid(self._ranks.popitem()[0], 0)
        while self._files:
            os.close(self._files.pop())


def kill_group(pid: int) -> None:
    for kill in (os.kill, os.killpg):  # It may not have made its group yet.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
