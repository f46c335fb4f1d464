"""The store of a job in which only one rank runs."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fakepg._compat import c10d


class FakeStore(dist.Store):
    """A store in this process's memory, with no port and no file.

    It holds what this rank has set. Waiting for any other key raises at once, since no other rank
    is there to set it.
    """

    # torch holds only the C++ half of a store written in Python, and calls into the other half.
    _alive: list["FakeStore"] = []  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self._keys = dist.HashStore()
        self._alive.append(self)

    def set(self, key: str, value: Any) -> None:
        self._keys.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._keys.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            if not self._keys.check([key]) and not c10d.is_init_barrier_key(key):
                raise dist.DistStoreError(
                    f"the store has no key {key!r}, and in mirror mode no other rank runs to set "
                    "it. Run every rank in world mode (`fakepg run`, `fakepg.spawn`)"
                )

    def add(self, key: str, value: int) -> int:
        return self._keys.add(key, value)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        return self._keys.compare_set(key, expected_value, desired_value)

    def check(self, keys: list[str]) -> bool:
        return self._keys.check(keys)

    def delete_key(self, key: str) -> bool:
        return self._keys.delete_key(key)

    def num_keys(self) -> int:
        return self._keys.num_keys()

    def list_keys(self) -> list[str]:
        return self._keys.list_keys()

    def clone(self) -> "FakeStore":
        return self

    # torch's C++ looks these up by its own names.
    deleteKey = delete_key
    getNumKeys = num_keys
