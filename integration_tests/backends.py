"""The back ends of the matrix. Each runs `body(device, *args)` on every rank."""

import functools
import os
import tempfile

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import fakepg
from fakepg._compat.internals import has_gpu
from fakepg._world import checker, spawn

ON_THE_CPU = ("world-gloo", "world-nccl", "gloo")
ON_GPUS = ("world-cuda", "nccl")


def run(backend, body, size, *args):
    """Each rank's result. With no GPU, world-cuda runs its bodies on virtual ones."""
    by_value(body)

    def call():
        if backend not in ON_GPUS:
            return body("cpu", *args)
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        return body("cuda", *args)

    if backend.startswith("world"):
        rules = "gloo" if backend == "world-gloo" else "nccl"
        return fakepg.spawn(call, size, semantics=rules, cuda=backend == "world-cuda")
    if backend == "nccl" and not has_gpu():
        pytest.skip("NCCL needs a GPU")
    if backend == "nccl" and size > torch.cuda.device_count() and (why := refusal_to_share()):
        pytest.skip(f"there are fewer than {size} GPUs, and NCCL's ranks cannot share one: {why}")
    return on_real_processes(backend, call, size)


def run_function(body, size, **options):
    return spawn.returned_by(spawn.run_function(body, spawn.config_for(size, **options)))


def by_value(body):
    cloudpickle.register_pickle_by_value(__import__(body.__module__))
    return body


def with_gpus(is_real, body, gpus=1):
    """Runs `body` in one process."""
    if is_real and torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    by_value(body)
    cuda = "real" if is_real else "virtual"
    run_function(lambda: dist.get_rank() or body(), 1 if is_real else gpus, cuda=cuda)


def with_nccl(is_real, body, is_bound=False, size=2, timeout=240):
    """Runs `body` on the ranks of ProcessGroupNCCL, also where torch has a newer default."""
    if is_real and torch.cuda.device_count() < size and (why := refusal_to_share()):
        pytest.skip(f"there are fewer than {size} GPUs, and NCCL's ranks cannot share one: {why}")
    by_value(body)
    with tempfile.TemporaryDirectory() as folder:

        def call():
            rank, url = dist.get_rank(), f"file://{folder}/store"
            torch.cuda.set_device(gpu := torch.device("cuda", rank % torch.cuda.device_count()))
            dist.destroy_process_group()
            bound = gpu if is_bound else None
            dist.init_process_group("nccl", url, None, size, rank, device_id=bound)
            body()

        if is_real:
            return on_real_processes("nccl", call, size, timeout, TORCH_DIST_USE_NCCL2="0")
        environment = {"TORCH_DIST_USE_NCCL2": "0"}
        return run_function(call, size, cuda="virtual", environment=environment)


def checked(body, size=2, ignore=()):
    """What `check` finds for a body on virtual GPUs."""
    by_value(body)

    def call():
        torch.cuda.set_device(dist.get_rank())
        body()

    config = spawn.config_for(size, checks=True, ignore=ignore, cuda="virtual")
    return checker.report_of(spawn.run_function(call, config))


def on_real_processes(backend, call, size, timeout=240, **environment):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        return run_function(
            call,
            size,
            real_backend=(backend, f"file://{folder}/store"),
            environment={**loopback, **os.environ, **environment},
            timeout=timeout,
        )


def sum_on_one_gpu():
    """What each of two ranks of NCCL gets for 1 + 2, on the same GPU."""

    def total():
        dist.all_reduce(x := torch.tensor([1 + dist.get_rank()], device="cuda"))
        return x.item()

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return on_real_processes("nccl", total, 2, timeout=90, CUDA_VISIBLE_DEVICES=first)


@functools.cache
def refusal_to_share():
    """NCCL's error, if it has one. test_gpu.py then fails, so the skips do not go unnoticed."""
    try:
        sum_on_one_gpu()
    except dist.DistBackendError as error:
        return " ".join(str(error).split())[:300]
    return None
