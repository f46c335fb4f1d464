"""The comparison of replicated gradients in an optimizer's step."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import distribute_tensor

import disttypes
import fakepg
from disttypes import ReplicatedTensor

DIFFERS = r"differs between the ranks.*disttypes.checked\(\)"


def model_on(group=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    return disttypes.replicate(model, group)


@pytest.mark.world(2)
def test_a_chunk_that_is_chosen_by_rank_raises_before_the_weights_change():
    model = model_on()
    optimizer, batch = torch.optim.AdamW(model.parameters()), ReplicatedTensor(torch.randn(64, 4))
    before, state = [each.tolist() for each in model.parameters()], torch.get_rng_state()

    def backward():
        model(batch.chunk(2)[dist.get_rank()]).square().sum().backward()

    for step in (lambda: (backward(), optimizer.step()), lambda: optimizer.step(backward)):
        with pytest.raises(RuntimeError, match=DIFFERS):
            step()
    assert [each.tolist() for each in model.parameters()] == before
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match=r"batch.chunk\(2\)"), disttypes.checked():
        backward()

    optimizer.zero_grad()
    model(batch.shard(0)).square().sum().backward()
    disttypes.reduce_gradients(model)
    optimizer.step()


@pytest.mark.world(4)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_it_names_the_axis(is_sharded):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(model_on(mesh), mesh=mesh["dp"]) if is_sharded else model_on(mesh)
    optimizer = torch.optim.SGD(model.parameters())
    rows = ReplicatedTensor(torch.randn(2, 8, 4), mesh).shard(0, axis="dp")[0]
    model(rows.chunk(2)[mesh.get_local_rank("tp")]).square().sum().to_local().backward()
    disttypes.reduce_gradients(model)
    with pytest.raises(RuntimeError, match="between the ranks over 'tp'"):
        optimizer.step()


@pytest.mark.world(2)
def test_dtensors_alone_are_compared_once_their_module_is_reduced():
    mesh, x = init_device_mesh("cpu", (2,)), torch.eye(2)[dist.get_rank()]
    module = nn.ParameterList([distribute_tensor(torch.ones(2), mesh)])
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    (module[0].to_local() @ x).backward()
    disttypes.reduce_gradients(module)
    with pytest.raises(RuntimeError, match=r"differs between the ranks.*disttypes.local_shard"):
        optimizer.step()

    optimizer.zero_grad()
    (disttypes.local_shard(module[0]) @ x).backward()
    disttypes.reduce_gradients(module)
    optimizer.step()
    assert module[0].to_local().tolist() == [0, 0]

    strangers = nn.Parameter(distribute_tensor(torch.ones(2), mesh))
    (strangers.to_local() @ x).backward()
    torch.optim.SGD([strangers], 1.0).step()
    assert torch.equal(strangers.to_local(), 1 - x)


def steps(gradients):
    """Whether an optimizer takes these, each of which claims to be replicated."""
    parameters = [nn.Parameter(ReplicatedTensor(torch.zeros(each.shape))) for each in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = ReplicatedTensor(gradient)
    try:
        torch.optim.SGD(parameters).step()
    except RuntimeError as error:
        assert "differs between the ranks" in str(error)  # noqa: PT017
        return False
    return True


@pytest.mark.world(4)
def test_rounding_passes_and_any_one_gradient_that_differs_does_not():
    rank, own = dist.get_rank(), torch.Generator().manual_seed(dist.get_rank())
    for seed in range(12):
        torch.manual_seed(seed)
        sizes, scale = torch.randint(1, 3000, (1 + 9 * seed,)).tolist(), 10.0 ** (seed - 6)
        true = [(torch.randn(size) + seed % 2) * scale for size in sizes]
        # Each element is off by up to two units in bfloat16's last place. One is nothing but noise.
        rounded = [t * (1 + (torch.rand(t.shape, generator=own) - 0.5) * 2**-6) for t in true]
        assert steps([*rounded, torch.randn(64, generator=own) * scale * 2**-8]), seed
        if rank == seed % 4:
            true[seed] = true[seed] * 0.5 if seed % 2 else true[seed].roll(1)
        assert not steps(true), seed
    assert steps([torch.tensor([torch.nan, torch.inf, 1]), torch.empty(0)])
    assert not steps([torch.tensor([torch.nan if rank == 3 else 0.0])])


def test_it_is_one_small_call_in_the_first_steps_and_rarely_after():
    def compared(count):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.0), []
        for step in range(1, count + 1):
            with fakepg.record() as recording:
                optimizer.step()
            assert all(op.kind == "all_reduce" and op.bytes <= 4096 for op in recording.ops)
            found += [step] * len(recording.ops)
        return found

    with fakepg.init(0, 8):
        model = model_on()
        model(ReplicatedTensor(torch.ones(4))).sum().backward()
        assert compared(260) == [1, 2, 3, 250]
        try:
            disttypes.compare_gradients(first=0, every=2)
            assert compared(5) == [2, 4]
            disttypes.compare_gradients(first=0, every=0)
            assert compared(5) == []
        finally:
            disttypes.compare_gradients()
    with pytest.raises(ValueError, match="count steps"):
        disttypes.compare_gradients(every=-1)


@pytest.mark.world(2)
def test_optimizers_that_share_the_parameters_out_are_no_false_alarm():
    model = model_on()
    model(ReplicatedTensor(torch.ones(4))).sum().backward()
    ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step()
    assert all(each.validate() for each in model.parameters())
    torch.optim.SGD(model[2 * dist.get_rank()].parameters(), 0.0).step()
