"""Reports a real backend in a process that fakepg has started, since it sees none of its calls."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from fakepg._backend import BACKEND, sites
from fakepg._compat import c10d
from fakepg._compat.patching import Patch
from fakepg._launch.order import Order

_NOT_REAL = ("fake", "threaded", BACKEND)
_ADVICE = {
    "watch": "Run a script that starts its own ranks as `fakepg exec -- python SCRIPT`",
    "join": "Only groups of gloo or NCCL from init_process_group and new_group become worlds",
}


def patches(order: Order) -> list[Patch]:
    @functools.cache
    def note(backend: str) -> None:
        where = "".join(f" at {each}" for each in sites.current().stack[:1])
        who = "a child of a rank" if order.purpose == "watch" else "the command"
        message = f"{who} used a real backend ({backend}){where}, which was not looked at. "
        message += _ADVICE[order.purpose]
        print(f"fakepg: {message}", file=sys.stderr, flush=True)  # The job may never end.
        with contextlib.suppress(OSError), open(order.notes, "a", encoding="utf-8") as notes:
            print(message, file=notes)

    def noting_groups(real: Any) -> Any:
        def make(size: int, rank: int, ranks: Any, asked: str, *args: Any, **kwargs: Any) -> Any:
            if asked not in _NOT_REAL:
                note(str(asked))
            return real(size, rank, ranks, asked, *args, **kwargs)

        return make

    def noting_gloo(real: Any) -> Any:
        def __init__(*args: Any, **kwargs: Any) -> None:
            note("gloo")
            real(*args, **kwargs)

        return __init__

    return [
        Patch(*c10d.MAKE_GROUP, noting_groups, "Its calls would pass unseen"),
        Patch("torch.distributed:ProcessGroupGloo", "__init__", noting_gloo, "The same"),
    ]


def notes(order: Order) -> list[str]:
    path = Path(order.notes)
    lines = path.read_text(encoding="utf-8").splitlines() if os.path.exists(path) else []
    return [*dict.fromkeys(lines)]
