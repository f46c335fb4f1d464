"""megatron-core's GPT, with its tensor-parallel layers and its 1F1B schedule.

The arguments are the sizes of tensor and of pipeline parallelism. The other ranks are replicas.
With STEPS set, it starts from the weights that it finds, and saves its own.
"""

import os
import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

tp, pp = map(int, sys.argv[1:])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(tp, pp)
tensor_parallel.model_parallel_cuda_manual_seed(0)
torch.manual_seed(0)

config = TransformerConfig(
    num_layers=2,
    hidden_size=64,
    num_attention_heads=4,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    tensor_model_parallel_size=tp,
    pipeline_model_parallel_size=pp,
    pipeline_dtype=torch.float32,
    use_cpu_initialization=True,
    finalize_model_grads_func=finalize_model_grads,
)
is_last = parallel_state.is_pipeline_last_stage()
model = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    vocab_size=128,
    max_sequence_length=16,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=is_last,
).cuda()
if os.path.exists(checkpoint := f"rank-{dist.get_rank()}.pt"):
    model.load_state_dict(torch.load(checkpoint))
model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2), [model])
tokens = torch.randint(16, (2, 17), generator=torch.Generator().manual_seed(0)).cuda()


def forward_step(data, model):
    positions = torch.arange(16, device="cuda").expand(2, 16)
    hidden = torch.ones(1, 1, 16, 16, dtype=torch.bool, device="cuda").triu(1)
    output = model(tokens[:, :-1], positions, hidden, labels=tokens[:, 1:])
    return output, lambda losses: (losses.mean(), losses.mean().item())


for _ in range(3):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=16,
        micro_batch_size=2,
    )
    optimizer.step()
    if is_last and dist.get_rank() == dist.get_world_size() - 1:
        print("LOSS", sum(losses) / len(losses))
if "STEPS" in os.environ:
    torch.save(model.module.state_dict(), checkpoint)
