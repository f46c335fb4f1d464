"""Hugging Face's Trainer on a small GPT-2. The argument is ddp or fsdp.

With STEPS set, it keeps its last checkpoint, and resumes from the one that it finds. With
SAVE_STEPS, it saves that often.
"""

import glob
import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 128, "n_positions": 16}
model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (1024, 16))]
arguments = TrainingArguments(
    output_dir="out",
    max_steps=int(os.getenv("STEPS", "3")),
    save_steps=int(os.getenv("SAVE_STEPS", "500")),
    save_total_limit=1,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-2,
    logging_steps=1,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
    **{"fsdp": True} if sys.argv[1] == "fsdp" else {},
)
trainer = Trainer(model, arguments, train_dataset=data)
resumes = "STEPS" in os.environ and bool(glob.glob("out/checkpoint-*"))
trainer.train(resume_from_checkpoint=resumes)
if trainer.is_world_process_zero():
    for entry in trainer.state.log_history[:-1]:
        print("LOSS", entry["loss"])
