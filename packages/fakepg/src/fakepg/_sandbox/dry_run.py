"""A dry run, as the process that launches the job sees it."""

import contextlib
import errno
import os
import pickle
import platform
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from fakepg._backend.core import cache
from fakepg._compat import cpython, linux, packages
from fakepg._nodes.local import LocalFolders
from fakepg._sandbox import folders, shortcuts, summary, trackers, uploads
from fakepg._sandbox.changes import Change
from fakepg._sandbox.layer import no_room

_SHARED_MEMORY = "/dev/shm"
_PROCESSORS = ("x86_64", "aarch64")
_START = """
import sys
sys.modules["fakepg"] = package = type(sys)("fakepg")
package.__path__ = [sys.argv[1]]
from fakepg._sandbox.server import main
main()
"""


class DryRunError(OSError):
    """A dry run cannot start, or cannot show the job what a real run would."""


@dataclass(frozen=True)
class Entrance:
    """What a process needs to become part of a dry run."""

    tracer: int
    scratch: str

    def before_exec(self) -> None:
        from fakepg._sandbox import entrance

        entrance.enter(self.tracer)

    def enter(self) -> None:
        """For a process that runs the job's Python itself. Call it in the main thread."""
        from fakepg._sandbox import entrance

        os.environ.update(self.variables(os.environ))
        if entrance.tracer_of_this_process() == self.tracer:
            return  # It is a fork of a process that has entered.
        self.before_exec()
        for module, function, arguments in _at_start_of_python(self.scratch):
            getattr(module, function)(*arguments)

    def variables(self, present: Mapping[str, str]) -> dict[str, str]:
        return {uploads.VARIABLE: _notes_in(self.scratch), **trackers.switches(present)}


class Sandbox:
    """Where a job's writes go. This one lets them reach the user's files."""

    entrance: Entrance | None = None

    def share(self, folder: str) -> None:
        """Make a folder of fakepg's own the same for the job as for this process."""

    def separate_nodes(self, local: LocalFolders) -> None:
        """From now on, each node has these folders for itself."""

    def add_folder(self, folder: str) -> None:
        """The job finds this folder, though this machine may lack it."""

    def watch(self, file: Path) -> None:
        """Note from now on whether the job uses this file."""

    def has_seen(self, file: Path) -> bool:
        return False

    def trouble(self) -> str | None:
        """Why the job may not have seen what a real run would, with what to do."""
        return None

    def refusals(self) -> list[str]:
        """The job's calls that failed because they cannot be redirected, with what to do."""
        return []

    def start_again(self) -> None:
        """Call this before each of several runs. Each finds the files that the first one found."""

    def discard(self) -> None:
        """Undo the run since `start_again`. Neither the summary nor the kept files will show it."""

    def snapshot(self) -> int:
        """Remember the files as a kill of the job would leave them now. The job goes on."""
        raise DryRunError("only a dry run can remember its files")

    def go_to(self, snapshot: int) -> None:
        """End the job's processes, and put the files back as they were then."""
        raise DryRunError("only a dry run can put its files back")

    def spare(self, process: int) -> None:
        """That process is fakepg's own, and lives on when the job's are ended."""

    def summary(self) -> list[str]:
        """Of the first run. It ends the job's processes, and keeps the files if that is wanted."""
        return []

    def write(self, file: Path, write: Callable[[Path], None]) -> None:
        """Really write a file, though this process may have entered."""
        write(file)


