"""Correct jobs that look like faulty ones. None may get a finding, and most are checked whole."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from backends import checked
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import disttypes


def mlp(seed=0, *middle):
    torch.manual_seed(seed)
    layers = [nn.Linear(8, 16), *(middle or [nn.LayerNorm(16)]), nn.ReLU(), nn.Linear(16, 8)]
    return nn.Sequential(*layers).cuda()


def batch(step, of=None, rows=6):
    seed = torch.Generator().manual_seed(step + 100 * (dist.get_rank() if of is None else of))
    return torch.randn(rows, 8, generator=seed).cuda()


def train(model, loss=None, before=lambda: None, after=lambda step: None, steps=3, **where):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(steps):
        x = batch(step, **where)
        (loss(x) if loss else F.mse_loss(model(x).float(), x)).backward()
        before()
        optimizer.step()
        optimizer.zero_grad()
        after(step)


def average(tensors):
    for each in tensors:
        dist.all_reduce(each.detach(), dist.ReduceOp.AVG)


def function(forward, backward):
    methods = {"forward": lambda _, x: forward(x), "backward": lambda _, g: backward(g)}
    methods = {name: staticmethod(each) for name, each in methods.items()}
    return type("Custom", (torch.autograd.Function,), methods).apply


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def exchanged(x):
    dist.all_to_all_single(out := torch.empty_like(x), x.contiguous())
    return out


WHOLE, PARTLY = {}, {}


def whole(job):
    return WHOLE.setdefault(job.__name__, job)


def partly(why):
    return lambda job: PARTLY.setdefault(job.__name__, (job, why))[0]


@whole
def dropout_and_batch_norm_statistics_by_rank():
    model = DistributedDataParallel(
        mlp(0, nn.Dropout(), nn.BatchNorm1d(16)), broadcast_buffers=False
    )
    torch.manual_seed(dist.get_rank())
    train(model)


@whole
def sync_batch_norm():
    train(DistributedDataParallel(mlp(0, nn.Tanh(), nn.SyncBatchNorm(16))))


@partly("zero but for rounding")
def biases_before_batch_norms_in_bfloat16():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)]
    layers += [
        nn.Conv2d(8, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.Flatten(),
        nn.Linear(200, 4),
    ]
    model = nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    torch.manual_seed(dist.get_rank())

    @torch.autocast("cuda", torch.bfloat16)
    def loss(_):
        return model(torch.randn(8, 3, 16, 16).cuda()).float().square().mean()

    train(model, loss)


@partly("as shards may")
def an_ensemble():
    train(mlp(dist.get_rank()))


@whole
def a_compiled_optimizer():
    optimizer = torch.optim.AdamW((model := DistributedDataParallel(mlp())).parameters())
    update = torch.compile(optimizer.step)
    for step in range(4):
        model(batch(step)).square().mean().backward()
        update()
        optimizer.zero_grad()


@whole
def uneven_inputs():
    with (model := DistributedDataParallel(mlp())).join():
        train(model, steps=2 + 2 * dist.get_rank())


@whole
def frozen_parameters_that_differ():
    model = mlp(dist.get_rank())
    model[0].requires_grad_(False)
    trained = [*model[1:].parameters()]
    for each in trained:
        dist.broadcast(each.detach(), 0)
    train(model, before=lambda: average(each.grad for each in trained))


@whole
def a_scaler_and_a_fused_optimizer():
    accumulation_under_autocast_with_a_scaler_and_a_clip(fused=True)


@whole
def accumulation_under_autocast_with_a_scaler_and_a_clip(fused=None):
    model, scaler = DistributedDataParallel(mlp()), torch.amp.GradScaler(init_scale=2.0**21)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for step in range(8):
        for x, block in [(batch(step), model.no_sync), (batch(50 + step), torch.enable_grad)]:
            with block(), torch.autocast("cuda"):
                scaler.scale(F.mse_loss(model(x), x)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 1 < scaler.get_scale() < 2**21


@whole
def fsdp2_in_bfloat16_with_checkpointing():
    model = mlp()
    for each in (model[0], model):
        fully_shard(each, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    clip = functools.partial(nn.utils.clip_grad_norm_, [*model.parameters()], 0.1)
    train(model, lambda x: checkpoint(model, x, use_reentrant=False).float().square().mean(), clip)


@whole
def fsdp2_whose_state_is_taken_before_the_first_step():
    model = fully_shard(mlp())
    torch.optim.SGD(model.parameters())
    model.state_dict()
    train(model)


@whole
def fsdp1_with_its_own_clip():
    model = FullyShardedDataParallel(mlp())
    train(model, before=lambda: model.clip_grad_norm_(0.1))


@whole
def the_zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for step in range(3):
        model(batch(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@whole
def zero_by_hand_on_a_flat_copy():
    model = mlp()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    shard = flat.chunk(2)[dist.get_rank()].clone().requires_grad_()
    optimizer = torch.optim.Adam([shard])
    for step in range(3):
        model.zero_grad()
        model(batch(step)).square().mean().backward()
        shard.grad = torch.empty_like(shard)
        gradients = torch.cat([each.grad.flatten() for each in model.parameters()])
        dist.reduce_scatter(shard.grad, [*gradients.chunk(2)])
        optimizer.step()
        dist.all_gather([*flat.chunk(2)], shard.detach())
        nn.utils.vector_to_parameters(flat.clone(), model.parameters())


@whole
def sequence_parallel_dtensors():
    from torch.distributed.tensor import Shard, parallel

    plan = {
        "0": parallel.SequenceParallel(sequence_dim=0),
        "1": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "3": parallel.RowwiseParallel(output_layouts=Shard(0)),
    }
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).cuda()
    train(parallel.parallelize_module(model, init_device_mesh("cuda", (2,)), plan))


def tensor_parallel(seed, start=lambda up, down: None):
    stem, (up, _, _, down) = mlp(), mlp(seed)
    start(up, down)
    enter, leave = function(torch.clone, summed), function(summed, torch.clone)
    model = nn.ModuleList([stem, up, down])
    train(model, lambda x: F.mse_loss(leave(down(up(enter(stem(x))).tanh())), x), of=0)


@whole
def shards_that_start_as_zeros():
    zero = nn.init.zeros_
    tensor_parallel(1 + dist.get_rank(), lambda up, down: [zero(up.bias), zero(down.weight)])


@whole
def shards_that_all_come_from_one_seed():
    tensor_parallel(1)


@whole
def experts_with_seeds_of_their_own(seed=None):
    shared, expert = DistributedDataParallel(mlp()), mlp(seed or 1 + dist.get_rank())
    swap = function(exchanged, exchanged)

    def loss(x):
        return F.mse_loss((h := shared(x)) + swap(expert(swap(h))), x)

    def divide():
        for each in expert.parameters():
            each.grad /= 2

    train(nn.ModuleList([shared, expert]), loss, divide)


@partly("as shards may")
def experts_that_start_equal():
    experts_with_seeds_of_their_own(seed=5)


@partly("as in local SGD")
def local_sgd():
    model = mlp()
    train(model, after=lambda step: step % 3 == 2 and average(model.parameters()), steps=8)


@partly("as in local SGD")
def diloco():
    outer_model = copy.deepcopy(model := mlp())
    outer = torch.optim.SGD(outer_model.parameters(), 0.7, momentum=0.9, nesterov=True)

    def synchronize(step):
        if step % 4 == 3:
            for ours, inner in zip(outer_model.parameters(), model.parameters(), strict=True):
                ours.grad = ours.detach() - inner.detach()
            average(each.grad for each in outer_model.parameters())
            outer.step()
            model.load_state_dict(outer_model.state_dict())

    train(model, after=synchronize, steps=9)


@partly("outside the optimizer")
def elastic_averaging():
    model = mlp()

    def pull(step):
        for each in model.parameters():
            each.data.lerp_(summed(each.data) / 2, 0.5)

    train(model, after=pull)


@whole
def a_target_that_is_detached():
    model = DistributedDataParallel(mlp())
    train(model, lambda x: F.mse_loss((h := model(x))[1:], h[:-1].detach()))


@whole
def a_teacher_that_is_a_copy_with_a_graph():
    student, predictor = mlp(0), mlp(1)
    model, teachers = nn.ModuleList([student, predictor]), []

    def loss(x):
        teachers[:] = teachers or [copy.deepcopy(student)]
        for ours, theirs in zip(teachers[0].parameters(), student.parameters(), strict=True):
            ours.data.copy_(0.5 * ours.data + 0.5 * theirs.data)
        return F.mse_loss(predictor(student(x)), teachers[0](x))

    train(model, loss, lambda: average(each.grad for each in model.parameters()))


@whole
def a_straight_through_estimator():
    model = mlp()
    loss = lambda x: model[1:]((h := model[0](x)) + (h.round() - h).detach()).square().mean()  # noqa: E731
    train(model, loss, lambda: average(each.grad for each in model.parameters()))


@partly("The backward of Custom")
def gradient_reversal():
    model, reverse = mlp(), function(torch.clone, torch.neg)
    loss = lambda x: model[1:](reverse(model[0](x))).square().mean()  # noqa: E731
    train(model, loss, lambda: average(each.grad for each in model.parameters()))


@partly("a hook")
def a_hook_that_halves_a_gradient():
    model = mlp()
    model[0].register_forward_hook(lambda _, __, y: y.register_hook(lambda g: g / 2) and None)
    train(DistributedDataParallel(model))


@partly("as they were before that")
def clipping_by_value():
    model = DistributedDataParallel(mlp())
    train(model, before=lambda: nn.utils.clip_grad_value_(model.parameters(), 0.05))


@partly("as they were before that")
def clipping_one_layer():
    model = DistributedDataParallel(mlp())
    train(model, before=lambda: nn.utils.clip_grad_norm_(model.module[0].parameters(), 0.013))


@whole
def a_gan_with_a_gradient_penalty():
    generator, critic = mlp(0), mlp(1, nn.Tanh())
    models = {each: torch.optim.Adam(each.parameters()) for each in (generator, critic)}

    def update(model, loss):
        model.zero_grad()
        loss.backward()
        average(each.grad for each in model.parameters())
        models[model].step()

    for step in range(3):
        real, fake = batch(step), generator(batch(50 + step))
        mixed = ((real + fake) / 2).detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        update(
            critic, (critic(fake.detach()) - critic(real).square()).mean() + slope.square().mean()
        )
        update(generator, -critic(fake).mean())


@partly("only 1 of its 2 backward passes")
def a_warm_up_pass():
    model = DistributedDataParallel(mlp())
    model(batch(9)).sum().backward()
    model.zero_grad()
    train(model)


@whole
def a_weight_whose_gradient_is_never_zeroed():
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        model(batch(step)).square().mean().backward()
        optimizer.step()


@whole
def updates_with_no_optimizer():
    model = mlp()
    for step in range(4):
        model.zero_grad()
        model(batch(step)).square().mean().backward()
        for each in model.parameters():
            dist.all_reduce(each.grad)
            each.data -= 0.05 * each.grad


@partly("as shards may")
def a_pipeline_of_equal_stages_that_goes_on_from_a_product():
    model = mlp()

    def loss(x):
        if dist.get_rank() == 0:
            dist.send((y := model(x)).detach(), 1)
            dist.recv(gradient := torch.empty_like(y), 1)
            return (y * gradient).sum()
        dist.recv(x, 0)
        x.requires_grad_().register_hook(lambda gradient: dist.send(gradient, 0))
        return model(x).square().mean()

    train(model, loss)


@whole
def torchs_own_pipeline():
    from torch.distributed import pipelining

    model, rank = mlp(dist.get_rank()), dist.get_rank()
    stage = pipelining.PipelineStage(model, rank, 2, next(model.parameters()).device)
    schedule = pipelining.Schedule1F1B(stage, 3, F.mse_loss)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        schedule.step(target=batch(step)) if rank else schedule.step(batch(step))
        optimizer.step()


@whole
def a_prompt_before_a_frozen_model():
    model, prompt = mlp().requires_grad_(False), nn.Linear(8, 1).cuda()
    loss = lambda x: model(torch.cat([prompt.weight + prompt.bias, x]).cumprod(0)).mean()  # noqa: E731
    train(prompt, loss, lambda: average(each.grad for each in prompt.parameters()))


@whole
def a_compiled_transformer_with_rotary_embeddings():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.cell = nn.Linear(8, 24, bias=False), nn.Linear(8, 8)

        def forward(self, x):
            q, k, v = self.qkv(x)[None, None].chunk(3, -1)
            turns = torch.polar(torch.ones_like(x[:, :4]), x[:, :4])
            q = torch.view_as_real(torch.view_as_complex(q.unflatten(-1, (4, 2))) * turns.conj())
            return self.cell(
                F.scaled_dot_product_attention(q.flatten(-2), k, v, dropout_p=0.2)[0, 0]
            )

    train(torch.compile(DistributedDataParallel(Model().cuda())), steps=4)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * ("compiled" in each)) for each in WHOLE]
)
def test_it_is_checked_whole(name):
    check = checked(WHOLE[name])
    assert (check.outcome, check.not_checked) == ("passed", ()), str(check)
    assert f"The gradients of {len(check.parameters)} parameters are" in " ".join(check.checked)


def test_typed_parameters_are_clipped_under_a_check():
    def job():
        layer = disttypes.replicate(nn.Linear(2, 1).cuda())
        layer(torch.full((2,), 1.0 + dist.get_rank(), device="cuda")).sum().backward()
        disttypes.reduce_gradients(layer)
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)

    assert (check := checked(job)).passed, str(check)


@pytest.mark.parametrize("name", PARTLY)
def test_it_says_what_it_cannot_decide(name):
    job, why = PARTLY[name]
    check = checked(job)
    assert not check.findings, str(check)
    assert why in " ".join(check.not_checked), str(check)
