"""Mirror mode against torch's `fake` backend, in one run. Prints a Markdown table."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from results import compare, duration, heading, ratio, row, speedup

import fakepg

RANKS = 16384


def calls() -> None:
    fakepg.init(0, RANKS)
    ours, fake = dist.new_group(), dist.new_group(backend="fake")
    identity = dist.new_group(pg_options=fakepg.Options(reductions="identity"))
    small, large = torch.zeros(16), torch.zeros(16 * RANKS)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def timer(call, group, *tensors):
        return timeit.Timer(lambda: call(*tensors, group=group))

    for case, call, tensors in (
        ("`all_gather_into_tensor` of 16 floats", gather, (large, small)),
        ("`reduce_scatter_tensor` to 16 floats", scatter, (small, large)),
    ):
        speedup(case, *compare(timer(call, ours, *tensors), timer(call, fake, *tensors)))

    *both, peer = compare(*(timer(dist.all_reduce, g, small) for g in (ours, identity, fake)))
    cases = ("`all_reduce` of 16 floats", 'the same, `reductions="identity"`')
    for case, taken in zip(cases, both, strict=True):
        ratio(case, taken, peer)

    reduce = timer(dist.all_reduce, ours, small)
    off, on = compare(reduce, reduce, contexts=(contextlib.nullcontext, fakepg.record))
    more = f"{duration(on - off)} more"
    row("the same, recorded", [duration(on), ""], more)


def start_up() -> None:
    code = (
        "import torch, time; t = time.perf_counter(); import fakepg; print(time.perf_counter()-t)"
    )
    taken = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)
    )
    row("`import fakepg` after torch", [duration(taken), ""])

    with tempfile.TemporaryDirectory() as cache:
        # The flag makes a binary that came with the package not fit.
        unbuilt = {**os.environ, "FAKEPG_CACHE_DIR": cache, "FAKEPG_CXXFLAGS": "-DFIRST_BUILD"}
        start = time.perf_counter()
        command = [sys.executable, "-m", "fakepg", "doctor"]
        subprocess.run(command, env=unbuilt, check=True, capture_output=True)
        taken = time.perf_counter() - start
    row("first build of the core, 2 jobs", [duration(taken), ""])


if __name__ == "__main__":
    os.environ["FAKEPG_CORE"] = "native"
    warnings.simplefilter("ignore")
    heading("fakepg", "`fake`")
    calls()
    start_up()
