"""Replaces names of torch for the length of a launch."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from fakepg._compat import versions

Replace = Callable[[Any], Any]
"""Takes what is there, and gives what replaces it."""


class Patch(NamedTuple):
    """Replaces each of `names` on those of `owners` that have it. Both are split at spaces."""

    owners: str
    names: str
    replace: Replace
    reason: str
    lacked_by: tuple[tuple[int, int], ...] = ()
    """The releases of torch, such as (2, 11), in which it has no target."""


@contextlib.contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """Raises if an owner does not exist, or if no owner has a name."""
    with contextlib.ExitStack() as stack:
        for patch in patches:
            if versions.release() not in patch.lacked_by:
                for owner, name in _targets(patch):
                    replacement = patch.replace(getattr(owner, name))
                    stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _targets(patch: Patch) -> list[tuple[Any, str]]:
    names = patch.names.split()
    try:
        owners = list(map(pkgutil.resolve_name, patch.owners.split()))
        targets = [(owner, name) for owner in owners for name in names if hasattr(owner, name)]
        if missing := {*names} - {name for _, name in targets}:
            raise AttributeError(f"there is no {min(missing)} in {patch.owners}")
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"fakepg cannot patch torch {torch.__version__}: {error}. Upgrade fakepg"
        ) from None
    return targets


def by(replacement: Any) -> Replace:
    return lambda _: replacement


def giving(answer: Callable[[], Any]) -> Replace:
    return by(lambda *args, **kwargs: answer())
