"""What the job would have done to the user's files, and a copy of what it wrote."""

import os
import stat
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fakepg._sandbox.layer import Layer, Place, is_folder, is_within, status

OUTSIDE = b"_outside"
"""In the folder of kept files, for those that are not under the working directory."""


class Change(NamedTuple):
    kind: Literal["written", "replaced", "touched", "deleted"]
    """A file is touched if only its mode or its time has changed."""
    path: str
    """A folder's ends with a slash."""
    files: int = 0
    size: int = 0


class Comparison:
    def __init__(self, layer: Layer, directory: bytes, ours: set[bytes]) -> None:
        """`directory` is the job's working one. `ours` are files that fakepg put in the layer."""
        self._layer, self._directory, self._ours = layer, directory.rstrip(b"/"), ours
        self._written: list[Place] = []
        self.changes = [*self._compare(layer.root(), os.lstat(b"/"))]

    def _compare(self, place: Place, before: os.stat_result | None) -> Iterator[Change]:
        now, path = status(place.file), os.fsdecode(place.path)
        if is_folder(before) and is_folder(now):
            names = {*place.entry.children} if place.entry else set()
            if place.file != (place.path or b"/"):
                names |= {*os.listdir(place.file), *os.listdir(place.path)}
            for child in self._children(place, names):
                yield from self._compare(child, status(child.path))
            return
        if before and (not now or is_folder(before) or is_folder(now)):
            yield Change("deleted", f"{path}/" if is_folder(before) else path)
            before = None
        if now and before and self._has_same_contents(place):
            if self._is_touched(place):
                yield Change("touched", path)
        elif now:
            sizes = [*self._sizes(place)]
            # Launchers and compilers leave empty folders in /tmp.
            if sizes or place.is_users or is_within(place.path, self._directory):
                path = f"{path}/" if is_folder(now) else path
                yield Change("replaced" if before else "written", path, len(sizes), sum(sizes))

    def _children(self, folder: Place, names: set[bytes]) -> Iterator[Place]:
        for name in sorted(names - {b"__pycache__"}):
            child = self._layer.child(folder, name)
            # The job may have taken the permission to enter a folder from us too.
            if child.path not in self._ours and os.access(os.path.dirname(child.file), os.X_OK):
                yield child

    def _has_same_contents(self, place: Place) -> bool:
        if place.is_users:
            return os.path.samestat(os.lstat(place.file), os.lstat(place.path))
        now, source = os.lstat(place.file), place.entry and place.entry.source
        if not (source and os.path.lexists(source.path)):
            return False
        is_original = os.path.samestat(os.lstat(source.path), os.lstat(place.path))
        return is_original and (now.st_size, now.st_mtime_ns) == (source.size, source.modified)

    def _is_touched(self, place: Place) -> bool:
        if not (place.entry and (source := place.entry.source)):
            return False
        stub = os.lstat(self._layer.inside(place.path))
        return (stub.st_mode, stub.st_mtime_ns) != (source.mode, source.modified)

    def _sizes(self, place: Place) -> Iterator[int]:
        """Of the files here that the job wrote, as against those that it only moved."""
        found = status(place.file)
        if found and not place.is_users:
            self._written.append(place)
        if found and is_folder(found):
            for child in self._children(place, {*place.entry.children} if place.entry else set()):
                yield from self._sizes(child)
        elif found and not place.is_users:
            yield found.st_size

    def keep(self, folder: bytes) -> None:
        import shutil  # It is slow to import.

        for place in self._written:
            is_inside = is_within(place.path, self._directory)
            rest = place.path[len(self._directory) :] if is_inside else b"/" + OUTSIDE + place.path
            mode = os.lstat(place.file).st_mode
            if stat.S_ISDIR(mode) and is_inside:
                os.makedirs(folder + rest, exist_ok=True)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                above = os.path.dirname(folder + rest)
                if not is_within(os.path.realpath(above), folder):
                    raise OSError(f"{os.fsdecode(above)} is a link that the job has made")
                os.makedirs(above, exist_ok=True)
                shutil.copy2(place.file, folder + rest, follow_symlinks=False)
