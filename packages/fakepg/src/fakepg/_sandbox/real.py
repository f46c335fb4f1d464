"""The places where a dry run's writes are real: fakepg's own folders, and caches of downloads."""

import os
from collections.abc import Mapping, Sequence

from fakepg._sandbox.layer import Layer, Place, is_within, status

# Parts of a download that may be left from an earlier one.
_UNFINISHED = (b".lock", b".incomplete", b".partial")


def download_caches(variables: Mapping[str, str]) -> list[str]:
    """As huggingface_hub, datasets and torch.hub find theirs.

    The rest of the cache of `datasets` has the results of `map`, which a job may have made up.
    """
    home = variables.get("HOME") or os.path.expanduser("~")

    def chosen(default: str, *names: str) -> str:
        found = next(filter(None, map(variables.get, names)), default)
        return home + found[1:] if found.startswith("~/") else found

    cache = chosen("~/.cache", "XDG_CACHE_HOME")
    hugging_face = chosen(f"{cache}/huggingface", "HF_HOME")
    datasets = chosen(f"{hugging_face}/datasets", "HF_DATASETS_CACHE")
    return [
        chosen(f"{hugging_face}/hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
        chosen(f"{hugging_face}/assets", "HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"),
        chosen(f"{hugging_face}/xet", "HF_XET_CACHE"),
        chosen(f"{datasets}/downloads", "HF_DATASETS_DOWNLOADED_DATASETS_PATH"),
        chosen(f"{cache}/torch", "TORCH_HOME") + "/hub",
    ]


class RealPlaces:
    """A job can add to a cache, and cannot change or delete what was there."""

    def __init__(self, layer: Layer, libraries: Sequence[bytes], guarded: Sequence[bytes]) -> None:
        """The bytecode of `libraries` is kept. A folder that holds a `guarded` one is no cache."""
        self._layer, self._libraries, self._guarded = layer, libraries, guarded
        self._ours: set[bytes] = set()
        self._caches: set[bytes] = set()
        self._considered: set[bytes] = set()
        self._made: set[bytes] = set()

    def add_ours(self, folder: bytes) -> None:
        self._add(folder, self._ours)

    def add_cache(self, folder: bytes) -> None:
        self._add(folder, self._caches)

    def add_caches(self, variables: Mapping[str, str], directory: bytes) -> None:
        """Those of a process that has these variables and this working directory."""
        for cache in download_caches(variables):
            self.add_cache(os.path.join(directory, os.fsencode(cache)))

    def _add(self, given: bytes, kind: set[bytes]) -> None:
        if given not in self._considered:
            self._considered.add(given)
            folder = os.path.realpath(given).rstrip(b"/")
            if not any(is_within(each, folder) for each in self._guarded):
                kind.add(folder)
                self._layer.always_shown.add(folder)

    def includes(self, place: Place) -> bool:
        path = place.path
        if place.file != path or place.entry:
            return False
        if self._is_bytecode(path) or any(is_within(path, each) for each in self._ours):
            return True
        if not any(is_within(path, each) for each in self._caches):
            return False
        return path.endswith(_UNFINISHED) or self._is_made(place) or not status(path)

    def vacancy(self, place: Place) -> bytes:
        """For a place that is included, and at which the job is about to make a file."""
        if not status(place.path):
            self._made.add(place.path)
            if place.path in self._layer.always_shown:
                os.makedirs(os.path.dirname(place.path), exist_ok=True)
        return place.path

    def _is_made(self, place: Place | None) -> bool:
        while place and place.path not in self._made:
            place = place.parent
        return place is not None

    def _is_bytecode(self, path: bytes) -> bool:
        """An installer may leave it out, and each run would then compile its libraries again."""
        is_in_library = any(is_within(path, each) for each in self._libraries)
        return is_in_library and b"__pycache__" in path.split(b"/")[-2:]