class DryRun(Sandbox):
    def __init__(self, tracer: subprocess.Popen[bytes], scratch: str, keep: Path | None) -> None:
        self._tracer, self._scratch, self._keep = tracer, Path(scratch), keep
        self._directory, self._lock = os.getcwd(), threading.Lock()
        self._saved: int | None = None
        self._summary: list[str] | None = None
        self._is_reply_due = False
        self.entrance = Entrance(tracer.pid, scratch)

    def _ask(self, *request: object) -> Any:
        from fakepg._sandbox.entrance import HAS_A_REQUEST

        with self._lock:
            if self._is_reply_due:  # Ctrl-C has interrupted the last request.
                _receive(self._tracer)
            _send(self._tracer, request)
            self._tracer.send_signal(HAS_A_REQUEST)
            self._is_reply_due = True
            reply = _receive(self._tracer)
            self._is_reply_due = False
        if isinstance(reply, OSError):
            raise reply
        return reply

    def share(self, folder: str) -> None:
        self._ask("share", folder)

    def separate_nodes(self, local: LocalFolders) -> None:
        self._ask("separate_nodes", local.table)

    def add_folder(self, folder: str) -> None:
        self._ask("add_folder", folder)

    def watch(self, file: Path) -> None:
        self._ask("watch", str(file))

    def has_seen(self, file: Path) -> bool:
        return bool(self._ask("has_seen", str(file)))

    def trouble(self) -> str | None:
        found: str | None = self._ask("trouble")
        return found

    def refusals(self) -> list[str]:
        return summary.refusals(self._ask("refused"))

    def start_again(self) -> None:
        if self._saved is None:
            self._saved = self._ask("save")
        else:
            self.summary()
            self.discard()

    def discard(self) -> None:
        self._ask("restore", self._saved)

    def snapshot(self) -> int:
        return int(self._ask("snapshot"))

    def go_to(self, snapshot: int) -> None:
        self._ask("restore", snapshot)

    def spare(self, process: int) -> None:
        self._ask("spare", process)

    def write(self, file: Path, write: Callable[[Path], None]) -> None:
        from fakepg._sandbox import entrance

        if not entrance.tracer_of_this_process():
            return write(file)
        write(draft := self._scratch / "output")
        self._ask("deliver", str(draft), str(file))
        return None

    def summary(self) -> list[str]:
        if self._summary is None:
            changes: list[Change] = self._ask("compare")
            notes = Path(_notes_in(str(self._scratch))).read_text(encoding="utf-8")
            skipped = [*dict.fromkeys(notes.splitlines())]
            self._summary = [*summary.lines(changes, skipped, self._directory), *self.refusals()]
            if self._keep:
                try:
                    self._ask("keep", str(self._keep))
                except OSError as error:
                    raise DryRunError(f"cannot keep the files in {self._keep}: {error}") from None
                self._summary.append(f"what the job wrote is in {self._keep}")
        return self._summary


@contextlib.contextmanager
def sandbox_for(is_dry: bool, keep: str | os.PathLike[str] | None = None) -> Iterator[Sandbox]:
    """A dry run ends by printing what the job would have done. Raises `DryRunError`.

    `keep` is a folder for the files that the job writes.
    """
    if not is_dry:
        if keep is not None:
            raise DryRunError("only a dry run has files to keep. Pass --dry-run, or keep none")
        yield Sandbox()
        return
    with started(None if keep is None else _empty_folder(keep)) as dry_run:
        try:
            yield dry_run
        finally:
            with contextlib.suppress(ValueError, AttributeError):  # A script may have closed it.
                sys.stdout.flush()
            trouble = dry_run.trouble()
            for line in dry_run.summary():
                print(f"fakepg: {line}", file=sys.__stderr__ or sys.stderr, flush=True)
            if trouble:  # It may be the cause of whatever else has gone wrong.
                raise DryRunError(trouble)


@contextlib.contextmanager
def started(keep: Path | None = None) -> Iterator[DryRun]:
    if not (linux.IS_LINUX and platform.machine() in _PROCESSORS):
        raise _refusal("it needs Linux, on x86-64 or ARM64")
    from fakepg._sandbox import entrance

    if entrance.tracer_of_this_process():
        raise _refusal("a debugger, strace or another dry run is already tracing this process")
    stack = contextlib.ExitStack()
    try:
        yield _start(stack, keep)
    finally:
        if entrance.tracer_of_this_process():
            cpython.keep_for_ever(stack)  # This process has entered, and would die with the tracer.
        else:
            stack.close()


