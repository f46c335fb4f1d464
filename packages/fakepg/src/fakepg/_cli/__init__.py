"""The `fakepg` command. Each subcommand is a module with `configure` and `main`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from fakepg._cli import torchrun
from fakepg._cli.arguments import UsageError
from fakepg._compat import cpython, versions
from fakepg._launch import order
from fakepg._model.file import RecordingError

COMMANDS = ("run", "check", "exec", "mirror", "plan", "report", "diff", "calibrate", "doctor")
# These run none of the user's code in their own process.
_ONLY_LAUNCH = ("run", "check", "exec", "plan")
_USE_TORCH = (*_ONLY_LAUNCH, "mirror", "calibrate")


class _Version(argparse.Action):
    """Unlike argparse's own, it looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"fakepg {versions.of_fakepg()}")
        parser.exit()


def command() -> NoReturn:
    words = sys.argv[1:]
    # As part of a command of `exec`, or as a rank, this process is patched. Only `calibrate` is a
    # job that should be. A rank's `sys.orig_argv` is its launcher's, so that cannot be repeated.
    if words[:1] != ["calibrate"] and os.environ.pop(order.VARIABLE, ""):
        os.execv(sys.executable, [sys.executable, "-m", "fakepg", *words])
    if isinstance(sys.stdout, io.TextIOWrapper) and words[:1] != ["mirror"]:
        sys.stdout.reconfigure(errors="backslashreplace")  # A locale may lack "µ".
    status = main(words)
    if words[0] in _ONLY_LAUNCH:
        # Taking torch apart takes most of a second, and after `gc.freeze` triton reports leaks.
        cpython.run_exit_handlers()
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _with_values_joined(words: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """argparse would take the value in `--resume-args --resume` for a flag."""
    index = 1
    while index < len(words) - 1 and words[index].startswith("-") and words[index] != "--":
        if words[index].replace("_", "-") == "--resume-args":
            return [*words[:index], "=".join(words[index : index + 2]), *words[index + 2 :]]
        index += 2 if takes_value.get(words[index]) else 1
    return words


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fakepg", description="Run a distributed PyTorch job on one machine."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    words = [*(sys.argv[1:] if argv is None else argv)]
    names = words[:1] if words and words[0] in COMMANDS else COMMANDS  # Each takes time to import.
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    for name, module in modules.items():
        about = module.__doc__
        module.configure(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    if words[:1] in (["run"], ["check"]):
        words[1:] = torchrun.spelt_out(words[1:], commands.choices[words[0]])
    if words[:1] in (["check"], ["exec"]):
        words = _with_values_joined(words, cpython.flags_of(commands.choices[words[0]]))
    arguments = parser.parse_args(words)
    arguments.given = words
    status = 1
    try:
        status = modules[arguments.command].main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `fakepg report run.fakepg | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, RecordingError, OSError) as error:
        print(f"fakepg {arguments.command}: {error}", file=sys.stderr)
        status = 2
    finally:
        if status and arguments.command in _USE_TORCH and (caveat := versions.caveat()):
            print(f"fakepg: {caveat}", file=sys.stderr)
    return status
