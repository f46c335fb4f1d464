"""The true gradient of a job of one rank is autograd's, whatever its operators."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

from fakepg._world import spawn


def scalar(result):
    outputs = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.requires_grad]
    outputs = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in outputs]
    places = (torch.arange(t.numel(), device=t.device).view(t.shape) for t in outputs)
    return sum((t * (at + 1).sin()).sum() for t, at in zip(outputs, places, strict=True))


def unchecked(job, *args):
    """Why any weights whose gradients are finite and not zero were not found right."""

    def body():
        weights, loss = job(*args)
        loss.backward()
        large = {n: w for n, w in weights.items() if w.grad is not None and w.grad.numel()}
        large = {n: w for n, w in large.items() if 1e-4 < w.grad.abs().mean() < 1e2}
        model = torch.nn.ParameterDict(large)
        torch.optim.SGD([{"params": model.parameters()}], 0).step()
        return len(large)

    result = spawn.run_function(body, spawn.config_for(1, checks=True, cuda="virtual"))
    check, (count,) = result.report, spawn.returned_by(result)
    assert not check.findings, str(check)
    assert len(check.parameters) == count
    return count, check.not_checked


def of_op_db(part, parts):
    from torch.testing._internal.common_methods_invocations import op_db

    weights, losses = {}, []
    for info in op_db[part::parts]:
        is_dense = "sparse" not in info.name and info.name != "resize_"
        if not (info.supports_autograd and torch.float64 in info.dtypes and is_dense):
            continue

        def weight(value, info=info):
            if not (torch.is_tensor(value) and value.requires_grad):
                return value
            name = f"{info.full_name.replace('.', '_')}_{len(weights)}"
            return weights.setdefault(name, torch.nn.Parameter(value.detach().clone()))

        for sample in itertools.islice(info.sample_inputs("cpu", torch.float64, True), 0, 12, 3):
            first, args, kwargs = tree_map(weight, (sample.input, sample.args, sample.kwargs))
            losses.append(scalar(sample.output_process_fn_grad(info(first, *args, **kwargs))))
    return weights, sum(losses)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_operator_of_torchs_own_samples(part):
    count, left = unchecked(of_op_db, part, 4)
    assert count > 300
    assert not left, left


def written_in_part(x, y):
    x = x.clone()
    x[1:3, ::2] = y[:2, :2].exp()
    return x


def written_into_a_constant(x, y):
    buffer = x.detach().clone()
    buffer[0] = y[1]
    return buffer * x


MOVES = [
    torch.matmul,
    written_in_part,
    written_into_a_constant,
    lambda x, y: x.t().reshape(-1).view(4, 4) * y,
    lambda x, y: x[:1].expand(4, 4) + y,
    lambda x, y: torch.cat([x, y]).unfold(0, 4, 1)[1:].mean(0),
    lambda x, y: x.sin().mul_(y).add_(y.detach()),
    lambda x, y: torch.nn.functional.dropout(x, 0.2) - y,
    lambda x, y: torch.view_as_real(torch.complex(x, y).conj() * (1 + 2j)).sum(-1),
    lambda x, y: x.double().tanh().float() + y.cpu().to(x.device),
    lambda x, y: torch.utils.checkpoint.checkpoint(torch.mul, x, y, use_reentrant=True),
    lambda x, y: torch.vmap(torch.dot)(x, y) + x,
]


def of_moves(moves, device):
    import torch.utils.checkpoint

    torch.manual_seed(0)
    weights = {name: torch.nn.Parameter(torch.randn(4, 4, device=device)) for name in "abc"}
    values = [*weights.values()]
    for move, *places in moves:
        values.append(MOVES[move](*(values[at % len(values)] for at in places)).tanh())
    return weights, scalar(values)


places = st.integers(0, 9)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, len(MOVES) - 1), places, places), min_size=3, max_size=9),
    st.sampled_from(["cpu", "cuda"]),
)
def test_random_programs_of_views_copies_and_writes(moves, device):
    assert unchecked(of_moves, moves, device) == (3, ())
