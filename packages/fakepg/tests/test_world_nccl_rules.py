import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import ones, zeros
from torch.distributed import P2POp, irecv, isend

import fakepg
from fakepg._compat.internals import has_gpu


def on_nccl(fn, size=2):
    return fakepg.spawn(fn, size, semantics="nccl")


def on_emulated_gpus(fn):
    return fakepg.spawn(fn, 2, semantics="nccl", cuda=True)


def finish(*works):
    for work in works:
        work.wait()


def send_then_receive(start=lambda: None, has_gpus=False):
    start()
    other, x = 1 - dist.get_rank(), zeros(1, device=dist.get_rank() if has_gpus else "cpu")
    finish(isend(x + 1 + other, other), irecv(x, other))
    return x.item()


def test_isend_then_irecv_passes_on_gloo_and_deadlocks_on_nccl():
    assert fakepg.spawn(send_then_receive, 2) == [1, 2]
    with pytest.raises(fakepg.DeadlockError, match=r"in\sone\sbatch_isend_irecv") as raised:
        on_nccl(send_then_receive)
    assert raised.value.cycle == (0, 1)


def test_asking_for_nccl_chooses_its_rules_and_a_gloo_subgroup_keeps_its_own():
    def train():
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        x = ones(1, dtype=torch.int32, device="cuda")
        dist.all_reduce(x, dist.ReduceOp.BXOR, dist.new_group(backend="gloo"))
        with pytest.raises(ValueError, match=r"Cannot use ReduceOp\.BXOR with NCCL"):
            dist.all_reduce(x, dist.ReduceOp.BXOR, dist.new_group())
        with pytest.raises(RuntimeError, match=r"any source|recvAnysource"):
            dist.recv(x)
        return x.item()

    assert fakepg.spawn(train, 2) == [0, 0]


@pytest.mark.parametrize(
    "start",
    [
        lambda: dist.init_process_group(),
        lambda: dist.init_process_group(device_id=torch.device("cuda", dist.get_rank())),
        lambda: (dist.destroy_process_group(), dist.init_device_mesh("cuda", (2,))),
    ],
    ids=["bare", "device_id", "mesh"],
)
def test_a_job_that_names_no_backend_gets_nccl_where_it_sees_a_gpu(start):
    with pytest.raises(fakepg.DeadlockError, match=r"in\sone\sbatch_isend_irecv"):
        fakepg.spawn(send_then_receive, 2, (start, True), cuda=True)


@pytest.mark.parametrize(
    ("backend", "choices"),
    [
        pytest.param(None, {}, marks=pytest.mark.skipif(has_gpu(), reason="it would see a GPU")),
        (None, {"cuda": True, "semantics": "gloo"}),
        ("gloo", {"cuda": True}),
    ],
)
def test_a_job_gets_gloo_where_it_sees_no_gpu_or_asks_for_gloo(backend, choices):
    def start():
        dist.init_process_group(backend)

    assert fakepg.spawn(send_then_receive, 2, (start,), **choices) == [1, 2]


@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_a_batch_keeps_the_order_to_one_peer(semantics):
    def exchange():
        other, activation, gradient = 1 - dist.get_rank(), zeros(2), zeros(2)
        sends = [P2POp(isend, ones(2) * value, other) for value in (1, 2)]
        works = dist.batch_isend_irecv(
            [*sends, *(P2POp(irecv, x, other) for x in (activation, gradient))]
        )
        finish(*works)
        return activation[0].item(), gradient[0].item(), len(works)

    works = 1 if semantics == "nccl" else 4
    assert fakepg.spawn(exchange, 2, semantics=semantics) == [(1, 2, works)] * 2


def test_receives_matched_by_tag():
    def exchange():
        a, b = zeros(1), zeros(1)
        if dist.get_rank() == 0:
            finish(isend(a + 1, 1, tag=1), isend(b + 2, 1, tag=2))
        else:
            finish(irecv(b, 0, tag=2), irecv(a, 0, tag=1))
        return a.item(), b.item()

    assert fakepg.spawn(exchange, 2)[1] == (1, 2)
    with pytest.raises(fakepg.MismatchError, match="tags are ignored"):
        on_nccl(exchange)


