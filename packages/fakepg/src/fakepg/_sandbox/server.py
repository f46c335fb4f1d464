"""The tracer's process. It serves the job's calls, and the requests of the one that started it.

A request is a pickled name of a method with its arguments, on standard input. The reply is the
result or an `OSError`, on standard output. The first reply comes unasked, after a trial.
"""

import itertools
import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from fakepg._compat import ptrace
from fakepg._nodes import hosts
from fakepg._nodes.local import LocalFolders
from fakepg._sandbox import entrance
from fakepg._sandbox.changes import Change, Comparison
from fakepg._sandbox.files import Files
from fakepg._sandbox.layer import Layer, is_within
from fakepg._sandbox.real import RealPlaces
from fakepg._sandbox.syscalls import AT_FDCWD
from fakepg._sandbox.tracer import Tracer

_REQUESTS = (entrance.ASKS_TO_ENTER, entrance.HAS_A_REQUEST)
_TURNS_BETWEEN_REQUESTS = 64


class Setup(NamedTuple):
    owner: int
    """The process that has started the tracer."""
    scratch: str
    shared_memory: str
    directory: str
    variables: Mapping[str, str]
    libraries: Sequence[str]
    flag: str
    """A file of one byte, to set once the job has changed one of the libraries."""
    caches: Sequence[str]
    """Beside those of downloads."""
    added: Mapping[str, str]
    """The text of files that the job is to find, by path."""


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *_REQUESTS])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An ignored one is not even sent.
    setup: Setup = pickle.load(sys.stdin.buffer)
    ptrace.end_with(setup.owner)
    try:
        server = _Server(setup)
        server.try_out()
    except OSError as error:
        _reply(error)
        os._exit(1)
    _reply(None)
    server.run()


def _reply(value: object) -> None:
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.flush()


def _resolved(path: str) -> bytes:
    return os.path.realpath(os.fsencode(path))


