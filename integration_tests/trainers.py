"""Hand-written trainers of one model, each with switches for faults.

    trainers.py LAYOUT [SITE:CHANGE]

LAYOUT is `one`, or any of `dp`, `tp`, `sp`, `pp` and `zero` joined by `+`, with two ranks each.
`vocabulary`, `recompute`, `float8` and `overlap` can be joined on too, and take no ranks. Every
correct layout trains as `one` does, and on one rank every axis has one place. A change is
`omit`, `double` or `misdirect`.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, BATCH, TOKENS, STEPS, MICROBATCHES, BLOCKS = 16, 8, 8, 4, 3, 2, 2
AXES = {"dp", "tp", "sp", "pp", "zero"}


class Job:
    """A rank's place, and every collective, scale and seed, which all go through `at`."""

    def __init__(self, layout, mutation=""):
        self.parts, self.reached = set(layout.split("+")), {}
        self.parts -= AXES if dist.get_world_size() == 1 else set()
        self.site, _, self.change = mutation.partition(":")
        used = {"dp": {"dp", "zero"}, "pp": {"pp"}, "tp": {"tp", "sp"}}
        self.sizes = {axis: 2 if self.parts & names else 1 for axis, names in used.items()}
        ranks = torch.arange(dist.get_world_size()).view(*self.sizes.values())
        self.groups, self.places = {}, {}
        for dim, (axis, size) in enumerate(self.sizes.items()):
            for members in ranks.movedim(dim, -1).reshape(-1, size).tolist():
                group = dist.new_group(members)
                if dist.get_rank() in members:
                    self.groups[axis], self.places[axis] = group, members.index(dist.get_rank())
        self.device = "cuda" if torch.cuda.is_available() else "cpu"

    def at(self, site, *changes):
        """What to do at a site: None, or one of the changes that it offers."""
        self.reached.update(dict.fromkeys(f"{site}:{each}" for each in changes))
        return self.change if site == self.site else None

    def sum(self, site, x, axis):
        if self.sizes[axis] > 1:
            change, x = self.at(site, "omit", "double", "misdirect"), x.contiguous().clone()
            # With one axis there is no other group, so a call is misdirected to another reduction.
            other = next(
                (self.groups[a] for a, n in self.sizes.items() if a != axis and n > 1), None
            )
            for _ in range({"omit": 0, "double": 2}.get(change, 1)):
                if "overlap" in self.parts and site == "enter-back":
                    work = dist.all_reduce(x, group=self.groups[axis], async_op=True)
                    self.at("wait", "omit") or work.wait()
                elif change != "misdirect":
                    dist.all_reduce(x, group=self.groups[axis])
                elif other and "pp" not in self.parts:
                    dist.all_reduce(x, group=other)
                else:
                    dist.all_reduce(x, dist.ReduceOp.AVG, self.groups[axis])
        return x

    def gather(self, site, x):
        """The whole sequence, from each rank's half."""
        change, halves = self.at(site, "omit", "misdirect"), [torch.empty_like(x) for _ in range(2)]
        if change == "omit":
            return torch.cat([x, x], 1)
        dist.all_gather(halves, x.contiguous(), self.groups["tp"])
        return torch.cat(halves[:: -1 if change else 1], 1)

    def scatter(self, site, x):
        """This rank's half of the sequence, summed."""
        change = self.at(site, "omit", "double", "misdirect")
        halves = [each.contiguous() for each in x.chunk(2, 1)]
        if change == "omit":
            return halves[self.places["tp"]].clone()
        for each in halves if change == "double" else ():
            dist.all_reduce(each, group=self.groups["tp"])
        out = torch.empty_like(halves[0])
        dist.reduce_scatter(
            out, halves[:: -1 if change == "misdirect" else 1], group=self.groups["tp"]
        )
        return out

    def divide(self, site, x, by):
        return (
            x / by ** {"omit": 0, "double": 2}.get(self.at(site, "omit", "double"), 1)
            if by > 1
            else x
        )

    def half(self, x, dim, axis):
        return x.chunk(self.sizes[axis], dim)[self.places[axis]]


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ahead, back):
        ctx.back = back
        return ahead(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None


def as_float8(x, largest):
    return (x * (448 / largest)).to(torch.float8_e4m3fn).float() * (largest / 448)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, compute, job):
        ctx.compute, ctx.x = compute, x.roll(1, 0) if job.at("saved", "misdirect") else x
        if job.at("saved-cast", "misdirect"):
            ctx.x = as_float8(x, x.abs().max())
        return compute(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.compute(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return x.grad, None, None


class Block(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.norm = job, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        for layer, name, dim in [
            (self.up, "weight", 0),
            (self.up, "bias", 0),
            (self.down, "weight", 1),
        ]:
            whole = getattr(layer, name).detach()
            setattr(layer, name, nn.Parameter(job.half(whole, dim, "tp").clone()))

    def hidden(self, x):
        job, h = self.job, self.up(x).tanh().cumsum(1)  # The sum mixes the tokens.
        if "float8" in job.parts:
            largest = h.detach().abs().max()
            dist.all_reduce(
                largest,
                dist.ReduceOp.MAX,
                job.groups["dp" if job.at("amax", "misdirect") else "tp"],
            )
            h = h + (as_float8(h, largest) - h).detach()
        return h

    def forward(self, x):
        job, h = self.job, self.norm(x)
        if "sp" in job.parts:
            h = Pair.apply(
                h, lambda x: job.gather("enter", x), lambda g: job.scatter("enter-back", g)
            )
        elif "tp" in job.parts:
            h = Pair.apply(h, torch.clone, lambda g: job.sum("enter-back", g, "tp"))
        h = Recomputed.apply(h, self.hidden, job) if "recompute" in job.parts else self.hidden(h)
        h = F.linear(h, self.down.weight)
        if "sp" in job.parts:
            h = Pair.apply(
                h, lambda x: job.scatter("leave", x), lambda g: job.gather("leave-back", g)
            )
        elif "tp" in job.parts:
            sums_again = job.at("leave-back", "double")
            back = (lambda g: job.sum("again", g, "tp")) if sums_again else torch.clone
            h = Pair.apply(h, lambda x: job.sum("leave", x, "tp"), back)
        return x + h + self.down.bias


class Model(nn.Module):
    """The embedding and the output layer share their weight."""

    def __init__(self, job):
        super().__init__()
        self.job, self.words = job, nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block(job) for index in range(BLOCKS)})
        self.bias = nn.Parameter(torch.randn(WORDS))
        self.is_first, self.is_last = job.places["pp"] == 0, job.places["pp"] == job.sizes["pp"] - 1
        if "pp" in job.parts:
            stage = job.places["pp"] * (not job.at("stages", "misdirect"))
            del self.blocks[str(1 - stage)]
            self.bias = self.bias if self.is_last else None

    def embed(self, tokens):
        if not {"vocabulary", "tp"} <= (job := self.job).parts:
            return self.words(tokens)
        first = job.places["tp"] * WORDS // 2
        is_ours = (first <= tokens) & (
            tokens < first + WORDS // 2 + bool(job.at("mask", "misdirect"))
        )
        table = Pair.apply(self.words.weight, torch.clone, lambda g: job.sum("table", g, "tp"))
        rows = F.embedding(tokens, table) * is_ours[..., None]
        return Pair.apply(rows, lambda x: job.sum("rows", x, "tp"), torch.clone)

    def forward(self, x):
        x = self.embed(x) if self.is_first else x
        for block in self.blocks.values():
            x = block(x)
        return F.linear(x, self.words.weight, self.bias) if self.is_last else x


def batches(job, step):
    by_rank = dist.get_world_size() > 1 and job.at("data-seed", "misdirect")
    seed = torch.Generator().manual_seed(step + 100 * dist.get_rank() * bool(by_rank))
    tokens = torch.randint(WORDS, (2, BATCH, TOKENS), generator=seed).to(job.device)
    if job.sizes["dp"] > 1:
        tokens = tokens[:, : BATCH // 2] if job.at("sampler", "omit") else job.half(tokens, 1, "dp")
    return (job.half(tokens, 2, "tp") if "sp" in job.parts else tokens).chunk(MICROBATCHES, 1)


def loss_of(job, logits, labels):
    loss = job.divide(
        "microbatches", F.cross_entropy(logits.flatten(0, 1), labels.flatten()), MICROBATCHES
    )
    return job.divide("tokens", loss, 2) if "sp" in job.parts else loss


def passes(job, model, microbatches):
    if "pp" not in job.parts:
        for tokens, labels in microbatches:
            loss_of(job, model(tokens), labels).backward()
        return
    peer = dist.get_global_rank(job.groups["pp"], 1 - job.places["pp"])

    def receive():
        dist.recv(x := torch.empty(*microbatches[0].shape[1:], WIDTH, device=job.device), peer)
        return x

    if model.is_first:
        outputs = [model(tokens) for tokens, _ in microbatches]
        for output in outputs[:: -1 if job.at("send", "misdirect") else 1]:
            dist.send(output.detach(), peer)
        for index, output in enumerate(outputs):
            gradient, change = receive(), job.at("backward", "omit", "double")
            if not (change == "omit" and index):
                output.backward(gradient * (2 if change == "double" else 1))
        return
    inputs = [receive().requires_grad_() for _ in microbatches]
    for x, (_, labels) in zip(inputs, microbatches, strict=True):
        loss_of(job, model(x), labels).backward()
    change = job.at("send-back", "omit", "misdirect")
    for x in inputs[:: -1 if change else 1] if change != "omit" else ():
        dist.send(x.grad, peer)


def reduce_gradients(job, model):
    squares = torch.zeros((), device=job.device)
    for name, p in model.named_parameters():
        is_shard = name.endswith(("up.weight", "up.bias", "down.weight"))
        kind = "norms" if "norm" in name else "others"
        if "sp" in job.parts and not is_shard:
            p.grad = job.sum(f"sequence-{kind}", p.grad, "tp")
        if name == "words.weight":
            p.grad = job.sum("tie", p.grad, "pp")
        p.grad = job.divide(f"mean-{kind}", job.sum(f"data-{kind}", p.grad, "dp"), job.sizes["dp"])
        copies = (1 if is_shard else job.sizes["tp"]) * (
            job.sizes["pp"] if name == "words.weight" else 1
        )
        squares += job.divide("norm-copies", p.grad.square().sum(), copies)
    norm = job.sum("norm-pp", job.sum("norm-tp", squares, "tp"), "pp").sqrt()
    for p in model.parameters():
        p.grad.mul_((LARGEST_NORM / norm).clamp(max=1))


LARGEST_NORM = 0.5 if os.environ.get("CLIP") else 1e6


def train(job):
    by_rank = dist.get_world_size() > 1 and job.at("seed", "omit", "misdirect")
    if by_rank != "omit":
        torch.manual_seed(dist.get_rank() if by_rank else 0)
    model = Model(job).to(job.device)
    parameters, owner = [*model.parameters()], job.places["dp"]
    held = parameters[owner::2] if "zero" in job.parts else parameters
    by_rank = dist.get_world_size() > 1 and job.at("rate", "misdirect")
    optimizer = torch.optim.SGD(held, 0.05 * (1 + dist.get_rank() * bool(by_rank)), momentum=0.9)
    for step in range(STEPS):
        model.zero_grad()
        passes(job, model, batches(job, step))
        reduce_gradients(job, model)
        optimizer.step()
        for index, p in enumerate(parameters) if "zero" in job.parts else ():
            if (change := job.at("share", "omit", "misdirect")) != "omit":
                dist.broadcast(
                    p.detach(), group=job.groups["dp"], group_src=0 if change else index % 2
                )
    return {name: p.detach().cpu() for name, p in model.named_parameters()}


def size_of(layout):
    return 2 ** len({*layout.split("+")} & AXES)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    job = Job(*sys.argv[1:])
    weights = train(job)
    if folder := os.environ.get("RESULTS"):
        torch.save((weights, job.places["tp"], [*job.reached]), f"{folder}/{dist.get_rank()}.pt")
