"""Runs the Python examples of each page, in order: its tests under pytest, the rest as a script."""

import re
from pathlib import Path

import pytest
import warm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/*.md")]
STARTS_RANKS = re.compile(r"fakepg\.(spawn|check|plan)\(")
AS_A_TEST = """
import runpy, torch.distributed as dist
def test_the_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        runpy.run_path({path!r}, run_name="__main__")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
"""


def examples(are_tests):
    """By page: either its tests, or its other examples as one script."""
    found = {}
    for page in sorted(PAGES):
        blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.S | re.M)
        if code := "\n".join(block for block in blocks if ("def test_" in block) == are_tests):
            found[re.sub(r"\W", "_", str(page.relative_to(ROOT)))] = code
    return found


SCRIPTS, TESTS = examples(are_tests=False), examples(are_tests=True)


@pytest.mark.parametrize(
    "page", [page for page in SCRIPTS if not STARTS_RANKS.search(SCRIPTS[page])]
)
def test_the_examples_of_one_process_run(page, tmp_path):
    (tmp_path / "example.py").write_text(SCRIPTS[page])
    done = warm.python("example.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_examples_that_start_ranks_run(tmp_path):
    """They are one session of pytest, because each process waits seconds for its first world."""
    for page, code in TESTS.items():
        (tmp_path / f"test_{page}.py").write_text(code)
    for page, code in SCRIPTS.items():
        if STARTS_RANKS.search(code):
            (script := tmp_path / f"{page}.py").write_text(code)
            (tmp_path / f"test_script_{page}.py").write_text(AS_A_TEST.format(path=str(script)))
    done = warm.python("-m", "pytest", cwd=tmp_path)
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
    pattern = rf"(?:\$ |bin/)fakepg ({name} [^\n]*)\n(?:```\s+```text\n)?(.*?)(?:\.\.\.\n)?```"
    command, shown = re.search(pattern, (ROOT / page).read_text(), re.S).groups()
    done = warm.cli(*command.split(), cwd=ROOT, merged=True, env={"FAKEPG_DRILLS": ""})
    assert done.returncode == 1
    assert shown in done.stdout
