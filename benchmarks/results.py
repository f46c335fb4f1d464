"""What the benchmarks share: timing in turns, and a table of figures beside their peers'."""

import contextlib
import statistics
import timeit


def compare(*timers: timeit.Timer, contexts=(), rounds: int = 25) -> list[float]:
    """The median time of a call for each timer. They take turns, so that noise falls on all."""
    counts = [max(1, int(0.02 / (timer.timeit(3) / 3))) for timer in timers]
    samples = [[] for _ in timers]
    for _ in range(rounds):
        for index, (timer, count) in enumerate(zip(timers, counts, strict=True)):
            with contexts[index]() if contexts else contextlib.nullcontext():
                timer.timeit(1)
                samples[index].append(timer.timeit(count) / count)
    return [statistics.median(each) for each in samples]


def compare_on_ranks(*calls, number: int, rounds: int) -> list[float]:
    """The same for calls that every rank makes. The order turns too, since the first pays more."""
    import torch.distributed as dist

    samples = [[] for _ in calls]
    for turn in range(-1, rounds):
        for index in sorted(range(len(calls)), key=lambda index: (index + turn) % len(calls)):
            dist.barrier()
            taken = timeit.timeit(calls[index], number=number) / number
            samples[index] += [taken] * (turn >= 0)
    return [statistics.median(each) for each in samples]


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):  # noqa: B007
        if seconds * scale >= 1:
            break
    return f"{seconds * scale:.3g} {unit}"


def heading(*columns: str) -> None:
    names = ["case", *columns, "result"]
    print(f"| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)


def row(case: str, figures: list[str], result: str = "") -> None:
    print(f"| {' | '.join([case, *figures, result])} |", flush=True)


def ratio(case: str, ours: float, peer: float, *others: str) -> None:
    row(case, [duration(ours), duration(peer), *others], f"{ours / peer:.2f}x its time")


def speedup(case: str, ours: float, peer: float, *others: str) -> None:
    row(case, [duration(ours), duration(peer), *others], f"{peer / ours:,.1f}x faster")
