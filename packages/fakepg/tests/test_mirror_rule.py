"""The mirror table where gloo has no answer to compare with. Expected values are worked by hand."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import tensor
from torch.distributed import ReduceOp

import fakepg

pytestmark = pytest.mark.usefixtures("core")


@pytest.mark.parametrize(
    ("dtype", "size", "op", "given", "expected"),
    [
        (torch.float32, 16384, ReduceOp.SUM, 0.5, 8192),
        (torch.float16, 70000, ReduceOp.SUM, 2**-10, 68.375),  # The size itself overflows a half.
        (torch.float16, 70001, ReduceOp.PRODUCT, -1, -1),
        (torch.bfloat16, 257, ReduceOp.PRODUCT, -1, -1),  # As a bfloat16, 257 is even.
        (torch.float16, 16384, ReduceOp.SUM, 8, float("inf")),
        (torch.int8, 16385, ReduceOp.SUM, 3, 3),
        (torch.int64, 41, ReduceOp.PRODUCT, 3, 3**41 - 2**65),
        (torch.int64, 3, ReduceOp.SUM, 2**60 + 1, 3 * 2**60 + 3),
        (torch.uint16, 5, ReduceOp.SUM, 20000, 100000 - 2**16),
        (torch.int32, 4, ReduceOp.AVG, 7, 7),
        (torch.bool, 256, ReduceOp.SUM, True, True),
        (torch.int16, 4, ReduceOp.BXOR, 5, 0),
        (torch.int16, 5, ReduceOp.BXOR, 5, 5),
        (torch.float32, 8, dist._make_nccl_premul_sum(0.25), 3, 6),
        (torch.float32, 8, dist._make_nccl_premul_sum(tensor([0.5])), 3, 12),
        (torch.complex64, 3, ReduceOp.SUM, 1 + 2j, 3 + 6j),
    ],
)
def test_a_reduction_is_that_of_n_copies(dtype, size, op, given, expected):
    with fakepg.init(0, size):
        x = tensor([given], dtype=dtype)
        dist.all_reduce(x, op)
    assert x.item() == expected


def test_identity_reductions_leave_values_in_subgroups_too():
    with fakepg.init(1, 4, reductions="identity"):
        x, out = tensor([1.0, 2.0]), torch.zeros(1)
        pair = dist.new_group([0, 1])
        dist.all_reduce(x, group=pair)
        dist.reduce_scatter_tensor(out, x, group=pair)
    assert (x.tolist(), out.tolist()) == ([1, 2], [2])


def test_reduce_leaves_the_tensor_off_the_root():
    with fakepg.init(1, 4):
        x = tensor([2.0])
        dist.reduce(x, dst=0)
    assert x.item() == 2


def test_uneven_all_to_all_repeats_or_cuts_the_chunk():
    with fakepg.init(1, 3):
        out = torch.full((8,), -1)
        dist.all_to_all_single(out, tensor([1, 20, 21, 3]), [5, 2, 1], [1, 2, 1])
        assert out.tolist() == [20, 21, 20, 21, 20, 20, 21, 20]
        dist.all_to_all_single(out, tensor([1, 3]), [5, 0, 3], [1, 0, 1])
        assert out.tolist() == [0] * 8


def test_token_counts_are_valid_as_splits():
    with fakepg.init(2, 4):
        counts, incoming = tensor([1, 0, 3, 2]), torch.empty(4, dtype=torch.long)
        dist.all_to_all_single(incoming, counts)
        tokens = torch.empty(int(incoming.sum()))
        dist.all_to_all_single(tokens, torch.arange(6.0), incoming.tolist(), counts.tolist())
    assert tokens.tolist() == [1, 2, 3] * 4


def test_received_values_are_valid_as_indices():
    with fakepg.init(3, 4):
        ids = torch.full((2, 3), 10**9)
        assert dist.recv(ids.t(), src=2) == 2
        assert tensor([5, 6])[ids].tolist() == [[5] * 3] * 2
        assert dist.recv(ids) in (0, 1, 2)


def test_a_batch_of_sends_and_receives_completes():
    with fakepg.init(0, 4):
        sent, received = torch.ones(2), torch.ones(2)
        batch = [dist.P2POp(dist.isend, sent, 1), dist.P2POp(dist.irecv, received, 3)]
        assert [work.wait() for work in dist.batch_isend_irecv(batch)] == [True, True]
    assert (sent.tolist(), received.tolist()) == ([1, 1], [0, 0])


def test_a_coalesced_block_gives_one_work_with_every_output():
    with fakepg.init(0, 4):
        a, b = torch.ones(1), torch.ones(2)
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as block:
            dist.all_reduce(a)
            dist.all_reduce(b)
        (work,) = block.works
        assert [t.tolist() for t in work.get_future().wait()] == [[4], [4, 4]]


def test_outputs_may_alias_inputs():
    with fakepg.init(1, 3):
        memory = torch.arange(6.0)
        dist.all_gather_into_tensor(memory, memory[2:4])
        assert memory.tolist() == [2, 3] * 3
        memory = torch.arange(6.0)
        dist.reduce_scatter_tensor(memory[1:3], memory)
        assert memory.tolist() == [0, 6, 9, 3, 4, 5]
        memory = torch.arange(4.0)
        dist.all_gather([memory[1:3], memory[0:2], torch.zeros(2)], memory[2:4])
        assert memory.tolist() == [2, 3, 3, 3]


def test_a_large_gather_fills_every_slot():
    with fakepg.init(5, 16384):
        out = torch.empty(16384, 7)
        dist.all_gather_into_tensor(out, torch.arange(7.0))
    assert torch.equal(out, torch.arange(7.0).expand(16384, 7))


def test_writes_are_hidden_from_autograd_as_on_gloo():
    with fakepg.init(0, 4):
        for leaf in (torch.ones(2), torch.ones(9000), torch.ones(2, 2).t().half()):
            leaf.requires_grad_()
            dist.all_reduce(leaf)
            assert (leaf.sum().item(), leaf._version) == (4 * leaf.numel(), 0)
        expanded = torch.ones(1).expand(3)
        dist.all_reduce(expanded)
        assert expanded.tolist() == [4, 4, 4]
        with torch.inference_mode():
            inferred = torch.ones(2, dtype=torch.half)
            dist.all_reduce(inferred)
        assert inferred.tolist() == [4, 4]


def test_functional_collectives():
    with fakepg.init(1, 2) as group:
        x = torch.arange(4.0)
        assert functional.all_reduce(x, "sum", group).tolist() == [0, 2, 4, 6]
        assert functional.all_gather_tensor(x, 0, group).tolist() == [0, 1, 2, 3] * 2
        assert functional.reduce_scatter_tensor(x, "sum", 0, group).tolist() == [4, 6]
        assert functional.all_to_all_single(x, None, None, group).tolist() == [2, 3, 2, 3]
        assert functional.broadcast(x, 0, group).tolist() == [0, 1, 2, 3]
        assert [t.tolist() for t in functional.all_reduce_coalesced([x], "max", group)] == [
            [0, 1, 2, 3]
        ]


def test_objects_that_this_rank_holds():
    with fakepg.init(1, 3):
        gathered, scattered, mine = [None] * 3, [None], ["a", {"b": 1}]
        dist.gather_object({"loss": 1.5}, gathered, dst=1)
        dist.scatter_object_list(scattered, ["x", "longer", "z"], src=1)
        dist.broadcast_object_list(mine, src=1)
        dist.send_object_list(mine, dst=2)
    assert (gathered, scattered, mine) == ([{"loss": 1.5}] * 3, ["longer"], ["a", {"b": 1}])


@pytest.mark.parametrize(
    "name", ["broadcast_object_list", "scatter_object_list", "recv_object_list"]
)
def test_an_object_from_another_rank_names_world_mode(name):
    with fakepg.init(1, 3), pytest.raises(RuntimeError, match=f"{name}: .* world mode"):
        getattr(dist, name)([None], src=0)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="needs torch 2.14")
def test_gather_into_one_tensor():
    with fakepg.init(1, 3):
        out = torch.zeros(6)
        dist.gather_single(tensor([1.0, 2.0]), out, dst=1)
    assert out.tolist() == [1, 2] * 3
