"""Logs a rank's reads and writes of files."""

import contextlib
import fcntl
import functools
import os
import sys
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal

from fakepg._backend import sites
from fakepg._check.trace import Access, RankTrace
from fakepg._compat import cpython, linux, training
from fakepg._compat.patching import Patch, Unbound, applied, around
from fakepg._nodes.local import LocalFolders
from fakepg._observe.events import Subscriber
from fakepg._observe.observer import Observer

_NEVER_SHARED = ("/dev/", "/proc/", "/sys/")
_MOST_HASHED = 2**26


class FileLog(Subscriber):
    def __init__(self, log: Callable[[Access], None], trace: RankTrace, observer: Observer) -> None:
        self.has_read = False
        """Whether it has read a file since this was last cleared."""
        self.before_read: Callable[[str], None] = lambda path: None
        """What it opens itself is not logged."""
        self._tell, self._trace, self._observer = log, trace, observer
        self._local = LocalFolders.inherited()
        self.is_on, self._here = False, threading.local()
        self._probed: set[str] = set()
        self._locks: dict[str, int | None] = {}
        """Those held, with their descriptors. A file that is made exclusively is one too."""
        self._open: list[tuple[weakref.ref[IO[Any]], Access, int]] = []
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "os.remove": self._removed,
            "fcntl.flock": self._locked,
            "fcntl.lockf": self._locked,
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hidden, told = "It opens its file in Rust", "It tells a cache or a poll from a race"
        patches = [
            Patch("builtins io", "open", self._keeping_open_files, "A write lasts until the close"),
            Patch("os.path", "exists isfile", self._probing, told),
            Patch("pathlib:Path", "exists is_file", self._probing, told),
            Patch(
                "pathlib:Path", "touch", around(self._touch), "It opens a file, and writes nothing"
            ),
            Patch(training.SAFETENSORS, "safe_open", self._opener, hidden, is_lazy=True),
        ]
        sys.addaudithook(self._audit)
        with applied(patches):
            self.is_on = True
            yield

    def saving(self, path: Any) -> None:
        self._access(path, "write")

    def poll(self) -> None:
        """Call this before each call. A file that is still open may have been written since."""
        watched, self._open = self._open, []
        for reference, access, size in watched:
            with contextlib.suppress(OSError):
                if (now := os.path.getsize(access.path)) != size:
                    self._log(access)
                if (file := reference()) is not None and not file.closed:
                    self._open.append((reference, access, now))

    def _log(self, access: Access) -> None:
        path, is_read = self._local.qualified(access.path), access.how == "read"
        if is_read:
            self._trace.read_files.add(path)
        else:
            self._trace.written_files.setdefault(path, access.stack)
        self.has_read |= is_read
        self._tell(access._replace(path=path))

    def _access(
        self, given: Any, how: Literal["read", "write", "update", "rename"], contents: object = None
    ) -> Access | None:
        if not isinstance(given, str | bytes | os.PathLike) or not self.is_on:
            return None
        is_import = how == "read" and os.fsdecode(given).endswith((".py", ".pyc"))
        if is_import or getattr(self._here, "is_busy", False):
            return None
        self._here.is_busy = True  # Finding the user's line reads their source.
        try:
            path = os.path.realpath(os.fsdecode(given))
            if path.startswith(_NEVER_SHARED) and not path.startswith("/dev/shm/"):
                return None
            if how != "read" and (self._is_locked() or _is_for_a_cache()):
                return None
            if how == "read":
                self.before_read(path)
            self._log(
                access := Access(path, how, sites.current().stack, path in self._probed, contents)
            )
            return access
        finally:
            self._here.is_busy = False

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.is_on and (handle := self._handlers.get(event)):
            # The script's own call says what is wrong with its file.
            with self._observer.guarded(), contextlib.suppress(OSError, ValueError):
                handle(*arguments)

    def _opened(self, path: Any, mode: object, flags: int) -> None:
        self._here.opened = None
        if flags & os.O_APPEND or flags & os.O_DIRECTORY or isinstance(path, int):
            return
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self._access(path, "read")
        elif flags & os.O_EXCL:
            if os.fsdecode(path).endswith("lock"):
                self._locks[os.path.realpath(os.fsdecode(path))] = None
        elif not os.path.isdir(path):  # `tempfile` gives `open` its folder, and an opener.
            self._here.opened = self._access(path, "write" if flags & os.O_TRUNC else "update")

    def _renamed(self, source: Any, target: Any, *_: object) -> None:
        if _is_for_a_cache():
            return
        if os.path.isdir(source):
            self._access(target, "rename")
            return
        self._here.is_busy = True
        try:
            with open(source, "rb") as file:
                contents = (os.path.getsize(source), zlib.crc32(file.read(_MOST_HASHED)))
        finally:
            self._here.is_busy = False
        self._access(target, "rename", contents)

    def _removed(self, path: Any, *_: object) -> None:
        self._locks.pop(os.path.realpath(os.fsdecode(path)), None)

    def _locked(self, descriptor: int, operation: int, *_: object) -> None:
        self._trace.lock_files.add(self._local.qualified(path := linux.path_of(descriptor)))
        if operation & fcntl.LOCK_UN:
            self._locks.pop(path, None)
        else:
            self._locks[path] = descriptor

    def _is_locked(self) -> bool:
        """To close a file releases its lock too."""
        for path, descriptor in [*self._locks.items()]:
            with contextlib.suppress(OSError):
                if descriptor is None or linux.path_of(descriptor) == path:
                    return True
            self._locks.pop(path, None)
        return False

    def _keeping_open_files(self, real: Any) -> Any:
        @functools.wraps(real)
        def open_(*args: Any, **kwargs: Any) -> Any:
            self._here.opened = None
            file = real(*args, **kwargs)
            if access := self._here.opened:
                with self._observer.guarded():
                    size = os.fstat(file.fileno()).st_size
                    self._open.append((weakref.ref(file), access, size))
            return file

        return Unbound(open_)

    def _touch(self, real: Any, *args: Any, **kwargs: Any) -> None:
        self._here.is_busy = True
        try:
            real(*args, **kwargs)
        finally:
            self._here.is_busy = False

    def _probing(self, real: Any) -> Any:
        @functools.wraps(real)
        def probe(path: Any, *args: Any, **kwargs: Any) -> Any:
            if self.is_on and isinstance(path, str | os.PathLike):
                with contextlib.suppress(OSError, ValueError):
                    self._probed.add(os.path.realpath(path))
            return real(path, *args, **kwargs)

        return probe

    def _opener(self, real: Any) -> Any:
        """Libraries use `safe_open` as a type too, and it cannot be subclassed."""

        def open_(*args: Any, **kwargs: Any) -> Any:
            with self._observer.guarded():
                self._access(args[0] if args else kwargs.get("filename"), "read")
            return real(*args, **kwargs)

        methods = {
            "__call__": lambda _, *args, **kwargs: open_(*args, **kwargs),
            "__instancecheck__": lambda _, value: isinstance(value, real),
        }
        return type("Opener", (type,), methods)(real.__name__, (), {"__doc__": real.__doc__})


def _is_for_a_cache() -> bool:
    """Whether the caller, past Python's library and this one, keeps a cache for all processes."""
    for frame, _ in traceback.walk_stack(cpython.frame_at()):
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(training.CACHE_KEEPERS):
            return True
        if sites.owner(frame.f_code.co_filename) != "machinery":
            return False
    return False
