"""What a dry run adds to a command, in a small folder and in a large one."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from results import heading, row

JOB = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(2):
    model(torch.randn(4, 8, device="cuda")).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
if dist.get_rank() == 0:
    os.rename("checkpoint.pt", "previous.pt")
    torch.save(model.state_dict(), "checkpoint.pt")
    os.replace("previous.pt", "checkpoint.pt")
"""
SWAP = "mv checkpoint.pt previous.pt; echo new > checkpoint.pt; mv previous.pt checkpoint.pt"
LOOKS = 20_000
LOOKING = f"import os\nfor _ in range({LOOKS}): os.stat('train.py')"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
# Each runs in a process that has imported fakepg, since that takes seconds which vary.
TIMED = """
import sys, time
from fakepg._cli import {0}, main
import fakepg._world.commands, fakepg._world.forking
if "{0}" in ("check", "plan"):
    import torch._dynamo, torch.distributed.fsdp
start = time.perf_counter()
assert main(sys.argv[1:]) == 0
print(time.perf_counter() - start, flush=True)
import os; os._exit(0)
"""


def seconds(folder: Path, name: str, *words: str) -> float:
    command = [sys.executable, "-c", TIMED.format(name), name, *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def compare(case: str, folder: Path, name: str, *words: str, turns: int = 5) -> None:
    flags = ("--dry-run", "--no-dry-run")
    times = [[seconds(folder, name, flag, *words) for flag in flags] for _ in range(turns)]
    dry, real = map(statistics.median, zip(*times, strict=True))
    added = statistics.median(one - other for one, other in times)
    row(case, [f"{dry:.2f} s", f"{real:.2f} s"], f"{added:+.2f} s")


def fill(folder: Path, files: int, size: int) -> Path:
    folder.mkdir()
    (folder / "train.py").write_text(JOB)
    with open(folder / "checkpoint.pt", "wb") as file:
        file.truncate(size)
    for number in range(files):
        (folder / f"{number}.jpg").touch()
    return folder


if __name__ == "__main__":
    heading("dry run", "`--no-dry-run`")
    with tempfile.TemporaryDirectory() as top:
        small, large = fill(Path(top, "s"), 0, 1), fill(Path(top, "l"), 100_000, 100 * 10**9)
        for label, folder in (("small", small), ("large", large)):
            compare(f"`exec` of a shell, {label}", folder, "exec", "--", "sh", "-c", SWAP)
            compare(f"`check`, {label}", folder, "check", "--drills=none", "train.py")
        compare("`plan`, large", large, "plan", "--world-size=8", "train.py")
        compare("`mirror`, large", large, "mirror", "--world-size=8", "train.py")
        words = ("--check", "--drills=none", "--", *TORCHRUN, "train.py")
        compare("`exec --check` of torchrun, large", large, "exec", *words)
        looking = ("--", sys.executable, "-c", LOOKING)
        compare(f"`exec` of {LOOKS:,} calls of `stat`", small, "exec", *looking, turns=3)
