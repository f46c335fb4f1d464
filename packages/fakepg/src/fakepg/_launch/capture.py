"""Runs a launcher only until it starts a rank, to learn that rank's script and variables."""

import dataclasses
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from fakepg._compat import c10d, internals
from fakepg._compat.patching import Patch, by
from fakepg._launch import command, machines
from fakepg._launch.order import Order, check_installed
from fakepg._model import Config
from fakepg._model.cluster import Cluster
from fakepg._nodes import allocation, hosts, programs
from fakepg._nodes.tasks import Step
from fakepg._rank import store as stores
from fakepg._rank.script import Script
from fakepg._sandbox.dry_run import Sandbox
from fakepg._sandbox.folders import private_folder

_OF_A_RANK = ("LOCAL_RANK", "ACCELERATE_MIXED_PRECISION")
_OF_THE_CAPTURE = (
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SLURM_CONF"),
    *(hosts.VARIABLE, allocation.VARIABLE, allocation.GPUS),
)
_REMOTE = ("ssh", "pdsh")


@dataclass(frozen=True)
class Launch:
    words: Sequence[str]
    """Python's arguments."""
    world_size: int
    per_node: int
    variables: dict[str, str] = dataclasses.field(default_factory=lambda: dict(os.environ))
    directory: str = dataclasses.field(default_factory=os.getcwd)

    def python_path(self) -> list[str]:
        added = filter(None, self.variables.get("PYTHONPATH", "").split(os.pathsep))
        return [os.path.normpath(os.path.join(self.directory, each)) for each in added]

    def script(self, local_rank: int) -> Script:
        if "-c" in itertools.takewhile(lambda word: word.startswith("-"), words := [*self.words]):
            raise ValueError("the command's ranks run `python -c`. Put that code in a file")
        while words[0].startswith("-") and words[0] != "-m":
            del words[: 2 if words[0] in ("-W", "-X") else 1]
        is_module = words[0] == "-m"
        flags = ("--local_rank=", "--local-rank=")  # Some launchers add one.
        arguments = [
            next((f"{flag}{local_rank}" for flag in flags if word.startswith(flag)), word)
            for word in words[1 + is_module :]
        ]
        return Script(words[is_module], arguments, is_module)


def launch_of(words: Sequence[str], cluster: Cluster, sandbox: Sandbox) -> Launch:
    """Raises ValueError if the command starts no rank."""
    check_installed()
    with private_folder() as folder:
        order = Order("capture", folder, Config(cuda="virtual", cluster=cluster))
        settings = machines.settings_of(order.config, folder, "capture")
        variables, notes = order.publish() | machines.cards_of(order.config), Path(order.notes)
        sandbox.share(folder)
        with open(f"{folder}/output", "w+", errors="replace") as output:
            launcher = command.start_on_nodes(
                words, variables, settings, sandbox, stdout=output, stderr=output
            )
            try:
                while launcher.poll() is None and not notes.exists():
                    time.sleep(0.02)
            finally:
                command.end(launcher)
            settings.raise_refusal()
            if not notes.exists():
                output.seek(0)
                printed = output.read()[-4000:].rstrip()
                raise ValueError(f"the command ended before it started a rank:\n{printed}")
        if isinstance(found := json.loads(notes.read_text(encoding="utf-8")), str):
            raise ValueError(found)
    for name in (*variables, *_OF_THE_CAPTURE):
        found["variables"].pop(name, None)
    found["variables"]["PATH"] = programs.without_ours(settings, found["variables"].get("PATH", ""))
    return Launch(**found)


def begin(order: Order) -> list[Patch]:
    """In a process of the command. It does not return in a rank."""

    def stop(found: Launch | str) -> NoReturn:
        try:
            if isinstance(found, Launch):  # Only here are the files that the launcher has made.
                found.script(0).check()
        except ValueError as error:
            found = str(error)
        with tempfile.NamedTemporaryFile("w", dir=order.folder, delete=False) as file:
            json.dump(found if isinstance(found, str) else dataclasses.asdict(found), file)
        os.replace(file.name, order.notes)
        while True:
            signal.pause()

    def launch_agent(config: Any, program: Any, arguments: list[Any], *_: Any, **__: Any) -> None:
        if not (isinstance(program, str) and "python" in os.path.basename(program)):
            stop("the command's ranks run no Python script. Leave out --no-python and --run-path")
        stop(Launch(arguments, config.max_nodes * config.nproc_per_node, config.nproc_per_node))

    def make_group(*args: Any, **kwargs: Any) -> NoReturn:
        if step and not multiprocessing.parent_process():
            stop(Launch(sys.orig_argv[1:], step.tasks, step.per_node))
        stop("this script starts its own ranks. Give a script that can run under torchrun")

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen" and (name := os.path.basename(arguments[0])) in _REMOTE:
            stop(f"the command runs {name}. Give it one node, and give fakepg the --world-size")

    step = Step.inherited()
    if any(name in os.environ for name in _OF_A_RANK):
        size = int(os.environ.get("WORLD_SIZE", step.tasks if step else 1))
        per_node = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
        usual = step.per_node if step and step.tasks == size else size
        stop(Launch(sys.orig_argv[1:], size, int(per_node or usual)))
    # A node's only task may be a launcher, so it runs on until it looks for its job.
    if step and step.per_node > 1 and sys.argv[:1] != ["-c"]:
        make_group()
    sys.addaudithook(audit)
    return [
        Patch(*internals.LAUNCH_AGENT, by(launch_agent), "It would start every rank", is_lazy=True),
        Patch(*c10d.MAKE_GROUP, by(make_group), "It would run the job"),
        Patch(c10d.MODULES, "rendezvous", by(make_group), "It would use the network"),
        stores.patch(make_group),
    ]
