"""Small scripts for the tests of drills. A line that ends in `# here` must be blamed."""

import textwrap
from pathlib import Path

import fakepg

START = """\
import math, os, random, signal, sys, time
import numpy as np, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

broken = "broken" in sys.argv
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
fixed = torch.Generator().manual_seed(0)
X, Y = torch.randn(96, 6, generator=fixed), torch.randint(3, (96,), generator=fixed)

def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 3)).cuda()

def batch(step):
    rows = slice(step * 8 + rank, step * 8 + 8, world)
    return X[rows].cuda(), Y[rows].cuda()

def loss_of(model, step):
    x, y = batch(step)
    return F.cross_entropy(model(x), y)

def loader(size, data=TensorDataset(X, Y), **settings):
    return DataLoader(data, size, sampler=DistributedSampler(data), **settings)

def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

def reduced(value, op=dist.ReduceOp.MAX):
    dist.all_reduce(value := torch.as_tensor(value).detach().float().cuda().clone(), op)
    return value

def save(state, path="last.pt"):
    if rank == 0:
        torch.save(state, "new.pt")  # here
        os.replace("new.pt", path)
    dist.barrier()

def saved(path="last.pt"):
    return torch.load(path, map_location="cpu", weights_only=False) if os.path.exists(path) else {}

"""
PLAIN = """
model = DDP(network())
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
"""


def script(*parts):
    (path := Path("train.py")).write_text(START + "".join(map(textwrap.dedent, parts)))
    return path


def drill(name, *parts, args=(), size=2, **settings):
    return fakepg.check(script(*parts), args, world_size=size, drills=[name], **settings)


def holds(name, *parts, outcome="held", **settings):
    """Gives the drill's note."""
    check = drill(name, *parts, **settings)
    assert (check.passed, check.findings) == (True, ()), str(check)
    assert [(each.name, each.outcome) for each in check.drills] == [(name, outcome)], str(check)
    assert (f"Undecided drills: {name}." in str(check).splitlines()[0]) == (outcome == "undecided")
    return check.drills[0].note


def only_finding(name, *parts, **settings):
    """That of the faulty form. The correct one has none."""
    holds(name, *parts, **settings)
    check = drill(name, *parts, args=["broken"], **settings)
    assert len(check.findings) == 1, str(check)
    assert check.findings[0].source.code.endswith("# here"), str(check)
    assert [each.outcome for each in check.drills] == ["found"]
    return check.findings[0]
