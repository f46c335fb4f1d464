"""Gradients that a script clips, that pass foreign kernels, or that go wrong only later."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from test_check import (  # noqa: F401
    Pair,
    average,
    batch,
    checked,
    enter,
    in_an_empty_folder,
    leave,
    linear,
    only_finding,
    parts,
    summed,
    tensor_parallel,
    train,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is used as it is")
slow = pytest.mark.slow


def three_layers():
    return nn.Sequential(linear(0), nn.Tanh(), linear(1), nn.Tanh(), linear(2))


def reduce(model, is_broken):
    for name, each in model.named_parameters():
        dist.all_reduce(each.grad)
        each.grad /= dist.get_world_size()
        if is_broken and name.startswith("0."):
            dist.all_reduce(each.grad)  # here


def passed_whole(job, size=2):
    report = checked(job, size=size)
    assert (report.passed, report.findings, report.unchecked_parameters) == (True, (), ()), str(
        report
    )
    return report


def replace(parameter, gradient):
    parameter.grad = gradient


CHANGES = {
    "by value": lambda p: p.grad.clamp_(-0.01, 0.01),
    "by its own norm": lambda p: p.grad.mul_(0.01 / p.grad.norm()),
    "by a number": lambda p: p.grad.data.div_(p.grad.norm().item()),
    "into a new tensor": lambda p: replace(p, p.grad.sign() * 0.1),
    "by a mask": lambda p: p.grad.mul_(p > 0),
    "in some rows": lambda p: p.grad[:3].zero_(),
    "by a scaling of some rows": lambda p: p.grad[:3].mul_(0.1),
    "by weight decay": lambda p: p.grad.add_(p.data, alpha=0.1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[slow] * (at > 0)) for at, each in enumerate(CHANGES)]
)
def test_a_scripts_own_change_neither_hides_a_fault_nor_causes_one(name):
    def job(is_broken=False):
        def before(_):
            reduce(model, is_broken)
            for each in model.parameters():
                CHANGES[name](each)

        train(model := three_layers(), before=before)

    passed_whole(job)
    (found,) = checked(job, True).findings
    assert (found.parameters, found.source.code[-6:]) == (("0.weight", "0.bias"), "# here")
    assert found.factor == pytest.approx(2, rel=1e-3)


@slow
def test_a_division_after_a_clip_still_counts():
    def job(is_broken):
        def before(_):
            reduce(model, False)
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            for each in model[0].parameters() if is_broken else ():
                each.grad /= 2  # here

        train(model := three_layers(), before=before)

    assert only_finding(job, "wrong-gradient").factor == pytest.approx(0.5, rel=1e-3)


@slow
def test_a_mask_before_the_unscale_is_no_fault():
    def job():
        model, scaler = DistributedDataParallel(three_layers()), torch.amp.GradScaler()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            scaler.scale(model(batch(step)).square().mean()).backward()
            model.module[0].weight.grad.tril_()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    passed_whole(job)


class Foreign(torch.autograd.Function):
    """Its kernels are numpy's, which the tape sees no more than Triton's."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = torch.from_numpy(np.cos(x.detach().cpu().numpy()))
        result = torch.empty(x.shape)
        np.sin(x.detach().cpu().numpy(), out=result.numpy())
        return result.to(x.device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope.to(gradient.device)


def foreign_operator(given):
    if not hasattr(torch.ops.fakepg_tests, "foreign"):

        @torch.library.custom_op("fakepg_tests::foreign", mutates_args=())
        def foreign(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(2 * x.detach().cpu().numpy()).to(x.device)

        foreign.register_autograd(lambda ctx, gradient: 2 * gradient)
    return torch.ops.fakepg_tests.foreign(given)


LOCAL = {
    "foreign": lambda x: Foreign.apply(x),
    "an operator": foreign_operator,
    "straight through": lambda x: Pair.apply(x, lambda x: (8 * x).round() / 8, torch.clone),
    "quantized by its own range": lambda x: Pair.apply(
        x, lambda x: (x * (scale := 7 / x.abs().max())).to(torch.int8) / scale, torch.clone
    ),
    "a scaled gradient": lambda x: Pair.apply(x, lambda x: x * 1.0, lambda g: g * 0.3),
    "reversal": lambda x: Pair.apply(x, lambda x: x.view_as(x), torch.neg),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[slow] * (at > 0)) for at, each in enumerate(LOCAL)]
)
def test_a_fault_is_found_behind_a_local_function(name):
    def job(is_broken=False):
        model = three_layers()
        train(
            model,
            lambda x: model[3:](LOCAL[name](model[:3](x))),
            lambda _: reduce(model, is_broken),
        )

    assert "It is taken as it is" in " ".join(passed_whole(job).not_checked)
    (found,) = checked(job, True).findings
    assert (found.parameters, found.source.code[-6:]) == (("0.weight", "0.bias"), "# here")


