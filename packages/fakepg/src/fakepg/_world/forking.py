"""Runs a world whose ranks a template forks."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fakepg._backend import groups
from fakepg._compat import linux
from fakepg._launch import Launcher, Template, forked, machines
from fakepg._launch.forkserver import raise_file_limit
from fakepg._model import Config, WorldError, describe_ranks, text
from fakepg._model.config import never_fired
from fakepg._rank.process import Surroundings
from fakepg._sandbox.dry_run import Sandbox
from fakepg._world.ranks import Rank, Ranks
from fakepg._world.result import Result, doubted, follow

BYTES_PER_RANK = 12 * 2**20
"""What a forked rank takes before it allocates a tensor. See docs/benchmarks.md."""


class _ForkedRanks(Launcher[Rank], Ranks):
    error = WorldError


def run(
    body: Callable[[], Any],
    config: Config,
    template: Template,
    sandbox: Sandbox,
    warn: Callable[[str], None],
) -> Result:
    """Every rank calls `body`. `warn` is told of what a world that has finished did not do."""
    size = config.world_size
    with contextlib.closing(_ForkedRanks(template, config, sandbox)) as world:
        # One thread a rank unless the user has chosen, as under torchrun.
        threads = {"OMP_NUM_THREADS": "1"} if size > 1 else {}
        environment = {**threads, **os.environ, **config.environment}
        sandbox.share(template.folder)
        if config.nodes > 1 or config.node_local:
            environment |= machines.separate_nodes(config, sandbox)
        is_virtual = config.cuda == "virtual"
        surroundings = Surroundings(environment, sandbox.entrance, os.getcwd(), is_virtual)
        job = (replace(config, log_folder=template.folder), body)
        world.begin(
            forked.__name__, job, surroundings, world.table_file, reads=not config.variation
        )
        world.start(range(size))
        result = follow(world)
        with contextlib.suppress(WorldError):  # The template has died, and the result says so.
            world.stop()
    if result.ending is None:
        for fault in (each for each in config.faults if each not in result.fired):
            warn(never_fired(fault))
        if not config.provides_group and (alone := {*range(size)} - world.callers):
            warn(
                f"{describe_ranks(sorted(alone))} never called init_process_group, so no "
                "distributed job was seen there. If the script starts its own ranks, or needs its "
                "own launcher, run that command under `fakepg exec --`"
            )
    return doubted(result, sandbox, config)


def check_room(world_size: int) -> None:
    """Refuse a world that this machine cannot hold."""
    groups.check_rank(0, world_size)
    if forked.is_rank:
        raise WorldError(
            "a rank cannot start a world of its own. If spawn is called when a module is imported, "
            "move the call into a function: each rank imports the module that defines `fn`"
        )
    native = groups.core_for("world mode", WorldError)
    needed, available = world_size * BYTES_PER_RANK, linux.available_memory()
    advice = "Use fewer ranks, or play one with `fakepg mirror`"
    if needed > available:
        raise WorldError(
            f"{world_size:,} ranks need about {text.size(needed)} of memory before their tensors "
            f"({text.size(BYTES_PER_RANK)} each), and {text.size(available)} is free. {advice}"
        )
    if world_size > native.MOST_RANKS:
        raise WorldError(f"a world has at most {native.MOST_RANKS:,} ranks. {advice}")
    files = 3 * world_size + len(os.listdir("/dev/fd")) + 16
    if files > (limit := raise_file_limit()):
        raise WorldError(
            f"{world_size:,} ranks need {files:,} open files, and the limit is {limit:,}. "
            "Raise it with `ulimit -n`, or use fewer ranks"
        )
