"""DeepSpeed's ZeRO. The arguments are its stage, and any of "frozen" and "offloaded".

With STEPS set, it resumes from the checkpoint that it finds, and saves another. With SAVE_STEPS, it
saves after that step.
"""

import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 100_000},
}
if "frozen" in sys.argv:
    model[0].weight.requires_grad = False
if "offloaded" in sys.argv:
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    del config["optimizer"]["params"]["torch_adam"]
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
if os.path.exists("out/latest"):
    engine.load_checkpoint("out")
torch.manual_seed(dist.get_rank())
x, y = torch.randn(2, 4, 64).to(engine.device)
for _ in range(3):
    loss = nn.functional.mse_loss(engine(x), y)
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0:
        print("LOSS", loss.item())
    if str(engine.global_steps) == os.getenv("SAVE_STEPS"):
        engine.save_checkpoint("out")
if "STEPS" in os.environ:
    engine.save_checkpoint("out")
