"""`breakpoint()` in a rank. One rank at a time has the terminal."""

import os
import pdb
import sys
from collections.abc import Callable
from typing import Any

from fakepg._compat import cpython
from fakepg._rank.agent import Agent


class _Input:
    """Reads no further than the end of a line, since the next may be for another rank."""

    def readline(self) -> str:
        with open(0, "rb", buffering=0, closefd=False) as stdin:
            return stdin.readline().decode(errors="replace")


class _Debugger(pdb.Pdb):
    def __init__(self, agent: Agent) -> None:
        super().__init__(stdin=_Input(), stdout=sys.__stdout__, nosigint=True)  # type: ignore[arg-type]
        self.prompt = f"(Pdb rank {os.environ['RANK']}) "
        self._agent = agent

    def interaction(self, *args: Any, **kwargs: Any) -> None:
        # Held for one stop only: a step may wait for another rank that is stopped too.
        self._agent.request("terminal")
        try:
            super().interaction(*args, **kwargs)
        finally:
            self.stdout.flush()
            self._agent.request("leave terminal")


def hook(agent: Agent) -> Callable[..., None]:
    def breakpointhook(*args: Any, **kwargs: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace"):
            sys.__breakpointhook__(*args, **kwargs)
        else:
            _Debugger(agent).set_trace(cpython.frame_at(1))

    return breakpointhook
