"""The drills' ranks start with the job's libraries imported, where that changes nothing."""

import os
from pathlib import Path

import pytest
from drilled import PLAIN, START
from test_check import pytestmark  # noqa: F401
from test_drill_resume import resuming

slow = pytest.mark.slow
DRILLS = "--drills=resume,branch,one-rank"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs one of many modules. Each import of it adds a line to a pipe that the test reads."""

    def install(code=""):
        (folder := tmp_path / "module/site-packages/heavy").mkdir(parents=True)
        for number in range(250):
            (folder / f"part{number}.py").touch()
        parts = "".join(f"from . import part{number}\n" for number in range(250))
        counted = f"import os\nwith open('/proc/{os.getpid()}/fd/{writing}', 'w') as pipe:\n"
        (folder / "__init__.py").write_text(f"{counted}    pipe.write('.')\n{parts}{code}")
        monkeypatch.setenv("PYTHONPATH", f"{folder.parent}:{os.environ.get('PYTHONPATH', '')}")
        return lambda: len(os.read(reading, 1000))

    reading, writing = os.pipe()
    yield install
    os.close(reading), os.close(writing)


def check(cli, *parts, before=""):
    job = "".join([before, "import heavy\n", START, *(parts or (PLAIN, resuming()))])
    return cli("check", "--nproc-per-node=2", DRILLS, "train.py", script=job)


@slow
def test_a_library_is_imported_once_for_all_drills_and_writes_no_real_file(cli, library, tmp_path):
    imports = library(
        "import torch\nfrom torch import manual_seed\n"
        "os.environ['HEAVY'], HAS_GPU = 'on', torch.cuda.is_available()\n"
        "os.makedirs('cache', exist_ok=True)\n"
    )
    asserts = "assert heavy.HAS_GPU and os.environ['HEAVY'] == 'on' and os.path.isdir('cache')\n"
    asserts += "assert heavy.manual_seed is torch.manual_seed\n"
    done = check(cli, asserts, PLAIN, resuming())
    assert (done.returncode, done.stdout.count("(held)")) == (0, 3), done.stdout + done.stderr
    assert (
        imports() == 2 + 2 + 1
    )  # The ranks of the first run and of the control, and the template.
    assert not Path(tmp_path, "cache").exists()


@slow
@pytest.mark.parametrize(
    ("before", "code"),
    [
        ("", "SIZE = os.environ.get('WORLD_SIZE', '0')"),
        ("", "import torch; SIZE = torch.cuda.device_count()"),
        ("import os; os.environ['LATE'] = '1'\n", "SIZE = os.environ.get('LATE', '0')"),
        ("import builtins; builtins.size = 1\n", "import builtins as b; SIZE = hasattr(b, 'size')"),
    ],
)
def test_a_library_that_would_load_otherwise_is_left_to_the_ranks(cli, library, before, code):
    imports = library(code)
    done = check(cli, "assert int(heavy.SIZE)\n", PLAIN, resuming(), before=before)
    assert (done.returncode, done.stdout.count("(held)")) == (0, 3), done.stdout + done.stderr
    assert imports() > 10
