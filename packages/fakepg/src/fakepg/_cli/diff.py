"""Say what changed in communication and memory, or in values, between two recordings."""

import argparse

from fakepg._cli.arguments import UsageError
from fakepg._model import Run, recording, value_difference
from fakepg._model.values import Values
from fakepg._report import difference


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 if nothing changed, 1 if something did, and 2 on an error."
    )
    parser.add_argument("before")
    parser.add_argument("after")
    about = "compare only the gradients and weights, of two runs that were made with --values"
    parser.add_argument("--values", action="store_true", help=about)
    parser.add_argument(
        "--tolerance",
        type=lambda given: float(given.removesuffix("%")),
        default=0.0,
        metavar="PERCENT",
        help="by how much peak memory may move and count as unchanged (0)",
    )


def _values(run: Run, name: str) -> Values:
    if run.values is None:
        raise UsageError(f"{name} has no values. Record it with `fakepg run --values --out {name}`")
    if not (run.values.steps and run.values.parameters):
        raise UsageError(f"{name} has no values, since its script took no optimizer step")
    return run.values


def main(arguments: argparse.Namespace) -> int:
    if not arguments.tolerance >= 0:
        raise UsageError(f"expected a --tolerance of 0 or more, got {arguments.tolerance}")
    before, after = recording.read(arguments.before), recording.read(arguments.after)
    if arguments.values:
        if arguments.tolerance:
            raise UsageError("--tolerance is for memory. That of --values follows the dtype")
        values = (_values(before, arguments.before), _values(after, arguments.after))
        differs, report, _ = value_difference.compare(*values)
        print(report)
        return int(differs)
    changes = {"Communication": difference.communication(before, after)}
    if before.plan and after.plan:
        changes["Memory"] = difference.memory(before.plan, after.plan, arguments.tolerance / 100)
    for topic, lines in changes.items():
        print(f"{topic} {'changed:' if lines else 'is unchanged.'}", *lines, sep="\n  ")
    if "Memory" not in changes:
        print("Memory is not compared, since only a plan records it.")
    return int(any(changes.values()))
