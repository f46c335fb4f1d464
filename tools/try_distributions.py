"""Installs each file of dist/ outside the checkout, and runs the examples of its own README.

A package is tried with no sibling beside it, in a new environment that starts with only pip and the
torch of this one. With `--git`, `pip install git+URL` is tried too.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(path.name for path in ROOT.glob("packages/*"))
SUITE = "fakepg-suite"
# Python may keep the bytecode that it makes, so that torch is compiled only once.
SETTINGS = {"FAKEPG_CORE": "native", "PYTHONDONTWRITEBYTECODE": "", "GLOO_SOCKET_IFNAME": "lo"}


def run(folder: Path, program: str, *words: object) -> str:
    command = [f"{folder}/fresh/bin/{program}", *map(str, words)]
    done = subprocess.run(
        command, cwd=folder, env={**os.environ, **SETTINGS}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def pip(folder: Path, *words: object) -> None:
    run(folder, "python", "-m", "pip", *words)


def installed_parts(name: str, extras: frozenset[str] = frozenset()) -> set[str]:
    """The entries of site-packages that belong to a distribution, or to one that it requires."""
    distribution = importlib.metadata.distribution(name)
    parts = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
    for needed in map(Requirement, distribution.requires or ()):
        marker = needed.marker
        if marker is None or any(marker.evaluate({"extra": each}) for each in ("", *extras)):
            parts |= installed_parts(needed.name, frozenset(needed.extras))
    return parts


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # They are on different file systems.
        shutil.copy2(source, target)


def make_environment(folder: Path) -> None:
    """Links to the files of torch take a second, where installing it takes most of a minute."""
    venv.create(folder / "fresh", symlinks=True)
    ours, (theirs,) = Path(sysconfig.get_path("purelib")), folder.glob("fresh/lib/*/site-packages")
    for part in installed_parts("torch") | installed_parts("pip"):
        if (ours / part).is_dir():
            shutil.copytree(ours / part, theirs / part, copy_function=link_or_copy)
        else:
            link_or_copy(ours / part, theirs / part)


def built(name: str, suffix: str) -> Path:
    (path,) = ROOT.glob(f"dist/{name.replace('-', '_')}-*{suffix}")
    return path


def attempt(folder: Path, name: str, *requirements: object) -> None:
    pip(folder, "install", "--no-compile", *requirements)
    pip(folder, "check")
    show = f"import importlib.metadata as m; print(m.metadata({name!r})['Description'])"
    examples = re.findall(r"^```python\n(.*?)^```$", run(folder, "python", "-c", show), re.S | re.M)
    if not examples:
        sys.exit(f"the README of {name} has no example")
    (folder / "example.py").write_text(code := "\n".join(examples))
    run(folder, "python", *["-m", "pytest"] * ("def test_" in code), "example.py")
    if name == SUITE:
        run(folder, "fakepg", "mirror", "--world-size=4096", ROOT / "examples/three_dimensions.py")
    pip(folder, "uninstall", "--yes", SUITE, *PACKAGES)
    print(f"{requirements[0]} installs, and its examples run", flush=True)


def attempt_each(suffix: str, with_git: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        make_environment(folder := Path(scratch))
        # fakepg comes last: it brings numpy, which the others must do without.
        for name in sorted(PACKAGES, key="fakepg".__eq__):
            attempt(folder, name, built(name, suffix))
        wheels = [built(name, ".whl") for name in PACKAGES]
        attempt(folder, SUITE, built(SUITE, suffix), *wheels, "pytest")
        if with_git:
            attempt(folder, SUITE, f"git+{ROOT.as_uri()}")


def main(*flags: str) -> None:
    with ThreadPoolExecutor() as pool:
        wheels = pool.submit(attempt_each, ".whl", with_git="--git" in flags)
        sdists = pool.submit(attempt_each, ".tar.gz", with_git=False)
    wheels.result()
    sdists.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
