"""Runs a world whose ranks a command has started, from their meeting to their end."""

import contextlib
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from multiprocessing import reduction

from fakepg._compat import linux
from fakepg._launch import command
from fakepg._launch.hub import Admission, Joiner
from fakepg._model import Config, DesertionError
from fakepg._sandbox.dry_run import Sandbox
from fakepg._world.ranks import Rank, Ranks
from fakepg._world.result import Result, follow


class AttachedRanks(Ranks):
    """Their output is the business of whoever started them. Without checks, so are their errors."""

    def __init__(
        self, number: int, config: Config, sandbox: Sandbox, joiners: Sequence[Joiner]
    ) -> None:
        self._is_judged = config.checks or config.variation is not None
        super().__init__(config, sandbox, stops_at_failure=self._is_judged)
        self.largest_job = len(joiners)
        admission = Admission(number, 0, range(len(joiners)), config)
        for rank, joiner in enumerate(joiners):
            process, (near, far) = joiner.request.caller.process, socket.socketpair()
            with far, contextlib.suppress(OSError):  # It has ended, and its link says so.
                joiner.connection.send(admission)
                for file in (self.table_file, far.fileno()):
                    reduction.send_handle(joiner.connection, file, process)
            self.admit(rank, process, near.detach())
            joiner.admitted.set()

    def hung_up(self, rank: Rank) -> None:
        status = rank.leaving.status if rank.leaving else linux.exit_status_of(rank.pid)
        self._forget(rank)
        self.exited(rank, 1 if status is None else status)  # It has not left, so it has crashed.

    def only_parents_remain(self) -> bool:
        staying = [each for each in self.living() if each.finished and not each.is_released]
        processes = linux.processes() if staying else {}
        parents = {processes[each.pid].parent for each in staying if each.pid in processes}
        return bool(staying) and all(each.finished or each.pid in parents for each in self.living())

    def follow(self, started_at: float) -> Result:
        """The ranks that have left may then exit, and the others have written out their output."""
        result = follow(self, started_at)
        self.ask("flush", {rank: () for rank in self.living() if not rank.leaving}, seconds=2)
        for rank in self.living():
            if rank.leaving:
                self.release(rank)
        desertion = result.ending if isinstance(result.ending, DesertionError) else None
        deserters = desertion.deserters if desertion else ()
        is_awaited = (self.failed or desertion) and not self.config.variation
        if is_awaited and self._launcher_killed_the_rest(deserters) and not self._is_judged:
            return replace(
                result, ending=None, report=replace(result.report, failure=None, has_finished=True)
            )
        return result

    def kill(self) -> bool:
        """End the ranks that have not left. Gives whether there were any."""
        command.kill(stuck := [rank.pid for rank in self.living() if not rank.is_released])
        return bool(stuck)

    def _launcher_killed_the_rest(self, deserters: Collection[int]) -> bool:
        """A launcher reports the rank that has failed first, and then ends the others."""
        waits, others = self.config.waits, (r for n, r in self.ranks.items() if n not in deserters)
        waiting = [each for each in others if not each.leaving]
        latest = (deadline := time.monotonic() + waits.launcher) + waits.exit
        while any(rank.alive for rank in waiting) and time.monotonic() < min(deadline, latest):
            self.listen(0.05)
            if any(rank.is_released for rank in self.living()):
                deadline = time.monotonic() + waits.launcher
        return bool(waiting) and not any(rank.alive for rank in waiting)