def test_calls_in_a_batch_progress_together():
    def skip_connection():
        rank, a, b = dist.get_rank(), zeros(1), zeros(1)
        if rank == 2:  # Rank 1 sends only after rank 0's send has completed.
            finish(*dist.batch_isend_irecv([P2POp(irecv, a, 1), P2POp(irecv, b, 0)]))
            return a.item(), b.item()
        if rank == 1:
            dist.recv(a, 0)
        finish(*dist.batch_isend_irecv([P2POp(isend, a + 1, 2)]))
        if rank == 0:
            dist.send(a + 4, 1)
        return None

    assert on_nccl(skip_connection, 3)[2] == (5, 1)


def test_each_pair_has_its_own_communicator():
    def ring():
        rank, x = dist.get_rank(), zeros(1)
        finish(isend(x + rank, (rank + 1) % 3), irecv(x2 := zeros(1), (rank - 1) % 3))
        return x2.item()

    assert on_nccl(ring, 3) == [2, 0, 1]


def test_a_batched_call_does_not_meet_an_unbatched_one():
    def exchange():
        if dist.get_rank() == 0:
            finish(*dist.batch_isend_irecv([P2POp(isend, ones(1), 1)]))
        else:
            dist.recv(ones(1), 0)

    with pytest.raises(fakepg.DeadlockError, match=r"Batch\sboth\sends"):
        on_nccl(exchange)


@pytest.mark.parametrize(("buffer", "field"), [(zeros(3), "size"), (zeros(2).int(), "dtype")])
def test_both_ends_need_the_same_count_and_dtype(buffer, field):
    def exchange():
        dist.recv(buffer, 0) if dist.get_rank() else dist.send(ones(2), 1)
        return buffer.view(torch.float32).tolist()

    assert fakepg.spawn(exchange, 2)[1][:2] == [1, 1]
    with pytest.raises(fakepg.MismatchError) as raised:
        on_nccl(exchange)
    assert (raised.value.field, raised.value.call) == (field, None)


def test_outputs_appear_only_at_the_wait_or_the_future():
    def train():
        x, y, other = ones(1), ones(1), dist.new_group()
        work = dist.all_reduce(x, async_op=True)
        dist.barrier(other)
        early = x.item()
        work.wait()
        future = dist.all_reduce(y, async_op=True).get_future()
        return early, x.item(), future.wait()[0].item()

    assert on_nccl(train) == [(1, 2, 2)] * 2


@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_synchronizing_the_device_completes_the_calls_of_every_communicator(module):
    def train():
        rank, other = dist.get_rank(), 1 - dist.get_rank()
        first, second, grouped, batched, single = (ones(1) + rank for _ in range(5))
        dist.all_reduce(first, async_op=True)
        dist.all_reduce(second, async_op=True)
        dist.all_reduce(grouped, group=dist.new_group(), async_op=True)
        dist.batch_isend_irecv([P2POp(isend, ones(1) + rank, other), P2POp(irecv, batched, other)])
        (irecv if rank else isend)(single, other)
        getattr(torch, module).synchronize()
        return [x.item() for x in (first, second, grouped, batched, single)]

    assert on_emulated_gpus(train) == [[3, 3, 3, 2, 1], [3, 3, 3, 1, 1]]


def test_synchronizing_behind_a_call_that_nobody_answers_is_a_deadlock_at_that_call():
    def train():
        irecv(zeros(1), 1 - dist.get_rank())
        torch.cuda.synchronize()
        dist.send(ones(1), 1 - dist.get_rank(), dist.new_group())

    line = train.__code__.co_firstlineno + 1
    with pytest.raises(fakepg.DeadlockError, match=rf"test_world_nccl_rules.py:{line} "):
        on_emulated_gpus(train)


