import functools
import os
import sys

import backends
import pytest
import torch.distributed as dist
import warm
from backends import ON_GPUS, ON_THE_CPU

from fakepg._compat.internals import has_gpu

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side.


def pytest_configure(config):
    warm.remember_environment()
    if os.environ.get("FAKEPG_REQUIRE_GPU") == "1" and not has_gpu():
        raise pytest.UsageError("FAKEPG_REQUIRE_GPU=1, and this build of torch sees no GPU")


@pytest.fixture(
    params=[*ON_THE_CPU, *(pytest.param(each, marks=pytest.mark.gpu) for each in ON_GPUS)]
)
def backend(request):
    return request.param


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def is_real(request):
    if request.param == "real" and not has_gpu():
        pytest.skip("needs a GPU")
    return request.param == "real"


@pytest.fixture
def on_gpus(is_real):
    return functools.partial(backends.with_gpus, is_real)


@pytest.fixture
def on_nccl(is_real):
    return functools.partial(backends.with_nccl, is_real)


@pytest.fixture(autouse=True)
def no_group_left(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
