"""`fakepg check` against `fakepg run` on one job, in turns, its memory, and its values' size."""

import contextlib
import gzip
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from results import heading, ratio, row

from fakepg._compat import linux

JOB = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

rank, width, rows = int(os.environ["RANK"]), int(sys.argv[1]), int(sys.argv[2])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
tensor, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
data, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

def summed(x):
    dist.all_reduce(x := x.clone(), group=tensor)
    return x

class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ahead, back):
        ctx.back = back
        return ahead(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None

class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        torch.manual_seed(2 * index + rank % 2)
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.back = summed if index == 9 and "faulty" in sys.argv else torch.clone

    def forward(self, x):
        h = self.down(self.up(Pair.apply(self.norm(x), torch.clone, summed)).relu())
        return x + Pair.apply(h, summed, self.back)

model = DistributedDataParallel(nn.Sequential(*map(Block, range(20))).cuda(), process_group=data)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank // 2)
for step in range(5):
    model(torch.randn(rows, width, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
PARAMETERS, STEPS = 100, 5
LONG_JOB = """
import sys, torch, torch.distributed as dist

class Model(torch.nn.ParameterList):
    def forward(self, x):
        return torch.cat([*self]) @ x

    __call__ = torch.nn.Module.__call__

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(torch.randn(4) for _ in range(300)))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(int(sys.argv[1])):
    model(torch.randn(1200)).square().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def seconds(status: int, *words: object) -> float:
    command, start = [sys.executable, "-m", "fakepg", *map(str, words)], time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Not checked" in done.stdout) == (status, False), done
    return time.perf_counter() - start


def peak_memory(*words: object) -> float:
    """In MiB, of the command and all below it, with each shared page counted once."""
    command, peak = [sys.executable, "-m", "fakepg", *map(str, words)], 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, sum(map(_kibibytes, linux.family(child.pid, linux.processes()))))
            time.sleep(0.1)
    assert child.returncode == 0
    return peak / 1024


def _kibibytes(process: int) -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return 0


if __name__ == "__main__":
    heading("check", "run")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(JOB)
        for width, rows in ((64, 32), (256, 1024)):
            job = ("--nproc-per-node=4", script, width, rows)
            once = ("check", "--drills=none", *job)
            commands = [(0, "run", *job), (0, *once), (1, *once, "faulty")]
            turns = [[seconds(*each) for each in commands] for _ in range(3)]
            run, correct, faulty = map(statistics.median, zip(*turns, strict=True))
            ratio(f"correct, width {width}, {rows:,} rows", correct, run)
            ratio(f"faulty, width {width}, {rows:,} rows", faulty, run)
        sizes = []
        for flags in ([], ["--values"]):
            seconds(0, "run", *flags, "--out", path := Path(folder, "out"), *job)
            sizes.append((path.stat().st_size, len(gzip.decompress(path.read_bytes()))))
        packed, plain = ((b - a) / PARAMETERS / STEPS for a, b in zip(*sizes, strict=True))
        row(
            "values of a parameter in a step",
            ["", ""],
            f"{packed:.0f} B, or {plain:.0f} B unpacked",
        )
        script.write_text(LONG_JOB)
        once = ("check", "--drills=none", "--budget=inf", script)
        long, short = (peak_memory(*once, steps) for steps in (1000, 100))
        sizes_shown = [f"{each:.0f} MiB" for each in (long, short)]
        row("memory of 1,000 steps, and of 100", sizes_shown, f"{long / short:.2f}x")
