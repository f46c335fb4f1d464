import os
import subprocess
import sys
import textwrap

import pytest
import torch.distributed as dist
from hypothesis import HealthCheck, settings

from fakepg._backend import groups

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def pytest_configure(config):
    # Old names of calls that every supported torch has.
    config.addinivalue_line("filterwarnings", "ignore:`torch.distributed:FutureWarning")


@pytest.fixture(scope="session", autouse=True)
def native_core():
    """Compile before the first test, and never let the fallback pass for the core."""
    assert groups.native_core() is not None


@pytest.fixture(params=["native", "python"])
def core(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(groups, "native_core", lambda: None)
    return request.param


@pytest.fixture(autouse=True)
def no_group_left(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def python(tmp_path):
    """Runs Python with these arguments in `tmp_path`, after writing `script` to train.py."""

    def run(*arguments, script=None, stdin="", **environment):
        if script is not None:
            (tmp_path / "train.py").write_text(textwrap.dedent(script).lstrip())
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **environment},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run


@pytest.fixture
def cli(python):
    return lambda *arguments, **settings: python("-m", "fakepg", *arguments, **settings)
