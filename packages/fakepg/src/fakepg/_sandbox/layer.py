"""The files as the job sees them: the user's, under a layer that takes every change.

The layer is a folder with the shape of `/`, and a tree of entries in memory. Where a name has an
entry, the layer's folder says whether it exists. A user's file that the job only renames, links or
touches is an empty *stub* there, whose entry leads to the original, so nothing is copied until it
is opened for writing. A user's folder is a stub too, and shows the names that have no entry.
"""

import contextlib
import copy
import errno
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

_SHARED_MEMORY = b"/dev/shm"
_RENAME_NOREPLACE = 1


class Source:
    """The user's file behind a stub. Hard links share one."""

    def __init__(self, path: bytes, stub: os.stat_result, size: int) -> None:
        self.path, self.is_copied = path, False
        self.mode, self.modified, self.size = stub.st_mode, stub.st_mtime_ns, size


class Entry:
    def __init__(self, parent: "Entry | None", name: bytes) -> None:
        self.parent, self.name = parent, name
        self.source: Source | None = None
        self.children: dict[bytes, Entry] = {}

    def path(self) -> bytes | None:
        """None once it has been deleted."""
        if self.parent is None:
            return None if self.name else b""
        above = self.parent.path()
        return None if above is None else above + b"/" + self.name


class Place(NamedTuple):
    """A name in a folder that exists. It is out of date after any change."""

    path: bytes
    """As the job knows it, with no link in it. The root's is empty."""
    file: bytes
    """Where the kernel finds what the job sees there."""
    is_users: bool
    """Whether `file` is outside of the layer."""
    entry: Entry | None
    parent: "Place | None"


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def no_room(scratch: str) -> str:
    return (
        f"the dry run has no space left in {os.path.dirname(scratch)}, where it keeps what the job "
        "writes. Set TMPDIR to a folder on a disk with more room"
    )


def status(file: bytes) -> os.stat_result | None:
    try:
        return os.lstat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISDIR(found.st_mode)


def is_within(path: bytes, folder: bytes) -> bool:
    return path == folder or path.startswith(folder + b"/")


class _Tree:
    def __init__(self) -> None:
        self.root = Entry(None, b"")
        self.stubs: dict[bytes, Entry] = {}
        """By the original's path."""
        self.linked: dict[tuple[int, int], Source] = {}
        """Originals that have several names, by device and inode."""


