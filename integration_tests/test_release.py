import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fakepg._compat.versions import NEWEST_TESTED

ROOT = Path(__file__).parents[1]
following = runpy.run_path(str(ROOT / "tools/version.py"))["following"]


@pytest.mark.parametrize(
    ("old", "wanted", "new"),
    [
        ("1.9.3", "patch", "1.9.4"),
        ("1.9.3", "minor", "1.10.0"),
        ("1.9.3", "major", "2.0.0"),
        ("1.9.3", "1.10.0rc1", "1.10.0rc1"),
        ("1.10.0rc1", "minor", "1.10.0"),
        ("1.10.1rc1", "minor", "1.11.0"),
    ],
)
def test_the_next_version(old, wanted, new):
    assert following(old, wanted) == new


@pytest.mark.parametrize("wanted", ["1.9.3", "1.9.3rc2", "1.8.10", "v2.0.0", "2.0", "2.00.0", ""])
def test_a_version_must_be_well_formed_and_later(wanted):
    with pytest.raises(ValueError, match="expected"):
        following("1.9.3", wanted)


def test_only_the_tag_of_the_bumped_version_passes(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    (tmp_path / "VERSION").write_text("0.4.1\n")
    commands = ("check v0.5.0", "bump minor", "bump 0.4.9", "check v0.4.1", "check v0.5.0")
    statuses = [
        subprocess.call([sys.executable, tmp_path / "tools/version.py", *each.split()])
        for each in commands
    ]
    assert statuses == [1, 0, 1, 1, 0]


def test_the_workflows_cover_every_package_and_every_version():
    workflows = {path.stem: path.read_text() for path in ROOT.glob(".github/workflows/*")}
    published = re.search(r"project: \[(.*?)\]", workflows["release"])[1].split(", ")
    assert {*published} == {"fakepg-suite", *(path.name for path in ROOT.glob("packages/*"))}
    cells = re.findall(r'\("(3\.\d+)", "(2\.\d+\.\d+)"\)', (ROOT / "noxfile.py").read_text())
    in_ci = re.findall(r'versions\((\S+)\), python: "(\S+)"', workflows["checks"])
    assert {cell[::-1] for cell in cells} == {*in_ci, ("2.13.0", "3.11")}
    assert max(tuple(map(int, torch.split(".")[:2])) for _, torch in cells) == NEWEST_TESTED
