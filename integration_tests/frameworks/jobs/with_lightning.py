"""Lightning's Trainer. The argument is its strategy.

With STEPS set, it resumes from the checkpoint that it finds, and replaces that. With SAVE_STEPS, it
saves that often.
"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        self.print("LOSS", self.all_gather(loss.detach()).mean().item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
loader = DataLoader(TensorDataset(*torch.randn(2, 1024, 64)), batch_size=4)
every = int(os.getenv("SAVE_STEPS", "0"))
trainer = lightning.Trainer(
    accelerator="cuda" if torch.cuda.is_available() else "cpu",
    strategy=sys.argv[1],
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=int(os.getenv("STEPS", "3")),
    enable_progress_bar=False,
    callbacks=[
        ModelCheckpoint(".", "last", every_n_train_steps=every, enable_version_counter=False)
    ]
    if every
    else [],
)
trainer.fit(Model(), loader, ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None)
if "STEPS" in os.environ:
    trainer.save_checkpoint("last.ckpt")
