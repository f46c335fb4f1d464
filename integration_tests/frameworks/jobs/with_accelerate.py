"""A loop under accelerate. The argument is ddp, fsdp1 or fsdp2.

With STEPS set, it resumes from the checkpoint that it finds, but not its place in the data. With
SAVE_STEPS, it saves after that step.
"""

import os
import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

version = {"ddp": None, "fsdp1": 1, "fsdp2": 2}[sys.argv[1]]
plugin = version and FullyShardedDataParallelPlugin(fsdp_version=version, use_orig_params=True)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), fsdp_plugin=plugin)
set_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
loader = DataLoader(TensorDataset(*torch.randn(2, 1024, 64)), batch_size=4, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if "STEPS" in os.environ and os.path.exists("out"):
    accelerator.load_state("out")
for step, (x, y) in zip(range(1, 4), loader, strict=False):
    loss = nn.functional.mse_loss(model(x), y)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print("LOSS", accelerator.gather(loss.detach()).mean().item())
    if str(step) == os.getenv("SAVE_STEPS"):
        accelerator.save_state("out")
accelerator.save_state("out")
accelerator.end_training()
