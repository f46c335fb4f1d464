"""Removes what a run with no values must not leave: a real run would resume from it."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fakepg._shapes.overlay import PLACEHOLDER, Overlay, kind

_MOST_READ = 2**20
_SHARDED = (".distcp", ".metadata", ".metadata.tmp")


@contextlib.contextmanager
def cleared(parent: str, made: list[str] | None = None) -> Iterator[str]:
    """A folder for one run's overlay. `made` gets the paths that the run has made and leaves."""
    overlay = Overlay(tempfile.mkdtemp(dir=parent))
    try:
        yield overlay.folder
    finally:
        with contextlib.suppress(FileNotFoundError):  # The template has ended, and taken it along.
            own = [path for path in overlay.paths("own") if kind(path)]
            _remove_checkpoints(own, set(overlay.paths("temporary")))
            if made is not None:
                made += filter(kind, own)
        shutil.rmtree(overlay.folder, ignore_errors=True)


def remove(paths: Iterable[str]) -> None:
    """A folder stays if something else is in it."""
    for path in sorted(paths, reverse=True):
        with contextlib.suppress(OSError):
            (os.rmdir if kind(path) == stat.S_IFDIR else os.remove)(path)


def _remove_checkpoints(own: list[str], temporary: set[str]) -> None:
    doomed = {p for p in own if p.endswith(_SHARDED) or _start(p, 100).startswith(PLACEHOLDER)}
    # A save that has hung leaves only its folder.
    doomed |= {p for p in own if p[-1].isdigit() and kind(p) == stat.S_IFDIR and not os.listdir(p)}
    holders = {folder for path in doomed for folder in _lineage(path)[1:]}.intersection(own)
    # The rest of a folder that is named after a step belongs to its checkpoint.
    parents = holders.intersection(map(os.path.dirname, doomed))
    whole = temporary | {p for p in parents if re.search(r"\d$", p) and not _has_log(p, own)}
    doomed |= {path for path in own if whole.intersection(_lineage(path))}
    remove(doomed)
    # A link, an index or a file such as "latest" would now lead nowhere.
    names = {os.path.basename(path) for path in doomed if not kind(path)}
    if names:
        remove([path for path in own if _points_at(path, names)])
    remove(holders)


def _has_log(folder: str, own: list[str]) -> bool:
    """Then it is the folder of a whole run."""
    inside = (path for path in own if path.startswith(f"{folder}/"))
    return any(path.endswith((".log", ".jsonl", ".csv")) or "tfevents" in path for path in inside)


def _lineage(path: str) -> list[str]:
    """It and the folders above it."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 1, -1)]


def _start(path: str, size: int) -> bytes:
    with contextlib.suppress(OSError):
        if kind(path) == stat.S_IFREG:
            with open(path, "rb") as file:
                return file.read(size)
    return b""


def _points_at(path: str, names: set[str]) -> bool:
    if kind(path) == stat.S_IFLNK:
        return not os.path.exists(path)
    if not re.search(r"latest|last|best|index\.json$", os.path.basename(path)):
        return False
    words = re.findall(r"[\w.=-]+", _start(path, _MOST_READ).decode(errors="replace"))
    numbers = {int(number) for name in names for number in re.findall(r"\d+$", name)}
    is_number = len(words) == 1 and words[0].isdecimal()
    return int(words[0]) in numbers if is_number else not names.isdisjoint(words)


def guesses_in(overlay: str) -> Path:
    """A rank of a world adds a line to this file when a stand-in decides something."""
    return Path(overlay, "guesses")
