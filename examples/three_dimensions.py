"""A GPT with data, tensor and pipeline parallelism, from disttypes and pipecomm.

    torchrun --nproc-per-node 8 three_dimensions.py
    fakepg run --nproc-per-node 8 three_dimensions.py
    fakepg mirror --world-size 4096 --rank 4095 three_dimensions.py
    fakepg plan --world-size 4096 three_dimensions.py

Between layers, activations are replicated over the tensor-parallel group. Inside them each rank has
a share of the heads, of the MLP's width or of the vocabulary.
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import disttypes
import pipecomm
from disttypes import PartialTensor, ReplicatedTensor

SCHEDULES = ("gpipe", "one_f_one_b", "interleaved", "zb_h1", "zb_v", "dualpipe_v")

# The model, as one process runs it.


class Embedding(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.words = nn.Embedding(args.vocabulary, args.width)
        self.positions = nn.Parameter(torch.randn(args.tokens, args.width))

    def forward(self, tokens):
        return self.words(tokens) + self.positions


class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        width, self.head_size = args.width, args.width // args.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 3, self.head_size))
        attended = F.scaled_dot_product_attention(*qkv.permute(3, 0, 2, 1, 4), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Head(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.norm = nn.LayerNorm(args.width)
        self.logits = nn.Linear(args.width, args.vocabulary, bias=False)

    def forward(self, x):
        return self.logits(self.norm(x))


def make_layer(args, index):
    """The embedding is layer 0, and the head is the last. Each has a seed of its own."""
    torch.manual_seed(index)
    kind = Embedding if index == 0 else Block if index <= args.blocks else Head
    return kind(args).to(getattr(torch, args.dtype))


def make_batch(args, step, replica):
    """Tokens that count upward, and the token that follows each."""
    seed = torch.Generator().manual_seed(step * 2**20 + replica)
    starts = torch.randint(args.vocabulary, (args.batch, 1), generator=seed)
    tokens = (starts + torch.arange(args.tokens + 1)) % args.vocabulary
    return tokens[:, :-1], tokens[:, 1:]


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


# Tensor parallelism.


def share(weight, dim, group):
    chunk = weight.detach().chunk(group.size(), dim)[group.rank()]
    return nn.Parameter(chunk.clone(memory_format=torch.contiguous_format))


class Columns(nn.Module):
    """A linear layer from a replicated input to a share of the output."""

    def __init__(self, whole, group):
        super().__init__()
        self.weight = share(whole.weight, 0, group)

    def forward(self, x):
        return F.linear(x.to_local(), self.weight)


class Rows(nn.Module):
    """A linear layer from a share of the input to a replicated output."""

    def __init__(self, whole, group):
        super().__init__()
        self.group, self.weight = group, share(whole.weight, 1, group)
        self.bias = nn.Parameter(ReplicatedTensor(whole.bias.detach(), group))

    def forward(self, x):
        return (PartialTensor(F.linear(x, self.weight), self.group) + self.bias).reduce()


def split(layer, group):
    for name, child in layer.named_children():
        if isinstance(child, nn.Linear):
            setattr(layer, name, (Rows if name in ("out", "down") else Columns)(child, group))
        else:
            disttypes.replicate(child, group)
    return disttypes.replicate(layer, group) if isinstance(layer, Embedding) else layer


# Pipeline and data parallelism.


class Stage(nn.Module):
    def __init__(self, args, index, count, group, device):
        super().__init__()
        layers = args.blocks + 2
        mine = range(layers * index // count, layers * (index + 1) // count)
        self.group, self.is_last = group, index == count - 1
        self.layers = nn.ModuleDict(
            {str(i): split(make_layer(args, i).to(device), group) for i in mine}
        )

    def forward(self, x):
        x = ReplicatedTensor(x, self.group)  # A type does not travel between stages.
        for layer in self.layers.values():
            x = layer(x)
        return disttypes.all_gather(x, -1, self.group) if self.is_last else x


def train(args, device):
    """Returns each step's loss, on the last stage's ranks, and this rank's stages."""
    shape = (args.pp, dist.get_world_size() // (args.pp * args.tp), args.tp)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("pp", "dp", "tp"))
    pp, dp, tp = mesh.get_all_groups()

    schedule = getattr(pipecomm, args.schedule)(args.pp, args.microbatches)
    placed = pipecomm.check(schedule).stages
    count = sum(map(len, placed))
    stages = nn.ModuleList(Stage(args, index, count, tp, device) for index in placed[pp.rank()])
    activation = functools.partial(
        torch.empty, dtype=getattr(torch, args.dtype), device="meta", requires_grad=True
    )
    pipeline = pipecomm.Pipeline(
        [DistributedDataParallel(stage, process_group=dp) for stage in stages],
        schedule,
        lambda logits, labels: loss_of(logits, ReplicatedTensor(labels, tp)),
        group=mesh["pp"],
        tensor_group=tp,
        output_like=lambda stage, tokens: activation(*tokens.shape, args.width),
    )
    optimizer = torch.optim.AdamW(stages.parameters(), lr=3e-3)

    losses = []
    for step in range(args.steps):
        optimizer.zero_grad()
        loss = pipeline.step(*(each.to(device) for each in make_batch(args, step, dp.rank())))
        optimizer.step()
        if loss is not None:
            losses.append(PartialTensor(loss, dp, dist.ReduceOp.AVG).reduce().item())
            if dp.rank() == tp.rank() == 0:
                print(f"step {step}: loss {losses[-1]:.6f}")
    return losses, stages


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedule", choices=SCHEDULES, default="one_f_one_b")
    parser.add_argument("--dtype", choices=("float64", "float32", "bfloat16"), default="float32")
    sizes = {"vocabulary": 64, "width": 32, "heads": 4, "blocks": 2, "tokens": 8, "batch": 4}
    for name, default in {**sizes, "tp": 2, "pp": 2, "microbatches": 2, "steps": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(words)
    if args.heads % args.tp or args.vocabulary % args.tp:
        parser.error("--tp must divide --heads and --vocabulary")
    return args


def main():
    args, on_gpu = parse(), torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(args, "cuda" if on_gpu else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
