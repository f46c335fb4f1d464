"""Run every rank of an unchanged script, as run does, and say whether its training is right."""

import argparse

from fakepg._cli import run, torchrun, worlds

_RANKS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    worlds.add_check_flags(parser)
    run.configure(parser)
    parser.set_defaults(check=True, nproc_per_node=torchrun.variable("--nproc-per-node"))
    parser.epilog = (
        "The exit status is 0 for a pass, 1 for a failure and 2 if the check is inconclusive. "
        f"With no size given, the job has {_RANKS} ranks. {parser.epilog}"
    )


def main(arguments: argparse.Namespace) -> int:
    if arguments.nproc_per_node is None:
        has_nodes = arguments.nnodes.rpartition(":")[2] != "1"
        arguments.nproc_per_node = "1" if has_nodes else str(_RANKS)
    return run.main(arguments)
