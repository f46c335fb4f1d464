"""The findings about buffers, frozen parameters and averages, each with its correct twin."""

import copy

import pytest
import torch
import torch.distributed as dist
from test_check import average, checked, in_an_empty_folder, linear, train  # noqa: F401
from test_check_findings import only_warning
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is used as it is")
slow = pytest.mark.slow


def drawn(seed):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))


class Projected(nn.Module):
    def __init__(self, seed, is_saved=True):
        super().__init__()
        self.layer = linear()
        self.register_buffer("projection", drawn(seed).cuda(), persistent=is_saved)  # here

    def forward(self, x):
        return self.layer((x @ self.projection).sin())


class Centred(nn.Module):
    def __init__(self, is_reduced, is_saved=True, is_in_place=True):
        super().__init__()
        self.layer, self.is_reduced, self.is_in_place = linear(), is_reduced, is_in_place
        self.register_buffer("centre", torch.zeros(8).cuda(), persistent=is_saved)

    def forward(self, x):
        y = self.layer(x) - self.centre
        mean = y.detach().mean(0)
        if self.is_reduced:
            dist.all_reduce(mean, dist.ReduceOp.AVG)
        if self.is_in_place:
            self.centre.lerp_(mean, 0.1)  # here
        else:
            self.centre = self.centre.lerp(mean, 0.1)  # here
        return y


@pytest.mark.parametrize("is_saved", [True, pytest.param(False, marks=slow)])
def test_a_random_buffer_from_a_seed_for_each_rank(is_saved):
    def job(is_broken):
        train(fully_shard(Projected(dist.get_rank() if is_broken else 0, is_saved)))

    found = only_warning(job, "replica-drift")
    assert (found.parameters, found.ranks) == (("Projected.projection",), (0, 1))


@slow
@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_buffer_that_follows_each_ranks_own_batches(is_in_place):
    def job(is_broken):
        model = Centred(not is_broken, is_in_place=is_in_place)
        train(model, before=lambda _: average(model.parameters()))

    assert "All-reduce" in only_warning(job, "replica-drift").advice


@slow
@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_buffer_that_is_pooled_once_an_epoch(is_in_place):
    def job():
        model = Centred(is_reduced=False, is_in_place=is_in_place)
        train(model, before=lambda _: average(model.parameters()))
        dist.all_reduce(model.centre, dist.ReduceOp.AVG)

    assert not checked(job).findings


@slow
def test_a_frozen_network_outside_the_wrapper():
    def job(is_broken):
        torch.manual_seed(dist.get_rank() if is_broken else 0)
        target = nn.Linear(8, 8).cuda().requires_grad_(False)  # here
        model = DistributedDataParallel(linear())
        train(model, lambda x: model(x) - target(x))

    assert only_warning(job, "replica-drift").parameters == ("Linear.bias", "Linear.weight")


def frozen_beside_trained():
    return nn.Sequential(linear(1).requires_grad_(False), linear())


def with_unused_noise():
    (model := linear()).register_buffer("noise", drawn(dist.get_rank()).cuda())
    return model


MEANT = {
    "broadcast by DDP": lambda: DistributedDataParallel(Centred(False)),
    "drawn before DDP": lambda: DistributedDataParallel(Projected(dist.get_rank())),
    "not saved": lambda: fully_shard(Centred(False, is_saved=False)),
    "not used": lambda: fully_shard(with_unused_noise()),
    "scripted": lambda: DistributedDataParallel(torch.jit.script(Projected(0))),
    "batch norm": lambda: fully_shard(nn.Sequential(linear(), nn.BatchNorm1d(8).cuda())),
    "FSDP2's shards": lambda: fully_shard(
        frozen_beside_trained(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, None, torch.float32)
    ),
    "FSDP1's shards": lambda: FullyShardedDataParallel(
        frozen_beside_trained(), auto_wrap_policy=lambda module, recurse, **_: True
    ),
}


@pytest.mark.parametrize("name", [pytest.param(e, marks=slow) for e in MEANT])
def test_tensors_that_may_differ_between_ranks(name):
    check = checked(lambda: train(MEANT[name]()))
    assert (check.passed, check.findings) == (True, ()), str(check)


def scale_and_add(kept, weights, decay):
    for ours, theirs in zip(kept, weights, strict=True):
        ours.mul_(decay).add_(theirs.to(ours), alpha=1 - decay)  # here


def interpolate(kept, weights, decay):
    torch._foreach_lerp_(kept, [each.to(kept[0]) for each in weights], 1 - decay)  # here


def assign(kept, weights, decay):
    for index, theirs in enumerate(weights):
        kept[index] = kept[index] * decay + theirs.to(kept[0]) * (1 - decay)  # here


@pytest.mark.parametrize(
    ("mix", "dtype", "decay"),
    [
        (scale_and_add, torch.bfloat16, 0.9),
        pytest.param(interpolate, torch.float16, 0.999, marks=slow),
        pytest.param(assign, torch.float32, 0.999, marks=slow),
    ],
)
def test_an_average_that_rounding_keeps_still(mix, dtype, decay):
    def job(is_broken):
        model = DistributedDataParallel(linear())
        twin = copy.deepcopy(model.module).to(torch.bfloat16 if is_broken else dtype)
        kept = [each.detach() for each in twin.parameters()]

        @torch.no_grad()
        def before(step):
            mix(kept, [*model.parameters()], 0.999 if is_broken else decay)

        train(model, before=before)

    assert "a decay of 0.999 rounds to 1" in only_warning(job, "lost-update").summary


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = linear(), nn.Parameter(torch.ones(8).cuda())

    def forward(self, x):
        return self.layer(x) * self.gain


@pytest.mark.parametrize("holds_the_wrapper", [False, pytest.param(True, marks=slow)])
def test_an_average_on_one_rank_does_not_rename_the_model(holds_the_wrapper):
    def job():
        model = DistributedDataParallel(Gained())
        if dist.get_rank() == 0:
            online = model if holds_the_wrapper else model.module
            job.kept = nn.ModuleDict({"online": online, "average": Gained().requires_grad_(False)})
        train(model)

    check = checked(job)
    assert (check.passed, check.findings) == (True, ()), str(check)
    assert {*check.parameters} == {"gain", "layer.weight", "layer.bias"}


@slow
def test_replicas_with_other_names_are_inconclusive():
    def job():
        model = DistributedDataParallel(Gained())
        if dist.get_rank() == 0:
            job.kept = nn.ModuleDict({"online": model, "probe": Gained()})
        train(model)

    check = checked(job)
    assert (check.outcome, check.findings) == ("inconclusive", ()), str(check)
    assert "different names" in check.inconclusive[0]
