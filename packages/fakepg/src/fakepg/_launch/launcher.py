"""Starts the processes of a job's ranks, and ends them.

None outlives the launcher's process. The template kills them when that dies, however it does, and
the kernel kills them when the template dies.
"""

import contextlib
import os
import pickle
import selectors
from dataclasses import replace
from typing import Any

from fakepg._backend import groups
from fakepg._launch import forkserver, machines
from fakepg._launch.processes import P, Processes
from fakepg._launch.template import Template
from fakepg._rank.process import Surroundings


class Launcher(Processes[P]):
    error: type[Exception]
    """For a failure of the launch itself."""

    def __init__(self, template: Template, *rest: Any) -> None:
        """The `rest` is for the class that gives the ranks' messages their meaning."""
        super().__init__(*rest)
        self._template, self._stopped = template, False
        self._selector.register(template.socket, selectors.EVENT_READ, self._hear_template)

    def begin(
        self, entry: str, job: object, surroundings: Surroundings, *files: int, reads: bool = True
    ) -> None:
        """Each rank is to call `main(job, rank, link, *files)` of the module `entry`.

        The template forks them inside that module's context `around_forks(job)`. Ranks get our
        standard input if they may read it.
        """
        present, folder = surroundings.environment, self._template.folder
        added = machines.programs_of_ranks(folder, surroundings.has_virtual_gpus, present)
        surroundings = replace(surroundings, environment={**present, **added})
        with contextlib.ExitStack() as stack:
            try:
                stdin = os.dup(0) if reads else os.open(os.devnull, os.O_RDONLY)
            except OSError:
                stdin = os.open(os.devnull, os.O_RDONLY)
            stack.callback(os.close, stdin)
            order = stack.enter_context(open(groups.native_core().make_memory_file(0), "wb"))
            pickle.dump((entry, job, surroundings), order)
            order.seek(0)
            self._template.send("begin", files=[order.fileno(), stdin, *files])

    def start(self, numbers: range, output: int | None = None) -> None:
        """What these ranks print goes to the screen, or else straight to the file `output`."""
        self._template.send("start", numbers, files=[] if output is None else [output])

    def stop(self) -> None:
        """Kill every rank, and pass on the last of their output. The template can serve again."""
        self._template.send("kill")
        while not self._stopped:
            self._hear_template()
        for rank in self.living():
            self.read_output(rank)
        self.screen.finish_lines()

    def close(self) -> None:
        if not self._stopped:
            self._template.close()
            for rank in self.living():  # The template may have died before it could do this.
                forkserver.kill_group(rank.pid)
        super().close()

    def _hear_template(self) -> None:
        try:
            (kind, *details), files = forkserver.receive(self._template.socket)
        except ConnectionError:
            raise self.error(
                "the process that forks the ranks has ended. If it printed no reason, it may have "
                "been killed for lack of memory"
            ) from None
        if kind == "started":
            self.admit(*details, *files)
        elif kind == "exited":
            rank = self.ranks[details[0]]
            while self._hear(rank):
                pass
            self.read_output(rank)
            self._forget(rank)
            self.exited(rank, details[1])
        elif kind == "unforked":
            raise self.error(f"cannot fork rank {details[0]}: {details[1]}. Use fewer ranks")
        else:
            self._stopped = True
