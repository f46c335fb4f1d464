"""One set of bodies, on every back end. Each expected value is worked out in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from backends import run
from torch import nn

import disttypes
import pipecomm
from disttypes import PartialTensor, ReplicatedTensor

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.uint8)
FOLDS = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def of_every_rank(device, dtype, *shape):
    """Small whole numbers, so that a reduction is exact in every dtype and in any order."""
    seed = torch.Generator().manual_seed(0)
    return torch.randint(4, (dist.get_world_size(), *shape), generator=seed).to(device, dtype)


def collectives(device, dtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    for length in (3, 20_000):  # Either side of where a transport changes its method.
        values = of_every_rank(device, dtype, size, length)
        for name, fold in FOLDS.items():
            op, whole = getattr(dist.ReduceOp, name), functools.reduce(fold, values)
            dist.all_reduce(x := values[rank].clone(), op, async_op=True).wait()
            equal(x, whole)
            dist.reduce(x := values[rank].clone(), size - 1, op)
            if rank == size - 1:
                equal(x, whole)
            dist.reduce_scatter(x := whole[0].clone(), list(values[rank].clone()), op)
            equal(x, whole[rank])
        dist.broadcast(x := values[rank].clone(), size - 1)
        equal(x, values[-1])
        dist.all_gather(list(x := torch.zeros_like(values)), values[rank])
        equal(x, values)
        dist.all_to_all_single(x := torch.zeros_like(values[0]), values[rank])
        equal(x, values[:, rank])
        dist.scatter(x := torch.zeros_like(values[0]), list(values) if rank == 0 else None, 0)
        equal(x, values[rank])
        gathered = torch.zeros_like(values)
        dist.gather(x, list(gathered) if rank == 0 else None, 0)
        equal(gathered, values * (rank == 0))


def partial_tensors(device, dtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    values = of_every_rank(device, dtype, 5, 3)  # Five rows make uneven chunks.
    for name, fold in FOLDS.items():
        whole = functools.reduce(fold, values).T
        partial = PartialTensor(values[rank], reduce_op=getattr(dist.ReduceOp, name)).T
        total = partial.reduce()
        assert total.validate()
        equal(total.to_local(), whole)
        chunk = partial.reduce_scatter(1)
        equal(chunk, [*whole.chunk(size, 1), whole[:, :0]][rank])
        equal(disttypes.all_gather(chunk, 1, size=5).to_local(), whole)


def typed_gradients(device, dtype):
    if dtype not in FLOATS:
        return
    rank, values = dist.get_rank(), of_every_rank(device, dtype, 2, 3)
    layer = disttypes.replicate(nn.Linear(3, 1, device=device, dtype=dtype))
    PartialTensor(layer(values[rank])).sum().reduce().backward()
    disttypes.reduce_gradients(layer)
    assert isinstance(layer.weight.grad, ReplicatedTensor)
    equal(layer.weight.grad.to_local()[0], values.sum((0, 1)))


def a_ring(device, dtype):
    rank, values = dist.get_rank(), of_every_rank(device, dtype, 2, 7)
    for negotiate in (False, True):
        ring = pipecomm.Communicator(device=device, negotiate=negotiate)
        shape = pipecomm.AUTO if negotiate else (2, 7)
        received, gradient = ring.send_forward_backward_recv_forward_backward(
            values[rank], values[rank] + 1, shape, shape, dtype=dtype
        )
        equal((received, gradient), (values[ring.prev_rank], values[ring.next_rank] + 1))


def a_pipeline(device, dtype):
    if dtype not in FLOATS:
        return
    torch.manual_seed(0)
    size = dist.get_world_size()
    layers = (nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2 * size))
    whole = nn.Sequential(*layers).to(device, dtype)
    x, y = torch.randn(2, 8, 6).to(device, dtype)
    stages = {s: copy.deepcopy(whole[s]) for s in (dist.get_rank(), 2 * size - 1 - dist.get_rank())}
    pipeline = pipecomm.Pipeline(
        [*stages.values()], pipecomm.zb_v(size, 4), F.mse_loss, device=device
    )
    loss = pipeline.step(x, y)
    (expected := F.mse_loss(whole(x), y)).backward()
    error = 4 * torch.finfo(dtype).eps
    if dist.get_rank() == 0:
        torch.testing.assert_close(loss, expected.detach(), rtol=error, atol=0)
    for index, stage in stages.items():
        true = whole[index][0].weight.grad
        assert (stage[0].weight.grad - true).abs().max() <= 2 * error * true.abs().max()


def over_dtypes(device, body):
    for dtype in DTYPES:
        try:
            body(device, dtype)
        except AssertionError as error:
            raise AssertionError(f"with {dtype}") from error


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "body", [collectives, partial_tensors, typed_gradients, a_ring, a_pipeline]
)
def test_it_equals_one_process(backend, body, size):
    run(backend, over_dtypes, size, body)
