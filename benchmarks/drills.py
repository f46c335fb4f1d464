"""The time of a check with all of its drills, beside that of `run`."""

import statistics
import tempfile
from pathlib import Path

from checking import seconds
from results import heading, ratio

JOB = """
import math, os, signal, sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

width, rows = map(int, sys.argv[1:])
dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
layers = (each for _ in range(8) for each in (nn.Linear(width, width), nn.LayerNorm(width)))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda())
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=20)
parts, start, caught = [model, optimizer, scheduler], 0, []
signal.signal(signal.SIGTERM, lambda *_: caught.append(1))
if os.path.exists("last.pt"):
    start, states = torch.load("last.pt", map_location="cpu")
    for part, state in zip(parts, states):
        part.load_state_dict(state)
data = torch.randn(20 * 16, rows // 8, width)
for step, x in enumerate(DataLoader(data, 8, sampler=DistributedSampler(data))):
    if step < start:
        continue
    (loss := (model(x.cuda()) - x.cuda().sin()).square().mean()).backward()
    optimizer.step(), optimizer.zero_grad(), scheduler.step()
    print(step, loss.item())
    dist.all_reduce(stops := torch.tensor(len(caught), device="cuda"))
    if stops or step % 8 == 7:
        if dist.get_rank() == 0:
            torch.save((step + 1, [each.state_dict() for each in parts]), "new.pt")
            os.replace("new.pt", "last.pt")
        dist.barrier()
    if stops:
        break
"""

if __name__ == "__main__":
    heading("check", "run")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(JOB)
        for width, rows in ((64, 32), (512, 1024)):
            job = ("--nproc-per-node=2", script, width, rows)
            commands = [("run", "--dry-run", *job), ("check", "--drills=all", *job)]
            turns = [[seconds(0, *each) for each in commands] for _ in range(3)]
            run, check = map(statistics.median, zip(*turns, strict=True))
            ratio(f"all drills, width {width}, {rows:,} rows", check, run)
