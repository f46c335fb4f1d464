"""`from_pretrained` under ZeRO 3. With an argument, the first rank loads before the others."""

import contextlib
import os
import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import GPT2Config, GPT2LMHeadModel

os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
torch.manual_seed(0)
folder = f"model{os.environ['RANK']}"
whole = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)).eval()
whole.save_pretrained(folder)

accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3, zero3_init_flag=True))
with accelerator.main_process_first() if sys.argv[1:] else contextlib.nullcontext():
    weight = GPT2LMHeadModel.from_pretrained(folder).lm_head.weight
is_sharded = weight.numel() == 0
weight.all_gather()
print("SHARDED", is_sharded and torch.equal(weight.cpu(), whole.lm_head.weight))
