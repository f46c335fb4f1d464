"""`fakepg plan`: its own time and memory, and its figures beside torchtitan's published ones."""

import os
import subprocess
import sys
import time
from pathlib import Path

from results import duration, heading, row

import fakepg

HERE = Path(__file__).parent
LLAMA = HERE.parent / "examples/llama3.py"
EIGHT = "--model 8B --batch 2"
SEVENTY = "--model 70B --batch 16 --tp 8 --checkpoint full"
LARGEST = "--model 405B --tp 8 --checkpoint full"
PIPELINE = f"{LARGEST} --batch 32 --pp 8"
# From benchmarks/llama3_h100_202412_torchtitan.md in github.com/pytorch/torchtitan: the GPUs, our
# arguments, what else the run used, its tokens a second on each GPU, and its reserved GiB.
PUBLISHED = [
    (8, EIGHT, "", 5762, 82.4),
    (128, EIGHT, "", 5605, 67.0),
    (8, EIGHT, "compile", 6667, 77.0),
    (128, EIGHT, "compile", 6514, 62.0),
    (8, EIGHT, "compile, float8", 8532, 76.8),
    (128, EIGHT, "compile, float8", 8380, 61.8),
    (8, "--model 8B --tokens 32768 --checkpoint full", "compile, float8", 3890, 83.9),
    (256, SEVENTY, "compile, float8", 829, 71.9),
    (256, SEVENTY, "compile, float8, async TP", 876, 67.6),
    (512, PIPELINE, "compile, float8, async TP", 100, 82.5),
    (512, f"{PIPELINE} --chunks 2", "compile, float8, async TP", 128, 72.7),
    (512, f"{LARGEST} --batch 8 --pp 8 --tokens 32768", "compile, float8, async TP", 76, 75.3),
]


def cost(world_size: int, arguments: str) -> tuple[float, float]:
    """Seconds, and the peak GiB of its largest process."""
    command = [sys.executable, "-m", "fakepg", "plan", f"--world-size={world_size}", LLAMA]
    start = time.perf_counter()
    child = subprocess.Popen(
        [*command, *arguments.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def speed() -> None:
    heading("time", "memory")
    small = sorted(cost(8, EIGHT) for _ in range(3))[1]
    row("8B, 8 ranks", [duration(small[0]), f"{small[1]:.2f} GiB"])
    few, many = cost(128, LARGEST), cost(16384, LARGEST)
    for ranks, (seconds, size) in ((128, few), (16384, many)):
        figures, ratio = [duration(seconds), f"{size:.2f} GiB"], seconds / few[0]
        row(f"405B, {ranks:,} ranks", figures, f"{ratio:.2f}x the time at 128")


def accuracy() -> None:
    names = ["GPUs", "arguments", "the run also used", "tokens/s, theirs", "ours", "step time"]
    names += ["GiB, theirs", "ours", "memory"]
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}")
    plans = {}
    for gpus, arguments, extras, rate, size in PUBLISHED:
        words = arguments.split()
        if (gpus, arguments) not in plans:
            cluster = HERE / "torchtitan_cluster.toml"
            plans[gpus, arguments] = fakepg.plan(
                LLAMA, words, world_size=gpus, cluster=cluster, steps=2
            )
        plan, given = plans[gpus, arguments], dict(zip(words[::2], words[1::2], strict=True))
        batch, tokens, tp, pp = (
            int(given.get(f"--{name}", default))
            for name, default in (("batch", 1), ("tokens", 8192), ("tp", 1), ("pp", 1))
        )
        ours, reserved = (
            batch * tokens / (tp * pp) / plan.step_seconds,
            plan.worst.peak_reserved / 2**30,
        )
        cells = [str(gpus), f"`{arguments}`", extras, f"{rate:,}", f"{ours:,.0f}"]
        cells += [
            f"{rate / ours - 1:+.0%}",
            f"{size}",
            f"{reserved:.1f}",
            f"{reserved / size - 1:+.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for part in (speed, accuracy):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