def _start(stack: contextlib.ExitStack, keep: Path | None) -> DryRun:
    from fakepg._sandbox.server import Setup

    scratch = in_memory = os.path.realpath(tempfile.mkdtemp(prefix="fakepg-"))
    with contextlib.suppress(OSError):
        in_memory = tempfile.mkdtemp(prefix="fakepg-", dir=_SHARED_MEMORY)
    remover = stack.enter_context(folders.removed(scratch, in_memory))
    try:
        Path(_notes_in(scratch)).touch()
        Path(_flag_in(scratch)).write_bytes(b"\0")
    except OSError:
        raise DryRunError(no_room(scratch)) from None
    flags = ["-I", "-S", "-B"] if sys.dont_write_bytecode else ["-I", "-S"]
    tracer = subprocess.Popen(
        [sys.executable, *flags, "-c", _START, str(Path(__file__).parents[1])],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[remover.fileno()],
        start_new_session=True,
    )
    stack.callback(tracer.communicate)
    stack.callback(tracer.kill)
    own = [*filter(os.path.isdir, site.getsitepackages())]
    setup = Setup(
        owner=os.getpid(),
        scratch=scratch,
        shared_memory=in_memory,
        directory=os.getcwd(),
        variables=dict(os.environ),
        libraries=[*_libraries(), *_bytecode_folders()],
        flag=_flag_in(scratch),
        caches=[str(cache.directory()), *_bytecode_folders()],
        added={f"{each}/fakepg-dry-run.pth": _startup_file(scratch) for each in own[:1]},
    )
    _send(tracer, setup)
    if failure := _receive(tracer):
        if failure.errno == errno.ENOSPC:
            raise DryRunError(no_room(scratch))
        raise _refusal(str(failure))
    return DryRun(tracer, scratch, keep)


def _send(tracer: subprocess.Popen[bytes], message: object) -> None:
    assert tracer.stdin
    with contextlib.suppress(BrokenPipeError):  # `_receive` says so.
        tracer.stdin.write(pickle.dumps(message))
        tracer.stdin.flush()


def _receive(tracer: subprocess.Popen[bytes]) -> Any:
    assert tracer.stdout
    try:
        return pickle.load(tracer.stdout)
    except EOFError:
        raise DryRunError(
            "the process that takes the dry run's writes has ended, and the job with it. No file "
            "of yours has changed. If it printed no reason, it may have been killed"
        ) from None


def _libraries() -> list[str]:
    found = {sysconfig.get_path("stdlib"), *packages.folders()}
    return sorted(each for each in found if os.path.isdir(each))


def _bytecode_folders() -> list[str]:
    """Those of the libraries, where PYTHONPYCACHEPREFIX keeps that apart from them."""
    prefix = sys.pycache_prefix
    return [os.path.abspath(prefix) + each for each in _libraries()] if prefix else []


def _at_start_of_python(scratch: str) -> list[tuple[ModuleType, str, tuple[object, ...]]]:
    """The functions that each Python of the job calls, with their arguments."""
    return [
        (shortcuts, "take", ([*_libraries(), *_bytecode_folders()], _flag_in(scratch))),
        (uploads, "block", (_notes_in(scratch),)),
    ]


def _startup_file(scratch: str) -> str:
    """Python runs the lines of a .pth file that start with `import`."""
    return "".join(
        f"import importlib.machinery as m; loader = m.SourceFileLoader('', {module.__file__!a}); "
        f"exec(loader.get_code(''), names := {{}}); names[{function!a}](*{arguments!a})\n"
        for module, function, arguments in _at_start_of_python(scratch)
    )


def _flag_in(scratch: str) -> str:
    return os.path.join(scratch, "flag")


def _notes_in(scratch: str) -> str:
    return os.path.join(scratch, "uploads")


def _refusal(reason: str) -> DryRunError:
    return DryRunError(
        f"a dry run cannot protect your files here, because {reason}. To let the job really write "
        "and delete them, pass --no-dry-run (in Python, dry_run=False), at best in a copy of its "
        "folder"
    )


def _empty_folder(given: str | os.PathLike[str]) -> Path:
    folder = Path(given).absolute()
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise DryRunError(f"the folder for kept files must be new or empty, and {folder} is not")
    above = next(each for each in (folder, *folder.parents) if each.exists())
    if not (above.is_dir() and os.access(above, os.W_OK)):
        raise DryRunError(f"the folder for kept files cannot be made in {above}")
    return folder
