"""Say what changed in communication and memory between two recordings."""

import argparse

from fakepg._cli.arguments import UsageError
from fakepg._model import recording
from fakepg._report import difference


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 if nothing changed, 1 if something did, and 2 on an error."
    )
    parser.add_argument("before")
    parser.add_argument("after")
    parser.add_argument(
        "--tolerance",
        type=lambda given: float(given.removesuffix("%")),
        default=0.0,
        metavar="PERCENT",
        help="by how much peak memory may move and count as unchanged (0)",
    )


def main(arguments: argparse.Namespace) -> int:
    if not arguments.tolerance >= 0:
        raise UsageError(f"expected a --tolerance of 0 or more, got {arguments.tolerance}")
    before, after = recording.read(arguments.before), recording.read(arguments.after)
    changes = {"Communication": difference.communication(before, after)}
    if before.plan and after.plan:
        changes["Memory"] = difference.memory(before.plan, after.plan, arguments.tolerance / 100)
    for topic, lines in changes.items():
        print(f"{topic} {'changed:' if lines else 'is unchanged.'}", *lines, sep="\n  ")
    if "Memory" not in changes:
        print("Memory is not compared, since only a plan records it.")
    return int(any(changes.values()))
