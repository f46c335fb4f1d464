"""True results where gloo gives nothing to compare with."""

import datetime
import functools
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import ones, tensor, zeros

import fakepg

both_rules = pytest.mark.parametrize("semantics", ["gloo", "nccl"])


@pytest.mark.parametrize("length", [100, 700_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reductions_run_in_rank_order(length, dtype):
    def of_rank(rank):
        return torch.randn(length, generator=torch.Generator().manual_seed(rank)).to(dtype)

    def reduce():
        time.sleep(0.02 * (5 - dist.get_rank()))
        dist.all_reduce(x := of_rank(dist.get_rank()))
        return x

    expected = functools.reduce(torch.add, map(of_rank, range(5)))
    assert all(torch.equal(x, expected) for x in fakepg.spawn(reduce, 5))


@pytest.mark.world(3)
def test_tensors_larger_than_the_shared_pool_move_in_pieces():
    rank, length = dist.get_rank(), 12_000_001  # 48 MB each.
    out = torch.empty(3, length, dtype=torch.int32)
    dist.all_gather_into_tensor(out, torch.arange(length, dtype=torch.int32) + rank)
    assert torch.equal(out, torch.arange(length, dtype=torch.int32) + tensor([[0], [1], [2]]).int())


@pytest.mark.world(4)
def test_more_large_calls_at_once_than_the_pool_holds():
    inputs = [ones(150_000) * (n + dist.get_rank()) for n in range(40)]
    outputs = [zeros(4, 150_000) for _ in inputs]
    pairs = zip(outputs, inputs, strict=True)
    for work in [dist.all_gather_into_tensor(*pair, async_op=True) for pair in pairs][::-1]:
        work.wait()
    assert [out[:, -1].tolist() for out in outputs] == [[n, n + 1, n + 2, n + 3] for n in range(40)]


@pytest.mark.world(2)
def test_an_async_call_moves_while_its_rank_does_something_else(tmp_path):
    x = ones(10**6)
    work = dist.all_reduce(x, async_op=True)
    while dist.get_rank() == 0 and not (tmp_path / "done").exists():
        time.sleep(0.01)
    work.wait()
    (tmp_path / "done").touch()
    assert x[-1] == 2


@both_rules
def test_what_only_nccl_or_neither_can_do(semantics):
    def train():
        rank, group = dist.get_rank(), dist.group.WORLD
        dist.all_reduce(premultiplied := ones(1), dist._make_nccl_premul_sum(rank + 0.5))
        dist.all_reduce(average := tensor([-1 - 2 * rank]), dist.ReduceOp.AVG)
        dist.all_reduce(largest := tensor([rank, float("nan") if rank else 0.0]), dist.ReduceOp.MAX)
        dist.all_gather(uneven := [zeros(n) for n in range(3)], ones(rank) * rank)
        dist.broadcast(eights := (ones(2) * rank).to(torch.float8_e4m3fn), 2)
        dist.all_reduce(expanded := ones(1).expand(3))
        memory = torch.arange(3.0) + rank
        dist.reduce_scatter_tensor(memory[:1], memory)
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.all_reduce(first := ones(1))
            dist.all_reduce(second := ones(1, dtype=torch.long) * 2)
        pair = group.split_group([0, 2]) if rank != 1 else None
        pair and dist.all_reduce(first, group=pair)
        outputs = [
            premultiplied,
            average,
            largest.nan_to_num(-1),
            torch.cat(uneven),
            eights.float(),
        ]
        outputs += [expanded, memory, first, second, functional.all_reduce(ones(1), "sum", group)]
        return [output.tolist() for output in outputs]

    expected = [[4.5], [-3], [2, -1], [1, 2, 2], [2, 2], [3, 3, 3], [9, 3, 4], [6], [6], [3]]
    assert fakepg.spawn(train, 3, semantics=semantics)[2] == expected


@pytest.mark.world(3)
@pytest.mark.parametrize("rows", [4, 20_000])
def test_sparse_all_reduce(rows):
    def of_rank(rank):
        return ones(rows, 2) * (torch.arange(rows) % 4 < rank)[:, None]

    dist.all_reduce(x := of_rank(dist.get_rank()).to_sparse(1))
    assert torch.equal(x.to_dense(), of_rank(1) + of_rank(2))


@pytest.mark.world(3)
def test_objects_and_any_source():
    rank, gathered, box = dist.get_rank(), [None] * 3, [None]
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    dist.scatter_object_list(box, ["a", ["b"], None] if rank == 1 else None, src=1)
    assert (gathered[2], box[0]) == ({"rank": "xx"}, ["a", ["b"], None][rank])
    group, x = dist.new_group([1, 2]), zeros(1)
    if rank == 1:
        assert (dist.recv(x, group=group, tag=4), x.item()) == (2, 9)
    elif rank == 2:
        dist.send(x + 9, 1, group, tag=4)


class Settings(dict):
    pass


@pytest.mark.world(2)
def test_a_class_of_the_tests_own_can_travel():
    dist.broadcast_object_list(box := [Settings(rank=dist.get_rank())], src=1)
    assert (type(box[0]), box[0]) == (Settings, {"rank": 1})
    assert __import__("test_world_calls").both_rules.name == "parametrize"


@pytest.mark.world(4)
def test_split_group_among_ranks_that_are_in_different_groups():
    dist.new_group([0, 1])
    for _ in range(2):
        group = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        dist.broadcast(x := tensor([dist.get_rank()]), src=2 + dist.get_rank() % 2, group=group)
        assert functional.all_reduce(x, "sum", group).item() == 4 + 2 * (dist.get_rank() % 2)
        dist.destroy_process_group(group)


@pytest.mark.world(2)
def test_the_store():
    store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
    if rank == 0:
        time.sleep(0.1)
        store.multi_set(["a", "b"], [b"\xff" * 10**6, b"2"])
        store.queue_push("queue", "first")
    else:
        assert store.multi_get(["a", "b"]) == [b"\xff" * 10**6, b"2"]
        assert (store.queue_pop("queue"), store.queue_len("queue")) == (b"first", 0)
        with pytest.raises(dist.QueueEmptyError):
            store.queue_pop("queue", block=False)
    winner = store.compare_set("leader", "", str(rank))
    store.add("count", rank + 1)
    store.append("log", "x")
    dist.barrier()
    assert [store.get(key) for key in ("leader", "count", "log")] == [winner, b"3", b"xx"]
    assert store.check(["a"])
    assert "leader" in store.list_keys()
    dist.barrier()
    assert rank == 1 or (store.delete_key("a"), store.check(["a"])) == (True, False)


@pytest.mark.world(3)
def test_a_timeout_that_nothing_can_prevent_happens_at_once():
    store, hour = dist.group.WORLD.get_group_store(), datetime.timedelta(hours=1)
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistStoreError, match="never"):
            store.wait(["never"], hour)
        with pytest.raises(RuntimeError, match=r"barrier: timed out.* ranks 1, 2"):
            dist.monitored_barrier(timeout=hour)
        with pytest.raises(RuntimeError, match="barrier: timed out"):
            dist.group.WORLD.barrier(timeout=hour).wait()
        store.set("done", "")
    store.get("done")


@pytest.mark.world(2)
def test_abort_ends_a_pending_call_on_both_sides():
    group = dist.new_group()
    if dist.get_rank() == 0:
        work = dist.all_reduce(ones(1), group=group, async_op=True)
        future = work.get_future()
        group.abort()
        with pytest.raises(RuntimeError, match="the group was aborted"):
            future.wait()
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="another rank aborted"):
            dist.all_reduce(ones(1), group=group)


@pytest.mark.world(2)
def test_a_callback_may_make_a_call_and_wait_for_its_future():
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    assert dist.all_reduce(ones(1), async_op=True).get_future().then(again).wait().item() == 4


@pytest.mark.world(2)
def test_many_calls_pending_at_once():
    rank, boxes = dist.get_rank(), zeros(12_000, 1)
    post = [lambda n: dist.isend(boxes[n] + n, 1), lambda n: dist.irecv(boxes[n], 0)][rank]
    for work in [post(n) for n in range(len(boxes))]:
        work.wait()
    assert rank == 0 or boxes.flatten().tolist() == list(range(len(boxes)))