def test_synchronizing_does_not_wait_for_gloo():
    def train():
        other, x = 1 - dist.get_rank(), zeros(1)
        work = irecv(x, other)
        torch.cuda.synchronize()
        work.synchronize()
        dist.send(ones(1), other)
        work.wait()
        return x.item()

    assert fakepg.spawn(train, 2, cuda=True) == [1, 1]


@pytest.mark.parametrize("ending", ["abort", "timeout"])
def test_synchronizing_does_not_wait_for_a_call_that_has_been_given_up(ending):
    def train():
        group, x = dist.new_group(), ones(1)
        if dist.get_rank() == 0:
            work = dist.all_reduce(ones(1), group=group, async_op=True)
            if ending == "abort":
                group.abort()
            else:
                with pytest.raises(RuntimeError, match="timed out"):
                    work.wait(timedelta(milliseconds=10))
        dist.all_reduce(x, async_op=True)
        torch.cuda.synchronize()
        return x.item()

    assert on_emulated_gpus(train) == [2, 2]


def test_a_child_of_a_rank_does_not_wait_for_the_ranks_calls():
    def train():
        other = 1 - dist.get_rank()
        work = irecv(zeros(1), other) if other else None
        if not (child := os.fork()):
            torch.cuda.synchronize()
            os._exit(7)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        dist.barrier()
        finish(work or isend(ones(1), other))
        return status

    assert on_emulated_gpus(train) == [7, 7]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.12", reason="its dynamo cannot trace a synchronize")
def test_synchronizing_does_not_break_a_compiled_graph():
    def train():
        @torch.compile(backend="eager", fullgraph=True)
        def double(x):
            torch.cuda.synchronize()
            return x * 2

        return double(ones(1)).item()

    assert on_emulated_gpus(train) == [2, 2]


@pytest.mark.parametrize("batched", [False, True])
def test_synchronizing_a_work_completes_its_call(batched):
    def train():
        other, x = 1 - dist.get_rank(), ones(1)
        if batched:
            (work,) = dist.batch_isend_irecv([P2POp(isend, x * 2, other), P2POp(irecv, x, other)])
        else:
            work = dist.all_reduce(x, async_op=True)
        work.synchronize()
        return x.item()

    assert on_nccl(train) == [2, 2]


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_a_buffer_that_a_call_owns_names_the_call(written):
    def train():
        tensors = [zeros(2), ones(1)]
        work = dist.all_gather_into_tensor(*tensors, async_op=True)
        tensors[written].add_(1)
        work.wait()

    line = train.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=rf"test_world_nccl_rules.py:{line} was written"):
        on_nccl(train)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("garbage", [7, 255])
def test_whatever_an_unwritten_output_holds_is_no_write(dtype, garbage):
    def train():
        out = torch.full((200 * dtype.itemsize,), garbage, dtype=torch.uint8).view(dtype)
        dist.all_gather_into_tensor(out, ones(100, dtype=dtype), async_op=True).wait()
        return out.tolist()

    assert on_nccl(train) == [[1] * 200] * 2


def test_one_communicator_is_one_stream():
    def train():
        flat, shard, other = ones(4), zeros(2), ones(1)
        dist.all_reduce(other, async_op=True)
        dist.reduce_scatter_tensor(shard, flat, async_op=True)
        dist.all_gather_into_tensor(flat, shard, async_op=True).wait()
        first = dist.all_reduce(flat[:2], async_op=True)
        flat[2:] += 1  # The same storage, but not the call's part of it.
        first.wait()
        return flat.tolist(), other.item()

    assert on_nccl(train) == [([4, 4, 3, 3], 2)] * 2


def test_calls_after_a_refused_batch_still_happen():
    def train():
        other, x = 1 - dist.get_rank(), ones(1) * dist.get_rank()
        with pytest.raises(RuntimeError, match="expected a tag of 0 or more"):
            dist.batch_isend_irecv([P2POp(isend, x, other, tag=-1)])
        dist.broadcast(x, src=1)
        return x.item()

    assert on_nccl(train) == [1, 1]
