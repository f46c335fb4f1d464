"""Say which core is in use, for which torch, and why. Compiles the core if it is missing."""

import argparse
import platform
import shlex
import tempfile
import warnings

import torch

from fakepg._backend import core as loader
from fakepg._backend.core import build, cache
from fakepg._cli.arguments import UsageError
from fakepg._compat import versions
from fakepg._sandbox import dry_run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 where the C++ core is not in use."


def main(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report below gives the reason.
        try:
            core = loader.load()
        except (ValueError, RuntimeError) as error:
            raise UsageError(error) from None
    try:
        compiler = shlex.join(build.compiler())
    except build.BuildError:
        compiler = "none"
    facts = {
        "fakepg": versions.of_fakepg(),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__} ({torch.version.git_version[:10]})",
        "tested": f"no: {caveat}" if (caveat := versions.caveat()) else "yes",
        "core": "C++" if core.native else "pure Python",
        "why": core.reason,
        "binary": core.binary or "none",
        "compiler": compiler,
        "cache": cache.directory(),
        "dry runs": _dry_runs(),
    }
    for name, value in facts.items():
        print(f"{name:<9} {value}")
    return 0 if core.native else 1


def _dry_runs() -> str:
    try:
        with dry_run.started():
            return f"yes: seccomp and ptrace redirect the job's writes to {tempfile.gettempdir()}"
    except OSError as error:
        return f"no: {error}"