class Layer:
    """An operation that fails raises what the kernel would have."""

    def __init__(self, on_disk: bytes, in_memory: bytes) -> None:
        """It makes its folders in these. The second takes what is written to /dev/shm."""
        self._folders = (on_disk + b"/layer", in_memory + b"/shm")
        self._top, self._links = on_disk + b"/layer/root", on_disk + b"/layer/links"
        self._shared_top = self._folders[1]
        self.tops = (self._top, self._shared_top)
        self.always_shown: set[bytes] = set()
        """Paths that lead to the user's files even inside a folder that the job has made."""
        self.unlisted: set[bytes] = set()
        self.on_change: Callable[[bytes, bool], None] = lambda path, is_gone: None
        """Hears of each path that gets an entry, or that is vacated."""
        os.makedirs(self._links)
        os.makedirs(self._shared_top + os.path.dirname(_SHARED_MEMORY))
        self._tree = _Tree()
        self._tree.root.source = self._make_stub(b"/", self._top, os.lstat(b"/"))
        self._saved: list[_Tree] = []

    def root(self) -> Place:
        return Place(b"", b"/", True, self._tree.root, None)

    def child(self, folder: Place, name: bytes) -> Place:
        path = folder.path + b"/" + name
        if folder.entry and (entry := folder.entry.children.get(name)):
            if entry.source and not entry.source.is_copied:
                return Place(path, entry.source.path, True, entry, folder)
            return Place(path, self.inside(path), False, entry, folder)
        if folder.file == folder.path or not folder.path or path in self.always_shown:
            return Place(path, path, True, None, folder)
        return Place(path, folder.file + b"/" + name, folder.is_users, None, folder)

    def parent(self, place: Place) -> Place:
        return place.parent or place

    def inside(self, path: bytes) -> bytes:
        """Where the layer keeps what is at that path."""
        return (self._shared_top if is_within(path, _SHARED_MEMORY) else self._top) + path

    def holds(self, file: bytes) -> bool:
        return any(is_within(file, top) for top in self.tops)

    def path_of(self, file: bytes) -> bytes | None:
        """The job's name for what the kernel calls `file`. None, if the job has deleted it."""
        for top in self.tops:
            if is_within(file, top):
                return file[len(top) :]
        above = file = file.rstrip(b"/")
        while above and above not in self._tree.stubs:
            above = above.rpartition(b"/")[0]
        path = self._tree.stubs[above].path() if above else b""
        return None if path is None else path + file[len(above) :]

    def has_copied(self, original: bytes) -> bool:
        entry = self._tree.stubs.get(original)
        return bool(entry and entry.source and entry.source.is_copied)

    def names(self, folder: Place) -> list[bytes]:
        hidden, added = self.overrides(folder)
        return [*(name for name in os.listdir(folder.file) if name not in hidden), *added]

    def overrides(self, folder: Place) -> tuple[set[bytes], dict[bytes, os.stat_result]]:
        """The names to leave out of the kernel's listing of `folder.file`, and those to add."""
        children = folder.entry.children if folder.entry else {}
        unlisted = (each.rpartition(b"/") for each in self.unlisted)
        ours = {name for above, _, name in unlisted if above == folder.path}
        found = {name: status(self.child(folder, name).file) for name in children}
        return {*children, *ours}, {name: each for name, each in found.items() if each}

    def through_other_links(self, place: Place) -> Place:
        """What the job has done to a file under one name shows under its other names."""
        if self._tree.linked and place.parent and not place.entry:
            found = status(place.file)
            if found and (found.st_dev, found.st_ino) in self._tree.linked:
                return self.adopt(place)
        return place

    def adopt(self, place: Place) -> Place:
        """The same place, once it has an entry. What the job sees there stays as it is."""
        if place.parent is None:
            return place
        folder, name = self.adopt(place.parent), os.path.basename(place.path)
        assert folder.entry
        if name not in folder.entry.children:
            self.on_change(place.path, False)
            entry = Entry(folder.entry, name)
            if place.is_users and (found := status(place.file)):
                with _unchanged(os.path.dirname(stub := self.inside(place.path))):
                    entry.source = self._make_stub(place.file, stub, found)
                self._tree.stubs[place.file] = entry
            folder.entry.children[name] = entry
        return self.child(folder, name)

    def _make_stub(self, original: bytes, stub: bytes, found: os.stat_result) -> Source:
        key = (found.st_dev, found.st_ino)
        spare_name = b"%s/%d-%d" % (self._links, *key)
        if source := self._tree.linked.get(key):
            os.link(spare_name, stub)
            return source
        if is_folder(found):
            os.mkdir(stub)
        else:
            os.close(os.open(stub, os.O_CREAT | os.O_EXCL))
        os.chmod(stub, stat.S_IMODE(found.st_mode))
        os.utime(stub, ns=(found.st_atime_ns, found.st_mtime_ns))
        source = Source(original, os.lstat(stub), found.st_size)
        if found.st_nlink > 1 and not is_folder(found) and stub.startswith(self._top):
            os.link(stub, spare_name)
            self._tree.linked[key] = source
        return source

    def vacancy(self, place: Place) -> bytes:
        """Where to make the new file that is to be at this place."""
        if place.parent is None or status(place.file):
            raise error(errno.EEXIST)
        check_writable(place.parent)
        return self.inside(self.adopt(place).path)

    def add(self, place: Place, contents: bytes) -> None:
        """A file of fakepg's own, whoever may write to its folder."""
        file = self.inside(self.adopt(place).path)
        with _unchanged(os.path.dirname(file)), open(file, "wb") as opened:
            opened.write(contents)

    def add_folder(self, path: bytes) -> None:
        """With those above it, unless it exists, and whoever may write there."""
        place = self.root()
        for name in path.split(b"/")[1:]:
            if not status((place := self.child(place, name)).file):
                folder = self.inside((place := self.adopt(place)).path)
                with _unchanged(os.path.dirname(folder)):
                    os.mkdir(folder)

    def copy(self, place: Place, keeps_contents: bool = True) -> bytes:
        """The layer's own version of a regular file."""
        place = self.adopt(place)
        stub, source = self.inside(place.path), place.entry and place.entry.source
        if source and not source.is_copied:
            if keeps_contents:
                with _unchanged(stub):
                    _copy_data(source.path, stub)
            source.is_copied = True
        return stub

    def remove(self, place: Place, as_folder: bool) -> None:
        found = os.lstat(place.file)
        self._check_movable(place)
        if as_folder and is_folder(found) and self.names(place):
            raise error(errno.ENOTEMPTY)
        place = self.adopt(place)
        (os.rmdir if as_folder else os.unlink)(self.inside(place.path))
        self._vacate(place)

    def rename(self, old: Place, new: Place, flags: int) -> None:
        if flags & ~_RENAME_NOREPLACE:  # As on NFS.
            raise error(errno.EINVAL)
        _check_one_device(old.parent, new.parent)
        moved, replaced = os.lstat(old.file), status(new.file)
        if replaced and flags:
            raise error(errno.EEXIST)
        if replaced and os.path.samestat(moved, replaced):
            return
        if is_within(new.path, old.path):
            raise error(errno.EINVAL)
        self._check_movable(old)
        self._check_movable(new)
        if is_folder(moved) and is_folder(replaced) and self.names(new):
            raise error(errno.ENOTEMPTY)
        old, new = self.adopt(old), self.adopt(new)
        os.rename(self.inside(old.path), self.inside(new.path))
        assert old.entry
        assert new.entry
        folder, name = new.entry.parent, new.entry.name
        assert folder
        self._vacate(old)
        new.entry.parent = None
        old.entry.parent, old.entry.name, folder.children[name] = folder, name, old.entry

    def link(self, old: Place, new: Place) -> None:
        os.lstat(old.file)
        target = self.vacancy(new)
        _check_one_device(old.parent, new.parent)
        old, new = self.adopt(old), self.adopt(new)
        os.link(self.inside(old.path), target, follow_symlinks=False)
        assert old.entry
        assert new.entry
        new.entry.source = old.entry.source

    def _check_movable(self, place: Place) -> None:
        if place.parent is None or (place.is_users and os.path.ismount(place.file)):
            raise error(errno.EBUSY)
        check_writable(place.parent)
        if not os.access(self.inside(self.adopt(place.parent).path), os.W_OK):
            raise error(errno.EACCES)

    def _vacate(self, place: Place) -> None:
        entry, folder = place.entry, place.parent
        assert entry
        assert folder
        assert folder.entry
        self.on_change(place.path, True)
        entry.parent = None
        del folder.entry.children[entry.name]
        if status(self.child(folder, entry.name).file):  # The user's must stay hidden.
            folder.entry.children[entry.name] = Entry(folder.entry, entry.name)

    def save(self) -> int:
        """Remember the files as they stand, under a number. No name may change meanwhile."""
        self._saved.append(copy.deepcopy(self._tree))
        for folder in self._folders:
            _run("cp", "-a", folder, b"%s-%d" % (folder, len(self._saved)))
        return len(self._saved)

    def restore(self, number: int) -> None:
        """Put the files back as they were saved. No process may be using them."""
        self.delete()
        for folder in self._folders:
            _run("cp", "-a", b"%s-%d" % (folder, number), folder)
        self._tree = copy.deepcopy(self._saved[number - 1])

    def delete(self) -> None:
        _run("chmod", "-R", "u+rwx", *self._folders)
        _run("rm", "-rf", *self._folders)


