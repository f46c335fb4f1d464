import functools
import os
import sys
import textwrap

import pytest
import torch.distributed as dist
import warm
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
    warm.remember_environment()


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
    """Runs Python with these arguments in `tmp_path`, after writing `script` to train.py.

    Other keywords are environment variables. The process is new, unless `fresh=False` asks for a
    fork of a warm one: see `test_support/warm.py`.
    """

    def run(*arguments, script=None, stdin="", fresh=True, **environment):
        if script is not None:
            (tmp_path / "train.py").write_text(textwrap.dedent(script).lstrip())
        return warm.python(*arguments, cwd=tmp_path, env=environment, stdin=stdin, fresh=fresh)

    return run


@pytest.fixture
def cli(python):
    """Runs `fakepg` likewise, but in a fork of a warm process unless `fresh=True`."""
    return functools.partial(python, "-m", "fakepg", fresh=False)