@slow
def test_a_local_backward_that_is_plainly_wrong_gets_a_warning():
    def job(is_broken):
        class Swish(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x.sigmoid()

            @staticmethod
            def backward(ctx, gradient):
                gate = (x := ctx.saved_tensors[0]).sigmoid()  # here
                return gradient * gate * (x if is_broken else 1 + x * (1 - gate))

        model = three_layers()
        train(model, lambda x: model[3:](Swish.apply(model[:3](x))), lambda _: reduce(model, False))

    found = only_finding(job, "wrong-gradient")
    assert (found.severity, "off the derivative" in found.summary) == ("warning", True)


@slow
def test_a_loss_that_works_out_its_gradients_in_its_forward():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            work = torch.func.grad_and_value(lambda x, w: (x @ w.T).logsumexp(1).sum(), (0, 1))
            ctx.gradients, loss = work(x, weight)
            return loss

        @staticmethod
        def backward(ctx, gradient):
            return tuple(each * gradient for each in ctx.gradients)

    def job():
        model = parts(stem=linear(0), head=nn.Linear(8, 8, bias=False, device="cuda"))
        dist.broadcast(model.head.weight.detach(), 0)
        loss = lambda x: Fused.apply(model.stem(x), model.head.weight).expand(6, 8)  # noqa: E731
        train(model, loss, lambda _: average(model.parameters()))

    passed_whole(job)


@slow
def test_two_straight_through_functions_in_a_row():
    def job():
        model, rounded = three_layers(), LOCAL["straight through"]
        first = lambda x: rounded(model[0](x))  # noqa: E731
        second = lambda x: Pair.apply(model[2](first(x)), torch.round, torch.clone)  # noqa: E731
        train(model, lambda x: model[4](second(x)), lambda _: reduce(model, False))

    passed_whole(job)


def test_a_function_that_makes_a_call_is_held_to_its_adjoint_with_no_parameter_right():
    def job(is_broken):
        class Gather(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                dist.all_gather(rows := [torch.empty_like(x) for _ in range(2)], x)
                return torch.cat(rows)

            @staticmethod
            def backward(ctx, gradient):
                whole = gradient if is_broken else summed(gradient.contiguous())
                return whole.chunk(2)[dist.get_rank()]  # here

        model = DistributedDataParallel(linear())
        train(model, lambda x: ((h := model(x)) @ Gather.apply(h).T)[:, 2:10].softmax(1))

    assert only_finding(job, "wrong-gradient").parameters == ("weight", "bias")


@slow
def test_so_is_a_function_that_returns_its_calls_own_outputs():
    def job(is_broken):
        class Gather(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                dist.all_gather(rows := [torch.empty_like(x) for _ in range(2)], x)
                return tuple(rows)

            @staticmethod
            def backward(ctx, *gradients):
                own, whole = dist.get_rank(), torch.stack(gradients)
                return summed(whole[own]) if is_broken else summed(whole)[own]  # here

        model = DistributedDataParallel(linear())

        def forward(x):
            return ((h := model(x)) @ torch.cat(Gather.apply(h)).T)[:, 2:10].softmax(1)

        train(model, forward)

    assert only_finding(job, "wrong-gradient").parameters == ("weight", "bias")


@slow
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_recomputation_is_held_to_the_first_forward(is_reentrant):
    def job(is_broken):
        model = parts(stem=linear(0), block=nn.Sequential(linear(1), nn.Dropout()), head=linear(2))
        options = {"use_reentrant": is_reentrant, "preserve_rng_state": not is_broken}
        forward = lambda x: model.head(checkpoint(model.block, model.stem(x), **options))  # noqa: E731
        train(model, forward, lambda _: average(model.parameters()))

    passed_whole(lambda: job(False))
    (found,) = checked(job, True).findings
    assert (found.kind, "checkpoint(" in found.source.code) == ("wrong-gradient", True)
    assert {name.split(".")[0] for name in found.parameters} == {"stem", "block"}
    assert "other random numbers" in found.summary


@slow
def test_a_reentrant_recomputation_with_other_state_is_found():
    def job(is_broken):
        model, scales = three_layers(), itertools.count(1, 1.5 * is_broken)
        block = lambda x: model(x * next(scales))  # noqa: E731
        forward = lambda x: checkpoint(block, x.requires_grad_(), use_reentrant=True)  # noqa: E731  # here
        train(model, lambda x: forward(x.clone()), lambda _: average(model.parameters()))

    assert "gets another result" in only_finding(job, "wrong-gradient").summary


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_mask", [True, False])
def test_attention_inside_a_reentrant_checkpoint(dtype, has_mask):
    def job():
        def block(x):
            q, k, v = model.inner(x)[None, None].to(dtype).chunk(3, -1)
            mask = torch.ones(6, 6, dtype=torch.bool, device="cuda").tril() if has_mask else None
            return F.scaled_dot_product_attention(q, k, v, mask, 0.1)[0, 0].float()

        model = parts(stem=linear(0), inner=linear(1, 8, 24))
        forward = lambda x: checkpoint(block, model.stem(x), use_reentrant=True)  # noqa: E731
        train(model, forward, lambda _: average(model.parameters()))

    passed_whole(job)


def test_lora_beside_frozen_weights_of_another_dtype_under_fsdp2():
    class Lora(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = linear(0).bfloat16().requires_grad_(False)
            self.a, self.b = linear(1, 8, 2), linear(2, 2, 8)
            nn.init.zeros_(self.b.weight)

        def forward(self, x):
            return self.base(x.bfloat16()) + self.b(self.a(x))

    assert passed_whole(lambda: train(fully_shard(Lora()))).checked_steps == (1, 2)


@slow
def test_a_finding_leaves_nothing_unchecked_that_a_start_of_zeros_hid():
    def job():
        model = nn.Sequential(nn.Dropout(), linear(0), linear(1))
        nn.init.zeros_(model[2].weight)
        options = {"use_reentrant": False, "preserve_rng_state": False}
        train(model, lambda x: checkpoint(model, x, **options), lambda _: reduce(model, False))

    (found,) = (report := checked(job)).findings
    assert ({"1.weight", "2.weight"} <= {*found.parameters}, report.unchecked_parameters) == (
        True,
        (),
    )


def test_it_goes_on_until_what_starts_at_zero_has_moved():
    def job(is_broken=False):
        model = nn.Sequential(*(linear(seed) for seed in range(4)))
        for each in model[1:]:
            nn.init.zeros_(each.weight), nn.init.ones_(each.bias)
        train(model, before=lambda _: reduce(model, is_broken), steps=range(8))

    assert max(passed_whole(job).checked_steps) == 4
    assert only_finding(job, "wrong-gradient").step == 4


@pytest.mark.parametrize(
    ("is_faulty", "found_in"),
    [(lambda step: step >= 5, 7), pytest.param(lambda step: step % 5 == 4, 15, marks=slow)],
)
def test_a_later_step_with_other_calls_is_checked(is_faulty, found_in):
    def job(is_broken):
        model = three_layers()
        train(model, before=lambda s: reduce(model, is_broken and is_faulty(s)), steps=range(20))

    assert only_finding(job, "wrong-gradient").step == found_in


@slow
def test_a_step_that_differs_once_is_no_pass():
    def job():
        train(model := three_layers(), before=lambda s: reduce(model, s == 4), steps=range(9))

    report = checked(job)
    assert (report.outcome, report.inconclusive[0][:10]) == ("inconclusive", "step 5 at ")
    assert "The gradients of step 5 at" in " ".join(report.not_checked)


@slow
def test_a_later_kind_of_step_that_cannot_be_followed_is_no_pass():
    def job():
        model = DistributedDataParallel(three_layers())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(9):
            if step < 4:
                model(batch(step)).square().mean().backward()
            else:
                model(batch(step)).to_sparse().square().sum().backward()
            optimizer.step(), optimizer.zero_grad()

    report = checked(job)
    assert (report.outcome, report.unchecked_parameters) == ("inconclusive", ())
    assert "cannot be followed" in report.inconclusive[0]


@slow
def test_steps_that_replay_a_graph_are_named():
    def job():
        model, x, graph = three_layers(), batch(0), torch.cuda.CUDAGraph()
        train(model, before=lambda _: average(model.parameters()), steps=range(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with torch.cuda.graph(graph):
            model(x).square().mean().backward()
        for _ in range(3):
            graph.replay(), average(model.parameters()), optimizer.step()

    assert "replay a CUDA graph, from " in " ".join(passed_whole(job).not_checked)


@slow
def test_gradients_that_are_never_zeroed_are_no_fault_in_a_later_step():
    def job():
        model = DistributedDataParallel(three_layers())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(9):
            if step < 4:
                model(batch(step)).square().mean().backward()
            else:
                model(batch(step)).abs().mean().backward()
            optimizer.step()
            model.module[4].zero_grad()

    report = checked(job)
    assert (report.findings, report.outcome) == ((), "inconclusive")
    assert "an earlier step's gradient" in report.inconclusive[0]


def test_a_ring_is_no_pipeline():
    def swap(x):
        got, other = torch.empty_like(x), 1 - dist.get_rank()
        calls = [dist.P2POp(dist.isend, x.contiguous(), other), dist.P2POp(dist.irecv, got, other)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        return got

    def job(is_broken):
        def forward(x):
            values = torch.cat([own := model.contents(x), Pair.apply(own, swap, swap)])
            return (model.queries(x) @ values.T).softmax(1) @ values  # here

        model = parts(queries=linear(0), contents=linear(1))
        train(model, forward, lambda _: is_broken or average(model.parameters()))

    correct, (found, *_) = passed_whole(lambda: job(False)), checked(job, True).findings
    assert "stages" not in str(correct)
    assert (found.kind, "never reduced" in found.summary) == ("replica-drift", True)


@slow
def test_the_encoder_is_blamed_and_not_the_temperature_in_front_of_the_gather():
    def job():
        model = parts(encoder=linear(0))
        model.temperature = nn.Parameter(torch.ones((), device="cuda"))

        def forward(x):
            dist.all_gather(rows := [torch.empty_like(x) for _ in range(2)], h := model.encoder(x))
            rows[dist.get_rank()] = h
            return x + (model.temperature * rows[0] * rows[1]).sum()

        train(model, forward, lambda _: average(model.parameters()))

    (found,) = checked(job).findings
    assert found.parameters == ("encoder.weight", "encoder.bias")
    assert (found.factor, "all_gather" in found.source.code) == (pytest.approx(0.5, 1e-3), True)


@slow
def test_a_mere_ratio_is_called_one():
    def job():
        def before(_):
            average(model[2:].parameters())
            for each in model[0].parameters():
                dist.all_reduce(each.grad)

        train(model := three_layers(), before=before)

    (found,) = checked(job).findings
    assert found.summary.endswith("if the others are right")
    assert "either may be the wrong one" in found.advice