def check_writable(place: Place) -> None:
    """For what a stub's mode cannot say: the original is another user's, or on a read-only disk."""
    if place.is_users and not os.access(place.file, os.W_OK):
        if os.statvfs(place.file).f_flag & os.ST_RDONLY:
            raise error(errno.EROFS)
        if os.lstat(place.file).st_uid != os.geteuid():
            raise error(errno.EACCES)


def _check_one_device(*folders: Place | None) -> None:
    devices = set()
    for folder in folders:
        while folder and not folder.is_users:
            folder = folder.parent
        devices.add(folder and os.lstat(folder.file).st_dev)
    if len(devices) > 1:
        raise error(errno.EXDEV)


@contextlib.contextmanager
def _unchanged(file: bytes) -> Iterator[None]:
    """Lets us write to a stub, which then gets its mode and times back."""
    before = os.lstat(file)
    os.chmod(file, before.st_mode | stat.S_IRWXU)
    try:
        yield
    finally:
        os.chmod(file, before.st_mode)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def _copy_data(original: bytes, stub: bytes) -> None:
    """Holes stay holes."""
    with open(original, "rb", buffering=0) as old, open(stub, "wb", buffering=0) as new:
        found, disk, start = os.fstat(old.fileno()), os.statvfs(stub), 0
        if min(found.st_blocks * 512, found.st_size) > disk.f_bavail * disk.f_frsize:
            raise error(errno.ENOSPC)
        while start < found.st_size:
            try:
                start = new.seek(old.seek(start, os.SEEK_DATA))
            except OSError as failure:
                if failure.errno != errno.ENXIO:
                    raise
                break
            end = old.seek(start, os.SEEK_HOLE)
            while start < end:
                start += os.sendfile(new.fileno(), old.fileno(), start, end - start) or end
        new.truncate(found.st_size)


def _run(program: str, *words: str | bytes) -> None:
    import subprocess  # It is slow to import, and most runs save nothing.

    done = subprocess.run([program, *words], capture_output=True, env={"PATH": os.defpath})
    if done.returncode:
        raise OSError(os.fsdecode(done.stderr).strip())
