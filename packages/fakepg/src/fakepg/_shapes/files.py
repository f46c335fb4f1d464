"""Keeps a run with no values from harming the files that were there before it.

A script that overwrites, renames or deletes such a file goes on to see what it has done, while the
file stays as it is. New files are written as usual, and a log is appended to.
"""

import builtins
import contextlib
import errno
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import Any

from fakepg._compat import cpython, linux
from fakepg._compat.patching import Patch, applied
from fakepg._shapes.overlay import Overlay, error, kind

_open, _lstat, _remove, _replace, _rmdir = builtins.open, os.lstat, os.remove, os.replace, os.rmdir
_listdir, _symlink, _readlink, _link = os.listdir, os.symlink, os.readlink, os.link
_WRITES = os.O_WRONLY | os.O_RDWR
_MODES = {
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
    "x": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    "+": os.O_RDWR,
}
_MOST_COPIED = 2**30


class _Entry:
    """An `os.DirEntry` that describes what the script sees."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self._dir_fd = name, folder if isinstance(folder, int) else None
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool = True) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries:
    """What `os.scandir` gives."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *error: object) -> None:
        pass

    __exit__ = close


class Files:
    def __init__(self, overlay: Overlay, note: Callable[[str], None]) -> None:
        self._overlay, self._note = overlay, note

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        replacements: dict[str, Callable[[Any], Any]] = {
            "open": self._opening_descriptor,
            "remove unlink rmdir": self._removing,
            "rename replace": self._renaming,
            "mkdir": self._making,
            "symlink": self._linking_by_name,
            "link": self._linking,
            "truncate": self._truncating,
            "chmod chown utime setxattr": self._changing,
            "stat access listxattr getxattr": functools.partial(self._looking, True),
            "lstat readlink": functools.partial(self._looking, False),
            "listdir scandir": self._listing,
        }
        keeps = "A file that was there before is kept"
        # pathlib's `open` is that of io, and not that of os.
        owners = dict.fromkeys(replacements, f"os {cpython.PATHLIB_CALLS}") | {"open": "os"}
        patches = [Patch(owners[n], n, _builtin(each), keeps) for n, each in replacements.items()]
        opens = f"builtins io {cpython.PATHLIB_CALLS}"
        with applied([Patch(opens, "open", _builtin(self._opening), keeps), *patches]):
            yield

    def to_write(self, file: Any) -> Any:
        """The path for compiled code that replaces this file."""
        return self._target(file, _MODES["w"]) if isinstance(file, str | os.PathLike) else file

    def to_read(self, file: Any) -> Any:
        return self._target(file, os.O_RDONLY) if isinstance(file, str | os.PathLike) else file

    def _locate(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> str:
        if not (name := os.fsdecode(path)):
            raise error(errno.ENOENT, name)
        if not name.startswith("/"):
            name = f"{os.getcwd() if dir_fd is None else linux.path_of(dir_fd)}/{name}"
        # /dev/stdout and its like are links to things that have no path.
        is_open = name.startswith(("/proc/", "/dev/fd/", "/dev/std"))
        return name if is_open else self._overlay.locate(name, follow)

    def _seen(self, path: str) -> str:
        if (content := self._overlay.content(path)) is None:
            raise error(errno.ENOENT, path)
        return content

    def _exists(self, path: str) -> bool:
        return (content := self._overlay.content(path)) is not None and kind(content) is not None

    def _show(self, path: str, content: str | None) -> None:
        self._note("a file that was there before the run was left as it is")
        self._overlay.move(path, content)

    def _place(self, path: str) -> str:
        """Where to make the file that takes the place of whatever is at this path."""
        overlay = self._overlay
        if overlay.is_kept(path):
            self._show(path, shadow := overlay.shadow(path))
            return shadow
        if overlay.content(path) != path:  # It has been a second name of a kept file.
            overlay.move(path, path)
            with contextlib.suppress(FileNotFoundError):
                _remove(path)
        overlay.add("own", path)
        return path

    def _vacancy(self, path: str) -> str:
        if self._exists(path):
            raise error(errno.EEXIST, path)
        return self._place(path)

    def _target(self, file: Any, flags: int, dir_fd: int | None = None) -> Any:
        """What to open in place of `file`."""
        overlay, creates = self._overlay, flags & os.O_CREAT
        if isinstance(file, int) or not (flags & _WRITES or creates or overlay.has_moved):
            return file
        path = self._locate(file, dir_fd, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        if creates and not self._exists(path):
            found = self._place(path)
        elif (
            overlay.is_kept(found := self._seen(path))
            and flags & _WRITES
            and not flags & os.O_EXCL
            and not path.startswith("/dev/fd/")
            and kind(found) == stat.S_IFREG
            # A log is appended to. A lock must stay the one that other programs take.
            and not (found == path and (flags & os.O_APPEND or _is_lock(path)))
        ):
            found = self._copy(found, path, is_emptied=bool(flags & os.O_TRUNC))
        return file if found == path and not overlay.has_moved else found

    def _copy(self, kept: str, path: str, is_emptied: bool) -> str:
        if not is_emptied and _lstat(kept).st_size > _MOST_COPIED:
            raise PermissionError(
                errno.EACCES,
                "a run with no values may not change this file, which is too large to copy. Open "
                'it only for reading, as with numpy.memmap(mode="r")',
                path,
            )
        with _open(kept, "rb") as old, _open(draft := self._overlay.new_content(), "wb") as new:
            if not is_emptied:
                shutil.copyfileobj(old, new)
        if kept != path:
            self._across(_replace, draft, place := self._place(path))
            return place
        # Other ranks may be opening it too. All get the first copy, and only once it is whole.
        with contextlib.suppress(FileExistsError):
            _link(draft, self._overlay.shadow(path))
        _remove(draft)
        return self._place(path)

    def _opening(self, real: Any) -> Any:
        def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("opener"):  # It will call `os.open`.
                return real(file, mode, *args, **kwargs)
            flags = sum(value for letter, value in _MODES.items() if letter in mode)
            opened = real(target := self._target(file, flags), mode, *args, **kwargs)
            if target is not file:
                raw = getattr(opened, "buffer", opened)
                getattr(raw, "raw", raw).name = os.fspath(file)
            return opened

        return open_

    def _opening_descriptor(self, real: Any) -> Any:
        def open_(
            path: Any, flags: int, *args: Any, dir_fd: int | None = None, **kwargs: Any
        ) -> Any:
            return real(self._target(path, flags, dir_fd), flags, *args, dir_fd=dir_fd, **kwargs)

        return open_

    def _truncating(self, real: Any) -> Any:
        return lambda path, length: real(
            self._target(path, os.O_WRONLY | os.O_TRUNC * (length == 0)), length
        )

    def _changing(self, real: Any) -> Any:
        def change(path: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(path, int):
                follow = kwargs.get("follow_symlinks", True)
                path = self._seen(self._locate(path, kwargs.get("dir_fd"), follow))
                if self._overlay.is_kept(path):
                    return
            real(path, *args, **kwargs)

        return change

    def _making(self, real: Any) -> Any:
        def mkdir(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
            whole = self._locate(path, dir_fd)
            if self._exists(whole) or kind(whole) != stat.S_IFDIR:
                real(self._vacancy(whole), *args, **kwargs)
            else:  # What was in it stays hidden, and what comes into it must not mix with that.
                self._overlay.add("temporary", whole)
                self._overlay.move(whole, whole)

        return mkdir

    def _linking_by_name(self, real: Any) -> Any:
        def symlink(src: Any, dst: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
            real(src, self._vacancy(self._locate(dst, dir_fd)), *args, **kwargs)

        return symlink

    def _linking(self, real: Any) -> Any:
        def link(
            src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **kwargs: Any
        ) -> None:
            found = self._seen(self._locate(src, src_dir_fd, kwargs.get("follow_symlinks", True)))
            if self._exists(target := self._locate(dst, dst_dir_fd)):
                raise error(errno.EEXIST, target)
            if self._overlay.is_kept(found):
                self._name_again(found, target)
            else:
                self._across(_link, found, self._place(target))

        return link

    def _removing(self, real: Any) -> Any:
        def remove(path: Any, *, dir_fd: int | None = None) -> None:
            found = self._seen(whole := self._locate(path, dir_fd))
            is_folder = kind(found) == stat.S_IFDIR
            if found == whole and not self._overlay.is_kept(whole):
                real(whole)
            elif is_folder != (real is _rmdir):
                raise error(errno.EISDIR if is_folder else errno.ENOTDIR, whole)
            elif is_folder and os.listdir(whole):
                raise error(errno.ENOTEMPTY, whole)
            else:
                self._drop(whole)

        return remove

    def _drop(self, path: str) -> None:
        """Remove a kept file, the script's version of one, or a second name of one."""
        is_kept = self._overlay.is_kept(path)
        with contextlib.suppress(FileNotFoundError):
            _remove(self._overlay.shadow(path) if is_kept else path)
        self._show(path, None if is_kept else path)

    def _renaming(self, real: Any) -> Any:
        def rename(src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
            source, target = self._locate(src, src_dir_fd), self._locate(dst, dst_dir_fd)
            if not self._exists(source):
                raise error(errno.ENOENT, source)
            if source != target:
                self._move(source, target)

        return rename

    def _move(self, source: str, target: str) -> None:
        overlay, found = self._overlay, self._seen(source)
        is_folder = kind(found) == stat.S_IFDIR
        if self._exists(target) and is_folder != (kind(self._seen(target)) == stat.S_IFDIR):
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR, target)
        if is_folder:
            if f"{target}/".startswith(f"{source}/"):
                raise error(errno.EINVAL, target)
            if not self._exists(target):
                os.mkdir(target)
            elif os.listdir(target):
                raise error(errno.ENOTEMPTY, target)
            if overlay.is_kept(source) or overlay.has("temporary", source):
                overlay.add("temporary", target)
            for name in os.listdir(source):
                self._move(f"{source}/{name}", f"{target}/{name}")
            os.rmdir(source)
        elif overlay.is_kept(found):
            self._name_again(found, target)
            self._drop(source)
        else:
            self._across(_replace, found, self._place(target))
            with contextlib.suppress(FileNotFoundError):
                _remove(found)
            if found != source:
                self._drop(source)

    def _name_again(self, kept: str, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _remove(place := self._place(path))
        if place == path:  # Listings and compiled code need something to be there.
            self._overlay.add("temporary", path)
            _symlink(kept, path)
        self._show(path, kept)

    def _across(self, operation: Callable[[str, str], None], source: str, target: str) -> None:
        """The overlay's folder may be on another file system."""
        try:
            operation(source, target)
        except OSError as failure:
            is_ours = any(each.startswith(self._overlay.folder) for each in (source, target))
            if failure.errno != errno.EXDEV or not is_ours:
                raise
            with contextlib.suppress(FileNotFoundError):
                _remove(target)
            if kind(source) == stat.S_IFLNK:
                return _symlink(_readlink(source), target)
            with _open(source, "rb") as old, _open(target, "wb") as new:
                shutil.copyfileobj(old, new)
        return None

    def _looking(self, follows: bool, real: Any) -> Any:
        def look(path: Any, *args: Any, **kwargs: Any) -> Any:
            if self._overlay.has_moved and not isinstance(path, int):
                follow = kwargs.get("follow_symlinks", follows)
                try:
                    path = self._seen(self._locate(path, kwargs.get("dir_fd"), follow))
                except FileNotFoundError:
                    if real.__name__ == "access":
                        return False
                    raise
            return real(path, *args, **kwargs)

        return look

    def _listing(self, real: Any) -> Any:
        def list_(path: Any = ".") -> Any:
            if not self._overlay.has_moved:
                return real(path)
            given: Any = path if isinstance(path, int) else os.fspath("." if path is None else path)
            is_open = isinstance(given, int)
            folder = linux.path_of(given) if is_open else self._locate(given, follow=True)
            names = [n for n in _listdir(self._seen(folder)) if self._exists(f"{folder}/{n}")]
            listed = [*map(os.fsencode, names)] if isinstance(given, bytes) else names
            return listed if real is _listdir else _Entries([_Entry(given, n) for n in listed])

        return list_


def _is_lock(path: str) -> bool:
    return "lock" in os.path.basename(path).lower() and _lstat(path).st_size < 64


def _builtin(replace: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The replacement is static, so that like a builtin it binds to no class that keeps it."""

    def replacing(real: Any) -> Any:
        replacement = staticmethod(functools.wraps(real)(replace(real)))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in able:
                able.add(replacement)
        return replacement

    return replacing
