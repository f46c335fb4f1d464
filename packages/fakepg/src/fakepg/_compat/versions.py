"""A torch that is newer than the tested ones is tried, and any failure says so."""

import contextlib
import importlib
from collections.abc import Iterator

import torch

NEWEST_TESTED = (2, 16)


def of_fakepg() -> str:
    return str(importlib.import_module("importlib.metadata").version("fakepg"))  # A slow import.


def release() -> tuple[int, ...]:
    """As (2, 13), also for a patch release or a nightly build."""
    return tuple(map(int, torch.__version__.split(".")[:2]))


def caveat() -> str | None:
    if release() <= NEWEST_TESTED:
        return None
    newest = ".".join(map(str, NEWEST_TESTED))
    return (
        f"torch {torch.__version__} is newer than {newest}, the newest that this fakepg was tested "
        f"with. If a failure is not your job's own, upgrade fakepg or install torch {newest}"
    )


@contextlib.contextmanager
def noted_on_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (note := caveat()) and note not in getattr(error, "__notes__", ()):
            vars(error).setdefault("__notes__", []).append(note)
        raise
