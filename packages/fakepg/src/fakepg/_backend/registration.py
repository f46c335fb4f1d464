"""Tells torch of the backend. This is all that `import fakepg` runs."""

from typing import Any

import torch.distributed as dist

from fakepg._backend import BACKEND
from fakepg._compat import DEVICE_TYPES, versions


def register() -> None:
    if BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=[*DEVICE_TYPES])


def _create(group: Any, pg_options: Any) -> Any:
    with versions.noted_on_errors():
        from fakepg._backend import groups

        return groups.create(group, pg_options)
