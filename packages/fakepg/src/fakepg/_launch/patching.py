"""Replaces names of torch for the length of a launch."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

Replace = Callable[[Any], Any]
"""Takes what is there, and gives what replaces it."""


class Patch(NamedTuple):
    owners: str
    names: str
    replace: Replace
    reason: str


@contextlib.contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    """A name that this version of torch lacks is skipped."""
    with contextlib.ExitStack() as stack:
        for owners, names, replace, _ in patches:
            for owner in map(pkgutil.resolve_name, owners.split()):
                for name in names.split():
                    if hasattr(owner, name):
                        stack.enter_context(
                            mock.patch.object(owner, name, replace(getattr(owner, name)))
                        )
        yield


def by(replacement: Any) -> Replace:
    return lambda _: replacement


def giving(answer: Callable[[], Any]) -> Replace:
    return by(lambda *args, **kwargs: answer())
