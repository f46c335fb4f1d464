"""Measures the machines that a job runs on, as the text of a cluster file."""

import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F

from fakepg._compat import c10d
from fakepg._plan.cluster import FORMAT


def _seconds(call: Callable[[], object], device: torch.device, count: int) -> float:
    """Every rank measures at once, as they compute at once in a job."""
    samples = []
    for _ in range(4):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / count)
    return statistics.median(samples[1:])


def _compute(device: torch.device, size: int, count: int) -> dict[str, float]:
    def rate(dtype: torch.dtype, precision: str) -> float:
        torch.set_float32_matmul_precision(precision)
        x = torch.randn(size, size, dtype=dtype, device=device)
        return 2 * size**3 / _seconds(lambda: x @ x, device, count)

    q = torch.randn(1, 16, size, 128, dtype=torch.bfloat16, device=device, requires_grad=True)

    def attend() -> object:
        return torch.autograd.grad(F.scaled_dot_product_attention(q, q, q, is_causal=True), q, q)

    large, small = torch.ones(2, max(size**2, 2**24), device=device), torch.ones(1, device=device)
    return {
        "tf32": rate(torch.float32, "high"),
        "float32": rate(torch.float32, "highest"),
        "bfloat16": rate(torch.bfloat16, "highest"),
        "attention": 7 * q.numel() * size / _seconds(attend, device, count),
        "memory": large.nbytes / _seconds(lambda: large[0].copy_(large[1]), device, count),
        "kernel": _seconds(small.neg_, device, 1000),
    }


def _link(groups: list[list[int]], device: torch.device, size: int) -> list[str]:
    """The latency of a hop and the bandwidth of a ring, from a small all-gather and a large one."""
    if (ranks := len(groups[0])) == 1:
        return ["# Not measured, since the job had no two ranks on such a link."]
    group, _ = dist.new_subgroups_by_enumeration(groups)

    def gather(elements: int, count: int) -> float:
        whole = torch.ones(ranks * elements, device=device)
        part = whole[:elements].clone()
        return _seconds(lambda: c10d.all_gather_single(whole, part, group=group), device, count)

    small, large = gather(1, 50), gather(size // ranks, 3)
    bandwidth = 4 * (size // ranks) * (ranks - 1) / max(large - small, large / 2)
    return [
        f'bandwidth = "{bandwidth / 1e9:.4g} GB/s"',
        f'latency = "{small / (ranks - 1) * 1e6:.4g} us"',
    ]


def measure(base: str) -> str:
    """Every rank of a torchrun job calls this. What it cannot measure is left to `base`."""
    per_node, on_gpu = int(os.environ["LOCAL_WORLD_SIZE"]), dist.get_backend() == "nccl"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    found = _compute(device, *((8192, 20) if on_gpu else (256, 3)))
    everyone = range(dist.get_world_size())
    nodes = [list(everyone[first : first + per_node]) for first in everyone[::per_node]]
    elements = 2**28 if on_gpu else 2**22
    inside = _link(nodes, device, elements)
    across = _link([list(rail) for rail in zip(*nodes, strict=True)], device, elements)
    if on_gpu:
        free, memory = torch.cuda.mem_get_info()
        context = [f'context = "{(memory - free - torch.cuda.memory_reserved()) / 2**20:.0f} MiB"']
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // per_node
        context = ['context = "0 MiB"']
    rates = [
        f'{name} = "{found[name] / 1e12:.4g} TFLOP/s"' for name in ("float32", "tf32", "bfloat16")
    ]
    links = [name for name, lines in (("node", inside), ("network", across)) if lines[1:]]
    lines = [
        f"# From `fakepg calibrate` on {len(everyone)} ranks, with torch {torch.__version__}.",
        "# The rates are those that were reached, so MFU is relative to them.",
        *(f"format = {FORMAT}", f'base = "{base}"', "", "[gpu]"),
        f'memory = "{memory / 2**20:.0f} MiB"',
        f'memory_bandwidth = "{found["memory"] / 1e9:.4g} GB/s"',
        *rates,
        f'kernel_latency = "{found["kernel"] * 1e6:.3g} us"',
        *("", "[efficiency]", *(f'{name} = "100%"' for name in ("matmul", "memory", *links))),
        f'attention = "{100 * min(found["attention"] / found["bfloat16"], 1):.3g}%"',
        *("", "[allowance]", "# This includes the communicators of the measurement.", *context),
        *("", "[node]", f"gpus = {per_node}", *inside),
        *("", "[network]", *across),
    ]
    return "\n".join(lines) + "\n"
