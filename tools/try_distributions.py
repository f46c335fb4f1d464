"""Installs each file of dist/ outside the checkout, and runs the examples of its own README.

The argument is the torch to install. A package is tried with no sibling beside it. With `--git`,
`pip install git+URL` is tried too.
"""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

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


def built(name: str, suffix: str) -> Path:
    (path,) = ROOT.glob(f"dist/{name.replace('-', '_')}-*{suffix}")
    return path


def attempt(folder: Path, name: str, *requirements: object) -> None:
    run(folder, "pip", "install", "--no-compile", *requirements)
    run(folder, "pip", "check")
    show = f"import importlib.metadata as m; print(m.metadata({name!r})['Description'])"
    examples = re.findall(r"^```python\n(.*?)^```$", run(folder, "python", "-c", show), re.S | re.M)
    if not examples:
        sys.exit(f"the README of {name} has no example")
    (folder / "example.py").write_text(code := "\n".join(examples))
    run(folder, "python", *["-m", "pytest"] * ("def test_" in code), "example.py")
    if name == SUITE:
        run(folder, "fakepg", "mirror", "--world-size=4096", ROOT / "examples/three_dimensions.py")
    run(folder, "pip", "uninstall", "--yes", SUITE, *PACKAGES)
    print(f"{requirements[0]} installs, and its examples run", flush=True)


def main(torch: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        venv.create((folder := Path(scratch)) / "fresh", with_pip=True)
        run(folder, "pip", "install", "--no-compile", torch)
        # fakepg comes last: it brings numpy, which the others must do without.
        for name in sorted(PACKAGES, key="fakepg".__eq__):
            for suffix in (".whl", ".tar.gz"):
                attempt(folder, name, built(name, suffix))
        wheels = [built(name, ".whl") for name in PACKAGES]
        for suffix in (".whl", ".tar.gz"):
            attempt(folder, SUITE, built(SUITE, suffix), *wheels, "pytest")
        if "--git" in flags:
            attempt(folder, SUITE, f"git+{ROOT.as_uri()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