class _Server:
    def __init__(self, setup: Setup) -> None:
        self._owner, self._directory = setup.owner, _resolved(setup.directory)
        scratch, machine = _resolved(setup.scratch), entrance.machine()
        self._layer = Layer(*(folders := (scratch, _resolved(setup.shared_memory))))
        guarded = (self._directory, _resolved(os.path.expanduser("~")))
        self._libraries = [*map(_resolved, setup.libraries)]
        self._real = RealPlaces(self._layer, self._libraries, guarded)
        self._files = Files(self._layer, self._real, folders, machine)
        self._tracer = Tracer(self._files, machine)
        self._real.add_caches(setup.variables, self._directory)
        for cache in setup.caches:
            self._real.add_cache(_resolved(cache))
        self.share(setup.scratch)
        self.share(setup.shared_memory)
        self._added = {_resolved(path): text for path, text in setup.added.items()}
        for path, text in self._added.items():
            self._add(path, text)
        self._flag = os.open(setup.flag, os.O_WRONLY)
        self._layer.on_change = self._flag_libraries

    def _flag_libraries(self, path: bytes, is_gone: bool) -> None:
        for each in self._libraries:
            if is_within(path, each) or (is_gone and is_within(each, path)):
                os.pwrite(self._flag, b"\1", 0)

    def _add(self, path: bytes, text: str) -> None:
        place = self._files.paths.find(os.getpid(), AT_FDCWD, path, False, "change").place
        self._layer.add(place, os.fsencode(text))
        self._files.paths.forget()

    def try_out(self) -> None:
        """A child enters, and makes a call that must be redirected."""
        tracer, root = os.getpid(), os.stat("/")
        if (child := os.fork()) == 0:
            try:
                entrance.enter(tracer)
                os._exit(0 if os.path.samestat(os.stat(self._layer.inside(b"")), root) else 1)
            finally:
                os._exit(1)
        while child not in (ended := dict(self._tracer.serve())):
            if signal.sigwaitinfo([signal.SIGCHLD, entrance.ASKS_TO_ENTER]).si_signo in _REQUESTS:
                try:
                    self._tracer.seize(child)
                except OSError as error:
                    raise OSError(f"the system refuses ptrace ({error.strerror})") from None
        if ended[child]:
            raise OSError("the system refuses seccomp filters, or access to a traced process")

    def run(self) -> NoReturn:
        for turn in itertools.count():
            # A busy job would otherwise never leave a gap, since SIGCHLD comes first.
            received = None if turn % _TURNS_BETWEEN_REQUESTS else signal.sigtimedwait(_REQUESTS, 0)
            received = received or signal.sigwaitinfo((signal.SIGCHLD, *_REQUESTS))
            if received.si_signo == signal.SIGCHLD:
                self._tracer.serve()
            elif received.si_signo == entrance.ASKS_TO_ENTER:
                self._admit(received.si_pid)
            elif received.si_pid == self._owner:
                name, *arguments = pickle.load(sys.stdin.buffer)
                try:
                    _reply(getattr(self, name)(*arguments))
                except OSError as error:
                    _reply(error)
                self._files.forget_paths()
        raise AssertionError

    def _admit(self, process: int) -> None:
        try:
            self._tracer.seize(process)
        except ProcessLookupError:
            pass
        except OSError as error:
            if os.path.exists(f"/proc/{process}/exe"):  # Or else it has just been killed.
                self._files.trouble = f"a process of the job cannot be traced ({error.strerror})"
                os.kill(process, signal.SIGKILL)

    def share(self, folder: str) -> None:
        self._real.add_ours(path := _resolved(folder))
        self._layer.unlisted.add(path)

    def separate_nodes(self, table: Mapping[str, bool]) -> None:
        self._files.separate_nodes(LocalFolders(table))

    def add_folder(self, folder: str) -> None:
        self._layer.add_folder(_resolved(folder))

    def watch(self, file: str) -> None:
        self._files.reads.watched[_resolved(file)] = False

    def has_seen(self, file: str) -> bool:
        is_read = self._files.reads.watched.get(path := _resolved(file))
        return is_read is not None and (is_read or self._layer.has_copied(path))

    def trouble(self) -> str | None:
        self._files.check_room()
        return self._files.trouble

    def save(self) -> int:
        self._tracer.kill()
        return self._layer.save()

    def snapshot(self) -> int:
        """Every call that names a file waits meanwhile."""
        return self._layer.save()

    def restore(self, number: int) -> None:
        self._tracer.kill()
        for path in self._files.reads.watched:
            self._files.reads.watched[path] |= self._layer.has_copied(path)
        self._layer.restore(number)
        self._files.empty_nodes()

    def spare(self, process: int) -> None:
        self._tracer.spared = process

    def refused(self) -> list[str]:
        return [*self._files.writes.refused]

    def compare(self) -> list[Change]:
        if self._owner not in self._tracer.threads:  # A job in the owner's process ends with it.
            self._tracer.kill()
        self._comparison = Comparison(
            self._layer, self._directory, {*self._added, *self._layer.unlisted}
        )
        self._of_nodes = {
            hosts.name_of(number): Comparison(layer, self._directory, self._layer.unlisted)
            for number, layer in sorted(self._files.local_layers.items())
        }
        return self._comparison.changes + [
            change._replace(path=f"{name}:{change.path}")
            for name, comparison in self._of_nodes.items()
            for change in comparison.changes
        ]

    def keep(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._comparison.keep(_resolved(folder))
        for name, comparison in self._of_nodes.items():
            comparison.keep(os.path.join(_resolved(folder), b"_" + name.encode()))

    def deliver(self, file: str, target: str) -> None:
        import shutil  # These are slow to import.
        from pathlib import Path

        from fakepg._model.file import replacing

        with open(file, "rb") as old, replacing(Path(target)) as new:
            shutil.copyfileobj(old, new)
