import os
import sys

import pytest
import torch.distributed as dist
from backends import ON_GPUS, ON_THE_CPU

from fakepg._compat.internals import has_gpu

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side.


def pytest_configure(config):
    if os.environ.get("FAKEPG_REQUIRE_GPU") == "1" and not has_gpu():
        raise pytest.UsageError("FAKEPG_REQUIRE_GPU=1, and this build of torch sees no GPU")


@pytest.fixture(
    params=[*ON_THE_CPU, *(pytest.param(each, marks=pytest.mark.gpu) for each in ON_GPUS)]
)
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def no_group_left(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
