"""Runs the Python examples of each page, in order: its tests under pytest, the rest as a script."""

import re
from pathlib import Path

import pytest
import warm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/*.md")]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", sorted(filter(examples, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_run(page, tmp_path):
    for runner, are_tests in (([], False), (["-m", "pytest"], True)):
        if blocks := [block for block in examples(page) if ("def test_" in block) == are_tests]:
            (tmp_path / "test_page.py").write_text("\n".join(blocks))
            done = warm.python(*runner, "test_page.py", cwd=tmp_path)
            assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", ["packages/pipecomm/README.md", "docs/schedules.md"])
def test_the_drawings_are_the_real_ones(page):
    command, shown = re.search(
        r"\$ python (-m .*?)\n(.*?)```", (ROOT / page).read_text(), re.S
    ).groups()
    done = warm.python(*command.split())
    assert (done.returncode, done.stdout) == (0, shown), done.stderr


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("page", "name"),
    [("README.md", "run"), ("README.md", "check"), ("docs/wrong-results.md", "check")],
)
def test_the_reports_are_the_real_ones(page, name):
    pattern = rf"\$ fakepg ({name} .*?)\n(.*?)(?:\.\.\.\n)?```"
    command, shown = re.search(pattern, (ROOT / page).read_text(), re.S).groups()
    done = warm.cli(*command.split(), cwd=ROOT, merged=True)
    assert done.returncode == 1
    assert shown in done.stdout
