"""Run an unchanged torchrun script as one rank of a job of any size, and show what it sends."""

import argparse
import math
import os
import sys

import torch

import fakepg
from fakepg._cli.arguments import (
    UsageError,
    add_cuda,
    add_flag,
    add_script,
    add_world_size,
    script_of,
    world_size_of,
)
from fakepg._cuda import emulation
from fakepg._launch import patching, survey
from fakepg._launch.script import Script, exit_status, format_error, join_threads
from fakepg._mirror import checkpoints
from fakepg._mirror.launch import mirroring
from fakepg._recording import sites


def configure(parser: argparse.ArgumentParser) -> None:
    add_world_size(parser)
    add_flag(parser, "--rank", type=int, default=0, metavar="R", help="the rank to play (0)")
    add_flag(
        parser,
        "--nproc-per-node",
        type=int,
        metavar="N",
        help="ranks on a node (8, or the largest power of two that divides the world size)",
    )
    add_flag(
        parser,
        "--reductions",
        choices=("mirror", "identity"),
        default="mirror",
        help="identity leaves reduced values as they are, where N times a value would overflow",
    )
    add_cuda(parser)
    add_script(parser)


def main(arguments: argparse.Namespace) -> int:
    rank, world_size = arguments.rank, world_size_of(arguments)
    per_node = arguments.nproc_per_node
    if per_node is None:
        per_node = math.gcd(8, world_size)
    elif per_node < 1 or world_size % per_node:
        raise UsageError(f"expected --nproc-per-node to divide {world_size}, got {per_node}")
    script = script_of(arguments)

    cuda = emulation.decide(arguments.cuda, script)
    emulation.print_banner(f"mirror mode, rank {rank:,} of {world_size:,}", cuda)
    launcher = os.getpid()
    stdout = sys.stdout  # Scripts silence `print` and `sys.stdout` on every rank but the first.
    options = fakepg.Options(reductions=arguments.reductions)
    with (
        mirroring(rank, world_size, per_node, options),
        patching.applied([] if survey.is_light(script) else [checkpoints.PATCH]),
        emulation.chosen(cuda, True),
        fakepg.record() as recording,
    ):
        status = _run(script)
    if os.getpid() != launcher:  # The script forked, and this is its child.
        return status

    try:
        if arguments.out:
            recording._job = {
                "mode": "mirror",
                "world_size": world_size,
                "torch": torch.__version__,
            }
            recording.save(arguments.out)
    finally:
        stdout.write(f"\nCalls of rank {rank:,} of {world_size:,}:\n{recording}\n")
    return status


def _run(script: Script) -> int:
    sites.start_below_here()
    status = 0
    try:
        script()
    except SystemExit as stop:
        status = exit_status(stop)
    except BaseException as error:
        print(format_error(error), end="", file=sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    join_threads()
    return status
