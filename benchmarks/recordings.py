"""Reading a recording against reading one of a tenth of its size, in one run."""

import functools
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from results import duration, heading, row

import fakepg
from fakepg._model.recording import read as read_run
from fakepg._report.page import page
from fakepg._report.trace import trace

USUAL = 20_000


def repeating(calls: int) -> None:
    """A hundred different calls, as in the steps of a job."""
    for index in range(calls):
        dist.all_reduce(torch.empty(index % 100))


def all_different(calls: int) -> None:
    for index in range(calls):
        dist.all_reduce(torch.empty(0, index))


def on_new_groups(calls: int) -> None:
    for _ in range(calls // 100):
        group = dist.new_group()
        for _ in range(100):
            dist.barrier(group)


def read(path: Path) -> None:
    run = read_run(path)
    str(run), page(run, ""), trace(run)


if __name__ == "__main__":
    heading(f"{USUAL:,} calls", "ten times as many")
    with tempfile.TemporaryDirectory() as folder, fakepg.init(0, 1024):
        for job in (repeating, all_different, on_new_groups):
            timers = []
            for calls in (USUAL, 10 * USUAL):
                with fakepg.record() as recording:
                    job(calls)
                recording.save(path := Path(folder, str(calls)))
                timers.append(timeit.Timer(functools.partial(read, path)))
            turns = [[timer.timeit(1) for timer in timers] for _ in range(3)]
            few, many = map(statistics.median, zip(*turns, strict=True))
            case, figures = job.__name__.replace("_", " "), [duration(few), duration(many)]
            row(case, figures, f"{many / few:.1f}x the time")
