"""Runs a command, and each distributed job that it starts as a world."""

import contextlib
import math
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fakepg._launch import command, machines, unseen
from fakepg._launch.forkserver import raise_file_limit
from fakepg._launch.hub import Hub, Joiner
from fakepg._launch.idleness import Idleness
from fakepg._launch.order import Order
from fakepg._model import Config, Fault, Report, WorldError
from fakepg._nodes import allocation
from fakepg._sandbox.dry_run import Sandbox
from fakepg._sandbox.folders import private_folder
from fakepg._world.attached import AttachedRanks
from fakepg._world.forming import Forming
from fakepg._world.result import Result, doubted, ended_by

_NO_NODES = (
    "--nnodes had no effect, since the command used none of sbatch, srun and mpirun. To play "
    "several nodes without those, use `fakepg run --nnodes N`"
)


@dataclass
class CommandResult:
    jobs: dict[int, Result] = field(default_factory=dict)
    """By number, from 1."""
    restarted: set[int] = field(default_factory=set)
    """The jobs that their launcher has started again."""
    endings: list[WorldError | KeyboardInterrupt] = field(default_factory=list)
    """What has gone wrong outside of any world."""
    unseen: list[str] = field(default_factory=list)
    """Uses of a real backend."""
    status: int = 0
    """The command's own, as a shell would give it."""
    killed: set[int] = field(default_factory=set)
    """The jobs of which we have killed ranks, which may be the cause of that status."""


def run(
    words: Sequence[str],
    config: Config,
    faults: Sequence[Fault],
    sandbox: Sandbox,
    show: Callable[[int, Result], None],
    notice: Callable[[str], None],
) -> CommandResult:
    """`show` is given each job as it ends. Raises `ValueError` if the command cannot run.

    Each job has `config`, with its own size and those of the `faults` that have yet to fire.
    """
    jobs = _Jobs(config, faults, sandbox, show, notice)
    with contextlib.ExitStack() as stack:
        order = Order("join", stack.enter_context(private_folder()), config)
        sandbox.share(order.folder)
        hub = stack.enter_context(contextlib.closing(Hub(order.address, jobs.run)))
        raise_file_limit()
        settings = machines.settings_of(config, order.folder, "run")
        variables = order.publish() | machines.cards_of(config)
        variables |= machines.separate_nodes(config, sandbox)
        streams = ("stdin", "stdout", "stderr") if config.variation else ()
        silenced = dict.fromkeys(streams, subprocess.DEVNULL)
        child = command.start_on_nodes(words, variables, settings, sandbox, **silenced)
        stack.callback(command.end, child)

        def interrupt(number: int, _: object) -> None:
            jobs.result.endings.append(KeyboardInterrupt())
            if number != signal.SIGINT:  # Ctrl-C reaches the command by itself.
                child.send_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        hub.start()
        jobs.attend(child, hub)
        settings.raise_refusal()
        if config.most_nodes and not allocation.has_had_a_job(settings):
            notice(_NO_NODES)
        jobs.result.unseen = unseen.notes(order)
    jobs.result.status = child.returncode if child.returncode >= 0 else 128 - child.returncode
    return jobs.result


class _Jobs:
    def __init__(
        self,
        config: Config,
        faults: Sequence[Fault],
        sandbox: Sandbox,
        show: Callable[[int, Result], None],
        notice: Callable[[str], None],
    ) -> None:
        self.result, self._sandbox = CommandResult(), sandbox
        self._config, self._faults, self._show, self._notice = config, faults, show, notice
        self._started_at, self._showing = time.monotonic(), threading.Lock()
        self._fired: set[Fault] = set()
        self._restarts: dict[int, int] = {}  # By job.

    def run(self, number: int, joiners: list[Joiner]) -> None:
        size, shown = len(joiners), self._config.shown_ranks
        self._restarts[number] = restarts = joiners[0].request.restarts
        if self._restarts.get(number - 1, restarts) < restarts:
            self.result.restarted.add(number - 1)
        config = replace(
            self._config,
            world_size=size,
            faults=[each for each in self._faults if each.rank < size and each not in self._fired],
            shown_ranks=None if shown is None else shown.intersection(range(size)),
        )
        try:
            with contextlib.closing(AttachedRanks(number, config, self._sandbox, joiners)) as world:
                world.fired = self._fired
                result = doubted(world.follow(self._started_at), self._sandbox, config)
                self.result.jobs[number] = result
                with self._showing:
                    self._show(number, result)
                if world.kill():
                    self.result.killed.add(number)
        except Exception as error:  # Its ranks end when their links close.
            traceback.print_exc()
            failure = WorldError(f"job {number} could not be followed to its end: {error}")
            self.result.jobs[number] = Result(ended_by(Report(), failure), size, failure)
            self.result.killed.add(number)
        finally:
            for each in joiners:
                each.admitted.set()

    def attend(self, child: subprocess.Popen[bytes], hub: Hub) -> None:
        """Until the command and its worlds have ended."""
        config, endings, after_verdict = self._config, self.result.endings, Idleness()
        forming = Forming(config, hub.waiting, child.pid, self._notice)
        deadline, verdicts = self._started_at + (config.timeout or math.inf), 0
        while child.poll() is None or (hub.has_worlds() and not self._is_interrupted()):
            time.sleep(0.05 if child.poll() is None else 0.005)
            if config.variation and self.result.jobs and not hub.has_worlds():
                return  # A drill is about the job, and not what follows it.
            if verdict := forming.judge():
                endings.append(verdict)
                self._notice(str(verdict.finding))
                command.kill(caller.process for caller in hub.waiting.now())
                verdicts += 1
            kills = verdicts + len(self.result.killed)
            is_left = kills and child.poll() is None and not hub.has_worlds()
            if is_left and after_verdict.is_due():
                state = (kills, len(self._restarts))
                if after_verdict.seconds(child.pid, state) > config.waits.exit:
                    self._notice(
                        "the command still waits for the ranks that were killed, so it is ended"
                    )
                    return
            # A world that is still there shows its stacks first.
            if time.monotonic() > deadline + (config.waits.exit if hub.has_worlds() else 0):
                limit = f"its timeout of {config.timeout:g} s"
                endings.append(WorldError(f"the command was still running after {limit}"))
                return

    def _is_interrupted(self) -> bool:
        return any(isinstance(each, KeyboardInterrupt) for each in self.result.endings)
