"""Runs a function on real gloo processes, in which fakepg has no part."""

import datetime
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist


def _rank(rank, world_size, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    fn, args = pickle.loads(Path(folder, "job").read_bytes())
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=120),
    )
    torch.save(fn(*args), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def on_gloo(fn, world_size, *args):
    import warm  # Only pytest's process has its folder on the path.

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(pickle.dumps((fn, args)))
        done = warm.python(__file__, world_size, folder, *sys.path)
        assert done.returncode == 0, done.stderr
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(world_size)]


if __name__ == "__main__":
    size, folder = int(sys.argv[1]), sys.argv[2]
    sys.path += sys.argv[3:]  # The function's module may import from the caller's folders.
    torch.multiprocessing.start_processes(_rank, (size, folder), nprocs=size, start_method="fork")
