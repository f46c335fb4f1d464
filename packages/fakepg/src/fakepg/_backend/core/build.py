"""Compiles the C++ core for the running Python and torch, with ninja."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import ninja
import torch

from fakepg._compat import linux, versions

_BYTES_PER_JOB = 3 * 2**29
_PROGRESS = "fakepg: "


class BuildError(Exception):
    """The core cannot be compiled here. The message says why, and what would help."""


def target() -> str:
    """Names this build of torch, this Python and these flags.

    c10d's C++ interface is not ABI-stable, so a binary fits one build of torch only.
    """
    facts = (torch.version.git_version, torch.version.cuda, torch.version.hip, platform.machine())
    digest = hashlib.sha256(repr((facts, sysconfig.get_config_var("SOABI"), _flags())).encode())
    return "torch" + re.sub(r"\W", "_", torch.__version__) + f"-{digest.hexdigest()[:8]}"


def binary_name(sources: Path) -> str:
    """A file name that differs wherever the binary would."""
    digest = hashlib.sha256(b"".join(bytes(name) + text for name, text in _read(sources).items()))
    return f"native-{target()}-{digest.hexdigest()[:12]}.so"


def compiler() -> list[str]:
    """The compiler's command: `CXX`, or the first of the usual ones on `PATH`."""
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not (found := shutil.which(chosen[0])):
            raise BuildError(f"CXX names {chosen[0]}, which is not a program. Fix or unset CXX")
        return [os.path.abspath(found), *chosen[1:]]
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    raise BuildError("there is no C++ compiler on PATH. Install g++ or clang++, or set CXX")


def jobs() -> int:
    return max(1, min(linux.usable_cores(), linux.available_memory() // _BYTES_PER_JOB))


def compile_core(sources: Path, folder: Path, locks: Sequence[int] = ()) -> Path:
    """Build in `folder`, using what is up to date there. The compilers hold `locks` as they run."""
    # ninja goes by times, which an install or a checkout may set back. Those of a copy are ours.
    for name, text in _read(sources).items():
        if not (copy := folder / "csrc" / name).exists() or copy.read_bytes() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)
    _write_variables(folder / "build.ninja")
    _run_ninja(folder, locks)
    return folder / "native.so"


def _read(sources: Path) -> dict[Path, bytes]:
    paths = (path for path in sorted(sources.rglob("*")) if path.suffix in (".h", ".cpp", ".ninja"))
    return {path.relative_to(sources): path.read_bytes() for path in paths}


def _flags() -> list[str]:
    return [
        *("-std=c++20", "-fPIC", "-pthread", "-pipe", "-DNDEBUG"),
        *("-fvisibility=hidden", "-fvisibility-inlines-hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("FAKEPG_CXXFLAGS", "")),
    ]


def _write_variables(path: Path) -> None:
    home, python = Path(torch.__file__).parent, Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").exists():
        raise BuildError(f"{python} has no Python.h. Install Python's headers (python3-dev)")
    headers = (home / "include", home / "include/torch/csrc/api/include", python)
    # No rpath: torch has loaded its libraries by the time that the core is imported.
    libraries = [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    libraries += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    variables = {
        "cxx": [*compiler(), *_flags()],
        "headers": [f"-isystem{each}" for each in headers],
        "libraries": libraries,
    }
    lines = [f"{name} = {ninja.escape(shlex.join(words))}\n" for name, words in variables.items()]
    path.write_bytes(os.fsencode("".join(lines) + "include csrc/core.ninja\n"))


def _run_ninja(folder: Path, locks: Sequence[int]) -> None:
    # Each compiler has a process group of its own, which only ninja ends, and only on SIGTERM. So
    # ninja is kept from the signals for our group, and gets that one however we end.
    try:
        process = subprocess.Popen(
            [os.path.join(ninja.BIN_DIR, "ninja"), f"-j{jobs()}"],
            cwd=folder,
            env={**os.environ, "NINJA_STATUS": f"{_PROGRESS}[%f/%t] "},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            pass_fds=locks,
            start_new_session=True,
            preexec_fn=linux.signal_at_our_death(signal.SIGTERM) if linux.IS_LINUX else None,
        )
    except OSError as error:
        raise BuildError(f"ninja did not start ({error}). Run `pip install ninja`") from error
    output = []
    with process:
        try:
            for line in process.stdout or ():
                if line.startswith(_PROGRESS):
                    print(line, end="", file=sys.stderr, flush=True)
                else:
                    output.append(line.rstrip())
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        errors = [line for line in output if "error" in line] or output
        advice = "The core needs C++20 (g++ 11, clang++ 16 or later); set CXX to choose a compiler"
        headline = f"{compiler()[0]} failed, for torch {torch.__version__}. {advice}"
        raise BuildError("\n".join(filter(None, [headline, *errors[:10], versions.caveat()])))
