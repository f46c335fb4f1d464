"""The virtual GPU, with its streams tracked, against the CPU's own tensors in the same run."""

import functools
import statistics
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from results import compare, heading, ratio, row

import fakepg


def small_operator(device: str) -> timeit.Timer:
    return timeit.Timer("x + x", globals={"x": torch.ones(8, device=device)})


def transformer_step(device: str) -> timeit.Timer:
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).to(device), torch.randn(4, 64, 128).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return timeit.Timer(step)


def on_both(case) -> list[float]:
    torch.set_num_threads(1)
    return compare(case("cuda"), case("cpu"), rounds=61)


def private_memory(device: str) -> int:
    """What this rank does not share with its template, after one all_reduce."""
    dist.all_reduce(x := torch.ones(1, device=device))
    x.item()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_Dirty"))


def start_up() -> None:
    size, samples = 8, {"cuda": [], "cpu": []}
    for _ in range(21):
        for device, found in samples.items():
            start = time.perf_counter()
            memory = fakepg.spawn(private_memory, size, (device,), cuda=device == "cuda")
            found.append((time.perf_counter() - start, statistics.median(memory)))
    (ours, our_memory), (plain, memory) = (
        map(statistics.median, zip(*found, strict=True)) for found in samples.values()
    )
    ratio(f"start {size} ranks and make one all_reduce, warm", ours, plain)
    figures = [f"{each / 2**20:.1f} MiB" for each in (our_memory, memory)]
    row("a rank's own memory", figures, f"{(our_memory - memory) / 2**20:.1f} MiB more")


if __name__ == "__main__":
    heading("virtual GPU", "CPU")
    for name, case in {
        "`x + x` of 8 floats": small_operator,
        "a step of a transformer of 2 layers, 128 wide": transformer_step,
    }.items():
        ratio(name, *fakepg.spawn(functools.partial(on_both, case), 1, cuda=True)[0])
    start_up()
